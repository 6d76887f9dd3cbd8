"""The flags of `lorikeet bench`. It imports little, since every `lorikeet` command builds this parser."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from lorikeet.commands.bench.traffic import FIRST_ORDINARY_ID, LOADS

MIXES = ("base", "identical", "distinct", "zipf")


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", help="The address of an OpenAI-compatible server, such as http://127.0.0.1:3000"
    )

    add = parser.add_argument_group("server").add_argument
    add("--api-key", metavar="KEY", help="API key, sent as a bearer token (default: $API_KEY)")
    add("--model", metavar="NAME", help="Name of the base model (default: from /v1/models)")
    add(
        "--adapters",
        nargs="+",
        metavar="NAME",
        help="Adapters to use, most popular first (default: those that the server lists)",
    )
    add(
        "--select",
        choices=["model", "lora-id"],
        help="How a request selects its adapter: by name in `model`, or by number in llama-server's `lora` "
        "(default: detected)",
    )
    add(
        "--vocab",
        type=count_from(FIRST_ORDINARY_ID + 1),
        default=32000,
        metavar="N",
        help="Prompts are random token ids below N (default: %(default)s)",
    )
    add("--text", action="store_true", help="Send prompts as text, for servers that don't accept token ids")

    add = parser.add_argument_group("work").add_argument
    sizes = "; ".join(
        f"{name}: {load.requests} requests, {load.concurrency} at once, "
        f"{load.prompt_tokens} tokens in, {load.new_tokens} out, {load.adapters} adapter(s)"
        for name, load in LOADS.items()
    )
    add("--workload", choices=list(LOADS), default="W", help=f"Preset sizes. {sizes} (default: W)")
    add(
        "--mix",
        nargs="+",
        choices=MIXES,
        help="Adapter mixes to measure. base: no adapter; identical: one adapter for all requests; "
        "distinct: adapters in turn; zipf: adapters drawn by popularity (default: the first three)",
    )
    count = count_from(1)
    add("--requests", type=count, metavar="N", help="Requests for each mix (default: the workload's)")
    add("--prompt-tokens", type=count, metavar="N", help="Tokens in each prompt (default: the workload's)")
    add("--output-tokens", type=count, metavar="N", help="Tokens in each answer (default: the workload's)")
    add(
        "--adapter-count",
        type=count,
        metavar="N",
        help="Number of adapters (default: the workload's for the distinct mix, and all for zipf)",
    )
    add(
        "--zipf",
        type=_positive,
        default=1.0,
        metavar="S",
        help="Exponent of the zipf mix: the k-th adapter's share is proportional to k^-S (default: 1)",
    )
    pace = parser.add_argument_group("pace").add_mutually_exclusive_group().add_argument
    pace("--concurrency", type=count, metavar="N", help="Requests in flight (default: the workload's)")
    pace("--rate", type=_positive, metavar="R", help="Send R requests a second, as Poisson arrivals")

    add = parser.add_argument_group("run").add_argument
    add(
        "--seed",
        type=int,
        metavar="N",
        help="Seed for prompts and arrivals (default: random, to avoid the prefix cache)",
    )
    add(
        "--timeout",
        type=_positive,
        default=600,
        metavar="S",
        help="Seconds to wait for each request (default: 600)",
    )
    add("--no-warm-up", action="store_true", help="Skip the warm-up, so that times include loading adapters")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="Also write the results to FILE as JSON; with -, print only the JSON",
    )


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
