"""Divides a machine's memory between several models, before any of them loads.

A lone model sizes its pools from all the free memory. Pools take memory only as they fill, so a second model
would be promised the same bytes. Here the router sizes the pools instead, and the shards take them as given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lorikeet_proto.shard_pb2 import Inspection
from lorikeet_router.config import RuntimeConfig
from lorikeet_router.errors import LaunchError, NoRoomError
from lorikeet_router.startup.model import LocalModel
from lorikeet_router.utils.sizes import format_size

# Of a model's part of the spare memory. The rest is for steps, the processes, and adapters being read.
_CACHE_SHARE, _ADAPTER_SHARE = 0.4, 0.2
_PARTS_WITH_LAUNCHES = 4  # a model takes at most one, so that later launches find room


def share_memory(
    inspected: Sequence[tuple[LocalModel, Inspection]], promised: Mapping[str, int], more_may_come: bool
) -> list[LocalModel]:
    """Give each model's KV cache and adapter pool a size, or raise NoRoomError.

    `promised` has, for each kind of device, the bytes that running models may still take.
    """
    planned = []
    for model, found in inspected:
        if found.memory.shortfall:
            raise NoRoomError(f"{model.config.listed_names[0]} doesn't fit: {found.memory.shortfall}")
    for model, found in inspected:
        device = found.model.device
        peers = [(one.config, theirs) for one, theirs in inspected if theirs.model.device == device]
        free = min(theirs.memory.free_bytes * _copies(config, theirs) for config, theirs in peers)
        taken = promised.get(device, 0)
        needed = sum(_least_bytes(config, theirs) * _copies(config, theirs) for config, theirs in peers)
        if (spare := free - taken - needed) < 0:
            names = " and ".join(config.listed_names[0] for config, _ in peers)
            others = f", of which running models are promised {format_size(taken)}" if taken else ""
            raise NoRoomError(
                f"there is no room for {names}: the weights and the smallest pools take "
                f"{format_size(needed)}, and {format_size(free)} are free{others}; run fewer models, "
                "use --quantize, or lower --max-batch-total-tokens and --adapter-memory"
            )
        equal = spare // len(peers) // _copies(model.config, found)
        part = equal * len(peers) // max(len(peers), _PARTS_WITH_LAUNCHES) if more_may_come else equal
        planned.append(_with_pools(model, found, part, equal))
    return planned


def require_distinct_names(configs: Sequence[RuntimeConfig]) -> None:
    known: set[str] = set()
    for config in configs:
        for name in sorted(known.intersection(config.listed_names)):
            raise LaunchError(f"two models are called {name}; give the later one a served-model-name")
        known.update(config.listed_names, [config.model.model_id])


def _copies(config: RuntimeConfig, found: Inspection) -> int:
    """How many shards draw on the same memory. Each GPU has its own."""
    return config.hardware.num_shard if found.model.device == "cpu" else 1


def _least_tokens(config: RuntimeConfig) -> int:
    limits = config.limits
    return limits.max_batch_total_tokens or limits.max_total_tokens or limits.max_input_tokens + 2


def _asked_pool(config: RuntimeConfig, found: Inspection) -> int | None:
    is_asked = (config.adapters.adapter_memory, config.adapters.adapter_memory_fraction) != (None, None)
    return found.memory.adapter_memory if is_asked else None


def _least_bytes(config: RuntimeConfig, found: Inspection) -> int:
    """What one shard needs for the weights, and for the pools that flags ask for."""
    plan = found.memory
    cache = _least_tokens(config) * plan.token_bytes + plan.least_slot_count * plan.slot_bytes
    return plan.weight_bytes + cache + (_asked_pool(config, found) or 0)


def _with_pools(model: LocalModel, found: Inspection, part: int, most: int) -> LocalModel:
    """Size the pools from `part` bytes. To hold one whole context, the cache may draw on `most` instead."""
    config, token_bytes = model.config, found.memory.token_bytes
    context = config.limits.max_total_tokens or found.model.context_length
    slots, slot_bytes = found.memory.slot_count, found.memory.slot_bytes
    if slots:  # As for a lone model, they take at most half of the caches' memory.
        slots = max(found.memory.least_slot_count, min(slots, int(_CACHE_SHARE * part / 2 / slot_bytes)))
    usual, largest = (int((_CACHE_SHARE * size - slots * slot_bytes) / token_bytes) for size in (part, most))
    usable = min(context * config.limits.max_batch_size, 2**30)
    tokens = config.limits.max_batch_total_tokens or max(
        _least_tokens(config), min(usual, usable), min(largest, context)
    )
    pool = _asked_pool(config, found)
    adapters = replace(config.adapters, adapter_memory=int(_ADAPTER_SHARE * part) if pool is None else pool)
    config = replace(config, limits=replace(config.limits, max_batch_total_tokens=tokens), adapters=adapters)
    return replace(
        model, config=config, cache_bytes=tokens * token_bytes + slots * slot_bytes, slot_count=slots
    )
