"""Which of a model's weights `--quantize` turns into how many bits."""

from lorikeet_kernels.quantized import Bits, bytes_per_weight
from lorikeet_server.model.spec import ModelSpec

# The embedding is only looked up, so it stays as it is. A tied head is then a second, quantised copy.
BLOCK_BITS: dict[str, Bits] = {"int8": 8, "int4": 4}
HEAD_BITS: Bits = 8  # its errors reach the logits undiluted


def weight_bytes(spec: ModelSpec, quantize: str, float_bytes: int) -> int:
    """Of the whole model, roughly."""
    if not quantize:
        return spec.parameters * float_bytes
    blocks, table = spec.layers * spec.block_parameters, spec.vocab_size * spec.hidden_size
    quantized = blocks * bytes_per_weight(BLOCK_BITS[quantize]) + table * bytes_per_weight(HEAD_BITS)
    return int(quantized) + table * float_bytes
