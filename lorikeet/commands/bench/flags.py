"""The flags of `lorikeet bench`. It imports little, since every `lorikeet` command builds this parser."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from lorikeet.commands.bench.traffic import FIRST_ORDINARY_ID, LOADS

MIXES = ("base", "identical", "distinct", "zipf")


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", help="Of any OpenAI-compatible server, as http://127.0.0.1:3000"
    )

    add = parser.add_argument_group("server").add_argument
    add("--api-key", metavar="KEY", help="Sent as a bearer token (default: the variable API_KEY)")
    add("--model", metavar="NAME", help="The base model's (default: from /v1/models)")
    add("--adapters", nargs="+", metavar="NAME", help="The most popular first (default: those it lists)")
    add(
        "--select",
        choices=["model", "lora-id"],
        help="Name an adapter in `model`, or by its number in llama-server's `lora` (default: as it needs)",
    )
    add(
        "--vocab",
        type=count_from(FIRST_ORDINARY_ID + 1),
        default=32000,
        metavar="N",
        help="Prompts are random ids below this (default: %(default)s)",
    )
    add("--text", action="store_true", help="Send a word for each token, to a server that takes no ids")

    add = parser.add_argument_group("work").add_argument
    sizes = "; ".join(
        f"{name}: {load.requests} requests, {load.concurrency} at once, "
        f"{load.prompt_tokens} tokens in, {load.new_tokens} out, {load.adapters} adapter(s)"
        for name, load in LOADS.items()
    )
    add("--workload", choices=list(LOADS), default="W", help=f"{sizes} (default: W)")
    add(
        "--mix",
        nargs="+",
        choices=MIXES,
        help="No adapter, one for all, each in turn, or by popularity (default: the first three)",
    )
    count = count_from(1)
    add("--requests", type=count, metavar="N", help="In all, instead of the workload's")
    add("--prompt-tokens", type=count, metavar="N", help="Of each request, instead of the workload's")
    add("--output-tokens", type=count, metavar="N", help="Of each request, instead of the workload's")
    add(
        "--adapter-count",
        type=count,
        metavar="N",
        help="For distinct (default: the workload's) and zipf (all)",
    )
    add(
        "--zipf",
        type=_positive,
        default=1.0,
        metavar="S",
        help="The k-th adapter's share is as k^-S (default: 1)",
    )
    pace = parser.add_argument_group("pace").add_mutually_exclusive_group().add_argument
    pace("--concurrency", type=count, metavar="N", help="Kept in flight, instead of the workload's")
    pace("--rate", type=_positive, metavar="R", help="Open loop: R requests a second arrive at random")

    add = parser.add_argument_group("run").add_argument
    add("--seed", type=int, metavar="N", help="Of prompts and arrivals (default: a new one, to miss caches)")
    add("--timeout", type=_positive, default=600, metavar="S", help="Seconds for a request (default: 600)")
    add("--no-warm-up", action="store_true", help="Time the loading of adapters too")
    add("--json", type=Path, metavar="FILE", help="Also write the results there; - prints them instead")


def count_from(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number of at least {least}")
        return int(text)

    return count


def _positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a number above 0")
    return value
