"""The base's original weights, for the adapters that replace some of them or are scaled by them (DoRA)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from lorikeet_server.checkpoint.reader import Checkpoint, open_checkpoint, stamp_of
from lorikeet_server.distributed.partition import ALL, Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.modules import Module
from lorikeet_server.model.spec import ModelSpec


class ReadBase(Protocol):
    def __call__(self, module: Module, part: str, kind: Literal["weight", "bias"]) -> Tensor:
        """The whole part, and not one shard's. A weight is [out_features, in_features]."""


class BaseWeights:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._folder, self._spec = folder, spec
        self._stamp = stamp_of(folder)

    @contextmanager
    def reader(self) -> Iterator[ReadBase]:
        """The checkpoint is opened at the first read, which most adapters never make."""
        with ExitStack() as stack:

            @cache
            def checkpoint() -> Checkpoint:
                if stamp_of(self._folder) != self._stamp:
                    raise RefusalError(
                        "it needs the base model's weight files, which have changed since the server "
                        "started; start the server again"
                    )
                return stack.enter_context(open_checkpoint(self._folder, self._spec))

            yield lambda module, part, kind: self._read(checkpoint(), module, part, kind)

    def _read(self, checkpoint: Checkpoint, module: Module, part: str, kind: str) -> Tensor:
        if not module.linear:
            return checkpoint.read(f"{checkpoint.norm_name(module.layer, module.norm)}.{kind}", ALL, ALL)
        if module.layer is not None:
            return checkpoint.read_part(Partition(self._spec), module.layer, part, kind)
        if part == "embedding":
            return checkpoint.read(checkpoint.tables[0], ALL, ALL).T
        return checkpoint.read(checkpoint.tables[-1] if kind == "weight" else checkpoint.head_bias, ALL, ALL)
