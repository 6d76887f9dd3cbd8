"""Loads a causal language model with transformers, and runs it on one sequence."""

import copy
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from lorikeet_server.checkpoint.files import brief, read_json, refuse_gguf
from lorikeet_server.errors import RefusalError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by version and by model
_LONGEST_CAUSE = 400  # characters

# Held to run, copy or adapt any model. While PEFT adds layers, it patches `torch.nn.Module` for all threads,
# and a forward pass registers parameters and hooks too.
MODULES_LOCK = threading.Lock()

Cache = dict[str, Any]  # the keyword with which a model continues a sequence, or empty


class Output(NamedTuple):
    logits: Tensor
    cache: Cache


class Model:
    """A transformers model, which may have an adapter's layers in it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._options = inspect.signature(module.forward).parameters.keys()

    def logits(self, tokens: Sequence[int], count: int, cache: Cache) -> Output:
        """Return the last `count` tokens' logits. A `cache` holds all tokens but the last, and is used up."""
        output = self._forward(tokens, len(tokens) - 1 if cache else 0, count, use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        return Output(output.logits[0, -count:], cache)

    def hidden_states(self, tokens: Sequence[int]) -> Tensor:
        output = self._forward(tokens, 0, 1, use_cache=False, output_hidden_states=True)
        states: Tensor = output.hidden_states[-1][0]
        return states.float()

    @torch.no_grad()
    def _forward(self, tokens: Sequence[int], first: int, count: int, **options: object) -> Any:
        device = self.module.device
        # Like `generate`, this gives the positions, since some models don't count their cache.
        offered = {
            "logits_to_keep": count,
            "position_ids": torch.arange(first, len(tokens), device=device)[None],
        }
        options |= {name: value for name, value in offered.items() if name in self._options}
        ids = torch.tensor([tokens[first:]], device=device)
        with MODULES_LOCK:
            return self.module(input_ids=ids, return_dict=True, **options)

    def copy(self) -> "Model":
        """Return a model with modules and parameters of its own, which share this one's memory."""
        with MODULES_LOCK:
            tensors = (*self.module.parameters(), *self.module.buffers())
            return Model(copy.deepcopy(self.module, {id(each): copy.copy(each) for each in tensors}))


def read_config(folder: Path) -> Any:
    if not (folder / "config.json").exists():
        refuse_gguf(folder)
    model_type = read_json(folder / "config.json").get("model_type")
    known = transformers.CONFIG_MAPPING
    if not (
        isinstance(model_type, str)
        and model_type in known
        and known[model_type] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise RefusalError(
            f"transformers {transformers.__version__} knows no causal language model of the type "
            f"{brief(model_type)}, and a checkpoint's own code is never run; try a newer transformers"
        )
    with refusing("transformers can't read config.json"):
        config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    may_be_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (may_be_encoder and not getattr(config, "is_decoder", False)):
        raise RefusalError(f"the model ({brief(model_type)}) has an encoder; use a causal language model")
    # The file may name kernels on the hub here, which are code.
    config._attn_implementation = config._experts_implementation = None
    return config


def empty_model(config: Any, dtype: torch.dtype) -> Model:
    """Build a model on the meta device, which has only shapes."""
    with refusing("transformers can't build the model"), torch.device("meta"):
        build: Any = AutoModelForCausalLM.from_config
        return Model(build(copy.deepcopy(config), dtype=dtype, trust_remote_code=False))


def load_model(folder: Path, config: Any, dtype: torch.dtype, device: str) -> Model:
    with refusing("transformers can't load the model"):
        read: Any = AutoModelForCausalLM.from_pretrained
        module, report = read(
            folder,
            config=config,
            dtype=dtype,
            device_map=device,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers fills them with random numbers
        raise RefusalError(f"the checkpoint lacks the tensors {brief(missing)}; fetch it again")
    return Model(module.eval().requires_grad_(False))


@contextmanager
def refusing(failure: str) -> Iterator[None]:
    """Turn a library's error, which may be of any type, into a refusal."""
    try:
        yield
    except RefusalError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        raise RefusalError(f"{failure} ({type(error).__name__}: {cause})") from error
