"""Each adapter's tokenizer. Adapters whose files are the same share one."""

import asyncio
import hashlib
import logging
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorikeet_router.adapters.once import Once
from lorikeet_router.errors import AdapterError
from lorikeet_router.text import comparison
from lorikeet_router.text.changes import FILES, Changes
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError

logger = logging.getLogger(__name__)

_REMEMBERED = 256  # a forgotten one is only compared again
_COMPARISONS_AT_ONCE = 2
_COMPARISON_SECONDS = 120
_MAX_FILE_BYTES = 128 << 20  # Gemma's tokenizer.json, the largest, has a quarter of that


@dataclass(frozen=True, slots=True)
class TextFiles:
    """Equal ones give the same tokenizer, in whichever folder they are."""

    digests: frozenset[tuple[str, bytes]]  # by the files' names
    vocab_size: int
    folder: Path = field(compare=False)


class Tokenizers:
    def __init__(self, base: Tokenizer) -> None:
        self.base = base
        self._base_digests = _digests(base.origin.folder)
        self._tokenizers = Once(self._read, _REMEMBERED)
        self._comparisons = asyncio.Semaphore(_COMPARISONS_AT_ONCE)

    async def files_in(self, folder: Path, vocab_size: int) -> TextFiles:
        return TextFiles(await asyncio.to_thread(_digests, folder), vocab_size, folder)

    async def get(self, files: TextFiles) -> Tokenizer:
        return self.base if files.digests <= self._base_digests else await self._tokenizers.get(files)

    def of_blend(self, members: Sequence[Tokenizer]) -> Tokenizer:
        """The first that isn't the base's. It must have the tokens that the others were trained with."""
        chosen = next((one for one in members if one is not self.base), self.base)
        for at, token in (added for one in members for added in one.changes.tokens.items()):
            if chosen.id_of(token.content) != at:
                raise AdapterError(
                    f"one of them adds the token {token.content[:40]!r}, which the tokenizer of an earlier "
                    "one lacks; name it first, or blend adapters that have the same added tokens"
                )
        return chosen

    async def _read(self, files: TextFiles) -> Tokenizer:
        try:
            async with self._comparisons:
                return await asyncio.to_thread(lambda: self.base.changed(self._compare(files)))
        except TokenizerError as error:
            # Those who wait for this may have named other folders.
            reason = str(error).replace(f"{files.folder}/", "").replace(str(files.folder), "its folder")
            raise AdapterError(reason.rstrip(".")) from error

    def _compare(self, files: TextFiles) -> Changes:
        base = self.base.origin
        operands = (files.folder, files.vocab_size, base.folder, base.config_path or "")
        command = [sys.executable, "-P", "-m", comparison.__name__, *map(str, operands)]
        try:
            done = subprocess.run(
                command, capture_output=True, timeout=_COMPARISON_SECONDS, start_new_session=True
            )
        except subprocess.TimeoutExpired:
            raise TokenizerError("reading its tokenizer took too long; save it again") from None
        if _digests(files.folder) != files.digests:
            raise TokenizerError("its files changed while they were being read; try again")
        if done.returncode == comparison.REFUSED:
            raise TokenizerError(done.stdout.decode())
        if done.returncode:
            logger.warning("Reading the tokenizer in %s failed: %r", files.folder, done.stderr[-1000:])
            raise TokenizerError("its tokenizer's files can't be read; save them again")
        return Changes.model_validate_json(done.stdout)


def _digests(folder: Path) -> frozenset[tuple[str, bytes]]:
    digests = set()
    for path in (folder / name for name in FILES):
        try:
            if not path.is_file():
                continue
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise AdapterError(f"its {path.name} has over {_MAX_FILE_BYTES >> 20} MiB; save it again")
            with path.open("rb") as file:
                digests.add((path.name, hashlib.file_digest(file, "sha256").digest()))
        except OSError as error:
            raise AdapterError(f"the server can't read its {path.name} ({error.strerror})") from error
    return frozenset(digests)
