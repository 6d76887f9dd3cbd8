"""Chooses the precision of each of a model's weights, from its checkpoint and `--quantize`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lorikeet_kernels.quantized import Bits, bytes_per_weight
from lorikeet_server.checkpoint.experts import Mxfp4Plan
from lorikeet_server.checkpoint.quantization.config import QuantizationConfig
from lorikeet_server.checkpoint.quantization.repacking import RepackPlan
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.spec import ProjectionSpec

_LAYER_BITS: dict[str, Bits] = {"int8": 8, "int4": 4}
_HEAD_BITS: Bits = 8  # its errors reach the logits undiluted
_FEWEST_LAYERS = 12  # with fewer, 8 bits at the ends would take the average past 5 bits


@dataclass(frozen=True)
class Precision:
    """How the weights are held. The embedding stays in floats, so a tied head may be a second copy."""

    partition: Partition
    bits: Bits | None  # what the layers' weights are quantised to, unless they are kept
    source: str  # the checkpoint's quantisation method, if it has one
    # The projections that keep the checkpoint's 4-bit codes.
    kept: Mapping[ProjectionSpec, RepackPlan | Mxfp4Plan] = field(default_factory=dict)
    dtype: torch.dtype | None = None  # of floats; if None, the back end converts them as it packs
    importance: Mapping[int, Tensor] = field(default_factory=dict)  # of each input, by site

    @property
    def head_bits(self) -> Bits | None:
        return _HEAD_BITS if self.bits else None

    @property
    def needs_importance(self) -> bool:
        """Whether any weights are rounded to 4 bits here; see startup/calibration.py."""
        projections = self.partition.spec.projections.values()
        return any(self.bits_of(parts) == 4 and parts not in self.kept for parts in projections)

    def bits_of(self, parts: ProjectionSpec) -> Bits | None:
        """What a layer's projection is quantised to. The MLPs at the model's two ends get 8 bits.

        On SmolLM2 they are 3% of the weights, and would cause a sixth of the KL divergence of 4 bits.
        """
        if not parts[0].quantizable:
            return None
        last = len(self.partition.spec.layers) - 1
        is_sensitive = (parts[-1].layer, parts[-1].name) in ((0, "down"), (last, "up"), (last, "down"))
        return 8 if self.bits and is_sensitive and last >= _FEWEST_LAYERS - 1 else self.bits

    def for_drafts(self) -> "Precision":
        """The precision of the copy that `--draft self` drafts with."""
        if self.bits == 4 or self.kept:
            raise RefusalError(
                "--draft self drafts with a 4-bit copy of the model, and this one has 4-bit weights already; "
                "leave out --draft"
            )
        return replace(self, bits=4)

    def describe(self, dtype: str) -> str:
        """As in "int8", "int4 from gptq" or "bfloat16 from fp8". Empty if nothing is or was quantised."""
        if self.source == "mxfp4":
            return f"int{self.bits} with mxfp4 experts" if self.bits else "mxfp4"
        held = "int4" if self.kept else f"int{self.bits}" if self.bits else ""
        return f"{held or dtype} from {self.source}" if self.source else held

    def weight_bytes(self, float_bytes: int) -> int:
        """An estimate of the memory that one rank's weights take. Per-layer inputs stay on disk."""
        partition, spec = self.partition, self.partition.spec
        layers = sum(self._bytes_of(parts, float_bytes) for parts in spec.projections.values())
        table = spec.vocab_size * spec.input_table_width
        others = float(spec.parameters - spec.layer_parameters - table) * float_bytes
        if self.bits:
            others = spec.head.size * (float_bytes + bytes_per_weight(_HEAD_BITS))
        return int(layers + others / partition.world_size)

    def bytes_read(self, most_rows: int, float_bytes: int) -> list[float]:
        """The bytes of weights that a step of 1, 2, 3... rows reads, if experts are chosen at random."""
        spec, head_bytes = self.partition.spec, bytes_per_weight(_HEAD_BITS) if self.bits else float_bytes
        by_chance = defaultdict[float, float](float)  # that one row needs them
        by_chance[1] = self.partition.size(spec.head) * head_bytes
        for (layer, _), parts in spec.projections.items():
            experts = spec.layers[layer].experts if parts[0].experts else None
            chance = experts.routing.top_k / experts.count if experts else 1
            by_chance[chance] += self._bytes_of(parts, float_bytes)
        return [
            sum(size * (1 - (1 - chance) ** rows) for chance, size in by_chance.items())
            for rows in range(1, most_rows + 1)
        ]

    def _bytes_of(self, parts: ProjectionSpec, float_bytes: int) -> float:
        weights, bits = sum(map(self.partition.size, parts)), self.bits_of(parts)
        if plan := self.kept.get(parts):
            return weights // plan.in_features * plan.bytes_per_output
        return weights * (bytes_per_weight(bits) if bits else float_bytes)


def choose_precision(partition: Partition, quantize: str, checkpoint: Checkpoint | None) -> Precision:
    """Without a checkpoint to look at, a quantisation config is taken to cover all the layers' weights."""
    spec, bits = partition.spec, _LAYER_BITS.get(quantize)
    stored = spec.quantization if checkpoint is None or checkpoint.is_quantized else None
    source = stored.method if stored else ""
    if quantize and not bits and quantize != source:
        raise RefusalError(
            f"--quantize {quantize} needs a checkpoint in that format, and this one is "
            + (f"in {source}; leave the flag out" if source else "not quantised; use --quantize int8 or int4")
        )
    if stored is None or (bits == 8 and source != "mxfp4"):
        return Precision(partition, bits, source)
    kept = {}
    for parts in (parts for parts in spec.projections.values() if parts[0].quantizable):
        plan = (
            checkpoint.repack_plan(parts, partition) if checkpoint else _likely_plan(parts, partition, stored)
        )
        if plan:
            kept[parts] = plan
    return Precision(partition, bits, source, kept)


def _likely_plan(
    parts: ProjectionSpec, partition: Partition, stored: QuantizationConfig
) -> RepackPlan | Mxfp4Plan | None:
    in_features = partition.shape(parts[0])[1]
    if stored.method == "mxfp4":
        return Mxfp4Plan(in_features) if parts[0].experts else None
    group = min([in_features, *(inputs for _, inputs in stored.tiles)])
    return RepackPlan.of(torch.arange(in_features) // group) if stored.four_bit else None
