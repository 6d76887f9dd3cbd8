"""Loads adapters with PEFT, each into its own copy of the model's modules.

The copies share the base's weights. So an adapter changes nothing for another request, and is freed with
its last reference.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from lorikeet_proto.shard_pb2 import Blend, CheckAdapterResponse
from lorikeet_server.adapters.config import CONFIG, MERGE, OTHER_BASE, LoraConfig
from lorikeet_server.adapters.loader import LoadedAdapter
from lorikeet_server.adapters.saved import CHANGED, NO_EFFECT, open_files, read_finite
from lorikeet_server.checkpoint.files import brief
from lorikeet_server.checkpoint.weight_files import raw_bytes
from lorikeet_server.errors import RefusalError
from lorikeet_server.transformers_impl.model import MODULES_LOCK, Model, refusing

_NAME = "default"  # of the one adapter in each copy
_PROBE = (1, 2, 3, 4)  # token ids
_NATIVE_ONLY = "which --model-impl transformers doesn't serve"


@dataclass(frozen=True)
class _Built:
    model: Model
    traits: CheckAdapterResponse
    digest: bytes


class PeftLoader:
    """Checks and loads adapters, like `AdapterLoader`. `base` is never changed, and may have no weights."""

    def __init__(self, base: Model, vocab_size: int) -> None:
        self._base, self._vocab_size = base, vocab_size

    def check(self, folder: Path, blend: Blend | None = None) -> CheckAdapterResponse:
        built = self._build(folder, blend)
        if self._base.module.device.type != "meta":
            with refusing("the model fails with it"):
                adapted, plain = (one.logits(_PROBE, len(_PROBE), {}) for one in (built.model, self._base))
            if torch.equal(adapted.logits, plain.logits):
                built.traits.warnings.append(f"{NO_EFFECT} to a test prompt; check that it was trained")
        return built.traits

    def load(self, folder: Path, max_bytes: int, blend: Blend | None = None) -> LoadedAdapter:
        built = self._build(folder, blend)
        if built.traits.size_bytes > max_bytes:
            raise RefusalError(CHANGED)
        return LoadedAdapter(built.model, built.traits.size_bytes, built.digest, self._vocab_size)

    def _build(self, folder: Path, blend: Blend | None) -> _Built:
        if blend is not None:
            raise RefusalError(f"it is a blend, {_NATIVE_ONLY}; blend it with PEFT's add_weighted_adapter")
        with open_files(folder) as (config, file):
            tensors = {name: read_finite(file, name) for name in sorted(file.entries)}
        digest = hashlib.sha256(json.dumps(asdict(config), default=sorted).encode())
        for name, tensor in tensors.items():
            digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
            digest.update(raw_bytes(tensor))
        model = self._base.copy()
        with refusing("PEFT can't apply it to this model"):
            peft_config = self._peft_config(config)
            with MODULES_LOCK:
                size = _apply(model, peft_config, tensors)
        rank = max([config.r, *config.rank_pattern.values()])
        traits = CheckAdapterResponse(size_bytes=size, rank=rank, vocab_size=self._vocab_size)
        return _Built(model, traits, digest.digest())

    def _peft_config(self, config: LoraConfig) -> peft.LoraConfig:
        """Give PEFT only the fields that we have parsed. Others, such as `megatron_core`, import modules."""
        if config.task_type == "SEQ_CLS" or config.alora_invocation_tokens:
            kind = "a classifier" if config.task_type == "SEQ_CLS" else "an aLoRA"
            raise RefusalError(f"it is {kind}, {_NATIVE_ONLY}; use a plain LoRA")
        version = tuple(map(int, re.findall(r"\d{1,9}", config.peft_version)[:3]))
        has_pefts_order = set(config.lora_B_layout.values()) <= {"rank_major"}
        if config.target_parameters and (not has_pefts_order or version < (0, 19, 1)):
            raise RefusalError(
                "its matrices for `target_parameters` are from Unsloth or from PEFT before 0.19.1, "
                f"so today's PEFT may misread them; {MERGE}"
            )
        modules = dict(self._base.module.named_modules())
        if max(len(config.rank_pattern), len(config.alpha_pattern)) > len(modules):  # PEFT tries every pair
            raise RefusalError(
                "its `rank_pattern` or `alpha_pattern` has more keys than the model has modules; "
                "remove those that match nothing"
            )
        for name in modules:
            # PEFT's matching has no time limit, and ours refuses a pattern that takes too long.
            config.field_that_omits(name, None)
            config.rank(name), config.scale(name)
        given, defaults = asdict(config), asdict(LoraConfig())
        for name in ("task_type", "ignored_fields", "lora_B_layout", "peft_version"):
            del given[name]
        # PEFT expects what JSON holds: lists at any depth, and None where our defaults are empty.
        fields = {name: value for name, value in given.items() if value != defaults[name]}
        return peft.LoraConfig(**json.loads(json.dumps(fields, default=sorted)), inference_mode=True)


def _apply(model: Model, config: peft.LoraConfig, tensors: dict[str, Tensor]) -> int:
    """Put an adapter's layers into a model, and return their size in bytes."""
    device = model.module.device
    shared = {id(each) for each in model.module.state_dict(keep_vars=True).values()}
    # The layers start on the meta device, so a config's rank takes no memory until tensors bear it out.
    wrapper: Any = peft.PeftModel(model.module, config, _NAME, low_cpu_mem_usage=True)
    own, loaded = wrapper.state_dict(keep_vars=True), dict[str, Tensor]()

    def vet(_: object, given: dict[str, Tensor], *others: object) -> None:
        """Only here do the tensors have the names that PEFT loads them under."""
        if skipped := sorted(given.keys() - own.keys()):
            raise RefusalError(f"PEFT would skip its tensors {brief(skipped)}; {OTHER_BASE}")
        for name, tensor in list(given.items()):
            if tensor.shape != own[name].shape:
                raise RefusalError(
                    f"its tensor {name} has the shape {list(tensor.shape)}, and the model needs "
                    f"{list(own[name].shape)}; check its {CONFIG}, or {OTHER_BASE}"
                )
            if id(own[name]) not in shared:
                loaded[name] = given[name] = tensor.to(own[name].dtype)
            # PEFT saves a copy of each embedding that has LoRA on it.
            elif not own[name].is_meta and not torch.equal(given.pop(name).to(own[name]), own[name]):
                raise RefusalError(f"its tensor {name} replaces one that all requests share; {MERGE}")

    hook = wrapper.register_load_state_dict_pre_hook(vet)
    report: Any = peft.set_peft_model_state_dict(wrapper, tensors, _NAME, low_cpu_mem_usage=True)
    hook.remove()
    if missing := [name for name in report.missing_keys if ".lora_" in name]:
        raise RefusalError(
            f"it lacks the tensors {brief(missing)}, which its {CONFIG} asks for; {OTHER_BASE}"
        )
    wrapper.to(device).eval()
    return sum(tensor.nbytes for tensor in loaded.values())
