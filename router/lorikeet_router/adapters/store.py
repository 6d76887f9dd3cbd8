"""Finds a request's adapter or blend and has it checked, once for each version."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from lorikeet_router.adapters.ids import AdapterName, BlendName
from lorikeet_router.adapters.names import Names
from lorikeet_router.adapters.tokenizers import TextFiles, Tokenizers
from lorikeet_router.engine.interface import AdapterRef, AdapterTraits, Blend, TokenEngine
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.storage.disk import DiskError
from lorikeet_router.storage.files import AdapterFiles, AdapterSource
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.single_flight import SingleFlight

_REMEMBERED = 4096  # a few kilobytes each; a forgotten one is only looked up and checked again

OnMissing = Callable[[AdapterName], Awaitable[str]]  # returns words to append to "not found"


@dataclass(frozen=True, slots=True)
class Adapter:
    id: str  # as the request spelled it; a blend's ids are joined with commas
    source: AdapterSource
    ref: AdapterRef
    traits: AdapterTraits
    tokenizer: Tokenizer
    files: AdapterFiles  # of a blend, its first member's
    private: bool = False  # it took the caller's token, so nobody else may be shown it
    members: tuple["Adapter", ...] = ()  # of a blend
    named: bool = False  # its id is a name that a flag or a load has given

    def blame(self, error: AdapterError) -> AdapterError:
        """Reword an error from the engine for the one who asked for this adapter."""
        if self.members:
            return _named_blend(error, self.members)
        return _named(error, self.id, self.ref.folder)


class AdapterStore:
    def __init__(self, names: Names, engine: TokenEngine, tokenizer: Tokenizer) -> None:
        self._names = names
        self._engine = engine
        self._tokenizers = Tokenizers(tokenizer)
        self._checks = SingleFlight(self._check, _REMEMBERED)
        self._blend_checks = SingleFlight(self._check_blend, _REMEMBERED)

    async def fetch(
        self,
        name: AdapterName | BlendName,
        held: ExitStack | None = None,
        on_missing: OnMissing | None = None,
    ) -> Adapter:
        """Find and check an adapter or a blend. Its files stay on disk until `held` is closed."""
        if isinstance(name, BlendName):
            return await self._blend(name, held, on_missing)
        named = self._names.named(name) is not None
        try:
            with blaming(name.id):
                files = await self._names.find(name, held)
        except AdapterNotFoundError as error:
            hint = await on_missing(name) if on_missing else ""
            raise _reworded(error, f"{error}{hint}") from error
        return replace(await self.check(name.id, files), named=named)

    async def check(self, adapter_id: str, files: AdapterFiles) -> Adapter:
        """Have the shard and the tokenizer accept one version's files."""
        try:
            traits, text_files = await self._checks.get(files)
            tokenizer = await self._tokenizers.get(text_files)
        except AdapterError as error:
            self._names.invalidate(adapter_id)
            raise _named(error, adapter_id, files.folder) from error
        ref = AdapterRef(files.folder, files.version, traits.size_bytes, traits.invocation)
        return Adapter(adapter_id, files.source, ref, traits, tokenizer, files, files.private)

    def failed(self, adapter: Adapter) -> None:
        """Some faults, such as NaN weights, show only in use. The next try should see a repaired branch."""
        for member in adapter.members or [adapter]:
            self._names.invalidate(member.id)

    async def _blend(self, name: BlendName, held: ExitStack | None, on_missing: OnMissing | None) -> Adapter:
        members = await self._fetch_all(name.members, held, on_missing)
        first = members[0]
        if len(members) == 1 and name.strategy != "cat":
            return first  # as in LoRAX, whatever its weight
        folders = tuple(member.ref.folder for member in members)
        blend = Blend(folders, name.weights, name.strategy, name.density, name.sign_method)
        # The folders stay out of it, so that replicas report one version.
        recipe = [member.ref.version for member in members], replace(blend, folders=())
        version = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
        try:
            tokenizer = self._tokenizers.of_blend([member.tokenizer for member in members])
            traits = await self._blend_checks.get((blend, version))
        except AdapterError as error:
            raise _named_blend(error, members) from error
        ref = AdapterRef(first.ref.folder, version, traits.size_bytes, traits.invocation, blend)
        ids, private = ",".join(member.id for member in members), any(member.private for member in members)
        return Adapter(ids, first.source, ref, traits, tokenizer, first.files, private, members)

    async def _fetch_all(
        self, names: Sequence[AdapterName], held: ExitStack | None, on_missing: OnMissing | None
    ) -> tuple[Adapter, ...]:
        """After a failure none goes on, to put files on a `held` that is closed."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.fetch(name, held, on_missing)) for name in names]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return tuple(task.result() for task in tasks)

    async def _check(self, files: AdapterFiles) -> tuple[AdapterTraits, TextFiles]:
        traits = await self._engine.check_adapter(files.folder)
        return traits, await self._tokenizers.files_in(files.folder, traits.vocab_size)

    async def _check_blend(self, versioned: tuple[Blend, str]) -> AdapterTraits:
        blend, _ = versioned
        return await self._engine.check_adapter(blend.folders[0], blend)


def is_resident(engine: TokenEngine, folder: Path) -> bool:
    """Whether the pool holds the adapter in this folder of the disk cache, or a blend with it."""
    refs = engine.occupancy().resident_adapters
    return any(folder in (ref.blend.folders if ref.blend else (ref.folder,)) for ref in refs)


@contextmanager
def blaming(adapter_id: str) -> Iterator[None]:
    """Make an AdapterError from within name the adapter."""
    try:
        yield
    except AdapterError as error:
        raise _named(error, adapter_id, None) from error


def _named(error: AdapterError, adapter_id: str, folder: Path | None) -> AdapterError:
    """Put the requested id in front of the message, and take the server's path out of it."""
    reason = str(error)
    if folder is not None:
        reason = reason.replace(f"{folder}/", "").replace(str(folder), "its folder")
    return _reworded(error, f"adapter {adapter_id!r}: {reason}")


def _named_blend(error: AdapterError, members: Sequence[Adapter]) -> AdapterError:
    reason = str(error)
    for member in sorted(members, key=lambda member: -len(str(member.ref.folder))):
        reason = reason.replace(str(member.ref.folder), member.id)
    return _reworded(error, f"the blend of {', '.join(repr(member.id) for member in members)}: {reason}")


def _reworded(error: AdapterError, message: str) -> AdapterError:
    """Copy an error, which several requests may share. A fault of the server's disk keeps its words."""
    copied = copy(error)
    if not isinstance(error, DiskError):
        copied.args = (message,)
    return copied
