"""Loads a shard's model: plan the memory, read the weights, warm up, allocate the KV cache, and test."""

import logging
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lorikeet_proto.shard_pb2 import InfoResponse, MemoryPlan, SelfTestReport, Settings
from lorikeet_server.checkpoint.precision import Precision, choose_precision
from lorikeet_server.checkpoint.reader import Checkpoint, open_checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.rotary import RopeOverride
from lorikeet_server.model.weights import Weights, load_weights
from lorikeet_server.runner.compiled_model import CompiledModel, LoadedModel
from lorikeet_server.runner.self_test.checks import SelfTest
from lorikeet_server.runner.self_test.weight_sample import WeightSample
from lorikeet_server.runner.warm_up import warm_up
from lorikeet_server.startup.calibration import measure_importance
from lorikeet_server.startup.hardware import Hardware, choose_hardware, shard_threads
from lorikeet_server.startup.memory import plan_memory
from lorikeet_server.startup.progress import progress

logger = logging.getLogger(__name__)


def read_partition(settings: Settings) -> Partition:
    override = RopeOverride(settings.rope_scaling, settings.rope_factor) if settings.rope_scaling else None
    spec = read_spec(Path(settings.model_folder), override)
    return Partition(spec, settings.rank, settings.shards, settings.added_tokens, settings.int8_cache)


def load_model(settings: Settings) -> LoadedModel:
    folder, partition = Path(settings.model_folder), read_partition(settings)
    _require_context(settings, partition.spec.context_length)
    hardware = choose_hardware(settings)
    backend, ranks = hardware.backend, partition.world_size
    is_tested = settings.self_test and settings.kernels != "reference"
    sample, draft_sample = WeightSample(partition), WeightSample(partition)
    with open_checkpoint(folder, partition.spec) as checkpoint:
        precision = replace(choose_precision(partition, settings.quantize, checkpoint), dtype=hardware.dtype)
        plan_with = partial(plan_memory, settings, hardware, precision, hardware.free_memory())
        _require_fit(plan_with())
        # Ranks meet only now: one that had begun to load would leave the others less free memory to see.
        group = TpGroup(partition, backend.device, Path(settings.socket_path).parent) if ranks > 1 else None
        load = partial(_load_weights, settings, hardware, checkpoint, group)
        weights = load("the weights", precision, before_packing=sample.keep if is_tested else lambda *_: None)
        draft_weights = None
        if settings.self_drafts:
            draft_weights = load(
                "the 4-bit copy for drafts",
                precision.for_drafts(),
                before_packing=draft_sample.keep if is_tested else lambda *_: None,
                tables_from=weights,
            )

    def compile_with(pools: MemoryPlan) -> CompiledModel:
        step_tokens = _step_tokens(settings, hardware, partition)
        compiled = CompiledModel(
            partition,
            weights,
            backend,
            pools.block_count,
            group,
            step_tokens,
            max(1, pools.slot_count),
            pools.window_block_count,
            draft_weights,
        )
        if hardware.measure:
            warm_up(compiled, backend, partition, settings.batch_size, step_tokens)
        return compiled

    try:
        step_bytes = 0
        if hardware.measure:
            logger.info("Warming up; the first start also compiles the kernels")
            step_bytes = hardware.measure(partial(compile_with, MemoryPlan(block_count=1)))
        _require_fit(plan := plan_with(hardware.free_memory() - step_bytes))
        compiled = compile_with(plan)
    except torch.OutOfMemoryError as error:
        raise RefusalError(
            "the largest step doesn't fit in the GPU's memory; "
            "lower --max-batch-prefill-tokens, --max-batch-size or --cuda-memory-fraction"
        ) from error
    info = model_info(settings, hardware, precision, plan)
    if is_tested:
        began, test = time.perf_counter(), SelfTest(partition, backend, hardware.dtype, compiled)
        test.check_model(weights, sample, group, max(hardware.graph_sizes, default=0))
        if draft_weights:
            test.check_draft_copy(draft_weights, draft_sample)
        errors, seconds = test.errors, time.perf_counter() - began
        info.self_test.CopyFrom(
            SelfTestReport(checks=len(errors), largest_error=max(errors), seconds=seconds)
        )
    return LoadedModel(folder, partition, backend, compiled, info, hardware.host_tier_bytes)


