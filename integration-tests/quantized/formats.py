"""The checkpoints that these tests write."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from .libraries import awq, bitsandbytes, compressed_tensors, fp8, gptq


@dataclass(frozen=True)
class Format:
    write: Callable
    held: str  # as /info has it
    family: str = "llama"
    config: dict = field(default_factory=dict)


_GPTQ, _AWQ, _BNB = "int4 from gptq", "int4 from awq", "float32 from bitsandbytes"
_KEPT, _WIDENED = "int4 from compressed-tensors", "float32 from compressed-tensors"
_UNEVEN = {"intermediate_size": 160}

FORMATS = {
    "gptq": Format(gptq, _GPTQ),
    "gptq, symmetric, groups of 128": Format(partial(gptq, sym=True, group_size=128), _GPTQ, "phi3"),
    "gptq, act-order": Format(partial(gptq, desc_act=True, group_size=64), _GPTQ, "qwen2"),
    "gptq, one group": Format(partial(gptq, group_size=-1), _GPTQ, config=_UNEVEN),
    "gptq, a short last group": Format(partial(gptq, group_size=128), _GPTQ, config=_UNEVEN),
    "gptq, with the head": Format(partial(gptq, head=True), _GPTQ, "phi", {"num_key_value_heads": 4}),
    "gptq, gpt-2": Format(gptq, _GPTQ, "gpt2", {"n_inner": 256}),
    "gptq, 8 bits": Format(partial(gptq, bits=8), "float32 from gptq", "phi3"),
    "awq": Format(awq, _AWQ, "qwen2"),
    "awq, groups of 128": Format(partial(awq, group_size=128), _AWQ, "phi3"),
    "fp8": Format(fp8, "float32 from fp8", "phi3"),
    "nf4": Format(bitsandbytes, _BNB, "phi3"),
    "nf4, double": Format(partial(bitsandbytes, double=True), _BNB, config={"intermediate_size": 200}),
    "nf4, stored as floats": Format(partial(bitsandbytes, storage="bfloat16"), _BNB),
    "nf4, gpt-2": Format(bitsandbytes, _BNB, "gpt2", {"n_inner": 256}),
    "fp4": Format(partial(bitsandbytes, kind="fp4"), _BNB, "qwen2"),
    "W4A16": Format(partial(compressed_tensors, preset="W4A16"), _KEPT, "phi3"),
    "W4A16_ASYM": Format(partial(compressed_tensors, preset="W4A16_ASYM", group_size=32), _KEPT),
    "W8A16": Format(partial(compressed_tensors, preset="W8A16"), _WIDENED),
    "W8A8": Format(partial(compressed_tensors, preset="W8A8"), _WIDENED, "phi3"),
    "FP8": Format(partial(compressed_tensors, preset="FP8"), _WIDENED, "phi3"),
    "FP8_DYNAMIC": Format(partial(compressed_tensors, preset="FP8_DYNAMIC"), _WIDENED, "qwen2"),
    "FP8_BLOCK": Format(partial(compressed_tensors, preset="FP8_BLOCK", block_structure=[32, 64]), _WIDENED),
}
