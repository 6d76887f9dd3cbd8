"""Builds /v1/completions requests, and parses their recorded streams."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lorikeet.commands.bench.exchange import Address, Exchange
from lorikeet.commands.bench.traffic import Request

# Each is one token in most vocabularies.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing life child world school state family group country problem hand part "
    "place case week company system work night point home water room mother area money story fact month book"
).split()
_LONGEST_ERROR = 300


@dataclass(frozen=True)
class Target:
    address: Address
    model: str
    lora_ids: Mapping[str, int] | None = None  # llama-server takes an adapter's number in `lora`
    wants_text: bool = False

    def exchange(self, request: Request) -> Exchange:
        body: dict[str, object] = {
            "model": self.model,
            "prompt": request.prompt,
            "max_tokens": request.new_tokens,
            "temperature": 0,
            "ignore_eos": request.ignore_end,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.wants_text:
            body["prompt"] = " ".join(_WORDS[token % len(_WORDS)] for token in request.prompt)
        if self.lora_ids is None:
            body["model"] = request.adapter or self.model
        elif request.adapter:
            body["lora"] = [{"id": self.lora_ids[request.adapter], "scale": 1.0}]
        elif self.lora_ids:  # an empty list would mean the scales that the server was started with
            body["lora"] = [{"id": 0, "scale": 0.0}]
        return Exchange(self.address, "/v1/completions", json.dumps(body).encode())


@dataclass
class Reply:
    request: Request
    began: float
    ended: float
    token_times: list[float] = field(default_factory=list)  # when each event with a token arrived
    text: str = ""
    new_tokens: int = 0
    prompt_tokens: int = 0  # 0 if the server reports no usage
    cached_tokens: int = 0
    error: str | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.token_times[0] - self.began

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times)]


def read_reply(request: Request, exchange: Exchange) -> Reply:
    reply = Reply(request, exchange.began, exchange.ended)
    if exchange.status not in (0, 200):
        reply.error = describe_refusal(exchange)
        return reply
    try:
        problem = _read_events(exchange, reply)
    except (ValueError, TypeError, AttributeError):
        problem = "the stream has an event that isn't OpenAI's"
    reply.error = exchange.failure or problem
    return reply


def describe_refusal(exchange: Exchange) -> str:
    said: Any = exchange.body.decode(errors="replace")
    try:
        said = _message_in(json.loads(said))
    except ValueError:
        said = printable(said)
    return f"HTTP {exchange.status}: {said}"


def printable(text: object) -> str:
    """Return a server's text as one line without control characters."""
    line = " ".join(str(text).split())[:_LONGEST_ERROR]
    return "".join(character if character.isprintable() else "?" for character in line)


def _read_events(exchange: Exchange, reply: Reply) -> str | None:
    finished_at = None
    for arrival, event in _events(exchange):
        if event.get("error"):
            return f"in the stream: {_message_in(event)}"
        if usage := event.get("usage"):
            reply.new_tokens = int(usage.get("completion_tokens") or 0)
            reply.prompt_tokens = int(usage.get("prompt_tokens") or 0)
            reply.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        for choice in event.get("choices") or ():
            finished_at = arrival if choice.get("finish_reason") else finished_at
            # An empty last event has no token. An earlier empty one is a token with half a character.
            if choice.get("text") or not choice.get("finish_reason"):
                reply.token_times.append(arrival)
                reply.text += choice.get("text") or ""
    if finished_at is None:
        return "the stream ended without a finish_reason"
    if reply.new_tokens and not reply.token_times:  # the only token has no text, as a special one
        reply.token_times.append(finished_at)
    reply.new_tokens = reply.new_tokens or len(reply.token_times)
    return None


def _events(exchange: Exchange) -> Iterator[tuple[float, Any]]:
    unfinished = b""
    for arrival, piece in exchange.pieces:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield arrival, json.loads(data.decode(errors="replace"))


def _message_in(body: Any) -> str:
    for key in ("error", "message"):
        if isinstance(body, dict):
            body = body.get(key, body)
    return printable(body)
