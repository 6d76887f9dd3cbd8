"""Validates adapters and blends, and describes one that is ready for a request to use."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

from lorikeet_router.adapters.ids import BlendName
from lorikeet_router.adapters.tokenizers import TextFiles, Tokenizers
from lorikeet_router.engine.interface import AdapterRef, AdapterTraits, Blend, TokenEngine
from lorikeet_router.errors import AdapterError
from lorikeet_router.storage.disk import DiskError
from lorikeet_router.storage.files import AdapterFiles, AdapterSource
from lorikeet_router.text.tokenizer import Tokenizer
from lorikeet_router.utils.single_flight import SingleFlight

_MAX_RESULTS = 4096  # a few kilobytes each; an evicted version is validated again


@dataclass(frozen=True, slots=True)
class ResolvedAdapter:
    """One validated version of an adapter or blend, with the tokenizer that its requests use."""

    id: str  # as the request spelled it; a blend's ids are joined with commas
    source: AdapterSource
    ref: AdapterRef
    traits: AdapterTraits
    tokenizer: Tokenizer
    files: AdapterFiles  # for a blend, its first member's
    private: bool = False  # it needed the caller's token, so other callers must not see it
    members: tuple["ResolvedAdapter", ...] = ()  # empty unless it is a blend
    named: bool = False  # its id is a name that a flag or a load has registered

    def explain(self, error: AdapterError) -> AdapterError:
        """Reword an engine error so that it names this adapter and shows none of the server's paths."""
        if self.members:
            return _explain_blend(error, self.members)
        return explain(error, self.id, self.files)


class AdapterValidator:
    """Has the shard and the tokenizer check each version of an adapter or blend, once."""

    def __init__(self, engine: TokenEngine, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._tokenizers = Tokenizers(tokenizer)
        self._checks = SingleFlight(self._check, _MAX_RESULTS)
        self._blend_checks = SingleFlight(self._check_blend, _MAX_RESULTS)

    async def validate(self, adapter_id: str, files: AdapterFiles) -> ResolvedAdapter:
        traits, text_files = await self._checks.get(files)
        tokenizer = await self._tokenizers.get(text_files)
        ref = AdapterRef(files.folder, files.version, traits.size_bytes, traits.invocation)
        return ResolvedAdapter(adapter_id, files.source, ref, traits, tokenizer, files, files.private)

    async def validate_blend(self, name: BlendName, members: tuple[ResolvedAdapter, ...]) -> ResolvedAdapter:
        first = members[0]
        if len(members) == 1 and name.strategy != "cat":
            return first  # as in LoRAX, a single member's weight is ignored
        folders = tuple(member.ref.folder for member in members)
        blend = Blend(folders, name.weights, name.strategy, name.density, name.sign_method)
        # The hash leaves out the folders, so that all replicas report the same version.
        recipe = [member.ref.version for member in members], replace(blend, folders=())
        version = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
        try:
            tokenizer = self._tokenizers.of_blend([member.tokenizer for member in members])
            traits = await self._blend_checks.get(blend)
        except AdapterError as error:
            raise _explain_blend(error, members) from error
        ref = AdapterRef(first.ref.folder, version, traits.size_bytes, traits.invocation, blend)
        ids, private = ",".join(member.id for member in members), any(member.private for member in members)
        return ResolvedAdapter(ids, first.source, ref, traits, tokenizer, first.files, private, members)

    async def _check(self, files: AdapterFiles) -> tuple[AdapterTraits, TextFiles]:
        traits = await self._engine.check_adapter(files.folder)
        return traits, await self._tokenizers.files_in(files.folder, traits.vocab_size)

    async def _check_blend(self, blend: Blend) -> AdapterTraits:
        return await self._engine.check_adapter(blend.folders[0], blend)


def explain(
    error: AdapterError, adapter_id: str, files: AdapterFiles | None = None, hint: str = ""
) -> AdapterError:
    """Put the adapter's id in front of an error's message, and remove the cache's path from it."""
    reason = str(error)
    if files is not None:
        reason = reason.replace(f"{files.folder}/", "").replace(str(files.folder), "its folder")
    return _with_message(error, f"adapter {adapter_id!r}: {reason}{hint}")


def _explain_blend(error: AdapterError, members: Sequence[ResolvedAdapter]) -> AdapterError:
    reason = str(error)
    for member in sorted(members, key=lambda member: -len(str(member.ref.folder))):
        reason = reason.replace(str(member.ref.folder), member.id)
    return _with_message(error, f"the blend of {', '.join(repr(member.id) for member in members)}: {reason}")


def _with_message(error: AdapterError, message: str) -> AdapterError:
    """Copy an error, since requests may share it. A DiskError keeps its text: no adapter is at fault."""
    copied = copy(error)
    if not isinstance(error, DiskError):
        copied.args = (message,)
    return copied
