"""Uses flash-attn, if it is installed, for prefills that have no earlier tokens in the cache.

It can't serve other rows: its paged form needs pages of 256 tokens, and ours have 16. Nor can it be in a
CUDA graph, which must serve any prompts.
"""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lorikeet_kernels.gpu.batch import BatchMetadata, HostBatch
from lorikeet_kernels.gpu.kernels.attention import Context

_LARGEST_HEAD = 256
_LONG_PROMPT = 1024  # tokens; the device then takes about as long over a step as Python does to launch it


@dataclass(frozen=True)
class FlashAttention:
    version: str
    varlen: Callable[..., Tensor]

    @staticmethod
    def outweighs_a_graph(batch: HostBatch) -> bool:
        return batch.longest_fresh_prompt >= _LONG_PROMPT

    def suits(self, q: Tensor, context: Context, batch: BatchMetadata) -> bool:
        size = q.shape[2]
        is_plain = context.sinks is None and context.scales is None
        return is_plain and size <= _LARGEST_HEAD and size % 8 == 0 and batch.fresh_prefills is not None

    def attend_prefill(self, q: Tensor, context: Context, batch: BatchMetadata) -> Tensor:
        """Attend within each chunk. Decode rows get wrong results, which the caller overwrites."""
        assert batch.fresh_prefills is not None
        starts, longest = batch.fresh_prefills
        starts = starts.int()
        return self.varlen(
            q,
            context.keys.index_select(0, batch.slots),
            context.values.index_select(0, batch.slots),
            cu_seqlens_q=starts,
            cu_seqlens_k=starts,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            softmax_scale=context.scale,
            causal=True,
            # Its window counts the keys before a token's own.
            window_size=(context.window - 1, 0) if context.window else (-1, -1),
            softcap=context.cap or 0.0,
        ).contiguous()


def find_flash_attention(dtype: torch.dtype) -> FlashAttention | None:
    """None if it isn't installed or has no kernels for the type. A broken one raises ImportError."""
    if dtype == torch.float32 or importlib.util.find_spec("flash_attn") is None:
        return None
    module = importlib.import_module("flash_attn")
    if not hasattr(module, "flash_attn_varlen_func"):  # version 4 shares the package's name
        return None
    return FlashAttention(module.__version__, module.flash_attn_varlen_func)
