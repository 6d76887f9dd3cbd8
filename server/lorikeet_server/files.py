"""Reads the JSON and safetensors files of models and adapters.

Tensors are read, not mapped as the safetensors library does. A mapped file that someone truncates, as `cp`
does when it replaces an adapter, kills the process with SIGBUS; and a mapped checkpoint would count twice
in the resident memory while it is packed.
"""

import json
import math
import os
import stat
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lorikeet_server.errors import RefusalError

ALL = slice(None)
_FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LFS_POINTER = b"version https://git-lfs"
_MAX_JSON_BYTES = 32 << 20


def read_json(path: Path) -> dict[str, Any]:
    try:
        with _open(path) as file:
            content = json.loads(file.read(_MAX_JSON_BYTES))  # from bytes, it takes a BOM and UTF-16 too
    except OSError as error:
        raise _unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"{path} is not valid JSON ({error}); repair it or fetch it again") from error
    if not isinstance(content, dict):
        raise RefusalError(f"{path} doesn't hold a JSON object; repair it or fetch it again")
    return content


def brief(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = json.dumps(value)
    return text if len(text) <= 120 else text[:117] + "..."


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> Self:
        shape, (start, end) = raw["shape"], raw["data_offsets"]
        if not isinstance(raw["dtype"], str) or not isinstance(shape, list):
            raise TypeError
        if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
            raise ValueError
        return cls(raw["dtype"], tuple(shape), (start, end))


class TensorFile:
    """An open safetensors file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open(path)
        try:
            self._opened = os.fstat(self._file.fileno())
            self.entries = self._read_header()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def describe(self, name: str) -> Tensor:
        """The tensor's shape and type, on the meta device."""
        entry = self.entries[name]
        if entry.dtype not in _FLOAT_TYPES:
            raise RefusalError(
                f"the tensor {brief(name)} has the type {brief(entry.dtype)}, which isn't supported; "
                "use a copy in float32, bfloat16 or float16"
            )
        start, end = entry.data_offsets
        if end - start != math.prod(entry.shape) * _FLOAT_TYPES[entry.dtype].itemsize:
            raise self._damaged(f"the size of {brief(name)} doesn't fit its shape")
        if math.prod(filter(None, entry.shape)) >= 2**60:  # beside a 0, any size would fit the data
            raise self._damaged(f"the shape of {brief(name)} is impossible")
        return torch.empty(entry.shape, dtype=_FLOAT_TYPES[entry.dtype], device="meta")

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """A vector or a matrix, or only a window of it."""
        whole = self.describe(name)
        window = whole[(rows, columns)[: whole.dim()]]
        tensor = torch.empty(window.shape, dtype=window.dtype)
        start = self._data_start + self.entries[name].data_offsets[0]
        start += int(window.storage_offset()) * whole.itemsize
        runs = 1 if window.is_contiguous() else len(window)
        stride = whole.stride(0) * whole.itemsize if runs > 1 else 0
        target, length, size = raw_bytes(tensor), tensor.nbytes // runs, 0
        try:
            for run in range(runs):
                self._file.seek(start + run * stride)
                size += self._file.readinto(target[run * length : (run + 1) * length])
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if size != tensor.nbytes:
            raise self._damaged("it is cut short")
        return tensor

    def was_rewritten(self) -> bool:
        now = os.fstat(self._file.fileno())
        return (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns)

    def _read_header(self) -> dict[str, Entry]:
        size = self._opened.st_size
        opening = self._file.read(len(_LFS_POINTER))
        if opening == _LFS_POINTER:
            raise RefusalError(f"{self.path} is a Git LFS pointer; fetch the weights with `git lfs pull`")
        header_size = int.from_bytes(opening[:8], "little")
        self._data_start = 8 + header_size
        if size == 0:
            raise self._damaged("it is empty")
        if self._data_start > size or header_size > _MAX_JSON_BYTES:
            raise self._damaged("it is cut short, or in another format")
        self._file.seek(8)
        try:
            header = dict(json.loads(self._file.read(header_size)))
            header.pop("__metadata__", None)
            entries = {name: Entry.parse(raw) for name, raw in header.items()}
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise self._damaged("its header can't be read") from error
        end = 0
        for start, next_end in sorted(entry.data_offsets for entry in entries.values()):
            if start != end or next_end < start:
                raise self._damaged("its tensors overlap or leave gaps")
            end = next_end
        if self._data_start + end != size:
            raise self._damaged(f"it has {size} bytes, and its header promises {self._data_start + end}")
        return entries

    def _damaged(self, how: str) -> RefusalError:
        return RefusalError(f"{self.path} is not a whole safetensors file: {how}; save or fetch it again")


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _open(path: Path) -> BufferedReader:
    try:
        # Opening a pipe would otherwise hold this thread until someone writes to it.
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    except OSError as error:
        raise _unreadable(path, error) from error
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise RefusalError(f"{path} is not a regular file; put the file itself there")
    return file


def _unreadable(path: Path, error: OSError) -> RefusalError:
    if isinstance(error, FileNotFoundError):
        return RefusalError(f"{path} is missing; put it there")
    return RefusalError(f"{path} can't be read ({error.strerror}); check the file and its permissions")
