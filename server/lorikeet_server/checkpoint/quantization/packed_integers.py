"""Readers for GPTQ, AWQ and compressed-tensors: `scales * (codes - zeros)`, with codes in 32-bit words.

Each input belongs to a group, which has a scale and a zero point for each output.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule, ceil_div, indices, span
from lorikeet_server.checkpoint.weight_files import ALL
from lorikeet_server.errors import RefusalError

_WORDS = (torch.int32,)
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is


class IntegerWeight(ABC):
    def __init__(self, module: StoredModule, bits: int, group_of: Tensor) -> None:
        self.bits = bits
        self.group_of = group_of  # each input's group
        self._module = module

    @abstractmethod
    def codes(self, outputs: range, inputs: range) -> Tensor:
        """uint8 [out_features, in_features]."""

    @abstractmethod
    def scales(self, outputs: range) -> Tensor:
        """[out_features, groups]."""

    @abstractmethod
    def zeros(self, outputs: range) -> Tensor:
        """uint8 [out_features, groups]."""

    def floats(self, outputs: range, inputs: range) -> Tensor:
        groups = self.group_of[span(inputs)]
        levels = self.codes(outputs, inputs).float().sub_(self.zeros(outputs)[:, groups])
        return levels.mul_(self.scales(outputs)[:, groups])

    def _unpacked(self, read: Callable[[slice], Tensor], wanted: range, awq: bool = False) -> Tensor:
        """Unpack the `wanted` bit fields of each row. `read` gives a slice of each row's words."""
        per_word = 32 // self.bits
        words = read(slice(wanted.start // per_word, ceil_div(wanted.stop, per_word)))
        fields = words.reshape(-1).contiguous().view(torch.uint8)  # the lowest bits come first
        if self.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=1)
        fields = fields.view(*words.shape, per_word)
        fields = (fields[..., _AWQ_FIELDS] if awq else fields).flatten(1)
        return fields[:, wanted.start % per_word :][:, : len(wanted)]


class Gptq(IntegerWeight):
    """A word holds neighbouring inputs' codes, or neighbouring outputs' zero points."""

    def __init__(self, module: StoredModule) -> None:
        shapes = {(ceil_div(module.in_features * bits, 32), module.out_features): bits for bits in (4, 8)}
        bits = shapes[module.check("qweight", _WORDS, *shapes)]  # type: ignore[index]
        super().__init__(module, bits, _check_groups_first(module, bits))
        # Only the config tells the two formats apart, and the wrong one turns every answer into nonsense.
        if module.config.symmetric and (self.zeros(range(module.out_features)) == 2 ** (bits - 1) + 1).all():
            raise RefusalError(
                f"the zero points in {module.name}.qzeros are all 1 too high for symmetric weights; "
                'set `checkpoint_format` to "gptq_v2" in the quantisation\'s config'
            )

    def codes(self, outputs: range, inputs: range) -> Tensor:
        return self._unpacked(lambda words: self._module.read("qweight", words, span(outputs)).T, inputs)

    def scales(self, outputs: range) -> Tensor:
        return self._module.read("scales", ALL, span(outputs)).T

    def zeros(self, outputs: range) -> Tensor:
        # As in GPTQModel, the offset goes by the word: a zero point of 0 has borrowed from its neighbour.
        offset = self._module.config.zero_offset * (0x11111111 if self.bits == 4 else 0x01010101)
        return self._unpacked(lambda words: self._module.read("qzeros", ALL, words) + offset, outputs).T


class Awq(IntegerWeight):
    """A word holds eight outputs' codes or zero points, the even ones first."""

    def __init__(self, module: StoredModule) -> None:
        module.check("qweight", _WORDS, (module.in_features, ceil_div(module.out_features, 8)))
        super().__init__(module, 4, _check_groups_first(module, 4))

    def codes(self, outputs: range, inputs: range) -> Tensor:
        whole_rows = self._module.read("qweight", span(inputs))  # one read, and not one for each input
        return self._unpacked(lambda words: whole_rows[:, words], outputs, awq=True).T

    def scales(self, outputs: range) -> Tensor:
        return self._module.read("scales", ALL, span(outputs)).T

    def zeros(self, outputs: range) -> Tensor:
        return self._unpacked(lambda words: self._module.read("qzeros", ALL, words), outputs, awq=True).T


class PackQuantized(IntegerWeight):
    """compressed-tensors' signed codes, to which it adds half their range as it packs them."""

    def __init__(self, module: StoredModule) -> None:
        shapes = {(module.out_features, ceil_div(module.in_features * bits, 32)): bits for bits in (4, 8)}
        bits = shapes[module.check("weight_packed", _WORDS, *shapes)]  # type: ignore[index]
        module.check("weight_shape", (torch.int32, torch.int64), (2,))
        if module.read("weight_shape").tolist() != [module.out_features, module.in_features]:
            raise module.refusal("weight_shape", f"doesn't hold {[module.out_features, module.in_features]}")
        groups = (1, *module.check("weight_scale", FLOATS))[-1]
        module.check("weight_scale", FLOATS, (module.out_features, groups))
        if module.has("weight_zero_point"):
            packed = module.describe("weight_zero_point").dtype in _WORDS  # early versions didn't pack them
            rows = ceil_div(module.out_features * bits, 32) if packed else module.out_features
            module.check("weight_zero_point", (*_WORDS, torch.int8), (rows, groups))
        super().__init__(module, bits, _group_of(module, "weight_g_idx", "weight_scale", groups))

    def codes(self, outputs: range, inputs: range) -> Tensor:
        return self._unpacked(lambda words: self._module.read("weight_packed", span(outputs), words), inputs)

    def scales(self, outputs: range) -> Tensor:
        return self._module.read("weight_scale", span(outputs))

    def zeros(self, outputs: range) -> Tensor:
        middle = 1 << (self.bits - 1)
        if not self._module.has("weight_zero_point"):
            return torch.full_like(self.scales(outputs), middle, dtype=torch.uint8)
        stored = self._module.read("weight_zero_point")
        if stored.dtype in _WORDS:
            return self._unpacked(lambda words: stored[words].T, outputs).T
        return (stored[span(outputs)].int() + middle).to(torch.uint8)


def _check_groups_first(module: StoredModule, bits: int) -> Tensor:
    """Check GPTQ's or AWQ's scales and zero points, with a row for each group. Returns each input's group."""
    groups = (*module.check("scales", FLOATS), 1)[0]
    module.check("scales", FLOATS, (groups, module.out_features))
    module.check("qzeros", _WORDS, (groups, ceil_div(module.out_features * bits, 32)))
    return _group_of(module, "g_idx", "scales", groups)


def _group_of(module: StoredModule, key: str, scales: str, groups: int) -> Tensor:
    """Each input's group. With act-order a tensor gives it, and otherwise neighbours share a group."""
    if module.has(key):
        module.check(key, (torch.int32, torch.int64), (module.in_features,))
        given = module.read(key).long()
        if given.min() >= 0 and given.max() < groups:
            return given
        if (given != -1).any():  # which is how compressed-tensors leaves it unset
            raise module.refusal(key, f"names groups outside the {groups} that there are")
    return indices(range(module.in_features)) // module.tile(scales, (module.out_features, groups))[1]
