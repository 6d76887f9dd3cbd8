"""The memory plan: how one shard divides its memory between weights, caches and adapter pool.

A start and `lorikeet inspect` both use it, so they agree.
"""

import torch

from lorikeet_proto.shard_pb2 import MemoryPlan, Settings
from lorikeet_server.checkpoint.precision import Precision
from lorikeet_server.startup.cache_sizes import CacheCosts
from lorikeet_server.startup.hardware import Hardware

ADAPTER_SHARE = 0.2  # of the memory that the weights and the largest step leave


def plan_memory(
    settings: Settings, hardware: Hardware, precision: Precision, free: int, left: int | None = None
) -> MemoryPlan:
    """Plan with the bytes that are `free` before the weights are loaded.

    `left` is what the weights and the largest step were measured to leave. Without it the weights' size is
    estimated, and a step's memory isn't counted.
    """
    costs, size = CacheCosts(settings, hardware, precision.partition), hardware.backend.block_size
    weights = precision.weight_bytes(hardware.dtype.itemsize)
    if settings.self_drafts:  # the copy shares the embedding
        itemsize, partition = hardware.dtype.itemsize, precision.partition
        shared = partition.spec.embedding.size * itemsize // partition.world_size
        weights += precision.for_drafts().weight_bytes(itemsize) - shared
    plan = MemoryPlan(
        free_bytes=free,
        weight_bytes=weights,
        token_bytes=(costs.block_bytes + costs.window_bytes) // size,
        window_token_bytes=costs.window_bytes // size,
        slot_bytes=costs.slot_bytes,
    )
    # If memory is short, these stay, so that `lorikeet inspect` can say what the longest request would need.
    longest = settings.cache_tokens or settings.total_tokens or precision.partition.spec.context_length
    _, plan.window_block_count, plan.slot_count = costs.least(-(-longest // size))
    plan.least_slot_count = plan.slot_count
    if weights > free:
        remedy = "leave out --draft self" if settings.self_drafts else _smaller_weights(hardware, precision)
        plan.shortfall = (
            f"the model's weights need {_size(weights)}, and {_size(free)} are free; "
            f"free some memory or {remedy}"
        )
        return plan

    left = max(0, free - weights if left is None else left)
    pool = asked_pool(settings, free)
    tokens = settings.cache_tokens or settings.total_tokens or 1
    if (needed := costs.size(costs.least(-(-tokens // size))) + (pool or 0)) > left:
        flag = (
            "--max-total-tokens"
            if settings.total_tokens and not settings.cache_tokens
            else "--max-batch-total-tokens"
        )
        state = ", the recurrent state" if costs.slot_bytes else ""
        plan.shortfall = (
            f"a KV cache of {tokens} tokens{state} and the adapter pool need {_size(needed)}, and the "
            f"weights leave {_size(left)}; free some memory, or lower {flag} or --adapter-memory"
        )
        return plan

    spare = left - (pool or 0)
    if settings.cache_tokens:
        pools = costs.for_blocks(-(-settings.cache_tokens // size), spare)
        spare -= costs.size(pools._replace(slots=costs.least(pools.blocks).slots))
    else:
        pools = costs.for_bytes(int(hardware.cache_share * spare))
    plan.block_count, plan.window_block_count, plan.slot_count = pools
    plan.adapter_memory = int(ADAPTER_SHARE * spare) if pool is None else pool
    return plan


def asked_pool(settings: Settings, free: int) -> int | None:
    """The adapter pool's size in bytes, if a flag gives it."""
    if settings.HasField("adapter_memory"):
        return settings.adapter_memory
    has_fraction = settings.HasField("adapter_memory_fraction")
    return int(settings.adapter_memory_fraction * free) if has_fraction else None


def _smaller_weights(hardware: Hardware, precision: Precision) -> str:
    if hardware.dtype == torch.float32 and not (precision.bits or precision.kept):
        return "use --dtype bfloat16"
    other = (
        "use more GPUs with --num-shard" if hardware.backend.device == "cuda" else "choose a smaller model"
    )
    return other if precision.bits == 4 or precision.kept else f"{other}, or fewer bits with --quantize"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
