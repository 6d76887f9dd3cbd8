"""From an adapter's name to its files on disk: where to look, in which order, and with whose token."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from lorikeet_router.adapters.buckets import Buckets
from lorikeet_router.adapters.files import AdapterFiles
from lorikeet_router.adapters.hub import DeniedError, HubFolder
from lorikeet_router.adapters.local import LocalFolder
from lorikeet_router.adapters.place import Place
from lorikeet_router.adapters.s3 import S3Folder
from lorikeet_router.adapters.versions import Question, Versions
from lorikeet_router.config import SourceConfig
from lorikeet_router.errors import AdapterNotFoundError
from lorikeet_router.request import AdapterName, AdapterSource
from lorikeet_router.s3_address import SCHEME, S3Address

_VERDICT_SECONDS = 30.0  # the longest that a token is trusted without asking the hub again
_TOKEN = re.compile(r"[!-~]{1,4096}")  # anything else can't be a header's value, so it opens nothing
_NO_ROOT = "no adapter root (--adapter-root) has it"
_NO_HUB_ID = "it is not a hub id of the form org/name[/subfolder][@revision]"


class Sources:
    def __init__(self, config: SourceConfig) -> None:
        self._config = config
        self._versions = Versions(config)
        self._buckets = Buckets()
        self._real_roots = {root: root.resolve() for root in config.roots if isinstance(root, Path)}
        self._open_prefixes = (*config.buckets, *(r for r in config.roots if isinstance(r, S3Address)))

    async def find(self, name: AdapterName, held: ExitStack | None = None) -> AdapterFiles:
        """Return the current version, if this caller may have it. Every request must ask.

        The files stay on disk until `held` is closed: a request passes the stack that ends with it, as its
        adapter may be loaded at any time until then. Raises AdapterError, which doesn't repeat the name.
        """
        source = name.source or ("s3" if name.id.startswith(SCHEME) else self._config.default_source)
        with ExitStack() as briefly:
            try:
                return await self._search(name, source, held or briefly)
            except AdapterNotFoundError:
                self.doubt(name.id)  # so that it is found as soon as it is uploaded
                raise

    def doubt(self, adapter_id: str) -> None:
        """Ask its source again the next time, as after a refusal that its owner may have repaired."""
        self._versions.forget(adapter_id)

    async def _search(self, name: AdapterName, source: AdapterSource | None, held: ExitStack) -> AdapterFiles:
        allowed = self._config.allowed
        if source is not None and source not in allowed:
            raise AdapterNotFoundError(
                f"the source {source!r} is turned off (--allowed-adapter-sources); use {' or '.join(allowed)}"
            )
        for place in self._places(name.id, source):
            if files := await self._versions.current(Question(name.id, place), held):
                return files
        if source == "s3":
            raise AdapterNotFoundError(self._not_in_s3(name.id))
        if source == "local" or "hub" not in allowed:
            raise AdapterNotFoundError(_NO_ROOT)
        if (folder := HubFolder.parse(name.id, self._config.refresh_seconds)) is None:
            raise AdapterNotFoundError(_NO_HUB_ID if source else f"{_NO_ROOT}, and {_NO_HUB_ID}")
        return await self._from_hub(name, folder, held)

    def _places(self, adapter_id: str, source: AdapterSource | None) -> Iterator[Place]:
        """All but the hub, which is asked last."""
        if source == "hub":
            return
        allowed = self._config.allowed
        for root in () if adapter_id.startswith(SCHEME) else self._config.roots:
            if isinstance(root, S3Address):
                if "s3" in allowed and (prefix := self._open_prefix(f"{root}/{adapter_id}")):
                    yield S3Folder(prefix, self._config.refresh_seconds, self._buckets)
            elif source != "s3" and "local" in allowed:
                real_root = self._real_roots[root]
                if folder := LocalFolder.under(root, adapter_id) or LocalFolder.under(real_root, adapter_id):
                    yield folder
        if source == "s3" and (prefix := self._open_prefix(adapter_id)):
            yield S3Folder(prefix, self._config.refresh_seconds, self._buckets)

    def _open_prefix(self, text: str) -> S3Address | None:
        with suppress(ValueError):
            prefix = S3Address.parse(text)
            if any(opened.contains(prefix) for opened in self._open_prefixes):
                return prefix
        return None

    def _not_in_s3(self, adapter_id: str) -> str:
        if not self._open_prefixes:
            return "S3 is off until the operator names a bucket with --allowed-s3-buckets or --adapter-root"
        if self._open_prefix(adapter_id):
            return "S3 has no objects right under that prefix; name the folder that the trainer saved"
        return f"{_NO_ROOT}, and it is not an {SCHEME}bucket/prefix that --allowed-s3-buckets opens"

    async def _from_hub(self, name: AdapterName, public: HubFolder, held: ExitStack) -> AdapterFiles:
        """First without a token: that tells what is public, and a junk token then does no harm."""
        seconds = min(public.trusted_seconds, _VERDICT_SECONDS)
        tokens = [
            token for token in (name.token, self._config.hub_token) if token and _TOKEN.fullmatch(token)
        ]
        folders = [public, *(replace(public, token=token, trusted_seconds=seconds) for token in tokens)]
        questions = [Question(name.id, folder) for folder in folders]
        *first, last = sorted(questions, key=lambda question: not self._versions.knows(question))
        for question in first:
            with suppress(DeniedError):
                return await self._in_repository(question, held)
        return await self._in_repository(last, held)

    async def _in_repository(self, question: Question, held: ExitStack) -> AdapterFiles:
        files = await self._versions.current(question, held)
        assert files is not None  # the hub refuses instead
        return files
