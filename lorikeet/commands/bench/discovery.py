"""Asks a server for its base model and its adapters."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from lorikeet.commands.bench.completions import describe_refusal, printable
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.exchange import Address, Exchange
from lorikeet.commands.bench.load import run_client

_TIMEOUT_SECONDS = 30
_SPARE_TRIES = 32  # for unread adapters that turn out not to generate

Card = dict[str, Any]


def get(address: Address, path: str) -> Any:
    """Return a route's JSON, or None if the server has no such route."""
    exchange = Exchange(address, path)
    run_client(exchange.run(_TIMEOUT_SECONDS))
    if exchange.failure:
        raise BenchmarkError(f"{address.url} can't be asked ({exchange.failure}); check that it is serving.")
    if exchange.status == 401:
        remedy = "check --api-key" if address.api_key else "give it in --api-key or the variable API_KEY"
        raise BenchmarkError(f"{address.url} wants a key ({describe_refusal(exchange)}); {remedy}.")
    if exchange.status == 503:
        raise BenchmarkError(f"{address.url} isn't ready ({describe_refusal(exchange)}); try again later.")
    with suppress(ValueError):
        return json.loads(exchange.body) if exchange.status == 200 else None
    return None


def find_model(address: Address) -> str:
    bases = [card for card in _cards(get(address, "/v1/models"), "data") if not card.get("parent")]
    if not bases:
        raise BenchmarkError(f"{address.url}/v1/models lists no model; check the URL, or give --model.")
    if len({str(card.get("root") or card["id"]) for card in bases}) > 1:  # one model may have many names
        names = printable(", ".join(str(card["id"]) for card in bases))
        raise BenchmarkError(f"The server has several models ({names}); choose one with --model.")
    return str(bases[0]["id"])


def find_lora_ids(address: Address) -> list[str] | None:
    """Return the numbers of llama-server's adapters, or None for any other server."""
    listing = get(address, "/lora-adapters")
    if not isinstance(listing, list):
        return None
    return [str(card["id"]) for card in _cards({"adapters": listing}, "adapters")]


def find_adapters(address: Address, wanted: int, generates: Callable[[str], bool]) -> list[str]:
    """Return the adapters that /v1/models lists, and those that Lorikeet has served since its start.

    Lorikeet also lists its roots' unread folders, any of which may be a classifier or for another model.
    They are tried with `generates`, and only until there are `wanted` adapters.
    """
    listing = get(address, "/adapters")
    cards = [card for card in _cards(listing, "adapters") if not card.get("blend")]
    classifiers = {str(card["id"]) for card in cards if card.get("labels")}  # they generate nothing
    served = {str(card["id"]) for card in cards} - classifiers
    in_roots = {str(card["id"]) for card in _cards(listing, "available")}
    listed = [str(card["id"]) for card in _cards(get(address, "/v1/models"), "data") if card.get("parent")]
    named = [name for name in dict.fromkeys(listed) if name not in classifiers and name not in in_roots]
    unread = sorted(in_roots - served - classifiers)[: wanted + _SPARE_TRIES]
    served.update(islice(filter(generates, unread), max(0, wanted - len(served.union(named)))))
    return named + sorted(served.difference(named))  # the server's order changes with each run


def _cards(listing: Any, key: str) -> list[Card]:
    cards = listing.get(key) if isinstance(listing, dict) else None
    if not isinstance(cards, list):
        return []
    return [card for card in cards if isinstance(card, dict) and "id" in card]
