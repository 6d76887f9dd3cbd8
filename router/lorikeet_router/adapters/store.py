"""Finds a request's adapter or blend and has it checked, once for each version."""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from lorikeet_router.adapters.files import AdapterFiles
from lorikeet_router.adapters.names import Names
from lorikeet_router.adapters.once import Once
from lorikeet_router.adapters.tokenizers import TextFiles, Tokenizers
from lorikeet_router.errors import AdapterError
from lorikeet_router.jobs import AdapterRef, AdapterTraits, Blend, TokenEngine
from lorikeet_router.request import AdapterName, AdapterSource, BlendName
from lorikeet_router.text.tokenizer import Tokenizer

_REMEMBERED = 4096  # a few kilobytes each; a forgotten one is only looked up and checked again


@dataclass(frozen=True, slots=True)
class Adapter:
    id: str  # as the request spelled it; a blend's ids are joined with commas
    source: AdapterSource
    ref: AdapterRef
    traits: AdapterTraits
    tokenizer: Tokenizer
    private: bool = False  # it took the caller's token, so nobody else may be shown it
    members: tuple["Adapter", ...] = ()  # of a blend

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
        self._checks = Once(self._check, _REMEMBERED)
        self._blend_checks = Once(self._check_blend, _REMEMBERED)

    async def fetch(self, name: AdapterName | BlendName, held: ExitStack | None = None) -> Adapter:
        """Its files stay on disk until `held` is closed."""
        if isinstance(name, BlendName):
            return await self._blend(name, held)
        files = None
        try:
            files = await self._names.find(name, held)
            traits, text_files = await self._checks.get(files)
            tokenizer = await self._tokenizers.get(text_files)
        except AdapterError as error:
            if files is not None:
                self._names.doubt(name.id)
            raise _named(error, name.id, None if files is None else files.folder) from error
        ref = AdapterRef(files.folder, files.version, traits.size_bytes, traits.invocation)
        return Adapter(name.id, files.source, ref, traits, tokenizer, files.private)

    def failed(self, adapter: Adapter) -> None:
        """Some faults, such as NaN weights, show only in use. The next try should see a repaired branch."""
        for member in adapter.members or [adapter]:
            self._names.doubt(member.id)

    async def _blend(self, name: BlendName, held: ExitStack | None) -> Adapter:
        members = await self._fetch_all(name.members, held)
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
        return Adapter(ids, first.source, ref, traits, tokenizer, private, members)

    async def _fetch_all(self, names: Sequence[AdapterName], held: ExitStack | None) -> tuple[Adapter, ...]:
        """After a failure none goes on, to put files on a `held` that is closed."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.fetch(name, held)) for name in names]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return tuple(task.result() for task in tasks)

    async def _check(self, files: AdapterFiles) -> tuple[AdapterTraits, TextFiles]:
        traits = await self._engine.check_adapter(files.folder)
        return traits, await self._tokenizers.files_in(files.folder, traits.vocab_size)

    async def _check_blend(self, versioned: tuple[Blend, str]) -> AdapterTraits:
        blend, _ = versioned
        return await self._engine.check_adapter(blend.folders[0], blend)


def _named(error: AdapterError, adapter_id: str, folder: Path | None) -> AdapterError:
    """Put the requested id in front of the message, and take the server's path out of it."""
    reason = str(error)
    if folder is not None:
        reason = reason.replace(f"{folder}/", "").replace(str(folder), "its folder")
    return type(error)(f"adapter {adapter_id!r}: {reason}")


def _named_blend(error: AdapterError, members: Sequence[Adapter]) -> AdapterError:
    reason = str(error)
    for member in sorted(members, key=lambda member: -len(str(member.ref.folder))):
        reason = reason.replace(str(member.ref.folder), member.id)
    return type(error)(f"the blend of {', '.join(repr(member.id) for member in members)}: {reason}")
