"""The ops of a forward pass for one batch. Nothing here waits for the device or reads from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorikeet_kernels.gpu.batch import BatchMetadata
from lorikeet_kernels.gpu.flash import FlashAttention
from lorikeet_kernels.gpu.kernels import quantized, recurrent, routing, rowwise
from lorikeet_kernels.gpu.kernels.attention import Context, attend_decode, attend_prefill
from lorikeet_kernels.gpu.kernels.experts import project, tile_rows
from lorikeet_kernels.gpu.kernels.lora import LoraKernels
from lorikeet_kernels.gpu.kernels.rotary import rotate_and_cache
from lorikeet_kernels.gpu.kernels.tiles import Tiles
from lorikeet_kernels.gpu.segments import Segments
from lorikeet_kernels.gpu.table_rows import TableRows
from lorikeet_kernels.interface import (
    NO_SITE,
    Activation,
    AllReduce,
    Attention,
    Convolution,
    DeltaRule,
    DiskTable,
    Experts,
    Norm,
    Projection,
    Rotary,
)
from lorikeet_kernels.kv_cache import KvCache
from lorikeet_kernels.reference import angles_of


@dataclass(frozen=True)
class Matrix:
    """One part of a projection. All parts share one tensor, so that they take one matmul."""

    fused: Tensor | quantized.PackedCodes  # [all parts' out_features, in_features]
    out_features: int


@dataclass
class Rows:
    """Activations. The residual stream is float32, and other rows have the model's type."""

    values: Tensor
    outputs_only: bool = False
    pending: Tensor | None = None  # an addition to the values that is fused into the next norm

    def settled(self) -> Tensor:
        if self.pending is not None:
            self.values += self.pending
            self.pending = None
        return self.values


