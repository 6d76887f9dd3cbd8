"""Finds the layout of a checkpoint's experts, and reads those that are fused: stacked in one tensor.

Separate experts are ordinary modules, quantised or not, and need no reader of their own.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lorikeet_kernels.mxfp4 import BLOCK, Mxfp4
from lorikeet_server.checkpoint.quantization.config import QuantizationConfig
from lorikeet_server.checkpoint.quantization.formats import FP8
from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule
from lorikeet_server.checkpoint.weight_files import ALL, WeightsFile
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import ExpertsModule, Module
from lorikeet_server.model.spec import LinearSpec
from lorikeet_server.model.weight_names import EXPERTS, FUSED_EXPERTS, SEPARATE_EXPERTS

Files = Mapping[str, WeightsFile]


class Mxfp4Plan(NamedTuple):
    """Stands for a RepackPlan where the codes are MXFP4, which the back ends take as it is stored."""

    in_features: int

    @property
    def bytes_per_output(self) -> float:
        return self.in_features * (0.5 + 1 / BLOCK)


class FusedExperts:
    """A parameter of [experts, out_features, in_features], or with the last two exchanged, and its bias."""

    def __init__(self, files: Files, name: str, module: Module, transposed: bool = False) -> None:
        self.quantized: set[str] = set()  # the tensors that hold its codes and scales
        self._files, self._name, self._module, self._transposed = files, name, module, transposed

    def read(self, linear: LinearSpec, kind: str, outputs: slice, inputs: slice) -> Tensor:
        """A window of each expert's "weight" or "bias", one expert after another."""
        if kind == "bias":
            return self._select(linear, outputs, self._tensor("_bias"))
        return self._select(linear, outputs, self._weight()[..., inputs])

    def _weight(self) -> Tensor:
        return self._tensor().mT if self._transposed else self._tensor()

    def _tensor(self, suffix: str = "") -> Tensor:
        return self._files[self._name + suffix].read(self._name + suffix, ALL, ALL)

    def _select(self, linear: LinearSpec, outputs: slice, stack: Tensor) -> Tensor:
        return self._module.select_stacked(linear, outputs, stack).flatten(0, 1).contiguous()


class Fp8Experts(FusedExperts):
    """Each expert has a grid of scales in `_scale_inv`, which is transposed if the weights are."""

    def __init__(
        self, files: Files, name: str, module: Module, transposed: bool, config: QuantizationConfig
    ) -> None:
        super().__init__(files, name, module, transposed)
        (path, _, key), experts = name.rpartition("."), module.linears[0].experts
        rows, columns = module.features[:: -1 if transposed else 1]
        stored = StoredModule(files, config, path, rows, columns, self.quantized)
        stored.check(key, FP8, (experts, rows, columns))
        grid = stored.check(f"{key}_scale_inv", FLOATS)[1:]
        self._tile = stored.tile(f"{key}_scale_inv", grid)
        stored.check(f"{key}_scale_inv", FLOATS, (experts, *grid))

    def _weight(self) -> Tensor:
        weights = self._tensor().float()
        rows, columns = (
            torch.arange(n) // side for n, side in zip(weights.shape[1:], self._tile, strict=True)
        )
        for weight, scales in zip(weights, self._tensor("_scale_inv"), strict=True):
            weight.mul_(scales[rows][:, columns])
        return weights.mT if self._transposed else weights


class Mxfp4Experts(FusedExperts):
    """`_blocks` and `_scales` have the outputs first, even where the floats would be transposed."""

    def __init__(self, files: Files, name: str, module: Module, config: QuantizationConfig) -> None:
        super().__init__(files, name, module)
        (path, _, key), (outputs, inputs) = name.rpartition("."), module.features
        stored = StoredModule(files, config, path, outputs, inputs, self.quantized)
        grid = module.linears[0].experts, outputs, inputs // BLOCK
        stored.check(f"{key}_blocks", (torch.uint8,), (*grid, BLOCK // 2))
        stored.check(f"{key}_scales", (torch.uint8,), grid)

    def codes(self, linear: LinearSpec, outputs: slice, inputs: slice) -> Mxfp4:
        first, end, _ = inputs.indices(linear.in_features)
        if first % BLOCK or end % BLOCK:
            raise RefusalError(
                f"the experts' {linear.in_features} inputs can't be split into MXFP4's blocks of {BLOCK}; "
                "lower --num-shard"
            )
        codes, scales = (
            self._select(linear, outputs, self._tensor(suffix)[:, :, first // BLOCK : end // BLOCK])
            for suffix in ("_blocks", "_scales")
        )
        return Mxfp4(codes.flatten(1), scales)


def find_experts(
    files: Files,
    config: QuantizationConfig | None,
    modules: dict[str, Module],
    shapes: dict[str, tuple[int, ...]],
) -> dict[LinearSpec, FusedExperts]:
    """The readers of the fused experts. It also edits `modules` and `shapes` to fit the layout in `files`.

    An ExpertsModule gives way to its separate experts, if it has them. Quantised ones lose their shapes.
    """
    stored, readers = {name.rpartition(".")[0] for name in files}, dict[LinearSpec, FusedExperts]()
    for path, experts in [(path, each) for path, each in modules.items() if isinstance(each, ExpertsModule)]:
        del modules[path]
        found = {
            each: names for each, names in SEPARATE_EXPERTS.items() if f"{path}.{each.format(0)}" in stored
        }
        if sorted(name for names in found.values() for name in names) != sorted(EXPERTS):
            for key, names in FUSED_EXPERTS.items():
                module = experts.part(names)
                reader = _fused(files, config, f"{path}.{key}", module, experts.transposed, shapes)
                readers |= dict.fromkeys(module.linears, reader)
            continue
        for key in experts.shapes():
            del shapes[f"{path}.{key}"]
        for pattern, names in found.items():
            module = experts.part(names)
            for expert in range(module.linears[0].experts):
                modules[own := f"{path}.{pattern.format(expert)}"] = module
                shapes |= {f"{own}.{kind}": shape for kind, shape in module.shapes().items()}
    return readers


def _fused(
    files: Files,
    config: QuantizationConfig | None,
    name: str,
    module: Module,
    transposed: bool,
    shapes: dict[str, tuple[int, ...]],
) -> FusedExperts:
    if config and config.method == "mxfp4" and name not in files:
        del shapes[name]
        return Mxfp4Experts(files, name, module, config)
    if name not in files:
        raise RefusalError(
            f"the checkpoint has neither the tensor {name} nor a module for each expert; "
            "use a whole causal language model, with the config.json that belongs to it"
        )
    tensor, (experts, rows, columns) = files[name].describe(name), shapes[name]
    # Qwen3-VL's are published transposed. As in transformers, only the shape tells.
    if not transposed and rows != columns and tensor.shape == (experts, columns, rows):
        transposed, shapes[name] = True, (experts, columns, rows)
    if config and tensor.dtype in FP8:
        del shapes[name]
        return Fp8Experts(files, name, module, transposed, config)
    return FusedExperts(files, name, module, transposed)
