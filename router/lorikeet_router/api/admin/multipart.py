"""Streams the files of a multipart/form-data body into a draft, as they arrive."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from io import BufferedWriter
from pathlib import Path, PureWindowsPath

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from lorikeet_router.api.http.errors import UnreadableBodyError
from lorikeet_router.api.http.exchange import Exchange
from lorikeet_router.errors import InvalidRequestError, TooLargeError
from lorikeet_router.pipeline.admission import STALL_SECONDS
from lorikeet_router.storage.disk import in_background
from lorikeet_router.storage.drafts import Draft
from lorikeet_router.storage.files import ADAPTER_CONFIG, UPLOADED_FILES, UPLOADED_WEIGHTS, WEIGHT_SUFFIXES
from lorikeet_router.utils.sizes import format_size

_MAX_PARTS = 1000
_FRAMING_BYTES = 1 << 20  # allowed for the parts' headers, beyond --max-adapter-size
_SYNC_SECONDS = 120.0  # for which the disk may write out a large file
_BY_LAST_PART = {Path(name).name: name for name in UPLOADED_FILES}
_HOW = "send each file as a part named `files`, as with curl -F files=@adapter_config.json"


class FileReceiver:
    """Keeps an adapter's files, and skips all others. No name that a client sends becomes a path."""

    def __init__(self, exchange: Exchange, max_bytes: int) -> None:
        self.sizes: dict[str, int] = {}  # of the files that were kept
        self.skipped: list[str] = []
        self._exchange = exchange
        self._max_bytes = max_bytes
        self._parts = 0
        self._header = self._disposition = b""
        self._name = ""
        self._file: BufferedWriter | None = None
        self._has_ended = False

    async def __call__(self, draft: Draft, has_grown: Callable[[int], None]) -> None:
        http, received = self._exchange.http, 0
        self._check_size(int(http.headers.get("content-length", 0)) - _FRAMING_BYTES)
        chunks = http.stream()
        try:
            parser = self._parser(draft.folder)
            while chunk := await asyncio.wait_for(anext(chunks, b""), STALL_SECONDS):
                received += len(chunk)
                self._check_size(received - _FRAMING_BYTES)
                self._exchange.has_grown(len(chunk))
                await draft.run(partial(parser.write, chunk), _SYNC_SECONDS)  # its callbacks write to disk
                self._check_size(size := sum(self.sizes.values()))
                has_grown(size)
        except TimeoutError:
            raise UnreadableBodyError(
                408, f"the body stalled for {STALL_SECONDS:g} s; send it again"
            ) from None
        except FormParserError as error:
            raise UnreadableBodyError(400, f"the body is not valid multipart/form-data: {error}") from None
        finally:
            if self._file is not None:
                in_background(self._file.close)
        self._require_adapter()

    def _parser(self, folder: Path) -> MultipartParser:
        media_type, options = parse_options_header(self._exchange.http.headers.get("content-type"))
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise UnreadableBodyError(415, f"the body must be multipart/form-data, with a boundary; {_HOW}")
        return MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": lambda data, start, end: self._add_to_header(data[start:end].lower()),
                "on_header_value": lambda data, start, end: self._add_to_header(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": partial(self._begin_part, folder),
                "on_part_data": self._write,
                "on_part_end": self._end_part,
                "on_end": partial(setattr, self, "_has_ended", True),
            },
        )

    def _add_to_header(self, piece: bytes) -> None:
        self._header += piece

    def _end_header(self) -> None:
        if self._header.startswith(b"content-disposition"):
            self._disposition = self._header.removeprefix(b"content-disposition")
        self._header = b""

    def _begin_part(self, folder: Path) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise TooLargeError(f"the body may have {_MAX_PARTS} parts; send only the adapter's own folder")
        field = options.get(b"name", b"").decode(errors="replace")
        if field not in ("files", "files[]") or b"filename" not in options:
            raise InvalidRequestError(f"the part {field[:100]!r} would be ignored; {_HOW}")
        # Browsers send a path in the dropped folder, and scripts any path at all, with either kind of slash.
        sent = PureWindowsPath(options[b"filename"].decode(errors="replace")).name
        self._name = _BY_LAST_PART.get(sent, "")
        if not self._name:
            self.skipped += [sent[:255]] if sent else []
        elif self._name in self.sizes:
            raise InvalidRequestError(f"{sent} was sent twice; send one adapter, without its checkpoints")
        else:
            self.sizes[self._name] = 0
            (folder / self._name).parent.mkdir(exist_ok=True)  # a named chat template lies in a subfolder
            self._file = (folder / self._name).open("wb")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file is not None:
            self.sizes[self._name] += self._file.write(memoryview(data)[start:end])

    def _end_part(self) -> None:
        if self._file is not None:
            with self._file as file:
                file.flush()
                os.fsync(file.fileno())
            self._file = None

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLargeError(
                f"the files may have {format_size(self._max_bytes)} together (--max-adapter-size); "
                "leave out optimizer.pt and the like, or start the server with a larger limit"
            )

    def _require_adapter(self) -> None:
        if not self._has_ended:
            raise UnreadableBodyError(400, "the body ends before its last boundary; send it again")
        others = f"; it has {', '.join(self.skipped[:5])}" if self.skipped else ""
        if ADAPTER_CONFIG not in self.sizes:
            raise InvalidRequestError(
                f"the upload has no {ADAPTER_CONFIG}{others}; send the files that the trainer saved, unpacked"
            )
        if self.sizes.keys().isdisjoint(UPLOADED_WEIGHTS):
            weights = [name for name in self.skipped if name.endswith(WEIGHT_SUFFIXES)]
            raise InvalidRequestError(
                f"the upload has no {UPLOADED_WEIGHTS[0]}{others}; "
                + ("only safetensors weights are taken, so save it with " if weights else "save it with ")
                + "save_pretrained(safe_serialization=True), and send that file too"
            )
