"""The part of the model's weights that the reference computes with."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorikeet_kernels.interface import Weight
from lorikeet_kernels.quantized import Quantized
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.spec import ExpertsSpec, ProjectionSpec

_EDGE, _BETWEEN = 32, 64  # sampled rows at each end of a matrix, where tiles are partial, and between those


def sampled_rows(count: int) -> Tensor:
    """Which of a matrix's output rows the reference keeps."""
    if count <= 2 * _EDGE + _BETWEEN:
        return torch.arange(count)
    between = torch.linspace(_EDGE, count - _EDGE - 1, _BETWEEN).long()
    return torch.cat([torch.arange(_EDGE), between, torch.arange(count - _EDGE, count)])


class WeightSample:
    """Keeps some output rows of the first projection of each shape while the model loads.

    Of a projection with experts it keeps a few whole experts, since `down` reads all outputs of `up`.
    """

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.kept: dict[ProjectionSpec, tuple[Weight, ...]] = {}
        self.tokens = sampled_rows(len(partition.tokens))  # the embedding's rows, without its padding
        self._kinds: set[object] = set()

    def keep(self, parts: ProjectionSpec, weights: Sequence[Weight]) -> None:
        kind = parts[0].name, *map(self.partition.shape, parts), getattr(weights[0], "bits", None)
        if kind not in self._kinds:
            self._kinds.add(kind)
            self.kept[parts] = tuple(map(_on_host, weights, self._rows(parts)))

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(kept[0], Quantized) for kept in self.kept.values())

    def mixture(self, parts: ProjectionSpec) -> ExpertsSpec:
        assert parts[0].layer is not None
        mixture = self.partition.spec.layers[parts[0].layer].experts
        assert mixture is not None
        return mixture

    def experts(self, parts: ProjectionSpec) -> tuple[int, ...]:
        """The sample of a projection's experts: one more than a row chooses, from the first to the last."""
        if not (count := parts[0].experts):
            return ()
        top_k = self.mixture(parts).routing.top_k
        return tuple(torch.linspace(0, count - 1, min(count, top_k + 1)).round().int().tolist())

    def magnitude(self, parts: ProjectionSpec) -> float:
        """The root mean square of some of a projection's weights."""
        some = self.kept[parts][0][:_EDGE]
        return float((some if isinstance(some, Tensor) else some.floats()).square().mean().sqrt())

    def _rows(self, parts: ProjectionSpec) -> list[Tensor]:
        if parts[0].name == "embedding":
            return [self.tokens]
        sizes = [self.partition.shape(part)[0] for part in parts]
        if experts := self.experts(parts):
            return [(torch.tensor(experts)[:, None] * size + torch.arange(size)).flatten() for size in sizes]
        return list(map(sampled_rows, sizes))


def _on_host(weight: Weight, rows: Tensor) -> Weight:
    return weight[rows].float() if isinstance(weight, Tensor) else weight[rows].to("cpu")
