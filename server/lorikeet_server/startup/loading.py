"""Start-up: load the weights, warm up, and share out the memory that is left."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lorikeet_kernels.interface import Backend, CacheShape, CompiledForward
from lorikeet_proto.shard_pb2 import InfoResponse, Settings
from lorikeet_server.checkpoint.precision import Precision, choose_precision
from lorikeet_server.checkpoint.reader import open_checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.forward import forward
from lorikeet_server.model.rotary import RopeOverride
from lorikeet_server.model.weights import load_weights
from lorikeet_server.runner.compiled_model import Readout
from lorikeet_server.runner.warm_up import warm_up
from lorikeet_server.startup.hardware import Hardware, choose_hardware
from lorikeet_server.startup.progress import progress

logger = logging.getLogger(__name__)

ADAPTER_SHARE = 0.2  # of the memory that the weights and the largest step leave


@dataclass(frozen=True)
class Model:
    folder: Path
    share: Partition
    backend: Backend[Any, Any]
    run: CompiledForward
    readout: Readout
    info: InfoResponse
    host_tier_bytes: int


def read_share(settings: Settings) -> Partition:
    folder = Path(settings.model_folder)
    override = RopeOverride(settings.rope_scaling, settings.rope_factor) if settings.rope_scaling else None
    return Partition(read_spec(folder, override), settings.rank, settings.shards, settings.added_tokens)


def load_model(settings: Settings) -> Model:
    folder, share = Path(settings.model_folder), read_share(settings)
    _require_context(settings, share.spec.context_length)
    hardware = choose_hardware(settings)
    spec, backend = share.spec, hardware.backend
    with open_checkpoint(folder, spec) as checkpoint:
        parameters = checkpoint.parameters // share.count
        precision = choose_precision(share, settings.quantize, checkpoint)
        needed = precision.weight_bytes(hardware.dtype.itemsize)
        _require_memory(
            "the model's weights need", needed, hardware.free_memory(), _less_weight(hardware, precision)
        )
        # Only now: a shard that had begun to load would leave the others less free memory to see.
        peers = TpGroup(share, backend.device, Path(settings.socket_path).parent) if share.count > 1 else None
        with progress("Loading the weights", parameters, shown=share.rank == 0) as advance:
            weights = load_weights(checkpoint, precision, backend, advance)

    shape = CacheShape(spec.layers, share.kv_heads, spec.head_size)
    step_tokens = _step_tokens(settings, hardware, share)

    def prepare(blocks: int) -> tuple[CompiledForward, Readout]:
        cache = backend.make_cache(shape, blocks)
        whole_pass, readout = (
            partial(forward, spec, weights, cache),
            Readout(spec, weights, cache, backend, peers),
        )
        run = peers.whole(backend.compile(whole_pass, peers.sum)) if peers else backend.compile(whole_pass)
        if hardware.measure:
            warm_up(run, backend, share, settings.batch_size, step_tokens, readout)
        return run, readout

    try:
        working = 0
        if hardware.measure:
            logger.info("Warming up; the first start also compiles the kernels")
            working = hardware.measure(partial(prepare, 1))
        blocks, adapter_memory = _share_memory(settings, hardware, backend.block_bytes(shape), working)
        run, readout = prepare(blocks)
    except torch.OutOfMemoryError as error:
        raise RefusalError(
            "the largest step doesn't fit in the GPU's memory; "
            "lower --max-batch-prefill-tokens, --max-batch-size or --cuda-memory-fraction"
        ) from error
    dtype = str(hardware.dtype).removeprefix("torch.")
    info = InfoResponse(
        model_type=spec.model_type,
        dtype=dtype,
        quantize=precision.describe(dtype),
        device=backend.device,
        kernels=backend.description + (f" on each of {share.count} shards" if peers else ""),
        vocab_size=spec.vocab_size,
        end_ids=sorted(spec.end_ids),
        context_length=spec.context_length,
        block_size=backend.block_size,
        block_count=blocks,
        adapter_memory=adapter_memory,
        step_tokens=step_tokens,
        draft_rows=hardware.draft_rows,
        keys_per_token=_keys_per_token(hardware, share),
        attention_span=min(
            max(each.window or spec.context_length for each in spec.attentions), spec.context_length
        ),
        rotary_switch=max((each.switch for each in spec.rotaries), default=0),
        recomputes_at_switch=any(each.kind == "longrope" for each in spec.rotaries),
        head_cost=spec.vocab_size * spec.hidden_size / (spec.layers * spec.block_parameters),
    )
    return Model(folder, share, backend, run, readout, info, hardware.host_tier_bytes)


def _step_tokens(settings: Settings, hardware: Hardware, share: Partition) -> int:
    operations = 2 * share.spec.layers * share.spec.block_parameters / share.count  # for one token
    fewest, most = hardware.step_tokens
    return min(max(int(hardware.step_operations / operations), fewest), most, settings.prefill_tokens or most)


def _keys_per_token(hardware: Hardware, share: Partition) -> int:
    spec = share.spec
    # A small model's step is bounded by its rows, and leaves most of its operations to attention.
    allowed = hardware.step_operations / hardware.step_tokens[1] * share.count / spec.layers
    # A key takes two multiply-adds for each query dimension, at about half the products' speed.
    keys = max(2 * spec.block_parameters, allowed) / (8 * spec.heads * spec.head_size)
    return min(max(1, int(keys)), 2**31)


def _share_memory(settings: Settings, hardware: Hardware, block_bytes: int, working: int) -> tuple[int, int]:
    """The KV cache's blocks and the adapter pool's bytes."""
    free, block_size = max(0, hardware.free_memory() - working), hardware.backend.block_size
    asked_blocks = -(-settings.cache_tokens // block_size)
    remedy = "lower --max-batch-total-tokens or --adapter-memory"
    needed = max(1, asked_blocks) * block_bytes + settings.adapter_memory
    _require_memory("the KV cache and the adapter pool need", needed, free, remedy)
    free -= asked_blocks * block_bytes + settings.adapter_memory
    fitting = min(max(1, int(hardware.cache_share * free / block_bytes)), 2**31 // block_size - 1)
    pool = settings.adapter_memory if settings.HasField("adapter_memory") else int(ADAPTER_SHARE * free)
    return asked_blocks or fitting, pool


def _less_weight(hardware: Hardware, precision: Precision) -> str:
    if hardware.dtype == torch.float32 and not precision.bits:
        return "use --dtype bfloat16"
    other = (
        "use more GPUs with --num-shard" if hardware.backend.device == "cuda" else "choose a smaller model"
    )
    return other if precision.bits == 4 else f"{other}, or fewer bits with --quantize"


def _require_context(settings: Settings, context: int) -> None:
    """The launcher would refuse these too, but it learns the context only once the weights are loaded."""
    for flag, asked, most in (
        ("--max-total-tokens", settings.total_tokens, context),
        ("--max-input-tokens", settings.input_tokens, context - 1),
    ):
        if asked > most:
            raise RefusalError(f"the model takes {context} tokens; lower {flag} from {asked} to {most}")


def _require_memory(subject: str, needed: int, free: int, remedy: str) -> None:
    if needed > free:
        raise RefusalError(
            f"{subject} {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free; "
            f"free some memory or {remedy}"
        )
