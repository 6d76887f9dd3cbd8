"""A short way to load plain LoRA, whose updates are all windows on its file.

A fleet's adapters mostly come from a few training recipes, and differ only in their numbers. Where those
belong follows from the config and the file's header, so it is worked out once for each such layout.
"""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorikeet_kernels.interface import LowRank, Update
from lorikeet_proto.shard_pb2 import CheckAdapterResponse
from lorikeet_server.adapters.config import CONFIG
from lorikeet_server.adapters.placement import Placed
from lorikeet_server.adapters.saved import CHANGED, WEIGHTS, SavedAdapter, open_adapter
from lorikeet_server.adapters.updates import Updates
from lorikeet_server.checkpoint.files import MAX_JSON_BYTES, open_file
from lorikeet_server.checkpoint.weight_files import FLOAT_TYPES, SafetensorsFile
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError

_KEPT = 64
_LARGEST_CONFIG = 1 << 16  # bytes
_Window = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides and offset, in numbers
# A float is finite if its bits, without the sign, are below these.
_INFINITY_BITS = {torch.float32: 0x7F80_0000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


@dataclass(frozen=True)
class Layout:
    traits: CheckAdapterResponse
    dtype: torch.dtype
    terms: dict[int, list[tuple[_Window, dict[int, _Window], float]]]  # for each site: A, B and the scale
    digest: bytes  # of what the numbers mean


class Layouts:
    """Both methods return None for an adapter that must go the long way, which also explains any fault."""

    def __init__(
        self, share: Partition, describe: Callable[[SavedAdapter, Updates], CheckAdapterResponse]
    ) -> None:
        self._share = share
        self._describe = describe
        self._known = dict[bytes, Layout | None]()  # oldest first
        self._lock = threading.Lock()

    def find(self, folder: Path) -> Layout | None:
        with suppress(OSError, _NoShortWayError), _open_weights(folder) as file:
            return self._find(folder, _stamp(folder, file))
        return None

    def read(self, folder: Path) -> tuple[Layout, dict[int, Update], bytes] | None:
        """With its updates, and the digest of its content."""
        with suppress(OSError, _NoShortWayError), _open_weights(folder) as file:
            layout = self._find(folder, stamp := _stamp(folder, file))
            data = np.empty(stamp.data_bytes, np.uint8)  # NumPy asks for huge pages, and torch doesn't
            is_finite = file.readinto(data.data) == len(data) and _is_finite(data, layout.dtype)
            if _stamp(folder, file) != stamp:
                raise RefusalError(CHANGED)
            if is_finite:
                digest = hashlib.sha256(layout.digest)
                digest.update(data.data)
                return layout, _updates(layout, torch.from_numpy(data).view(layout.dtype)), digest.digest()
        return None

    def _find(self, folder: Path, stamp: "_Stamp") -> Layout:
        with self._lock:
            is_known, layout = stamp.key in self._known, self._known.get(stamp.key)
        if not is_known:
            with open_adapter(folder, self._share.spec, shapes_only=True) as adapter:
                layout = self._work_out(adapter)
            with _open_weights(folder) as again:
                if _stamp(folder, again) != stamp:
                    raise _NoShortWayError
            with self._lock:
                self._known[stamp.key] = layout
                if len(self._known) > _KEPT:
                    del self._known[next(iter(self._known))]
        if layout is None:
            raise _NoShortWayError
        return layout

    def _work_out(self, adapter: SavedAdapter) -> Layout | None:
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

        collected = Updates(self._share, _no_base)
        collected.add(adapter.placement, window_on)
        terms = {
            site: [
                (_window(each.a), {part: _window(b) for part, b in each.b.items()}, each.scale)
                for each in update.terms
            ]
            for site, update in collected.result().items()
        }
        places = [
            (each.transposed_pair, [file.entries[name] for name in each.tensors.values()]) for each in modules
        ]
        digest = hashlib.sha256(adapter.digest.digest() + repr(places).encode()).digest()
        return Layout(self._describe(adapter, collected), dtype, terms, digest)


class _NoShortWayError(Exception):
    pass


class _Stamp(NamedTuple):
    key: bytes  # of all but the numbers
    data_bytes: int
    modified: int


def _open_weights(folder: Path) -> BufferedReader:
    if not ((folder / WEIGHTS).is_file() and (folder / CONFIG).is_file()):
        raise _NoShortWayError
    return open_file(folder / WEIGHTS)


def _stamp(folder: Path, weights: BufferedReader) -> _Stamp:
    """Leaves the file at the end of its header."""
    status = os.fstat(weights.fileno())
    weights.seek(0)
    header = weights.read(min(int.from_bytes(weights.read(8), "little"), MAX_JSON_BYTES))
    with open_file(folder / CONFIG) as config:
        key = hashlib.sha256(
            b"%d %d " % (status.st_size, len(header)) + header + config.read(_LARGEST_CONFIG)
        )
        if config.peek(1):
            raise _NoShortWayError
    return _Stamp(key.digest(), status.st_size - weights.tell(), status.st_mtime_ns)


def _is_plain(placed: Placed) -> bool:
    """A table's pair is padded and an interleaved one regrouped, so neither is a window."""
    linear, in_block = placed.module.linear, placed.module.layer is not None
    return placed.tensors.keys() == {"a", "b"} and in_block and linear is not None and not linear.interleaved


def _no_base(*_: object, **__: object) -> Tensor:
    raise AssertionError("plain LoRA needs none of the base's weights")


def _updates(layout: Layout, numbers: Tensor) -> dict[int, Update]:
    def term(a: _Window, bs: dict[int, _Window], scale: float) -> LowRank:
        return LowRank(
            numbers.as_strided(*a), {part: numbers.as_strided(*b) for part, b in bs.items()}, scale
        )

    return {site: Update(tuple(term(*each) for each in terms)) for site, terms in layout.terms.items()}


def _window(tensor: Tensor) -> _Window:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _is_finite(data: NDArray[np.uint8], dtype: torch.dtype) -> bool:
    """As signed integers the positive floats come last, and as unsigned ones the negative."""
    size, limit = dtype.itemsize, _INFINITY_BITS[dtype]
    sign = 1 << (8 * size - 1)
    return int(data.view(f"<i{size}").max()) < limit and int(data.view(f"<u{size}").max()) < sign + limit
