"""`make gpu-tune`: finds each kernel's fastest tile on this GPU, and writes them to the back end's table.

The kernels take turns, each with the others' best tiles so far, at Phi-3-mini's shapes. A candidate's
own graph is compared with float32 before it is timed, so a miscompiled one can't win.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
import triton
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.lora import DTYPE, TOLERANCE, LoraTrial, Weights, device_seconds, host_seconds
from benchmarks.gpu.sizes import Sizes, projections
from benchmarks.models import RANDOM_MODELS, Config
from lorikeet_kernels.gpu.batch import QUERY_TILE_TOKENS
from lorikeet_kernels.gpu.device import Cuda, Device, Interpreter
from lorikeet_kernels.gpu.kernels.attention import Context, attend_decode, attend_prefill
from lorikeet_kernels.gpu.kernels.tiles import CANDIDATES, DEFAULT_TILES, Tiles, table_path, write_table
from lorikeet_kernels.gpu.segments import DECODE_ROWS
from lorikeet_kernels.kv_cache import BLOCK_SIZE

Replay = Callable[[], None]
_LEAST_GAIN = 0.02  # a smaller one may be noise


class Trial(Protocol):
    def capture(self, tiles: Tiles) -> Replay: ...

    def error(self, replay: Replay) -> float: ...


class AttentionTrial:
    """Attention for the last `tokens` of each of some sequences of `length` tokens."""

    def __init__(self, device: Device, config: Config, sequences: int, tokens: int, length: int) -> None:
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        size, place = config["hidden_size"] // heads, device.torch_device
        self._device, self._decode = device, tokens == 1
        q = torch.randn(sequences, tokens, heads, size, dtype=DTYPE, device=place)
        keys, values = torch.randn(2, sequences, length, kv_heads, size, dtype=DTYPE, device=place)
        visible = torch.ones(tokens, length, dtype=torch.bool, device=place).tril(length - tokens)
        by_head = [each.float().transpose(1, 2) for each in (q, keys, values)]
        exact = scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], visible, enable_gqa=True)
        self._exact, self._q = exact.transpose(1, 2).flatten(0, 1), q.flatten(0, 1)
        self._out = torch.empty_like(self._q)
        blocks = torch.arange(sequences * length // BLOCK_SIZE, device=place)
        self._context = Context(keys.flatten(0, 1), values.flatten(0, 1), blocks, size**-0.5, None, None)
        tiles = [
            (index * tokens + at, min(QUERY_TILE_TOKENS, tokens - at), length - tokens + at, first_block)
            for index, first_block in enumerate(range(0, len(blocks), length // BLOCK_SIZE))
            for at in range(0, tokens, QUERY_TILE_TOKENS)
        ]
        self._tables = torch.tensor(tiles, device=place), torch.tensor([len(tiles)], device=place)

    def capture(self, tiles: Tiles) -> Replay:
        attend, tile = (
            (attend_decode, tiles.attend_decode) if self._decode else (attend_prefill, tiles.attend_prefill)
        )
        return self._device.capture(partial(attend, self._q, self._context, *self._tables, self._out, tile))

    def error(self, replay: Replay) -> float:
        self._out.zero_()
        replay()
        return float(((self._out - self._exact).norm(dim=2) / self._exact.norm(dim=2)).max())


def tune(sizes: Sizes, began: float) -> None:
    torch.manual_seed(0)
    device: Device = Interpreter() if sizes.toy else Cuda(0)
    clock, path = host_seconds if sizes.toy else device_seconds, table_path(device.name)

    def seconds(replay: Replay) -> float:
        return statistics.median(clock(replay, sizes.replays))

    trials, tiles = _trials(device, sizes), DEFAULT_TILES
    microseconds: dict[str, dict[str, float | None]] = {}
    notes = {"device": device.name, "triton": triton.__version__, "microseconds": microseconds}
    for number, (kernel, candidates) in enumerate(CANDIDATES.items(), start=1):
        deadline = began + sizes.seconds * number / len(CANDIDATES)
        options = [replace(tiles, **{kernel: each}) for each in candidates[: 1 if sizes.toy else None]]
        tiles, default, best = fastest(kernel, [tiles, *options], trials[kernel], seconds, deadline)
        microseconds[kernel] = {"default": 1e6 * default if default < math.inf else None, "best": 1e6 * best}
        write_table(path, tiles, notes)
    print(f"The table is {path}. A server on this kind of GPU reads it at its next start.")


def fastest(
    kernel: str,
    options: Sequence[Tiles],
    trials: Sequence[Trial],
    seconds: Callable[[Replay], float],
    deadline: float,
) -> tuple[Tiles, float, float]:
    """The fastest correct option, the first option's seconds, and the winner's. The first wins a near tie."""
    times: list[float] = []
    for tiles in options:
        if times and time.monotonic() > deadline:
            print(f"{kernel}: no time is left for {len(options) - len(times)} candidates")
            break
        try:
            replays = [trial.capture(tiles) for trial in trials]
            errors = [trial.error(replay) for trial, replay in zip(trials, replays, strict=True)]
            fault = None if all(error <= TOLERANCE for error in errors) else f"WRONG, with errors {errors}"
        except triton.OutOfResources as error:
            fault = str(error)
        times.append(math.inf if fault else sum(map(seconds, replays)))
        print(f"{kernel} {getattr(tiles, kernel)}: {fault or f'{1e6 * times[-1]:.1f} us'}", flush=True)
    if min(times) == math.inf:
        raise SystemExit(f"No tile gives the right result for {kernel}; run 'make gpu-check'.")
    winner = 0 if min(times) > times[0] * (1 - _LEAST_GAIN) else times.index(min(times))
    return options[winner], times[0], times[winner]


def _trials(device: Device, sizes: Sizes) -> dict[str, Sequence[Trial]]:
    config, count = RANDOM_MODELS[sizes.workload.model], sizes.workload.concurrency
    shapes = list(projections(config).values())[: 1 if sizes.toy else None]
    weights = [
        Weights(device, 1 if sizes.toy else config["num_hidden_layers"], count, *each) for each in shapes
    ]
    prompt, length = max(sizes.workload.prompt_tokens, DECODE_ROWS + 1), 32 if sizes.toy else 1024
    decode = [LoraTrial(device, each, count, 1, count) for each in weights]
    prefill = [LoraTrial(device, each, count, prompt, count) for each in weights]
    return {
        **dict.fromkeys(("shrink_decode", "expand_decode"), decode),
        **dict.fromkeys(("shrink_prefill", "expand_prefill"), prefill),
        "attend_decode": [AttentionTrial(device, config, count, 1, length)],
        "attend_prefill": [AttentionTrial(device, config, 2, length, length)],
    }