def _load_weights(
    settings: Settings,
    hardware: Hardware,
    checkpoint: Checkpoint,
    group: TpGroup | None,
    what: str,
    precision: Precision,
    **options: Any,
) -> Weights:
    if precision.needs_importance:
        logger.info("Measuring the activations, to round to 4 bits")
        precision = replace(precision, importance=measure_importance(checkpoint, precision, hardware, group))
    with progress(f"Loading {what}", checkpoint.parameters // settings.shards, settings.rank == 0) as advance:
        threads = shard_threads(settings)
        return load_weights(checkpoint, precision, hardware.backend, advance, threads=threads, **options)


def model_info(
    settings: Settings, hardware: Hardware, precision: Precision, plan: MemoryPlan
) -> InfoResponse:
    """What the router needs to know of the model, its pools and the cost of its steps."""
    partition, backend = precision.partition, hardware.backend
    spec, ranks, dtype = partition.spec, partition.world_size, str(hardware.dtype).removeprefix("torch.")
    widest_window = max(each.window or spec.context_length for each in spec.attentions)
    return InfoResponse(
        model_type=spec.model_type,
        dtype=dtype,
        quantize=precision.describe(dtype),
        kv_cache_dtype="int8" if partition.int8_cache else dtype,
        adapter_dtype="int8" if backend.int8_adapters else dtype,
        device=backend.device,
        kernels=backend.description + (f" on each of {ranks} shards" if ranks > 1 else ""),
        vocab_size=spec.vocab_size,
        eos_token_ids=sorted(spec.eos_token_ids),
        context_length=spec.context_length,
        block_size=backend.block_size,
        block_count=plan.block_count,
        window=max(spec.windowed_layers.values(), default=0),
        window_block_count=plan.window_block_count,
        slot_count=plan.slot_count,
        slot_bytes=plan.slot_bytes,
        self_drafts=settings.self_drafts,
        adapter_memory=plan.adapter_memory,
        step_tokens=_step_tokens(settings, hardware, partition),
        step_costs=precision.bytes_read(hardware.draft_rows, hardware.dtype.itemsize),
        keys_per_token=_keys_per_token(hardware, partition),
        attention_span=min(widest_window, spec.context_length),
        rotary_switch=max((each.switch for each in spec.rotaries), default=0),
        recomputes_at_switch=any(each.kind == "longrope" for each in spec.rotaries),
        head_cost=spec.head.size / spec.active_parameters,
    )


def _step_tokens(settings: Settings, hardware: Hardware, partition: Partition) -> int:
    """How many prompt tokens a step may prefill."""
    operations = 2 * partition.spec.active_parameters / partition.world_size  # for one token
    fewest, most = hardware.step_tokens
    return min(max(int(hardware.step_operations / operations), fewest), most, settings.prefill_tokens or most)


def _keys_per_token(hardware: Hardware, partition: Partition) -> int:
    """How many keys a token must attend to for that to double its cost."""
    spec = partition.spec
    # A small model's step is bounded by its rows, and leaves most of its operations to attention.
    allowed = hardware.step_operations / hardware.step_tokens[1] * partition.world_size
    # A key takes two multiply-adds for each query dimension, at about half the matmuls' speed.
    per_key = 8 * sum(each.heads * each.head_size for each in spec.attentions)
    return min(max(1, int(max(2 * spec.active_parameters, allowed) / per_key)), 2**31)


def _require_context(settings: Settings, context: int) -> None:
    """The launcher would refuse these too, but it learns the context only once the weights are loaded."""
    for flag, asked, most in (
        ("--max-total-tokens", settings.total_tokens, context),
        ("--max-input-tokens", settings.input_tokens, context - 1),
    ):
        if asked > most:
            raise RefusalError(f"the model takes {context} tokens; lower {flag} from {asked} to {most}")


def _require_fit(plan: MemoryPlan) -> None:
    if plan.shortfall:
        raise RefusalError(plan.shortfall)
