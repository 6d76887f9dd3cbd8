"""Start-up: choose the back end, load the weights, and share out the memory that is left."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lorikeet_kernels.cpu.backend import CpuBackend
from lorikeet_kernels.interface import Backend, CacheShape, Step
from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_proto.shard_pb2 import InfoResponse, Settings
from lorikeet_server.errors import RefusalError
from lorikeet_server.machine import free_memory, thread_count
from lorikeet_server.model.checkpoint import open_checkpoint
from lorikeet_server.model.forward import forward
from lorikeet_server.model.spec import ModelSpec, read_spec
from lorikeet_server.model.weights import load_weights
from lorikeet_server.progress import progress

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# Of the memory that the weights leave. The rest is for adapters being read, and for other programs.
_CACHE_SHARE, _ADAPTER_SHARE = 0.4, 0.2
# A step's prefill should take a fraction of a second, since running streams wait for it. But with under
# 128 rows the products wait for memory, and over 512 they gain nothing.
_STEP_OPERATIONS_PER_THREAD = 55e9
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 128, 512


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    backend: Backend[Any, Any]
    run: Step
    info: InfoResponse


def load_model(settings: Settings) -> Model:
    folder, threads = Path(settings.model_folder), thread_count()
    spec = read_spec(folder)
    backend = _choose_backend(settings, threads)
    with open_checkpoint(folder, spec) as checkpoint:
        needed = checkpoint.parameters * _DTYPES[settings.dtype].itemsize
        remedy = "use --dtype bfloat16" if settings.dtype == "float32" else "choose a smaller model"
        _require_memory("the model's weights need", needed, free_memory(), remedy)
        with progress("Loading the weights", checkpoint.parameters) as advance:
            weights = load_weights(checkpoint, spec, backend, advance)

    shape = CacheShape(spec.layers, spec.kv_heads, spec.head_size)
    blocks, adapter_memory = _share_memory(settings, backend.block_bytes(shape), backend.block_size)
    run = backend.compile(partial(forward, spec, weights, backend.make_cache(shape, blocks)))
    step_tokens = int(_STEP_OPERATIONS_PER_THREAD * threads / (2 * spec.layers * spec.block_parameters))
    info = InfoResponse(
        model_type=spec.model_type,
        dtype=settings.dtype,
        device=backend.device,
        kernels=backend.description,
        vocab_size=spec.vocab_size,
        end_ids=sorted(spec.end_ids),
        context_length=spec.context_length,
        block_size=backend.block_size,
        block_count=blocks,
        adapter_memory=adapter_memory,
        step_tokens=min(max(step_tokens, _MIN_STEP_TOKENS), _MAX_STEP_TOKENS),
        # A key takes two multiply-adds for each query dimension, at about half the products' speed.
        keys_per_token=max(1, spec.block_parameters // (4 * spec.heads * spec.head_size)),
        attention_span=min(spec.window or spec.context_length, spec.context_length),
    )
    return Model(spec, backend, run, info)


def _choose_backend(settings: Settings, threads: int) -> Backend[Any, Any]:
    if settings.device == "cuda" or settings.kernels == "gpu":
        raise RefusalError("this version has no GPU back end; use --device cpu and --kernels cpu")
    dtype = _DTYPES[settings.dtype]
    # With native kernels torch only converts weights, and threads of its own would fight theirs.
    torch.set_num_threads(threads if settings.kernels == "reference" else 1)
    return ReferenceBackend(dtype) if settings.kernels == "reference" else CpuBackend(dtype, threads)


def _share_memory(settings: Settings, block_bytes: int, block_size: int) -> tuple[int, int]:
    """The KV cache's blocks and the adapter pool's bytes."""
    free = free_memory()
    asked_blocks = -(-settings.cache_tokens // block_size)
    remedy = "lower --max-batch-total-tokens or --adapter-memory"
    needed = max(1, asked_blocks) * block_bytes + settings.adapter_memory
    _require_memory("the KV cache and the adapter pool need", needed, free, remedy)
    free -= asked_blocks * block_bytes + settings.adapter_memory
    blocks = asked_blocks or min(max(1, int(_CACHE_SHARE * free / block_bytes)), 2**31 // block_size - 1)
    pool = settings.adapter_memory if settings.HasField("adapter_memory") else int(_ADAPTER_SHARE * free)
    return blocks, pool


def _require_memory(subject: str, needed: int, free: int, remedy: str) -> None:
    if needed > free:
        raise RefusalError(
            f"{subject} {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free; "
            f"free some memory or {remedy}"
        )
