"""A request's bytes to a JSON object, with a clear refusal for all that isn't one."""

import json
from typing import Any, NoReturn

from starlette.requests import Request as HttpRequest

from lorikeet_router.api.errors import UnreadableBodyError
from lorikeet_router.errors import InvalidRequestError


async def read_json(http: HttpRequest, payload_limit: int) -> dict[str, Any]:
    # A web page can post any other type to a server on localhost without the browser asking first.
    media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise UnreadableBodyError(415, "send the body as JSON, with `Content-Type: application/json`")
    raw = bytearray()
    async for chunk in http.stream():
        raw += chunk
        if len(raw) > payload_limit:
            raise UnreadableBodyError(413, f"the body is over the server's limit of {payload_limit} bytes")
    body = _parse(raw)
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return body


def _parse(raw: bytearray) -> object:
    try:
        return json.loads(raw, object_pairs_hook=_unique_fields, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        raise UnreadableBodyError(400, f"the body is not valid JSON: {error}") from None
    except UnicodeDecodeError as error:
        raise UnreadableBodyError(400, f"the body is not UTF-8, from byte {error.start} on") from None
    except RecursionError:
        raise UnreadableBodyError(400, "the body is nested too deeply") from None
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
