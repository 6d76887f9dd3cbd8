"""A request's bytes to a JSON object, with a clear refusal for all that isn't one."""

import asyncio
import json
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NoReturn

from starlette.requests import Request as HttpRequest

from lorikeet_router.api.http.errors import UnreadableBodyError
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.admission import STALL_SECONDS

MOST_LEVELS = 128  # a schema takes two for each of its own
MOST_PARTS = 50_000  # objects, arrays and fields: parsed, each takes thirty times the bytes that it can have

_LEVEL_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord(":"): 0}
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - {*_LEVEL_CHANGES, ord('"')})


async def read_json(
    http: HttpRequest, payload_limit: int, has_grown: Callable[[int], None]
) -> dict[str, Any]:
    # A web page can post any other type to a server on localhost without the browser asking first.
    media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise UnreadableBodyError(415, "send the body as JSON, with `Content-Type: application/json`")
    _check_size(int(http.headers.get("content-length", 0)), payload_limit)
    raw = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for chunk in http.stream():
                raw += chunk
                _check_size(len(raw), payload_limit)
                has_grown(len(raw))
    except TimeoutError:
        raise UnreadableBodyError(
            408, f"the body didn't arrive in {STALL_SECONDS:g} s; send it again"
        ) from None
    body = parse_json(raw)
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return body


def may_skip_body(http: HttpRequest) -> bool:
    """Whether a request has no body, and comes from no web page. Any site could send such a POST."""
    headers = http.headers
    return headers.get("content-length", "0") == "0" and not {"transfer-encoding", "origin"} & {*headers}


def _check_size(size: int, payload_limit: int) -> None:
    if size > payload_limit:
        raise UnreadableBodyError(
            413, f"the body is over the server's limit of {payload_limit} bytes (--payload-limit)"
        )


def _check_shape(text: str) -> None:
    """By its marks outside strings, which is far cheaper than parsing a body that has too many."""
    if text.count("[") + text.count("{") <= MOST_LEVELS and text.count(":") <= MOST_PARTS - MOST_LEVELS:
        return
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(None, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    marks = b"".join(structure.split(b'"')[::2])
    if max(accumulate(map(_LEVEL_CHANGES.__getitem__, marks[: 2 * MOST_PARTS])), default=0) > MOST_LEVELS:
        raise UnreadableBodyError(400, f"the body is nested too deeply; it may have {MOST_LEVELS} levels")
    if sum(map(marks.count, b"[{:")) > MOST_PARTS:
        raise UnreadableBodyError(413, f"the body may have at most {MOST_PARTS} objects, arrays and fields")


def parse_json(raw: bytes | bytearray) -> object:
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")  # as json.loads would
        _check_shape(text)
        return json.loads(text, object_pairs_hook=_unique_fields, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise UnreadableBodyError(400, f"the body is not valid JSON: {error}") from None
    except UnicodeDecodeError as error:
        raise UnreadableBodyError(400, f"the body is not UTF-8, from byte {error.start} on") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise UnreadableBodyError(400, "the body has a number with too many digits") from None


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Letting the last one win could drop the `parameters` that name the adapter."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise UnreadableBodyError(400, f"the field {name[:40]!r} appears twice; keep one")
    return fields


def _refuse_constant(name: str) -> NoReturn:
    raise UnreadableBodyError(400, f"the body is not valid JSON: {name} is not a number that JSON allows")
