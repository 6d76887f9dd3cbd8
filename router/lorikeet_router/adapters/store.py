"""Finds a request's adapter and has it checked, once for each version."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.adapters.added_tokens import refuse_added_tokens
from lorikeet_router.adapters.files import AdapterFiles
from lorikeet_router.adapters.once import Once
from lorikeet_router.adapters.sources import Sources
from lorikeet_router.errors import AdapterError
from lorikeet_router.jobs import AdapterRef, TokenEngine
from lorikeet_router.request import AdapterName, AdapterSource
from lorikeet_router.text.tokenizer import Tokenizer

_REMEMBERED = 4096  # under a kilobyte each; a forgotten one is only looked up and checked again


@dataclass(frozen=True, slots=True)
class Adapter:
    id: str  # as the request spelled it
    source: AdapterSource
    ref: AdapterRef

    def blame(self, error: AdapterError) -> AdapterError:
        """Reword an error from the engine for the one who asked for this adapter."""
        return _named(error, self.id, self.ref.folder)


class AdapterStore:
    def __init__(self, sources: Sources, engine: TokenEngine, tokenizer: Tokenizer) -> None:
        self._sources = sources
        self._engine = engine
        self._tokenizer = tokenizer
        self._checks = Once(self._check, _REMEMBERED)

    async def fetch(self, name: AdapterName, held: ExitStack | None = None) -> Adapter:
        """Its files stay on disk until `held` is closed."""
        files = None
        try:
            files = await self._sources.find(name, held)
            return Adapter(name.id, files.source, await self._checks.get(files))
        except AdapterError as error:
            if files is not None:
                self._sources.doubt(name.id)
            raise _named(error, name.id, None if files is None else files.folder) from error

    def failed(self, adapter: Adapter) -> None:
        """Some faults, such as NaN weights, show only in use. The next try should see a repaired branch."""
        self._sources.doubt(adapter.id)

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
