"""Weights `scales * (codes - zeros)` with the codes packed into 32-bit words: GPTQ, AWQ, compressed-tensors.

Each input belongs to a group, which has a scale and a zero point in each column.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule, ceil_div, indices, span
from lorikeet_server.distributed.partition import ALL
from lorikeet_server.errors import RefusalError

_WORDS = (torch.int32,)
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight columns is


class IntegerWeight(ABC):
    def __init__(self, module: StoredModule, bits: int, group_of: Tensor) -> None:
        self.bits = bits
        self.group_of = group_of  # [inputs]
        self._module = module

    @abstractmethod
    def codes(self, columns: range, inputs: range) -> Tensor:
        """uint8 [out_features, in_features]."""

    @abstractmethod
    def scales(self, columns: range) -> Tensor:
        """[out_features, groups]."""

    @abstractmethod
    def zeros(self, columns: range) -> Tensor:
        """uint8 [out_features, groups]."""

    def floats(self, columns: range, inputs: range) -> Tensor:
        groups = self.group_of[span(inputs)]
        levels = self.codes(columns, inputs).float().sub_(self.zeros(columns)[:, groups])
        return levels.mul_(self.scales(columns)[:, groups])

    def _unpacked(self, read: Callable[[slice], Tensor], wanted: range, awq: bool = False) -> Tensor:
        """Some of the fields of each row. `read` gives some of the words of each row."""
        per_word = 32 // self.bits
        words = read(slice(wanted.start // per_word, ceil_div(wanted.stop, per_word)))
        fields = words.reshape(-1).contiguous().view(torch.uint8)  # the lowest bits come first
        if self.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=1)
        fields = fields.view(*words.shape, per_word)
        fields = (fields[..., _AWQ_FIELDS] if awq else fields).flatten(1)
        return fields[:, wanted.start % per_word :][:, : len(wanted)]


class Gptq(IntegerWeight):
    """A word holds neighbouring inputs' codes, or neighbouring columns' zero points."""

    def __init__(self, module: StoredModule) -> None:
        shapes = {(ceil_div(module.inputs * bits, 32), module.columns): bits for bits in (4, 8)}
        bits = shapes[module.check("qweight", _WORDS, *shapes)]  # type: ignore[index]
        super().__init__(module, bits, _check_groups_first(module, bits))
        # Only the config tells the two formats apart, and the wrong one turns every answer into nonsense.
        if module.scheme.symmetric and (self.zeros(range(module.columns)) == 2 ** (bits - 1) + 1).all():
            raise RefusalError(
                f"the zero points in {module.name}.qzeros are all 1 too high for symmetric weights; "
                'set `checkpoint_format` to "gptq_v2" in the quantisation\'s config'
            )

    def codes(self, columns: range, inputs: range) -> Tensor:
        return self._unpacked(lambda words: self._module.read("qweight", words, span(columns)).T, inputs)

    def scales(self, columns: range) -> Tensor:
        return self._module.read("scales", ALL, span(columns)).T

    def zeros(self, columns: range) -> Tensor:
        # As in GPTQModel, the offset goes by the word: a zero point of 0 has borrowed from its neighbour.
        offset = self._module.scheme.zero_offset * (0x11111111 if self.bits == 4 else 0x01010101)
        return self._unpacked(lambda words: self._module.read("qzeros", ALL, words) + offset, columns).T


class Awq(IntegerWeight):
    """A word holds eight columns' codes or zero points, the even ones first."""

    def __init__(self, module: StoredModule) -> None:
        module.check("qweight", _WORDS, (module.inputs, ceil_div(module.columns, 8)))
        super().__init__(module, 4, _check_groups_first(module, 4))

    def codes(self, columns: range, inputs: range) -> Tensor:
        whole_rows = self._module.read("qweight", span(inputs))  # one read, and not one for each input
        return self._unpacked(lambda words: whole_rows[:, words], columns, awq=True).T

    def scales(self, columns: range) -> Tensor:
        return self._module.read("scales", ALL, span(columns)).T

    def zeros(self, columns: range) -> Tensor:
        return self._unpacked(lambda words: self._module.read("qzeros", ALL, words), columns, awq=True).T


class PackQuantized(IntegerWeight):
    """compressed-tensors' signed codes, to which it adds half their range as it packs them."""

    def __init__(self, module: StoredModule) -> None:
        shapes = {(module.columns, ceil_div(module.inputs * bits, 32)): bits for bits in (4, 8)}
        bits = shapes[module.check("weight_packed", _WORDS, *shapes)]  # type: ignore[index]
        module.check("weight_shape", (torch.int32, torch.int64), (2,))
        if module.read("weight_shape").tolist() != [module.columns, module.inputs]:
            raise module.refusal("weight_shape", f"doesn't hold {[module.columns, module.inputs]}")
        groups = (1, *module.check("weight_scale", FLOATS))[-1]
        module.check("weight_scale", FLOATS, (module.columns, groups))
        if module.has("weight_zero_point"):
            packed = module.describe("weight_zero_point").dtype in _WORDS  # early versions didn't pack them
            rows = ceil_div(module.columns * bits, 32) if packed else module.columns
            module.check("weight_zero_point", (*_WORDS, torch.int8), (rows, groups))
        super().__init__(module, bits, _group_of(module, "weight_g_idx", "weight_scale", groups))

    def codes(self, columns: range, inputs: range) -> Tensor:
        return self._unpacked(lambda words: self._module.read("weight_packed", span(columns), words), inputs)

    def scales(self, columns: range) -> Tensor:
        return self._module.read("weight_scale", span(columns))

    def zeros(self, columns: range) -> Tensor:
        middle = 1 << (self.bits - 1)
        if not self._module.has("weight_zero_point"):
            return torch.full_like(self.scales(columns), middle, dtype=torch.uint8)
        stored = self._module.read("weight_zero_point")
        if stored.dtype in _WORDS:
            return self._unpacked(lambda words: stored[words].T, columns).T
        return (stored[span(columns)].int() + middle).to(torch.uint8)


def _check_groups_first(module: StoredModule, bits: int) -> Tensor:
    """GPTQ's and AWQ's scales and zero points have a row for each group. Returns each input's group."""
    groups = (*module.check("scales", FLOATS), 1)[0]
    module.check("scales", FLOATS, (groups, module.columns))
    module.check("qzeros", _WORDS, (groups, ceil_div(module.columns * bits, 32)))
    return _group_of(module, "g_idx", "scales", groups)


def _group_of(module: StoredModule, key: str, scales: str, groups: int) -> Tensor:
    """With act-order, a tensor tells. Otherwise neighbours share a group."""
    if module.has(key):
        module.check(key, (torch.int32, torch.int64), (module.inputs,))
        given = module.read(key).long()
        if given.min() >= 0 and given.max() < groups:
            return given
        if (given != -1).any():  # which is how compressed-tensors leaves it unset
            raise module.refusal(key, f"names groups outside the {groups} that there are")
    return indices(range(module.inputs)) // module.tile(scales, (module.columns, groups))[1]
