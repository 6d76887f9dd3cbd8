"""In what form each of a model's weights is held, given its checkpoint and `--quantize`."""

from dataclasses import dataclass

from lorikeet_kernels.quantized import Bits, bytes_per_weight
from lorikeet_server.checkpoint.quantization.repacking import RepackPlan
from lorikeet_server.checkpoint.reader import Checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError

_BLOCK_BITS: dict[str, Bits] = {"int8": 8, "int4": 4}
_HEAD_BITS: Bits = 8  # its errors reach the logits undiluted


@dataclass(frozen=True)
class Precision:
    """The embedding is only looked up, so it stays in floats. A tied head may be a second, quantised copy."""

    share: Partition
    bits: Bits | None  # for the blocks' weights that aren't kept
    source: str  # how the checkpoint is quantised, if it is
    kept: dict[
        tuple[int, tuple[str, ...]], RepackPlan
    ]  # by layer and parts: the checkpoint's own 4-bit codes
    kept_weights: int
    kept_bytes: float

    @property
    def head_bits(self) -> Bits | None:
        return _HEAD_BITS if self.bits else None

    def describe(self, dtype: str) -> str:
        """As in "int8", "int4 from gptq" or "bfloat16 from fp8". Empty if nothing is or was quantised."""
        held = "int4" if self.kept_weights else f"int{self.bits}" if self.bits else ""
        return f"{held or dtype} from {self.source}" if self.source else held

    def weight_bytes(self, float_bytes: int) -> int:
        """One shard's, roughly."""
        spec = self.share.spec
        blocks, table = spec.layers * spec.block_parameters, spec.vocab_size * spec.hidden_size
        if self.bits:
            each, others = bytes_per_weight(self.bits), table * (float_bytes + bytes_per_weight(_HEAD_BITS))
        else:
            each, others = float_bytes, (spec.parameters - blocks) * float_bytes
        return int((blocks * each + others) / self.share.count - self.kept_weights * each + self.kept_bytes)


def choose_precision(share: Partition, quantize: str, checkpoint: Checkpoint | None) -> Precision:
    """Without the checkpoint, it takes the config's word that all the blocks' weights are quantised."""
    spec, bits = share.spec, _BLOCK_BITS.get(quantize)
    scheme = spec.scheme if checkpoint is None or checkpoint.is_quantized else None
    source = scheme.method if scheme else ""
    if quantize and not bits and quantize != source:
        raise RefusalError(
            f"--quantize {quantize} needs a checkpoint in that format, and this one is "
            + (f"in {source}; leave the flag out" if source else "not quantised; use --quantize int8 or int4")
        )
    if scheme is None or bits == 8:
        return Precision(share, bits, source, {}, 0, 0)
    if checkpoint is None:
        weights = spec.layers * spec.block_parameters // share.count * scheme.four_bit
        group = min([128, *(inputs for _, inputs in scheme.tiles)])
        return Precision(share, bits, source, {}, weights, weights * bytes_per_weight(4, group))
    kept, weights, size = {}, 0, 0.0
    for layer in range(spec.layers):
        for parts in spec.projections:
            if placing := checkpoint.placing(share, layer, parts):
                columns = sum(len(range(spec.shape(part)[0])[share.of(part)[0]]) for part in parts)
                kept[layer, parts] = placing
                weights, size = weights + columns * placing.inputs, size + columns * placing.column_bytes
    return Precision(share, bits, source, kept, weights, size)
