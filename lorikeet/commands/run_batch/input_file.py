"""Reads a batch file's lines. A line that can't be run gets a problem, and affects no other."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lorikeet_router.api.http.body import parse_json
from lorikeet_router.api.http.routes import ROUTES
from lorikeet_router.errors import InvalidRequestError, LaunchError

ID_PREFIX = "batch_req_"
URLS = {route.path for route in ROUTES if route.method == "POST" and route.runs_prompts}
_FIELDS = ("custom_id", "method", "url", "body")
_PADDING = " \t\n\ufeff\x1a"  # files that were joined have byte order marks and DOS's end marks inside
_SORTED_CHARACTERS = 200


class Line(NamedTuple):
    number: int
    id: str  # of its result: a digest of the model and the request, however that is spaced or encoded
    custom_id: str  # as JSON
    url: str = ""
    body: bytes = b""
    order: str = ""  # sorts the lines by their adapters, and then by their prompts' beginnings
    problem: str = ""


def bad_line(number: int, custom_id: str, problem: str) -> Line:
    return Line(number, f"{ID_PREFIX}line_{number}", custom_id, problem=problem)


def read_lines(path: Path, model: str, limit: int) -> Iterator[Line]:
    """Yield the lines that aren't empty. `limit` is the most characters in one."""
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
            for number, text in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
                if len(text.removesuffix("\n")) > limit:
                    while text and not text.endswith("\n"):
                        text = file.readline(limit)
                    yield bad_line(number, "null", f"it has over {limit} characters; raise --payload-limit")
                elif text := text.strip(_PADDING):
                    yield _read_line(number, text, model)
    except OSError as error:
        raise LaunchError(f"can't read {path} ({error.strerror}); check --input-file") from None
    except UnicodeError as error:
        raise LaunchError(f"can't read {path} ({error}); save it as UTF-8") from None


def _read_line(number: int, text: str, model: str) -> Line:
    try:
        request = parse_json(text.encode(errors="surrogateescape"))
    except InvalidRequestError as error:
        # The parser speaks of an HTTP body, whose first line this would be.
        problem = str(error).replace("the body", "it").replace("line 1 column", "column")
        return bad_line(number, "null", problem)
    if not isinstance(request, dict):
        return bad_line(number, "null", "it is no JSON object; write one request on each line")
    custom_id = json.dumps(request.get("custom_id"))
    if problem := _problem_of(request):
        return bad_line(number, custom_id, problem)
    url, body = request["url"], request["body"]
    digest = hashlib.sha256(json.dumps([model, custom_id, url, body], sort_keys=True).encode()).hexdigest()
    prompt = body.get("messages") or body.get("prompt") or body.get("input") or body.get("inputs")
    parameters = body.get("parameters")
    adapter = parameters.get("adapter_id") if isinstance(parameters, dict) else body.get("model")
    order = json.dumps(adapter) + json.dumps(prompt)[:_SORTED_CHARACTERS]
    encoded = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    return Line(number, ID_PREFIX + digest[:32], custom_id, url, encoded, order)


def _problem_of(request: dict[str, Any]) -> str:
    custom_id, method, url, body = map(request.get, _FIELDS)
    if custom_id == "" or type(custom_id) not in (str, int):
        return "it needs a `custom_id`: a string that no other line has"
    if not isinstance(body, dict):
        return "it needs a `body`: the request, as a JSON object"
    if str(method or "POST").upper() != "POST":
        return "`method` must be POST"
    if not isinstance(url, str) or url not in URLS:
        return "`url` must be a route that runs prompts, such as /v1/chat/completions or /v1/embeddings"
    if body.get("stream") is True or url.endswith("_stream"):
        return "a batch has no streams; ask for a plain reply"
    for name in request.keys() & {"model", "adapter", "adapter_id"}:
        return f"`{name}` would be ignored beside `body`; name the adapter in `body.model`"
    return ""
