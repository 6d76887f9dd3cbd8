"""Finds the modules that a checkpoint has quantised, and chooses a reader for each."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lorikeet_server.checkpoint.quantization.bitsandbytes import STATES, Bitsandbytes
from lorikeet_server.checkpoint.quantization.config import QuantizationConfig
from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule, StoredWeight, indices, span
from lorikeet_server.checkpoint.quantization.packed_integers import Awq, Gptq, PackQuantized
from lorikeet_server.checkpoint.weight_files import WeightsFile
from lorikeet_server.model.modules import Module

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# These are for engines that round activations and the KV cache to 8 bits. We leave both unrounded.
_ACTIVATION_TENSORS = {
    *(f"{each}_{kind}" for each in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
    *("act_scale", "activation_scale", "input_scale_ub", "kv_scale", "prob_scale"),
}


def find_quantized(
    files: Mapping[str, WeightsFile], config: QuantizationConfig | None, modules: Mapping[str, Module]
) -> tuple[dict[str, StoredWeight], set[str]]:
    """A reader for each quantised weight, under its ordinary name, and the tensors that the readers use."""
    if config is None:
        return {}, set()
    weights, used = {}, {name for name in files if name.rpartition(".")[2] in _ACTIVATION_TENSORS}
    for path, module in modules.items():
        if module.norm or module.table == "embedding":
            continue
        # Even GPT-2's weights are quantised as [out_features, in_features].
        stored = StoredModule(files, config, path, *module.features, used)
        if weight := _reader(stored):
            weights[f"{path}.weight"] = weight
            # AutoGPTQ gave every module a bias, of zeros where the model has none.
            if not module.linears[0].bias and stored.has("bias") and not stored.read("bias").any():
                used.add(f"{path}.bias")
    return weights, used


def _reader(module: StoredModule) -> StoredWeight | None:
    """The module's reader, or None if the module was left unquantised."""
    method = module.config.method
    if method in ("gptq", "awq") and module.has("qweight"):
        return Gptq(module) if method == "gptq" else Awq(module)
    if method == "compressed-tensors" and module.has("weight_packed"):
        return PackQuantized(module)
    if method == "bitsandbytes" and any(map(module.has, STATES)):
        return Bitsandbytes(module)
    if not module.has("weight") or module.describe("weight").dtype in FLOATS:
        return None
    return Scaled(module)


class Scaled:
    """FP8 or int8 weights, with a scale for the tensor, for each output or for each tile."""

    def __init__(self, module: StoredModule) -> None:
        self._module = module
        types = (*FP8, torch.int8) if module.config.method == "compressed-tensors" else FP8
        module.check("weight", types, (module.out_features, module.in_features))
        # Both multiply: the "inv" is the inverse of the factor by which the weights were quantised.
        self._scales = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
        shape = module.check(self._scales, FLOATS)
        self._grid = shape if len(shape) >= 2 else (math.prod(shape), 1)
        self._tile = module.tile(self._scales, self._grid)
        if module.has("weight_zero_point"):
            module.check("weight_zero_point", types, shape)

    def floats(self, outputs: range, inputs: range) -> Tensor:
        def spread(key: str) -> Tensor:
            rows = self._module.read(key).float().view(self._grid)[indices(outputs) // self._tile[0]]
            return rows if self._grid[1] == 1 else rows[:, indices(inputs) // self._tile[1]]

        weight = self._module.read("weight", span(outputs), span(inputs)).float()
        if self._module.has("weight_zero_point"):
            weight -= spread("weight_zero_point")
        return weight.mul_(spread(self._scales))
