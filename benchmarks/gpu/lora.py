"""Times shrink and expand, beside the two ways to do the same in plain torch."""

import itertools
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.checkpoints import LORA_RANK
from benchmarks.gpu.sizes import Sizes, projections
from benchmarks.models import RANDOM_MODELS
from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.batch import GraphBucket, HostBatch
from lorikeet_kernels.gpu.device import Cuda, Device, Interpreter
from lorikeet_kernels.gpu.kernels.lora import LoraKernels
from lorikeet_kernels.gpu.kernels.tiles import Tiles, tiles_for
from lorikeet_kernels.gpu.persistent import BlockTables
from lorikeet_kernels.interface import Chunk, LowRank, Update

DTYPE = torch.bfloat16
SCALE = 2.0
METHODS = ("Lorikeet", "Loop", "Gathered bmm")
# Of a row's length. Rounding the sum in each of 32 layers moves it by 0.7%, and one wrong layer by 18%.
TOLERANCE = 0.03


@dataclass(frozen=True)
class Timing:
    batch: str
    projection: str
    microseconds: list[float]  # for one layer, by each of METHODS
    errors: list[float]  # by each of METHODS: the worst row's distance from the result in float32

    @property
    def agrees(self) -> bool:
        return all(error <= TOLERANCE for error in self.errors)  # NaN doesn't


class Weights:
    """One projection of every layer, for every adapter: stacked for torch, and packed for the kernels."""

    def __init__(
        self, device: Device, layers: int, adapters: int, in_features: int, out_features: list[int]
    ) -> None:
        self.out_features = out_features
        self.a = _random(device, layers, adapters, LORA_RANK, in_features) * in_features**-0.5
        self.b = _random(device, layers, adapters, sum(out_features), LORA_RANK) * LORA_RANK**-0.5
        backend = GpuBackend(DTYPE, device)
        self.packed = [
            backend.upload_adapter(backend.pack_adapter(self._updates(index))) for index in range(adapters)
        ]

    def _updates(self, adapter: int) -> dict[int, Update]:
        pairs = zip(self.a[:, adapter], self.b[:, adapter], strict=True)
        terms = [LowRank(a, dict(enumerate(torch.split(b, self.out_features))), SCALE) for a, b in pairs]
        return {layer: Update((term,)) for layer, term in enumerate(terms)}


class LoraTrial:
    """Each method adds every layer's update to y, so that the weights stream from memory as in a step.

    Graphs hold addresses and not tensors, so all that they read is kept here.
    """

    def __init__(self, device: Device, weights: Weights, sequences: int, tokens: int, adapters: int) -> None:
        self._device, self._weights, self._adapters = device, weights, adapters
        owners = [index * adapters // sequences for index in range(sequences)]
        self._owners = torch.tensor(owners, device=device.torch_device)
        self._x = _random(device, sequences, tokens, weights.a.shape[-1])
        self._y = self._x.new_zeros(sequences, tokens, sum(weights.out_features))
        chunks = [Chunk([0] * tokens, 0, [], weights.packed[owner], 0) for owner in owners]
        batch = HostBatch(chunks, BlockTables(device, 0))
        # The launches have the sizes of a step's graph, whatever its adapters.
        bucket = GraphBucket(sequences * tokens, sequences, adapters=True, decode=tokens == 1)
        flat = torch.empty(batch.length(bucket), dtype=torch.int64, device=device.torch_device)
        batch.send(device, flat, bucket)
        self._segments = batch.views(flat, bucket).segments
        self._exact = torch.zeros_like(self._y, dtype=torch.float32)
        self._loop(self._x.float(), self._exact)

    def capture(self, tiles: Tiles) -> Callable[[], None]:
        return self._device.capture(partial(self._segmented, tiles, self._x, self._y))

    def capture_rivals(self) -> list[Callable[[], None]]:
        return [
            self._device.capture(partial(each, self._x, self._y)) for each in (self._loop, self._gathered)
        ]

    def error(self, replay: Callable[[], None]) -> float:
        """Of the very graph that is timed: the worst row's distance from the result in float32."""
        self._y.zero_()
        replay()
        return float(((self._y - self._exact).norm(dim=2) / self._exact.norm(dim=2)).max())

    def _segmented(self, tiles: Tiles, x: Tensor, y: Tensor) -> None:
        kernels = LoraKernels(tiles)
        for layer in range(len(self._weights.a)):
            kernels.add_updates(
                y.flatten(0, 1), x.flatten(0, 1), self._weights.out_features, self._segments, layer
            )

    def _loop(self, x: Tensor, y: Tensor) -> None:
        """Two products for each adapter, whose rows lie together."""
        x, y = (each.view(self._adapters, -1, each.shape[2]) for each in (x, y))
        for a, b in zip(self._weights.a, self._weights.b, strict=True):
            for index in range(self._adapters):
                y[index].addmm_(x[index] @ a[index].to(x.dtype).T, b[index].to(x.dtype).T, alpha=SCALE)

    def _gathered(self, x: Tensor, y: Tensor) -> None:
        """A copy of A and B for each sequence, which is cheaper than the usual one for each token."""
        for a, b in zip(self._weights.a, self._weights.b, strict=True):
            shrunk = torch.bmm(x, a.index_select(0, self._owners).mT)
            y.baddbmm_(shrunk, b.index_select(0, self._owners).mT, alpha=SCALE)


def time_lora(sizes: Sizes) -> list[Timing]:
    torch.manual_seed(0)
    device: Device = Interpreter() if sizes.toy else Cuda(0)
    config, count = RANDOM_MODELS[sizes.workload.model], sizes.workload.concurrency
    layers, tokens = config["num_hidden_layers"], sizes.workload.prompt_tokens
    batches = {
        f"decode, {count} rows, {count} adapters": (count, 1, count),
        f"decode, {count} rows, 1 adapter": (count, 1, 1),
        f"prefill, {count} x {tokens} rows, {count} adapters": (count, tokens, count),
    }
    weights = {name: Weights(device, layers, count, *shape) for name, shape in projections(config).items()}
    trials = {
        (batch, name): LoraTrial(device, weights[name], *batches[batch])
        for batch in batches
        for name in weights
    }
    clock, timings = host_seconds if sizes.toy else device_seconds, []
    for (batch, name), trial in trials.items():
        replays = [trial.capture(tiles_for(device.name, DTYPE)), *trial.capture_rivals()]
        errors = list(map(trial.error, replays))
        times = [1e6 * statistics.median(clock(replay, sizes.replays)) / layers for replay in replays]
        timings.append(Timing(batch, name, times, errors))
        print(timings[-1])  # for the log, should a later one crash
    return timings


def _random(device: Device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=device.torch_device)


def device_seconds(replay: Callable[[], None], count: int) -> list[float]:
    """Nothing waits between the replays, so the host stays ahead of the GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]  # type: ignore[no-untyped-call]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]


def host_seconds(replay: Callable[[], None], count: int) -> list[float]:
    return timeit.repeat(replay, number=1, repeat=count)
