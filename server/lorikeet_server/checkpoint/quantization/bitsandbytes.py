"""bitsandbytes' NF4 and FP4: each code picks one of 16 values, and each run of weights has a scale.

The runs go through the flattened matrix. With double quantisation, their scales are coded in the same way.
"""

import json
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lorikeet_server.checkpoint.fields import Count, parse_fields
from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule, ceil_div, indices, span

STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))

_BYTES = (torch.uint8,)


@dataclass(frozen=True)
class _QuantState:
    shape: tuple[Count, ...]
    blocksize: Count
    dtype: Literal["float16", "bfloat16", "float32"]
    nested_blocksize: Count | None
    nested_offset: float


class Bitsandbytes:
    def __init__(self, module: StoredModule) -> None:
        self._module, self._state = module, _read_state(module)
        count = module.out_features * module.in_features
        module.check("weight", (*_BYTES, *FLOATS))  # for FSDP, the bytes may pose as floats
        if module.describe("weight").nbytes != ceil_div(count, 2):
            raise module.refusal("weight", f"doesn't hold {count} codes")
        module.check("weight.quant_map", FLOATS, (16,))
        runs, nested = ceil_div(count, self._state.blocksize), self._state.nested_blocksize
        module.check("weight.absmax", _BYTES if nested else FLOATS, (runs,))
        if nested:
            module.check("weight.nested_quant_map", FLOATS, (256,))
            module.check("weight.nested_absmax", FLOATS, (ceil_div(runs, nested),))

    def floats(self, outputs: range, inputs: range) -> Tensor:
        module, run = self._module, self._state.blocksize
        start, count = outputs.start * module.in_features, len(outputs) * module.in_features
        pairs = module.read("weight").view(-1).view(torch.uint8)[start // 2 : ceil_div(start + count, 2)]
        values = module.read("weight.quant_map").float()
        by_byte = torch.cartesian_prod(values, values)  # the high half of a byte comes first
        weight = by_byte.index_select(0, pairs.int()).view(-1)[start % 2 :][:count]
        scales = self._scales()[start // run : ceil_div(start + count, run)]
        weight *= scales.repeat_interleave(run)[start % run :][:count]
        # The library rounds to the original's type, and so did the model that adapters were trained on.
        return weight.view(-1, module.in_features)[:, span(inputs)].to(getattr(torch, self._state.dtype))

    def _scales(self) -> Tensor:
        stored = self._module.read("weight.absmax")
        if not (run := self._state.nested_blocksize):
            return stored.float()
        values = self._module.read("weight.nested_quant_map").float()[stored.long()]
        scales = self._module.read("weight.nested_absmax").float()[indices(range(len(stored))) // run]
        return values * scales + self._state.nested_offset


def _read_state(module: StoredModule) -> _QuantState:
    """Parse the module's quant state, which is JSON in a tensor of bytes."""
    key = next(filter(module.has, STATES))
    module.check(key, _BYTES)
    try:
        raw = dict(json.loads(module.read(key).numpy().tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise module.refusal(key, "doesn't hold a JSON object") from None
    defaults = {} if raw.get("nested_blocksize") else {"nested_offset": 0}
    state = parse_fields(_QuantState, defaults | raw, f"the tensor {module.name}.{key}")
    if state.shape != (module.out_features, module.in_features):
        raise module.refusal(
            key, f"is for a weight of another shape than {[module.out_features, module.in_features]}"
        )
    return state
