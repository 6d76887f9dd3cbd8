"""Moves a checkpoint's 4-bit codes, scales and zero points into the back ends' form, unchanged.

There, a group is a run of 32, 64 or 128 inputs. A stored group may have any size, be scattered by act-order,
or be cut by a rank's slice. So the inputs are sorted by group, and each group is padded to whole runs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorikeet_kernels.quantized import BLOCK, Quantized, bytes_per_weight, storable


@dataclass(frozen=True)
class RepackPlan:
    in_features: int
    padded_features: int
    order: Tensor | None  # as in Quantized
    groups: Tensor  # the stored group of each run

    @classmethod
    def of(cls, group_of: Tensor) -> "RepackPlan":
        """The plan that takes the least memory, given each input's stored group."""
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
    def bytes_per_output(self) -> float:
        return self.padded_features * bytes_per_weight(4, self.padded_features // len(self.groups))

    def repack(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Quantized:
        """`codes` is [out_features, in_features], and the others are [out_features, stored groups]."""
        codes = (
            pad(codes, (0, self.padded_features - self.in_features))
            if self.order is None
            else codes[:, self.order]
        )
        scales, zeros = storable(scales[:, self.groups]), zeros[:, self.groups]
        return Quantized(4, self.in_features, codes, scales, zeros, order=self.order)
