"""The fast path for plain LoRA, whose A and B matrices are all just views of its file.

A fleet's adapters mostly come from a few training recipes, and differ only in their values. Where each value
belongs follows from the config and the file's header, so it is worked out once for each such layout.

To check and load a rank-16 bfloat16 adapter on all layers, this takes 81 ms of CPU time instead of 192 for
Phi-3-mini, and 26 ms instead of 148 for SmolLM2-135M.
"""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from io import BufferedReader
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.interface import LowRank, Update
from lorikeet_proto.shard_pb2 import CheckAdapterResponse
from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.placement import AdaptedModule
from lorikeet_server.adapters.saved import CHANGED, WEIGHTS, SavedAdapter, open_adapter
from lorikeet_server.adapters.updates import UpdateBuilder
from lorikeet_server.checkpoint.files import MAX_JSON_BYTES, open_file
from lorikeet_server.checkpoint.weight_files import FLOAT_TYPES, SafetensorsFile
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError

_KEPT = 64
_LARGEST_CONFIG = 1 << 16  # bytes
_Window = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides and offset, in elements
_Term = tuple[_Window, dict[int, _Window], float, tuple[int, ...]]  # the fields of a LowRank
# A float is finite if its bits, without the sign, are below these.
_INFINITY_BITS = {torch.float32: 0x7F80_0000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


@dataclass(frozen=True)
class FileLayout:
    traits: CheckAdapterResponse
    dtype: torch.dtype
    terms: dict[int, list[_Term]]  # by site
    interleaved: list[_Window]  # each B whose parts alternate, as [heads, parts, the rest]
    digest: bytes  # of the places and scales, without the values


class FastLoader:
    """Both methods return None for an adapter that needs the general path, which also explains any fault."""

    def __init__(
        self, partition: Partition, describe: Callable[[SavedAdapter, UpdateBuilder], CheckAdapterResponse]
    ) -> None:
        self._partition = partition
        self._describe = describe
        self._hashing = ThreadPoolExecutor(thread_name_prefix="digest")
        self._cached_layout = lru_cache(_KEPT)(self._read_layout)

    def find(self, folder: Path) -> FileLayout | None:
        with suppress(OSError, _NotPlainError), _open_weights(folder) as file:
            return self._find(_stamp(folder, file))
        return None

    def read(self, folder: Path) -> tuple[FileLayout, dict[int, Update], Future[bytes]] | None:
        """The adapter's layout, its updates, and its content's digest, which is computed during packing."""
        with suppress(OSError, _NotPlainError), _open_weights(folder) as file:
            layout = self._find(stamp := _stamp(folder, file))
            data = np.empty(stamp.data_bytes, np.uint8)  # NumPy asks for huge pages, and torch doesn't
            is_finite = file.readinto(data.data) == len(data) and _is_finite(data, layout.dtype)
            if not stamp.is_current(file):
                raise RefusalError(CHANGED)
            if is_finite:
                digest = self._hashing.submit(_digest, layout.digest, data)
                if layout.interleaved:  # such a B is reordered in place
                    digest.result()
                return layout, _updates(layout, torch.from_numpy(data).view(layout.dtype)), digest
        return None

    def _find(self, stamp: "_Stamp") -> FileLayout:
        if (layout := self._cached_layout(stamp)) is None:
            raise _NotPlainError
        return layout

    def _read_layout(self, stamp: "_Stamp") -> FileLayout | None:
        with open_adapter(stamp.folder, self._partition.spec, shapes_only=True) as adapter:
            layout = self._work_out(adapter)
        with _open_weights(stamp.folder) as again:
            if not stamp.is_current(again):  # the layout may be another file's, and must not be cached
                raise _NotPlainError
        return layout

    def _work_out(self, adapter: SavedAdapter) -> FileLayout | None:
        file, modules = adapter.file, adapter.placement.modules
        if (
            not isinstance(file, SafetensorsFile)
            or adapter.placement.classifier
            or not all(map(_is_plain, modules))
        ):
            return None
        types = {FLOAT_TYPES.get(entry.dtype) for entry in file.entries.values()}
        if len(types) > 1 or (dtype := types.pop()) is None or dtype not in _INFINITY_BITS:
            return None
        count = sum(file.describe(name).numel() for name in file.entries)
        numbers = torch.empty(count, dtype=dtype, device="meta")

        def window_on(name: str, _needed: bool) -> Tensor:
            first, end = (offset // dtype.itemsize for offset in file.entries[name].data_offsets)
            return numbers[first:end].view(file.entries[name].shape)

        collected = UpdateBuilder(self._partition, _no_base)
        # `_updates` first stacks the parts of an interleaved B where it lies, so that each is a view too.
        stacked = [replace(each, module=replace(each.module, interleaved=False)) for each in modules]
        interleaved = [
            _window(window_on(each.tensors["b"], False).view(linears[0].heads, len(linears), -1))
            for each in modules
            if each.module.interleaved and (linears := each.module.linears)
        ]
        collected.add(replace(adapter.placement, modules=stacked), window_on)
        updates = collected.result()
        factors = (
            each for site in updates.values() for term in site.terms for each in (term.a, *term.b.values())
        )
        if any(each.untyped_storage() is not numbers.untyped_storage() for each in factors):
            return None  # it has separate experts, which are unevenly spaced in the file
        terms = {
            site: [
                (_window(each.a), {part: _window(b) for part, b in each.b.items()}, each.scale, each.experts)
                for each in update.terms
            ]
            for site, update in updates.items()
        }
        places = [
            (each.transposed_pair, [file.entries[name] for name in each.tensors.values()]) for each in modules
        ]
        places += [
            (False, [file.entries[name] for name in each.a + each.b]) for each in adapter.placement.experts
        ]
        digest = hashlib.sha256(adapter.digest.digest() + repr(places).encode()).digest()
        return FileLayout(self._describe(adapter, collected), dtype, terms, interleaved, digest)


class _NotPlainError(Exception):
    pass


@dataclass(frozen=True)
class _Stamp:
    """The state of an adapter's files. Stamps are equal if their layouts are."""

    key: bytes  # a hash of the config, the header and the file's size
    folder: Path = field(compare=False)
    data_bytes: int = field(compare=False)
    modified: int = field(compare=False)

    def is_current(self, weights: BufferedReader) -> bool:
        now = _stamp(self.folder, weights)
        return now == self and now.modified == self.modified


def _open_weights(folder: Path) -> BufferedReader:
    if not ((folder / WEIGHTS).is_file() and (folder / CONFIG).is_file()):
        raise _NotPlainError
    return open_file(folder / WEIGHTS)


def _stamp(folder: Path, weights: BufferedReader) -> _Stamp:
    """Stamp the adapter's files, and leave `weights` at the end of its header."""
    status = os.fstat(weights.fileno())
    weights.seek(0)
    header = weights.read(min(int.from_bytes(weights.read(8), "little"), MAX_JSON_BYTES))
    with open_file(folder / CONFIG) as config:
        key = hashlib.sha256(
            b"%d %d " % (status.st_size, len(header)) + header + config.read(_LARGEST_CONFIG)
        )
        if config.peek(1):
            raise _NotPlainError
    return _Stamp(key.digest(), folder, status.st_size - weights.tell(), status.st_mtime_ns)


def _digest(layout_digest: bytes, data: NDArray[np.uint8]) -> bytes:
    digest = hashlib.sha256(layout_digest)
    digest.update(data.data)
    return digest.digest()


def _is_plain(placed: AdaptedModule) -> bool:
    """A table's A or B is padded, so it is no view of the file. Nor is a transposed, interleaved B."""
    is_scattered = placed.module.interleaved and placed.transposed_pair
    return placed.tensors.keys() == {"a", "b"} and not (placed.module.table or is_scattered)


def _no_base(*_: object, **__: object) -> Tensor:
    raise AssertionError("plain LoRA needs none of the base's weights")


def _updates(layout: FileLayout, numbers: Tensor) -> dict[int, Update]:
    def term(a: _Window, bs: dict[int, _Window], scale: float, experts: tuple[int, ...]) -> LowRank:
        views = {part: numbers.as_strided(*b) for part, b in bs.items()}
        return LowRank(numbers.as_strided(*a), views, scale, experts)

    for window in layout.interleaved:
        b = numbers.as_strided(*window)
        b.view(-1).copy_(b.transpose(0, 1).clone(memory_format=torch.contiguous_format).view(-1))
    return {site: Update(tuple(term(*each) for each in terms)) for site, terms in layout.terms.items()}


def _window(tensor: Tensor) -> _Window:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _is_finite(data: NDArray[np.uint8], dtype: torch.dtype) -> bool:
    """Compare bits: the largest signed integer is the most positive float, and unsigned the most negative."""
    size, limit = dtype.itemsize, _INFINITY_BITS[dtype]
    sign = 1 << (8 * size - 1)
    return int(data.view(f"<i{size}").max()) < limit and int(data.view(f"<u{size}").max()) < sign + limit
