"""Chooses the back end, once, and describes the limits of its hardware."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lorikeet_kernels.interface import Backend
from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_proto.shard_pb2 import Settings
from lorikeet_server.errors import RefusalError
from lorikeet_server.startup.host_limits import free_memory, thread_count

if TYPE_CHECKING:
    from lorikeet_kernels.gpu.device import Device

logger = logging.getLogger(__name__)

_OLDEST_GPU = (8, 0)  # the first with bfloat16
_HOST_TIER_SHARE = 0.2


@dataclass(frozen=True)
class Hardware:
    backend: Backend[Any, Any]
    dtype: torch.dtype
    free_memory: Callable[[], int]  # the bytes that this shard may still take
    cache_share: float  # the KV cache's default share of what the weights leave
    # Decoding requests wait for a step's prefill, so its FLOPs are capped. `step_tokens` bounds the
    # result: with fewer the matmuls are memory-bound, and with more they gain nothing.
    step_operations: float
    step_tokens: tuple[int, int]
    draft_rows: int  # up to about this many rows, a step takes only as long as reading the weights
    # Runs the warm-up and returns its peak bytes. None where a step needs too little to matter.
    measure: Callable[[Callable[[], object]], int] | None = None
    host_tier_bytes: int = 0
    graph_sizes: Sequence[int] = ()


def choose_hardware(settings: Settings) -> Hardware:
    if settings.device == "cuda" and settings.kernels == "cpu":
        raise RefusalError("the cpu kernels don't run on a GPU; leave out --kernels or --device")
    # With native kernels torch only converts weights, and threads of its own would fight theirs.
    torch.set_num_threads(shard_threads(settings) if settings.kernels == "reference" else 1)
    has_gpu = settings.device == "cuda" or (settings.device == "auto" and torch.cuda.is_available())
    if has_gpu and settings.kernels == "reference":
        return _reference_on_gpu(settings)
    if settings.device == "cuda" or settings.kernels == "gpu":
        return _gpu(settings)
    if settings.device == settings.kernels == "auto":
        if torch.cuda.is_available():
            return _gpu(settings)
        if torch.version.cuda is None and Path("/dev/nvidiactl").exists():
            logger.warning("Using the CPU, since this build of torch has no CUDA; install one that has")
    return _cpu(settings)


def shard_threads(settings: Settings) -> int:
    # If one thread loses its core all must wait, so a large machine leaves one to the router.
    cores = thread_count()
    return max(1, (cores - (cores >= 16)) // settings.shards)


def _cpu(settings: Settings) -> Hardware:
    if settings.dtype == "float16":
        logger.info("Using bfloat16, since the CPU kernels have no float16")
    dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
    backend: Backend[Any, Any] = ReferenceBackend(dtype, int8_adapters=settings.int8_adapters)
    thread_operations = 55e9
    if settings.kernels != "reference":
        from lorikeet_kernels.cpu.backend import CpuBackend  # the other back ends need no native build

        backend = CpuBackend(dtype, shard_threads(settings), int8_adapters=settings.int8_adapters)
        if backend.uses_amx:  # AMX prefills about five times as fast as AVX2
            thread_operations *= 5
    return Hardware(
        backend,
        dtype,
        free_memory=lambda: free_memory() // settings.shards,
        cache_share=0.4,  # adapters being read, and other programs, use the same memory
        step_operations=thread_operations * shard_threads(settings),
        step_tokens=(128, 512),
        draft_rows=16,
    )


def _gpu(settings: Settings) -> Hardware:
    device = _gpu_device(settings)
    from lorikeet_kernels.gpu.backend import GpuBackend
    from lorikeet_kernels.gpu.flash import find_flash_attention
    from lorikeet_kernels.gpu.kernels.tiles import tiles_for

    dtype: torch.dtype = getattr(torch, settings.dtype)
    on_cuda = device.torch_device.type == "cuda"
    try:
        flash = find_flash_attention(dtype) if on_cuda else None
    except ImportError as error:
        raise RefusalError(
            f"flash-attn is installed but can't be imported ({error}); "
            "build it for this torch, or uninstall it"
        ) from error

    def free_on_device() -> int:
        free, total = device.memory()
        allowed = max(0, free - int((1 - settings.cuda_memory_fraction) * total))
        return allowed if on_cuda else allowed // settings.shards

    host_tier = settings.adapter_host_memory
    if not settings.HasField("adapter_host_memory"):
        host_tier = int(_HOST_TIER_SHARE * free_memory() / settings.shards)
    return Hardware(
        GpuBackend(
            dtype,
            device,
            _graph_sizes(settings),
            flash,
            tiles_for(device.name, dtype),
            settings.int8_adapters,
        ),
        dtype,
        free_memory=free_on_device,
        cache_share=0.75,  # with the adapters' fifth, a twentieth is left for fragments
        step_operations=16e12,
        step_tokens=(512, 8192) if on_cuda else (96, 96),
        draft_rows=min(64, settings.batch_size),  # the warm-up has measured no more rows of logits
        measure=device.peak_memory,
        host_tier_bytes=host_tier,
        graph_sizes=_graph_sizes(settings),
    )


def _reference_on_gpu(settings: Settings) -> Hardware:
    """Plain PyTorch on a GPU, which needs neither Triton nor CUDA graphs."""
    _count_gpus(settings)
    torch.cuda.set_device(settings.rank)
    torch.set_float32_matmul_precision("highest")
    dtype: torch.dtype = getattr(torch, settings.dtype)

    def free_on_device() -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(settings.rank)
        return max(0, free - int((1 - settings.cuda_memory_fraction) * total))

    return Hardware(
        ReferenceBackend(dtype, f"cuda:{settings.rank}", int8_adapters=settings.int8_adapters),
        dtype,
        free_memory=free_on_device,
        cache_share=0.4,  # a step holds a matrix and a chunk's attention scores in float32
        step_operations=2e12,
        step_tokens=(128, 256),
        draft_rows=16,
    )


def _count_gpus(settings: Settings) -> int:
    gpus = torch.cuda.device_count() if settings.device != "cpu" and torch.cuda.is_available() else 0
    if not gpus and settings.device == "cuda":
        raise RefusalError(
            "torch finds no GPU; install its CUDA build and NVIDIA's driver, or use --device cpu"
        )
    if 0 < gpus < settings.shards:
        raise RefusalError(
            f"{settings.shards} shards need a GPU each, and torch finds {gpus}; lower --num-shard"
        )
    return gpus


def _gpu_device(settings: Settings) -> "Device":
    gpus = _count_gpus(settings)
    try:
        from lorikeet_kernels.gpu.kernels.numerics import INTERPRETED
    except ModuleNotFoundError as error:
        raise RefusalError(
            "the GPU kernels need Triton, which comes with torch's CUDA build; "
            "install that, or use --device cpu"
        ) from error
    from lorikeet_kernels.gpu.device import Cuda, Interpreter

    if not gpus and not INTERPRETED:
        raise RefusalError(
            "without a GPU, the gpu kernels need TRITON_INTERPRET=1; set it, or use --kernels cpu"
        )
    if not gpus:
        return Interpreter()
    if INTERPRETED:
        raise RefusalError(
            "Triton's interpreter can't drive a GPU; unset TRITON_INTERPRET, or use --device cpu"
        )
    if torch.cuda.get_device_capability(settings.rank) < _OLDEST_GPU:
        name = torch.cuda.get_device_name(settings.rank)
        raise RefusalError(f"the {name} is older than Ampere, which the GPU kernels need; use --device cpu")
    return Cuda(settings.rank)


def _graph_sizes(settings: Settings) -> list[int]:
    """The CUDA graphs' batch sizes, up to the first that holds a full batch."""
    sizes = sorted(set(settings.graph_sizes))
    return sizes[: sum(size < settings.batch_size for size in sizes) + 1]
