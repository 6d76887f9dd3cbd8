"""Weights of one byte each, FP8 or int8, with a scale for the tensor, for each column or for each tile."""

import math

import torch
from torch import Tensor

from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule, indices, span

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Scaled:
    def __init__(self, module: StoredModule) -> None:
        self._module = module
        types = (*FP8, torch.int8) if module.scheme.method == "compressed-tensors" else FP8
        module.check("weight", types, (module.columns, module.inputs))
        # Both multiply: the "inv" is the inverse of the factor by which the weights were quantised.
        self._scales = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
        shape = module.check(self._scales, FLOATS)
        self._grid = shape if len(shape) >= 2 else (math.prod(shape), 1)
        self._tile = module.tile(self._scales, self._grid)
        if module.has("weight_zero_point"):
            module.check("weight_zero_point", types, shape)

    def floats(self, columns: range, inputs: range) -> Tensor:
        def spread(key: str) -> Tensor:
            rows = self._module.read(key).float().view(self._grid)[indices(columns) // self._tile[0]]
            return rows if self._grid[1] == 1 else rows[:, indices(inputs) // self._tile[1]]

        weight = self._module.read("weight", span(columns), span(inputs)).float()
        if self._module.has("weight_zero_point"):
            weight -= spread("weight_zero_point")
        return weight.mul_(spread(self._scales))
