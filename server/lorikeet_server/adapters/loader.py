"""Turns an adapter's folder, or a blend of several, into the back end's packed form."""

import hashlib
import logging
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, Update
from lorikeet_proto.shard_pb2 import Blend, CheckAdapterResponse
from lorikeet_server.adapters.blend import blended
from lorikeet_server.adapters.classifier import Classifier, read_classifier
from lorikeet_server.adapters.fast_load import FastLoader
from lorikeet_server.adapters.saved import CHANGED, NO_EFFECT, SavedAdapter, open_adapter
from lorikeet_server.adapters.updates import ReadBase, UpdateBuilder
from lorikeet_server.checkpoint.reader import Checkpoint, open_checkpoint, stamp_of
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedAdapter:
    packed: object
    size_bytes: int
    digest: bytes
    vocab_size: int
    classifier: Classifier | None = None


class AdapterLoader:
    """Checks and loads adapters. Each rank reads all of one, so that equal digests prove equal versions."""

    def __init__(self, partition: Partition, backend: Backend[Any, Any], model_folder: Path) -> None:
        self._partition = partition
        self._backend = backend
        self._model_folder, self._model_stamp = model_folder, stamp_of(model_folder)
        self._fast = FastLoader(partition, lambda adapter, collected: self._describe([adapter], collected))

    def check(self, folder: Path, blend: Blend | None = None) -> CheckAdapterResponse:
        """Validate and describe an adapter. Of its weights, only those that replace the base's are read."""
        layout = None if blend else self._fast.find(folder)
        traits = layout.traits if layout else self._read(folder, blend, shapes_only=True)[1]
        for warning in traits.warnings:
            _warn_once(_name(folder, blend), warning)
        return traits

    def load(self, folder: Path, max_bytes: int, blend: Blend | None = None) -> LoadedAdapter:
        digest: bytes | Future[bytes]
        if blend is None and (plain := self._fast.read(folder)):
            (layout, updates, digest), classifier = plain, None
            traits = layout.traits
        else:
            updates, traits, digest, classifier = self._read(folder, blend, shapes_only=False)
        if traits.size_bytes > max_bytes:
            raise RefusalError(CHANGED)
        for warning in _no_effect_warnings(updates, traits):
            _warn_once(_name(folder, blend), warning)
        packed = self._backend.pack_adapter(updates)
        digest = digest if isinstance(digest, bytes) else digest.result()
        return LoadedAdapter(packed, traits.size_bytes, digest, traits.vocab_size, classifier)

    def _read(
        self, folder: Path, blend: Blend | None, shapes_only: bool
    ) -> tuple[dict[int, Update], CheckAdapterResponse, bytes, Classifier | None]:
        folders = [Path(each) for each in blend.folders] if blend else [folder]
        with ExitStack() as stack:
            adapters = [
                stack.enter_context(open_adapter(each, self._partition.spec, shapes_only)) for each in folders
            ]
            first, collected = adapters[0], UpdateBuilder(self._partition, self._base_reader(stack))
            self._require_room(first.placement.vocab_size)
            for placement, read in blended(blend, adapters) if blend else [(first.placement, first.read)]:
                collected.add(placement, read)
            head = first.placement.classifier
            classifier = read_classifier(head, first.read, folder, self._partition.spec) if head else None

        recipe = (list(blend.weights), blend.strategy, blend.density, blend.sign_method) if blend else ()
        digest = hashlib.sha256(repr((recipe, [each.digest.digest() for each in adapters])).encode()).digest()
        return collected.result(), self._describe(adapters, collected, blend, classifier), digest, classifier

    def _base_reader(self, stack: ExitStack) -> ReadBase:
        """A reader of the base's weights, for DoRA and replaced modules. It opens them on first use."""
        whole = Partition(self._partition.spec)

        @cache
        def checkpoint() -> Checkpoint:
            if stamp_of(self._model_folder) != self._model_stamp:
                raise RefusalError(
                    "it needs the base model's weight files, which have changed since the server started; "
                    "start the server again"
                )
            return stack.enter_context(open_checkpoint(self._model_folder, whole.spec))

        return lambda member, kind: checkpoint().read(member, kind, whole)

    def _describe(
        self,
        adapters: list[SavedAdapter],
        collected: UpdateBuilder,
        blend: Blend | None = None,
        classifier: Classifier | None = None,
    ) -> CheckAdapterResponse:
        first, updates = adapters[0], collected.result()
        vocab_size = first.placement.vocab_size
        changes = [f"{change}: {', '.join(parts)}" for change, parts in collected.changes.items()]
        changes += [f"vocabulary: {vocab_size} tokens"] * (vocab_size != self._partition.spec.vocab_size)
        changes += ["aLoRA: only from its invocation tokens on"] * bool(first.config.alora_invocation_tokens)
        changes += [f"classification head: {len(classifier.labels)} labels"] if classifier else []
        ranks = [each.highest_rank for each in adapters]
        traits = CheckAdapterResponse(
            size_bytes=self._backend.adapter_bytes(updates) + (classifier.size_bytes if classifier else 0),
            rank=sum(ranks) if blend and blend.strategy == "cat" else max(ranks),
            vocab_size=vocab_size,
            invocation=first.config.alora_invocation_tokens,
            changes=changes,
            labels=classifier.labels if classifier else (),
            warnings=() if blend else first.warnings(),
        )
        traits.warnings.extend(_no_effect_warnings(updates, traits))
        return traits

    def _require_room(self, vocab_size: int) -> None:
        if vocab_size > self._partition.max_vocab_size:
            added = vocab_size - self._partition.spec.vocab_size
            raise RefusalError(
                f"it adds {added} tokens to the vocabulary; start the server with --max-added-tokens {added}"
            )


def _no_effect_warnings(updates: Mapping[int, Update], traits: CheckAdapterResponse) -> list[str]:
    """A warning if the updates change nothing. A tensor on the meta device is taken to change something."""

    def is_set(tensor: Tensor) -> bool:
        return tensor.is_meta or bool(tensor.any())

    if traits.labels or any(change.startswith("replaced") for change in traits.changes):
        return []
    for update in updates.values():
        # An untrained DoRA's gains are 1, but for rounding.
        if any(map(is_set, update.shifts.values())) or any(
            is_set((gain - 1).abs() > 1e-5) for gain in update.gains.values()
        ):
            return []
    terms = [term for update in updates.values() for term in update.terms]
    scaled = [term for term in terms if abs(term.scale) >= torch.finfo(torch.float32).tiny]
    if terms and not scaled:
        return [f"{NO_EFFECT}: its scale is 0; check `lora_alpha`, `alpha_pattern` and any blend's weights"]
    if any(is_set(term.a) and any(map(is_set, term.b.values())) for term in scaled):
        return []
    return [f"{NO_EFFECT}: its weights change nothing, as if it had been saved before any training"]


def _name(folder: Path, blend: Blend | None) -> str:
    return f"blended from {list(blend.folders)}" if blend else f"in {str(folder)!r}"


@lru_cache(4096)
def _warn_once(name: str, warning: str) -> None:
    logger.warning("The adapter %s %s", name, warning)
