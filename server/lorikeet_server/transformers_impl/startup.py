"""Starts a shard that runs transformers, or inspects its model without loading the weights."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from lorikeet_proto.shard_pb2 import InfoResponse, Inspection, InspectRequest, MemoryPlan, Settings
from lorikeet_server.errors import RefusalError
from lorikeet_server.service import Service
from lorikeet_server.startup.hardware import Hardware, choose_hardware
from lorikeet_server.startup.memory import ADAPTER_SHARE, asked_pool
from lorikeet_server.transformers_impl.adapters import PeftLoader
from lorikeet_server.transformers_impl.model import Model, empty_model, load_model, read_config, refusing
from lorikeet_server.transformers_impl.runner import TransformersRunner

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "context_length")
_USUAL_CONTEXT = 2048  # for a model that states none, as in vLLM
_MOST_TOKENS = 2**24  # in all caches together
_STEP_TOKENS = 512  # shorter prompts share a step


def start_service(settings: Settings, give_up: Callable[[], object]) -> Service:
    folder, hardware = Path(settings.model_folder), _hardware(settings)
    config = read_config(folder)
    found = _inspection(settings, hardware, empty_model(config, hardware.dtype))
    if found.memory.shortfall:
        raise RefusalError(found.memory.shortfall)
    base, info = load_model(folder, config, hardware.dtype, hardware.backend.device), found.model
    # This comes before any copy is made, since some models rescale their weights on their first call.
    with refusing("the model fails on a test prompt"):
        base.logits([1, 2, 3], 1, base.logits([1, 2], 1, {}).cache)
    runner = partial(TransformersRunner, base, info.vocab_size, hardware.backend)
    return Service(info, PeftLoader(base, info.vocab_size), runner, give_up)


def inspect(settings: Settings, request: InspectRequest) -> Inspection:
    hardware = _hardware(settings)
    model = empty_model(read_config(Path(settings.model_folder)), hardware.dtype)
    found = _inspection(settings, hardware, model)
    if request.adapter_folder:
        loader = PeftLoader(model, found.model.vocab_size)
        found.adapter.CopyFrom(loader.check(Path(os.fsdecode(request.adapter_folder))))
    return found


def _hardware(settings: Settings) -> Hardware:
    """The reference back end samples, and is plain PyTorch on any device."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    plain = Settings()
    plain.CopyFrom(settings)
    plain.kernels = "reference"
    return choose_hardware(plain)


def _inspection(settings: Settings, hardware: Hardware, model: Model) -> Inspection:
    config, dtype = model.module.config, str(hardware.dtype).removeprefix("torch.")
    text, parameters = config.get_text_config(decoder=True), model.module.num_parameters()
    stated = (getattr(text, name, None) or 0 for name in _CONTEXT_FIELDS)
    context = next((length for length in stated if length > 0), settings.total_tokens or _USUAL_CONTEXT)
    given = [getattr(each, "eos_token_id", None) for each in (config, text)]
    ends = {one for end in given if end is not None for one in (end if isinstance(end, list) else [end])}
    plan = _plan_memory(settings, hardware, parameters, _cached_values(text))
    info = InfoResponse(
        model_type=config.model_type,
        dtype=dtype,
        kv_cache_dtype=dtype,
        adapter_dtype=dtype,
        device=hardware.backend.device,
        kernels=f"transformers {transformers.__version__} with PEFT",
        vocab_size=text.vocab_size,
        eos_token_ids=sorted(ends),
        context_length=context,
        block_size=hardware.backend.block_size,
        block_count=plan.block_count,
        adapter_memory=plan.adapter_memory,
        step_tokens=_STEP_TOKENS,
        keys_per_token=context,
        attention_span=context,
    )
    return Inspection(model=info, parameters=parameters, memory=plan)


def _plan_memory(settings: Settings, hardware: Hardware, parameters: int, token_values: int) -> MemoryPlan:
    free, size, block = hardware.free_memory(), hardware.dtype.itemsize, hardware.backend.block_size
    plan = MemoryPlan(free_bytes=free, weight_bytes=parameters * size, token_bytes=token_values * size)
    pool = asked_pool(settings, free)
    spare = free - plan.weight_bytes - settings.cache_tokens * plan.token_bytes - (pool or 0)
    if spare < 0:
        plan.shortfall = (
            f"the weights, the KV cache and the adapter pool need {(free - spare) >> 20} MiB, and "
            f"{free >> 20} MiB are free; free some memory, choose a smaller model, "
            "or lower --max-batch-total-tokens or --adapter-memory"
        )
        return plan
    tokens = settings.cache_tokens or min(int(hardware.cache_share * spare / plan.token_bytes), _MOST_TOKENS)
    plan.block_count = max(1, -(-tokens // block))
    plan.adapter_memory = int(ADAPTER_SHARE * spare) if pool is None else pool
    return plan


def _cached_values(config: Any) -> int:
    """Estimate the values that a token adds to the cache, as if every layer had full attention."""

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    head_size = size("head_dim", size("hidden_size", heads) // heads)
    return 2 * size("num_hidden_layers", 1) * size("num_key_value_heads", heads) * head_size
