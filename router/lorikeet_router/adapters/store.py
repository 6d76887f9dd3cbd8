"""Finds a request's adapter and has it checked, once for each version."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.adapters.added_tokens import refuse_added_tokens
from lorikeet_router.adapters.files import WEIGHTS, AdapterFiles
from lorikeet_router.adapters.hub import Hub, is_hub_id
from lorikeet_router.adapters.local import find_local
from lorikeet_router.adapters.once import Once
from lorikeet_router.errors import AdapterError, AdapterNotFoundError
from lorikeet_router.jobs import AdapterRef, TokenEngine
from lorikeet_router.request import AdapterName, AdapterSource
from lorikeet_router.text.tokenizer import Tokenizer

_REMEMBERED = 4096  # under a kilobyte each; a forgotten one is only looked up and checked again

_NOT_FOUND: dict[AdapterSource | None, str] = {
    None: "no adapter root (--adapter-root) has it, and it is not a hub id of the form org/name[@revision]",
    "local": "no adapter root (--adapter-root) has it",
    "hub": "it is not a hub id of the form org/name[@revision]",
}


@dataclass(frozen=True, slots=True)
class Adapter:
    id: str  # as the request spelled it
    source: AdapterSource
    ref: AdapterRef

    def blame(self, error: AdapterError) -> AdapterError:
        """Reword an error from the engine for the one who asked for this adapter."""
        return _named(error, self.id, self.ref.folder)


class AdapterStore:
    def __init__(
        self,
        roots: Sequence[Path],
        hub: Hub,
        engine: TokenEngine,
        tokenizer: Tokenizer,
        default_source: AdapterSource | None = None,
    ) -> None:
        self._default_source = default_source
        self._roots = roots
        self._engine = engine
        self._tokenizer = tokenizer
        self._downloads = Once(hub.download, _REMEMBERED)
        self._checks = Once(self._check, _REMEMBERED)

    async def fetch(self, name: AdapterName) -> Adapter:
        files = None
        try:
            files = await self._find(AdapterName(name.id, name.source or self._default_source))
            return Adapter(name.id, files.source, await self._checks.get(files))
        except AdapterError as error:
            if files is not None and files.source == "hub":
                self._downloads.forget(name.id)  # so that the next try sees a repaired branch
            raise _named(error, name.id, None if files is None else files.folder) from error

    def failed(self, adapter: Adapter) -> None:
        """Some faults, such as NaN weights, show only in use. The next try should see a repaired branch."""
        if adapter.source == "hub":
            self._downloads.forget(adapter.id)

    async def _find(self, name: AdapterName) -> AdapterFiles:
        # Even a stat goes to a thread: on a network volume it can take long enough to stall every stream.
        if name.source != "hub" and (files := await asyncio.to_thread(find_local, self._roots, name.id)):
            return files
        if name.source == "local" or not is_hub_id(name.id):
            raise AdapterNotFoundError(_NOT_FOUND[name.source])
        files = await self._downloads.get(name.id)
        if await asyncio.to_thread((files.folder / WEIGHTS).exists):
            return files
        self._downloads.forget(name.id)  # someone has cleaned the hub's cache
        return await self._downloads.get(name.id)

    async def _check(self, files: AdapterFiles) -> AdapterRef:
        await asyncio.to_thread(refuse_added_tokens, files.folder, self._tokenizer)
        traits = await self._engine.check_adapter(files.folder)
        return AdapterRef(files.folder, files.version, traits.size_bytes, traits.invocation)


def _named(error: AdapterError, adapter_id: str, folder: Path | None) -> AdapterError:
    """Put the requested id in front of the message, and take the server's path out of it."""
    reason = str(error)
    if folder is not None:
        reason = reason.replace(f"{folder}/", "").replace(str(folder), "its folder")
    return type(error)(f"adapter {adapter_id!r}: {reason}")
