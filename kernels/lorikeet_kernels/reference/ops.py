"""The ops of one step, which take its chunks one at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from lorikeet_kernels.interface import (
    NO_SITE,
    Activation,
    AllReduce,
    Attention,
    Chunk,
    Convolution,
    DeltaRule,
    DiskTable,
    Experts,
    Norm,
    Projection,
    Rotary,
)
from lorikeet_kernels.kv_cache import KvCache
from lorikeet_kernels.reference.linear import Matrix, mix_experts, product, update_at, with_update
from lorikeet_kernels.reference.mixers import attend, convolve, delta_rule
from lorikeet_kernels.reference.rowwise import activate, angles_of, normalize, positions_of

# One tensor for each chunk, so that no op can mix two sequences up.
Rows = list[Tensor]
Observer = Callable[[int, Tensor], object]  # is shown each projection's site and its input rows


class ReferenceOps:
    attends_outputs = True

    def __init__(
        self, chunks: Sequence[Chunk], all_reduce: AllReduce | None, observe: Observer | None = None
    ) -> None:
        self._chunks = chunks
        self._observe = observe
        self._all_reduce = all_reduce

    def embed(self, table: Matrix, scale: float = 1.0, site: int = NO_SITE) -> Rows:
        assert isinstance(table, Tensor)

        def rows(chunk: Chunk) -> Tensor:
            tokens = list(chunk.tokens)
            return (
                with_update(table[tokens].float(), update_at(chunk, site), 0, lambda a: a.T[tokens]) * scale
            )

        return self._reduced(list(map(rows, self._chunks)))

    def look_up(self, table: DiskTable) -> Rows:
        device = torch.get_default_device()
        return self._reduced([table.read(chunk.tokens).to(device, torch.float32) for chunk in self._chunks])

    def external_input(self, width: int, read: Callable[[], Tensor]) -> Rows:
        return list(torch.split(read(), [len(chunk.tokens) for chunk in self._chunks]))

    def embed_positions(self, table: Matrix) -> Rows:
        assert isinstance(table, Tensor)
        return [table[positions_of(chunk)].float() for chunk in self._chunks]

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        def normed(rows: Tensor, chunk: Chunk) -> Tensor:
            update = update_at(chunk, norm.site)
            own = Norm(update.gains.get(0, norm.weight), norm.epsilon, update.shifts.get(0, norm.bias))
            return normalize(rows.reshape(-1, len(norm.weight)), own).view(rows.shape)

        return list(map(normed, x, self._chunks))

    def add(self, x: Rows, y: Rows) -> Rows:
        return list(map(torch.add, x, y))

    def scale(self, x: Rows, factor: float) -> Rows:
        return [rows * factor for rows in x]

    def multiply(self, x: Rows, gate: Rows, activation: Activation) -> Rows:
        return [
            rows * activate(gates, activation).repeat_interleave(rows.shape[1] // gates.shape[1], dim=1)
            for rows, gates in zip(x, gate, strict=True)
        ]

    def columns(self, x: Rows, first: int = 0, count: int | None = None) -> Rows:
        return [rows[:, first:][:, :count].clone() for rows in x]

    def rotary_angles(self, rotary: Rotary) -> Rows:
        return [
            angles_of(rotary, positions_of(chunk), torch.tensor(chunk.rotary_length))
            for chunk in self._chunks
        ]

    def linear(self, x: Rows, norm: Norm | None, projection: Projection[Matrix]) -> Sequence[Rows]:
        return list(self._parts(self.normalize(x, norm) if norm else x, projection))

    def linear_activation(
        self, x: Rows, norm: Norm | None, projection: Projection[Matrix], activation: Activation
    ) -> Rows:
        parts = zip(*self.linear(x, norm, projection), strict=True)
        return [activate(first, activation) * (others[0] if others else 1) for first, *others in parts]

    def linear_residual(
        self, residual: Rows | None, x: Rows, projection: Projection[Matrix], post_norm: Norm | None = None
    ) -> Rows:
        (projected,) = map(self._reduced, self._parts(x, projection))
        projected = self.normalize(projected, post_norm) if post_norm else projected
        return projected if residual is None else self.add(residual, projected)

    def mix_experts(self, x: Rows, norm: Norm, logits: Rows, experts: Experts[Matrix]) -> Rows:
        x = self.normalize(x, norm)
        if self._observe:
            self._observe(experts.up.site, torch.cat(x))
        mixed = map(partial(mix_experts, experts), x, logits, self._chunks)
        return self._reduced(list(mixed))

    def attend(
        self, q: Rows, k: Rows | None, v: Rows | None, angles: Rows | None, attention: Attention[KvCache]
    ) -> Rows:
        return [
            attend(chunk, q[index], attention, *(rows[index] if rows else None for rows in (k, v, angles)))
            for index, chunk in enumerate(self._chunks)
        ]

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        return [convolve(chunk, rows, convolution) for chunk, rows in zip(self._chunks, x, strict=True)]

    def delta_rule(self, q: Rows, k: Rows, v: Rows, a: Rows, b: Rows, rule: DeltaRule) -> Rows:
        return list(map(partial(delta_rule, rule), self._chunks, q, k, v, a, b))

    def keep_outputs(self, x: Rows) -> Rows:
        return [rows[len(rows) - chunk.outputs :] for rows, chunk in zip(x, self._chunks, strict=True)]

    def _reduced(self, x: Rows) -> Rows:
        whole = torch.cat(x)
        if self._all_reduce:
            self._all_reduce(whole)
        return list(torch.split(whole, [len(rows) for rows in x]))

    def _parts(self, x: Rows, projection: Projection[Matrix]) -> Iterator[Rows]:
        if self._observe:
            self._observe(projection.site, torch.cat(x))
        for part, (weight, bias) in enumerate(zip(projection.weights, projection.biases, strict=True)):
            bases = torch.split(product(torch.cat(x), weight), [len(rows) for rows in x])
            results = [
                with_update(base, update_at(chunk, projection.site), part, partial(linear, rows))
                for rows, base, chunk in zip(x, bases, self._chunks, strict=True)
            ]
            yield results if bias is None else [result + bias for result in results]
