"""The KV cache of the back ends that keep it in tensors, and the definition of its 8-bit form.

At 8 bits, each head of each token has its own scale for its key and for its value. No stored number depends
on another token, so chunking and rejected drafts change nothing. Keys have outliers in a few dimensions, so
keys and queries both pass through a Hadamard rotation after RoPE, which leaves their products unchanged.
The cpu back end stores the same numbers in its own layout, and rounds the queries to 8 bits too.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lorikeet_kernels.interface import CacheShape
from lorikeet_kernels.quantized import ROTATION

BLOCK_SIZE = 16
_NARROWEST_ROTATION = 16


def key_rotation(head_size: int) -> int:
    """How many of a head's dimensions one Hadamard matrix mixes. 1 stands for no rotation."""
    return 1 if head_size % _NARROWEST_ROTATION else math.gcd(head_size, ROTATION)


def block_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
    head = shape.head_size + 4 if shape.quantized else shape.head_size * dtype.itemsize
    return 2 * shape.layers * shape.heads * BLOCK_SIZE * head


@dataclass(frozen=True)
class KvCache:
    heads: Tensor  # [layers, keys and values, slots, KV heads, size], in int8 if there are scales
    scales: Tensor | None  # float32 [layers, keys and values, slots, KV heads]
    dtype: torch.dtype  # the model's

    @classmethod
    def empty(cls, shape: CacheShape, blocks: int, dtype: torch.dtype, device: torch.device) -> "KvCache":
        size = (shape.layers, 2, blocks * BLOCK_SIZE, shape.heads)
        return cls(
            torch.empty(
                *size, shape.head_size, dtype=torch.int8 if shape.quantized else dtype, device=device
            ),
            torch.empty(size, dtype=torch.float32, device=device) if shape.quantized else None,
            dtype,
        )

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        heads = torch.stack([keys, values])
        if self.scales is not None:
            largest = heads.abs().amax(3, keepdim=True).clamp(min=1e-30)
            heads = (heads * (127 / largest)).round()
            self.scales[layer][:, slots] = largest[..., 0] / 127
        self.heads[layer][:, slots] = heads.to(self.heads.dtype)

    def read(self, layer: int, slots: Tensor) -> Tensor:
        """The keys and the values, in float32."""
        heads = self.heads[layer][:, slots].float()
        return heads if self.scales is None else heads * self.scales[layer][:, slots, :, None]
