"""The ops of a forward pass, on one step's tables. Nothing here waits for the device or reads from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorikeet_kernels.gpu.batch import Segments, Tables
from lorikeet_kernels.gpu.flash import FlashAttention
from lorikeet_kernels.gpu.kernels import lora, quantized, rowwise
from lorikeet_kernels.gpu.kernels.attention import Context, attend_prompts, attend_singles
from lorikeet_kernels.interface import NO_SITE, Activation, Attention, Norm, Projection, Rotary, SumShards
from lorikeet_kernels.reference import angles_of


@dataclass(frozen=True)
class Matrix:
    """One part of a projection. All parts share one tensor, so that they take one product."""

    fused: Tensor | quantized.Codes  # [all parts' columns, inputs]
    columns: int


@dataclass
class Rows:
    """The residual stream is float32; other rows have the model's type."""

    values: Tensor
    outputs_only: bool = False
    pending: Tensor | None = None  # still to be added to the values, which the next norm does in passing

    def settled(self) -> Tensor:
        if self.pending is not None:
            self.values += self.pending
            self.pending = None
        return self.values


class GpuOps:
    def __init__(self, tables: Tables, flash: FlashAttention | None, sum_shards: SumShards | None) -> None:
        self._tables = tables
        self._flash = flash
        self._sum_shards = sum_shards

    def embed(self, table: Matrix, scale: float = 1.0, site: int = NO_SITE) -> Rows:
        assert isinstance(table.fused, Tensor)
        tokens, segments = self._tables.tokens, self._tables.segments
        rows = table.fused.index_select(0, tokens)
        if segments.may_change(site):
            lora.add_embedding_updates(rows, tokens, len(table.fused), segments, site)
        rows = self._summed(rows).float()
        return Rows(rows if scale == 1 else rows * scale)

    def given(self, width: int, read: Callable[[], Tensor]) -> Rows:
        return Rows(read())

    def add_positions(self, x: Rows, table: Matrix) -> Rows:
        assert isinstance(table.fused, Tensor)
        # Only the warm-up has later positions.
        rows = table.fused.index_select(0, self._tables.positions.clamp(max=len(table.fused) - 1))
        return replace(x, values=x.settled(), pending=rows)

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        rowwise.normalize(x.settled(), norm, self._segments(x).owners)
        return x

    def rotary_angles(self, rotary: Rotary) -> Rows:
        return Rows(angles_of(rotary, self._tables.positions, self._tables.rotary_lengths))

    def project(self, x: Rows, norm: Norm, projection: Projection[Matrix]) -> Sequence[Rows]:
        parts = torch.split(self._normed_product(x, norm, projection), _columns(projection), dim=1)
        return [Rows(part, x.outputs_only) for part in parts]

    def project_activated(
        self, x: Rows, norm: Norm, projection: Projection[Matrix], activation: Activation
    ) -> Rows:
        product = self._normed_product(x, norm, projection)
        return Rows(rowwise.activate(product, activation, len(projection.weights)), x.outputs_only)

    def project_onto(
        self, residual: Rows, x: Rows, projection: Projection[Matrix], post_norm: Norm | None = None
    ) -> Rows:
        inputs = x.settled().to(projection.weights[0].fused.dtype)
        pending = self._summed(self._product(inputs, self._segments(x), projection))
        if post_norm:
            rowwise.normalize(pending, post_norm, self._segments(x).owners)
        return replace(residual, values=residual.settled(), pending=pending)

    def attend(self, q: Rows, k: Rows, v: Rows, angles: Rows | None, attention: Attention[Tensor]) -> Rows:
        tables, (keys, values) = self._tables, attention.cache[attention.layer]
        queries = rowwise.rotate_and_cache(
            q.values, k.values, v.values, angles.values if angles else None, tables.slots, keys, values
        )
        context = Context(keys, values, tables.blocks, attention.scale, attention.window, attention.cap)
        if self._flash and self._flash.suits(queries, tables):
            out = self._flash.attend_prompts(queries, context, tables)
        else:
            out = torch.empty_like(queries)
            if len(tables.prompts):
                attend_prompts(queries, context, tables.prompts, out)
        if len(tables.singles):
            attend_singles(queries, context, tables.singles, out)
        return Rows(out.flatten(1))

    def keep_outputs(self, x: Rows) -> Rows:
        return Rows(x.settled().index_select(0, self._tables.output_rows), outputs_only=True)

    def _normed_product(self, x: Rows, norm: Norm, projection: Projection[Matrix]) -> Tensor:
        dtype = projection.weights[0].fused.dtype
        normed = rowwise.add_norm(x.values, x.pending, norm, self._segments(x).owners, dtype)
        x.pending = None
        return self._product(normed, self._segments(x), projection)

    def _product(self, x: Tensor, segments: Segments, projection: Projection[Matrix]) -> Tensor:
        fused, columns = projection.weights[0].fused, _columns(projection)
        y = torch.nn.functional.linear(x, fused) if isinstance(fused, Tensor) else quantized.product(x, fused)
        if segments.may_change(projection.site):
            lora.add_updates(y, x, columns, segments, projection.site)
        for part, bias in enumerate(projection.biases):
            if bias is not None:
                y.narrow(1, sum(columns[:part]), columns[part]).add_(bias)
        return y

    def _segments(self, x: Rows) -> Segments:
        return self._tables.output_segments if x.outputs_only else self._tables.segments

    def _summed(self, partial: Tensor) -> Tensor:
        if self._sum_shards:
            self._sum_shards(partial)
        return partial


def _columns(projection: Projection[Matrix]) -> list[int]:
    return [matrix.columns for matrix in projection.weights]
