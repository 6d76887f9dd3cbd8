"""Times the products with quantised weights, beside cuBLAS with the model's own."""

import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.gpu.lora import DTYPE, Timing, device_seconds, host_seconds
from benchmarks.gpu.sizes import Sizes, projections
from benchmarks.models import RANDOM_MODELS
from lorikeet_kernels.gpu.device import Cuda, Device, Interpreter
from lorikeet_kernels.gpu.kernels.quantized import PackedCodes, product
from lorikeet_kernels.quantized import Bits, quantize_parts

METHODS = ("cuBLAS", "int8", "int4")

_BITS: tuple[Bits | None, ...] = (None, 8, 4)


class Trial:
    """Multiplies by a copy of the weight for each block, so that they stream from memory as in a step."""

    def __init__(self, device: Device, copies: list[Tensor | PackedCodes], x: Tensor, exact: Tensor) -> None:
        self._copies, self._x, self._exact = copies, x, exact
        self._y = x.new_zeros(exact.shape)
        self.replay = device.capture(self._multiply)

    def error(self) -> float:
        """Of the very graph that is timed: the worst row's distance from the result in float32."""
        self._y.zero_()
        self.replay()
        return float(((self._y - self._exact).norm(dim=1) / self._exact.norm(dim=1)).max())

    def _multiply(self) -> None:
        for weight in self._copies:
            y = linear(self._x, weight) if isinstance(weight, Tensor) else product(self._x, weight)
        self._y.copy_(y)


def time_quantized(sizes: Sizes) -> list[Timing]:
    torch.manual_seed(0)
    device: Device = Interpreter() if sizes.toy else Cuda(0)
    config, workload = RANDOM_MODELS[sizes.workload.model], sizes.workload
    blocks = config["num_hidden_layers"]
    trials: dict[tuple[int, str], list[Trial]] = {}
    for name, (in_features, out_features) in list(projections(config).items())[: 1 if sizes.toy else None]:
        weight = torch.randn(sum(out_features), in_features, dtype=DTYPE, device=device.torch_device)
        for bits in _BITS:
            held, exact = _held(weight, bits)
            copies = [copy.deepcopy(held) for _ in range(blocks)]
            for rows in (1, workload.concurrency, workload.concurrency * workload.prompt_tokens):
                x = torch.randn(rows, in_features, dtype=DTYPE, device=device.torch_device)
                trials.setdefault((rows, name), []).append(Trial(device, copies, x, exact(x.float())))
    clock, timings = host_seconds if sizes.toy else device_seconds, []
    for (rows, name), methods in sorted(trials.items()):
        errors = [trial.error() for trial in methods]
        times = [1e6 * statistics.median(clock(trial.replay, sizes.replays)) / blocks for trial in methods]
        timings.append(Timing(str(rows), name, times, errors))
        print(timings[-1])  # for the log, should a later one crash
    return timings


def _held(weight: Tensor, bits: Bits | None) -> tuple[Tensor | PackedCodes, Callable[[Tensor], Tensor]]:
    """As the back end holds it, and the product with those same values in float32."""
    if bits is None:
        return weight, partial(linear, weight=weight.float())
    (part,) = quantize_parts([weight], bits)
    return PackedCodes.pack([part], DTYPE, weight.device), lambda x: linear(part.arrange(x), part.floats())
