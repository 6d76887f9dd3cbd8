"""Reads PyTorch's own files, such as pytorch_model.bin, as weights only: no code in them is run."""

import errno
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from lorikeet_server.checkpoint.files import file_stamp, open_file, read_opening, unreadable
from lorikeet_server.checkpoint.weight_files import FLOAT_TYPES, unsupported_type
from lorikeet_server.errors import RefusalError


class PickleFile:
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

    def read(self, name: str, rows: slice, columns: slice) -> Tensor:
        self.describe(name)
        whole = self.entries[name].detach()
        return whole[(rows, columns)[: whole.dim()]].clone(memory_format=torch.contiguous_format)


def _is_weight(item: tuple[object, object]) -> bool:
    name, value = item
    return (
        isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    )
