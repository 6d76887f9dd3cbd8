"""Moves a checkpoint's 4-bit codes, scales and zero points into the back ends' form, unchanged.

There, a group is a run of 32, 64 or 128 places. A stored group may have any size, be scattered by act-order,
or be cut by a shard's slice. So the inputs are sorted by group, and each group is padded to whole runs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorikeet_kernels.quantized import BLOCK, Quantized, bytes_per_weight, storable


@dataclass(frozen=True)
class RepackPlan:
    inputs: int
    places: int
    order: Tensor | None  # as in Quantized
    groups: Tensor  # the stored group of each run

    @classmethod
    def of(cls, group_of: Tensor) -> "RepackPlan":
        """The one that takes the least memory, given each input's stored group."""
        groups, sizes = torch.unique(group_of, return_counts=True)

        def runs(run: int) -> Tensor:
            return torch.div(sizes + run - 1, run, rounding_mode="floor")

        run = min(
            (BLOCK, 2 * BLOCK, 4 * BLOCK),
            key=lambda run: int(runs(run).sum()) * run * bytes_per_weight(4, run),
        )
        padding, inputs = runs(run) * run - sizes, torch.arange(len(group_of))
        order = torch.full((int(runs(run).sum()) * run,), -1)
        padding_before = (padding.cumsum(0) - padding).repeat_interleave(sizes)
        order[inputs + padding_before] = group_of.argsort(stable=True)
        in_order = torch.equal(order[: len(inputs)], inputs)
        return cls(
            len(inputs), len(order), None if in_order else order.int(), groups.repeat_interleave(runs(run))
        )

    @property
    def column_bytes(self) -> float:
        return self.places * bytes_per_weight(4, self.places // len(self.groups))

    def repack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Quantized:
        """From [out_features, in_features], and [out_features, stored groups]."""
        codes = pad(codes, (0, self.places - self.inputs)) if self.order is None else codes[:, self.order]
        scales, zeros = storable(scales[:, self.groups]), zeros[:, self.groups]
        return Quantized(4, self.inputs, codes, scales, zeros, order=self.order)
