"""Reads the weight files of models and adapters: safetensors, and PyTorch's pickles.

The safetensors library isn't used. Even with `backend="pread"`, version 0.8 maps a file while it opens it, so
a file that is truncated just then, as `cp` does to replace an adapter, kills the process with SIGBUS. It also
holds the GIL while it reads, which stalls the steps, and reads a whole tensor for any slice of it.
"""

import errno
import json
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lorikeet_server.checkpoint.files import (
    MAX_JSON_BYTES,
    brief,
    file_stamp,
    open_file,
    read_opening,
    unreadable,
)
from lorikeet_server.errors import RefusalError

ALL = slice(None)
FLOAT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
# Only a checkpoint that says it is quantised may have integers. Anywhere else they would pass for weights.
QUANTIZED_TYPES = FLOAT_TYPES | {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}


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


class SafetensorsFile:
    """An open safetensors file."""

    def __init__(self, path: Path, types: Mapping[str, torch.dtype] = FLOAT_TYPES) -> None:
        self.path, self._types = path, types
        self._file = open_file(path)
        try:
            self._opened = os.fstat(self._file.fileno())
            self.entries = self._read_header()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def describe(self, name: str) -> Tensor:
        """The tensor on the meta device, which has only its shape and type."""
        entry = self.entries[name]
        if entry.dtype not in self._types:
            raise unsupported_type(name, entry.dtype)
        start, end = entry.data_offsets
        if end - start != math.prod(entry.shape) * self._types[entry.dtype].itemsize:
            raise self._damaged(f"the size of {brief(name)} doesn't fit its shape")
        if math.prod(filter(None, entry.shape)) >= 2**60:  # with one size of 0, any others fit the data
            raise self._damaged(f"the shape of {brief(name)} is impossible")
        return torch.empty(entry.shape, dtype=self._types[entry.dtype], device="meta")

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Read a tensor, or only a window of its first two dimensions."""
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
                size += self._read_at(start + run * stride, target[run * length : (run + 1) * length])
        except OSError as error:
            raise unreadable(self.path, error) from error
        if size != tensor.nbytes:
            raise self._damaged("it is cut short")
        return tensor

    def read_rows(self, name: str, rows: Sequence[int | None]) -> Tensor:
        """Read scattered rows of a matrix. None gives a row of zeros."""
        whole = self.describe(name)
        tensor = torch.zeros(len(rows), whole.shape[1], dtype=whole.dtype, device="cpu")
        start, length = self._data_start + self.entries[name].data_offsets[0], whole.shape[1] * whole.itemsize
        target = raw_bytes(tensor)
        try:
            for index, row in enumerate(rows):
                place = target[index * length : (index + 1) * length]
                if row is not None and self._read_at(start + row * length, place) != length:
                    raise self._damaged("it is cut short")
        except OSError as error:
            raise unreadable(self.path, error) from error
        return tensor

    def was_rewritten(self) -> bool:
        now = os.fstat(self._file.fileno())
        return (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns)

    def _read_at(self, offset: int, target: memoryview) -> int:
        """Any thread may call this. One read brings at most 2 GiB, and none at the file's end."""
        done = 0
        while done < len(target) and (
            count := os.preadv(self._file.fileno(), [target[done:]], offset + done)
        ):
            done += count
        return done

    def _read_header(self) -> dict[str, Entry]:
        size = self._opened.st_size
        opening = read_opening(self._file, self.path)
        header_size = int.from_bytes(opening[:8], "little")
        self._data_start = 8 + header_size
        if size == 0:
            raise self._damaged("it is empty")
        if self._data_start > size or header_size > MAX_JSON_BYTES:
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


def unsupported_type(name: str, dtype: str) -> RefusalError:
    return RefusalError(
        f"the tensor {brief(name)} has the type {brief(dtype)}, which isn't supported; "
        "use a copy in float32, bfloat16 or float16"
    )


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class PickleFile:
    """A file such as pytorch_model.bin, loaded as weights only, so that no code in it is run."""

    def __init__(
        self, path: Path, mapped: bool = True, types: Mapping[str, torch.dtype] = FLOAT_TYPES
    ) -> None:
        """A file that may be overwritten must not be `mapped`, or that would kill the process."""
        with open_file(path) as file:
            self._path, self._stamp, self._types = path, file_stamp(path), types
            is_zip = read_opening(file, path).startswith(b"PK")  # the format before 2020 can't be mapped
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=mapped and is_zip)
        except pickle.UnpicklingError as error:
            raise RefusalError(
                f"{path} is damaged, or holds objects beside weights, which could run code; "
                "fetch it again, or convert it to safetensors"
            ) from error
        except Exception as error:  # a damaged file can raise nearly anything, even EINVAL
            if isinstance(error, OSError) and error.errno != errno.EINVAL:
                raise unreadable(path, error) from error
            raise RefusalError(f"{path} is not a whole PyTorch file; save or fetch it again") from error
        if not isinstance(content, dict) or not all(map(_is_weight, content.items())):
            raise RefusalError(f"{path} holds more than tensors by name; save the model with save_pretrained")
        self.entries: dict[str, Tensor] = content

    def close(self) -> None:
        self.entries = {}

    def was_rewritten(self) -> bool:
        return file_stamp(self._path) != self._stamp

    def describe(self, name: str) -> Tensor:
        if self.entries[name].dtype not in self._types.values():
            raise unsupported_type(name, str(self.entries[name].dtype))
        return self.entries[name].to("meta")

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        self.describe(name)
        whole = self.entries[name].detach()
        return whole[(rows, columns)[: whole.dim()]].clone(memory_format=torch.contiguous_format)


def _is_weight(item: tuple[object, object]) -> bool:
    name, value = item
    return (
        isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    )


WeightsFile = SafetensorsFile | PickleFile