class GpuOps:
    attends_outputs = False  # a batch has query tiles only for all its rows

    def __init__(
        self,
        batch: BatchMetadata,
        table_rows: TableRows,
        flash: FlashAttention | None,
        all_reduce: AllReduce | None,
        tiles: Tiles,
        int8_adapters: bool,
    ) -> None:
        self._batch, self._window_batch = batch, batch.for_windows()
        self._table_rows = table_rows
        self._flash = flash
        self._all_reduce = all_reduce
        self._tiles = tiles
        self._int8_adapters = int8_adapters
        self._lora = LoraKernels(tiles, int8_adapters)

    def embed(self, table: Matrix, scale: float = 1.0, site: int = NO_SITE) -> Rows:
        assert isinstance(table.fused, Tensor)
        tokens, segments = self._batch.tokens, self._batch.segments
        rows = table.fused.index_select(0, tokens)
        if segments.may_change(site):
            self._lora.add_embedding_updates(rows, tokens, len(table.fused), segments, site)
        rows = self._reduced(rows).float()
        return Rows(rows if scale == 1 else rows * scale)

    def look_up(self, table: DiskTable) -> Rows:
        rows = self._table_rows.of(table)[: len(self._batch.tokens)]
        return Rows(self._reduced(rows.clone()).float())  # rows of padding outlive the step

    def external_input(self, width: int, read: Callable[[], Tensor]) -> Rows:
        return Rows(read())

    def embed_positions(self, table: Matrix) -> Rows:
        assert isinstance(table.fused, Tensor)
        # The warm-up can have positions past the table.
        return Rows(table.fused.index_select(0, self._batch.positions.clamp(max=len(table.fused) - 1)))

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        rowwise.normalize(x.settled(), norm, self._segments(x).owners)
        return x

    def add(self, x: Rows, y: Rows) -> Rows:
        x.settled().add_(y.settled())
        return x

    def scale(self, x: Rows, factor: float) -> Rows:
        x.settled().mul_(factor)
        return x

    def multiply(self, x: Rows, gate: Rows, activation: Activation) -> Rows:
        return Rows(rowwise.activate(gate.settled(), activation, x.settled()), x.outputs_only)

    def columns(self, x: Rows, first: int = 0, count: int | None = None) -> Rows:
        columns = x.settled()[:, first:][:, :count]
        return Rows(columns.clone(memory_format=torch.contiguous_format), x.outputs_only)

    def rotary_angles(self, rotary: Rotary) -> Rows:
        return Rows(angles_of(rotary, self._batch.positions, self._batch.rotary_lengths))

    def linear(self, x: Rows, norm: Norm | None, projection: Projection[Matrix]) -> Sequence[Rows]:
        parts = torch.split(self._normed_product(x, norm, projection), _out_features(projection), dim=1)
        return [Rows(part, x.outputs_only) for part in parts]

    def linear_activation(
        self, x: Rows, norm: Norm | None, projection: Projection[Matrix], activation: Activation
    ) -> Rows:
        first, *others = (part.values for part in self.linear(x, norm, projection))
        return Rows(rowwise.activate(first, activation, *others), x.outputs_only)

    def linear_residual(
        self, residual: Rows | None, x: Rows, projection: Projection[Matrix], post_norm: Norm | None = None
    ) -> Rows:
        pending = self._reduced(self._normed_product(x, None, projection))
        if post_norm:
            rowwise.normalize(pending, post_norm, self._segments(x).owners)
        if residual is None:
            return Rows(pending, x.outputs_only)
        return replace(residual, values=residual.settled(), pending=pending)

    def attend(
        self, q: Rows, k: Rows | None, v: Rows | None, angles: Rows | None, attention: Attention[KvCache]
    ) -> Rows:
        batch = self._window_batch if attention.window else self._batch
        kv = (k.values, v.values) if k and v else None
        queries = rotate_and_cache(
            q.values, kv, angles.values if angles else None, batch.slots, attention.cache, attention.layer
        )
        context = Context.of(attention, batch.block_table)
        if self._flash and self._flash.suits(queries, context, batch):
            out = self._flash.attend_prefill(queries, context, batch)
        else:
            out = torch.empty_like(queries)
            if len(batch.prefills):
                attend_prefill(
                    queries, context, batch.prefills, batch.prefill_count, out, self._tiles.attend_prefill
                )
        if len(batch.decodes):
            attend_decode(queries, context, batch.decodes, batch.decode_count, out, self._tiles.attend_decode)
        return Rows(out.flatten(1))

    def mix_experts(self, x: Rows, norm: Norm, logits: Rows, experts: Experts[Matrix]) -> Rows:
        inputs = self._normed(x, norm, experts.up.weights[0].fused.dtype)
        if not len(inputs):
            return Rows(inputs, x.outputs_only)
        count, (chosen, weights) = logits.values.shape[1], routing.route(logits.settled(), experts.routing)
        groups = routing.group(chosen, count, tile_rows(chosen.numel(), count, inputs.dtype))

        def product(rows: Tensor, of: Projection[Matrix]) -> Tensor:
            return project(
                rows, of.weights[0].fused, of.biases, groups, self._segments(x), of.site, self._int8_adapters
            )

        gate, up = product(inputs, experts.up).chunk(2, dim=1)
        outputs = product(rowwise.activate(gate, experts.activation, up), experts.down)
        return Rows(self._reduced(routing.weighted_sum(outputs, weights)), x.outputs_only)

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        return Rows(recurrent.convolve(x.settled(), convolution, self._batch))

    def delta_rule(self, q: Rows, k: Rows, v: Rows, a: Rows, b: Rows, rule: DeltaRule) -> Rows:
        return Rows(recurrent.delta_rule(q.values, k.values, v.values, a.values, b.values, rule, self._batch))

    def keep_outputs(self, x: Rows) -> Rows:
        return Rows(x.settled().index_select(0, self._batch.output_rows), outputs_only=True)

    def _normed_product(self, x: Rows, norm: Norm | None, projection: Projection[Matrix]) -> Tensor:
        inputs = self._normed(x, norm, projection.weights[0].fused.dtype)
        return self._product(inputs, self._segments(x), projection)

    def _normed(self, x: Rows, norm: Norm | None, dtype: torch.dtype) -> Tensor:
        if norm is None:
            return x.settled().to(dtype).contiguous()
        normed = rowwise.add_norm(x.values, x.pending, norm, self._segments(x).owners, dtype)
        x.pending = None
        return normed

    def _product(self, x: Tensor, segments: Segments, projection: Projection[Matrix]) -> Tensor:
        fused, out_features = projection.weights[0].fused, _out_features(projection)
        y = torch.nn.functional.linear(x, fused) if isinstance(fused, Tensor) else quantized.product(x, fused)
        if segments.may_change(projection.site):
            self._lora.add_updates(y, x, out_features, segments, projection.site)
        for part, bias in enumerate(projection.biases):
            if bias is not None:
                y.narrow(1, sum(out_features[:part]), out_features[part]).add_(bias)
        return y

    def _segments(self, x: Rows) -> Segments:
        return self._batch.output_segments if x.outputs_only else self._batch.segments

    def _reduced(self, partial: Tensor) -> Tensor:
        if self._all_reduce:
            self._all_reduce(partial)
        return partial


def _out_features(projection: Projection[Matrix]) -> list[int]:
    return [matrix.out_features for matrix in projection.weights]
