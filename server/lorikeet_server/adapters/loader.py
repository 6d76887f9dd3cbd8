"""Turns an adapter's folder into the back end's packed form."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, LowRank, Update
from lorikeet_server.adapters.config import LoraConfig, endings
from lorikeet_server.adapters.placement import Pair, place
from lorikeet_server.errors import RefusalError
from lorikeet_server.files import brief
from lorikeet_server.model.share import Share
from lorikeet_server.tensor_file import TensorFile, raw_bytes

logger = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
_CHANGED = "its files changed while they were being loaded; try again"


@dataclass(frozen=True)
class LoadedAdapter:
    packed: object
    size_bytes: int
    digest: bytes


class AdapterLoader:
    """Each shard reads the whole adapter, so that equal digests prove that all have the same version."""

    def __init__(self, share: Share, backend: Backend[Any, Any]) -> None:
        self._share = share
        self._spec = share.spec
        self._backend = backend

    def check(self, folder: Path) -> int:
        """Return the bytes that the adapter will take, having read none of its weights."""
        config = LoraConfig(folder)
        with _open_weights(folder) as file:
            pairs = place(file.entries, config, self._spec)
            size = self._backend.adapter_bytes(self._updates(pairs, file.describe))
        # PEFT saves such a config when it is given names that the base doesn't have.
        if idle := config.named_targets - {name for pair in pairs for name in endings(pair.module)}:
            logger.warning(
                "The adapter in %r has no tensors for its targets %s", str(folder), brief(sorted(idle))
            )
        return size

    def load(self, folder: Path, max_bytes: int) -> LoadedAdapter:
        config = LoraConfig(folder)
        with _open_weights(folder) as file:
            pairs = place(file.entries, config, self._spec)
            size = self._backend.adapter_bytes(self._updates(pairs, file.describe))
            if size > max_bytes:
                raise RefusalError(_CHANGED)
            digest = hashlib.sha256(repr([(pair.module, pair.scale) for pair in pairs]).encode())

            def read(name: str) -> Tensor:
                tensor = file.read(name)
                if not all(map(math.isfinite, torch.aminmax(tensor))):
                    raise RefusalError(f"the tensor {name} holds NaN or infinity; use an earlier checkpoint")
                digest.update(f"{tensor.dtype}{tensor.shape}".encode())
                digest.update(raw_bytes(tensor))
                return tensor

            updates = self._updates(pairs, read)
        if LoraConfig(folder) != config:  # or new weights could get the old scale
            raise RefusalError(_CHANGED)
        return LoadedAdapter(self._backend.pack_adapter(updates), size, digest.digest())

    def _updates(self, pairs: list[Pair], tensor: Callable[[str], Tensor]) -> dict[int, Update]:
        terms: dict[int, list[LowRank]] = {}
        for pair in pairs:
            parts, a, b = pair.linear.parts, tensor(pair.a), tensor(pair.b)
            site, first_part = self._spec.site_of(pair.layer, parts[0])
            mine = [self._share.take(pair.linear, part, b.__getitem__) for part in parts]
            inputs = self._share.of(parts[0])[1]
            term = LowRank(a[:, inputs], dict(enumerate(mine, first_part)), pair.scale)
            terms.setdefault(site, []).append(term)
        return {site: Update(tuple(site_terms)) for site, site_terms in terms.items()}


@contextmanager
def _open_weights(folder: Path) -> Iterator[TensorFile]:
    """Also refuses weights that were overwritten meanwhile: they could be half of each version."""
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise RefusalError(
            "it has only adapter_model.bin, which isn't supported yet; save it with safe_serialization=True"
        )
    with TensorFile(folder / WEIGHTS) as file:
        yield file
        if file.was_rewritten():
            raise RefusalError(_CHANGED)
