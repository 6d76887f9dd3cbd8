"""`lorikeet bench URL`: finds what the server has, runs each mix, and reports."""

import json
import os
import random
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial

from lorikeet.commands.bench.completions import Target, printable
from lorikeet.commands.bench.discovery import find_adapters, find_lora_ids, find_model, get
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.exchange import Address
from lorikeet.commands.bench.load import run_load
from lorikeet.commands.bench.summary import Spread, Summary, summarize
from lorikeet.commands.bench.table import markdown_table
from lorikeet.commands.bench.traffic import (
    FIRST_ORDINARY_ID,
    LOADS,
    Load,
    Request,
    draw_requests,
    poisson_arrivals,
)

JSON_VERSION = 1  # It rises when a field changes its meaning or goes; new fields may come at any time.

_HOW_TO_NAME = "name them, as in --adapters a b c, or start the server with some"
_MOST_FLAWS = 8  # shown for one mix; the JSON has every error


def bench(args: Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    try:
        return _bench(args)
    except BenchmarkError as error:
        _say(f"lorikeet: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


def _bench(args: Namespace) -> int:
    load = _load_of(args)
    target, adapters = _find_target(args, load)
    mixes = _mixes_of(args, load, adapters)
    if args.json and not _prints_json(args):
        _write(args, "", mode="a")  # to fail now, and not after the run
    seed = random.randrange(2**32) if args.seed is None else args.seed
    pace = f"{args.rate:g} a second" if args.rate else f"{load.concurrency} at once"
    _say(
        f"{printable(target.model)} at {target.address.url}: {load.requests} requests, {pace}, "
        f"{load.prompt_tokens} tokens in, {load.new_tokens} out, seed {seed}"
    )
    results: dict[str, Summary] = {}
    try:
        for mix, names in mixes.items():
            results[mix] = _run_mix(args, target, load, mix, names, seed)
    finally:  # what is finished survives Ctrl-C, and a mix that can't run
        if results and not _prints_json(args):
            print("\n".join(_format(results)))
        if results and args.json:
            _write(args, json.dumps(_document(args, target, load, seed, results), indent=2) + "\n")
    return int(any(summary.flaws() for summary in results.values()))


def _find_target(args: Namespace, load: Load) -> tuple[Target, list[str]]:
    address = Address.parse(args.url, args.api_key or os.environ.get("API_KEY"))
    target = Target(address, args.model or find_model(address), wants_text=args.text)
    # llama-server takes any name in `model`, so asking it that way would measure the base model unnoticed.
    ids = None if args.select == "model" else find_lora_ids(address)
    if ids is None and args.select != "lora-id":
        generates = partial(_generates, args, target)
        wanted = 0 if set(args.mix or ()) == {"base"} else load.adapters
        return target, list(dict.fromkeys(args.adapters or find_adapters(address, wanted, generates)))
    names = list(dict.fromkeys(args.adapters or ids or []))
    for name in names:
        if not name.isdecimal() or (ids is not None and name not in ids):
            raise BenchmarkError(
                f"This server takes adapters by number, and has no {name!r}; see its /lora-adapters."
            )
    return replace(target, lora_ids={name: int(name) for name in names}), names


def _generates(args: Namespace, target: Target, adapter: str) -> bool:
    """Try an adapter with one token. --no-warm-up skips this, since it would load the adapter."""
    if args.no_warm_up:
        return True
    (reply,) = run_load(
        target, [Request([FIRST_ORDINARY_ID], 1, adapter)], 1, args.timeout, "trying adapters"
    )
    if reply.error:
        _say(f"{printable(adapter)} is left out: {reply.error}")
    return not reply.error


def _load_of(args: Namespace) -> Load:
    standard = LOADS[args.workload]
    requests = args.requests or standard.requests
    if (args.concurrency or 0) > requests:
        raise BenchmarkError(
            f"The run has {requests} requests, too few to keep {args.concurrency} in flight; "
            f"add --requests {2 * args.concurrency}."
        )
    return Load(
        requests=requests,
        concurrency=args.concurrency or min(standard.concurrency, requests),
        prompt_tokens=args.prompt_tokens or standard.prompt_tokens,
        new_tokens=args.output_tokens or standard.new_tokens,
        adapters=args.adapter_count or standard.adapters,
    )


def _mixes_of(args: Namespace, load: Load, adapters: list[str]) -> dict[str, list[str]]:
    """Return the mixes to run, each with its adapters."""
    of_mix = {
        "base": [],
        "identical": adapters[:1],
        "distinct": adapters[: load.adapters],
        "zipf": adapters[: args.adapter_count],
    }
    # With one adapter, distinct is identical.
    mixes = args.mix or ["base", "identical", "distinct"][: 1 + len(of_mix["distinct"])]
    if len(adapters) < (args.adapter_count or int(mixes != ["base"])):
        wanted = args.adapter_count or "some"
        raise BenchmarkError(
            f"The run needs {wanted} adapters, and {len(adapters)} are known; {_HOW_TO_NAME}."
        )
    if not adapters and not args.mix:
        _say(f"The server lists no adapters, so only the base model is measured. For more, {_HOW_TO_NAME}.")
    elif "distinct" in mixes and len(adapters) < load.adapters:
        _say(f"The workload has {load.adapters} adapters, and only {len(adapters)} are known; using those.")
    return {mix: of_mix[mix] for mix in mixes}


def _run_mix(
    args: Namespace, target: Target, load: Load, mix: str, adapters: list[str], seed: int
) -> Summary:
    if not args.no_warm_up:
        # The most popular come last, so a pool that can't hold all of them keeps those.
        short = replace(load, adapters=len(adapters)).warm_up()
        requests = draw_requests(short, adapters[::-1], args.vocab, random.Random())
        warm_up = summarize(run_load(target, requests, load.concurrency, args.timeout, f"{mix}, warming up"))
        if warm_up.failed == warm_up.requests:
            get(target.address, "/v1/models")  # raises a clearer error if the server has gone
            raise BenchmarkError(
                f"Every request of the {mix} mix fails ({next(iter(warm_up.errors))}). If that is about the "
                f"prompt, try --vocab below {args.vocab}, or --text; if about a name, --model or --adapters."
            )
        if warm_up.failed:
            _say(f"{mix}, warming up: {warm_up.flaws()[0]}")
    rng = random.Random(f"{seed} {mix}")
    requests = draw_requests(load, adapters, args.vocab, rng, args.zipf if mix == "zipf" else None)
    # The arrivals set an open loop's speed, so mixes can be compared only if they share them.
    pace = poisson_arrivals(load.requests, args.rate, random.Random(seed)) if args.rate else load.concurrency
    return summarize(run_load(target, requests, pace, args.timeout, mix))


def _format(results: dict[str, Summary]) -> list[str]:
    rows = [["Mix", "Adapters", "Tokens/s", "First token", "Gap", "Whole request", "Failed"]]
    flaws = []
    for mix, one in results.items():
        times = map(_format_spread, (one.first_token_ms, one.gap_ms, one.latency_ms))
        rows.append([mix, str(one.adapters), f"{one.output_tokens_per_second:.1f}", *times, str(one.failed)])
        flaws += [f"{mix}: {flaw}" for flaw in one.flaws()[:_MOST_FLAWS]]
        if (more := len(one.flaws()) - _MOST_FLAWS) > 0:
            flaws.append(f"{mix}: and {more} more; --json has them")
    legend = "Tokens/s is output tokens over the whole run. Times are in ms: median / 99th percentile / most."
    return [*markdown_table(rows), "", legend, *flaws]


def _format_spread(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    return " / ".join(f"{ms:.{int(ms < 100)}f}" for ms in (spread.p50, spread.p99, spread.max))


def _document(
    args: Namespace, target: Target, load: Load, seed: int, results: dict[str, Summary]
) -> dict[str, object]:
    work = {
        "requests": load.requests,
        "concurrency": None if args.rate else load.concurrency,
        "rate": args.rate,
        "prompt_tokens": load.prompt_tokens,
        "output_tokens": load.new_tokens,
        "prompts": "text" if args.text else "ids",
        "zipf": args.zipf if "zipf" in results else None,
        "warm_up": not args.no_warm_up,
        "seed": seed,
    }
    return {
        "version": JSON_VERSION,
        "url": target.address.url,
        "model": target.model,
        "work": work,
        "mixes": {mix: asdict(summary) for mix, summary in results.items()},
    }


def _prints_json(args: Namespace) -> bool:
    return str(args.json) == "-"


def _write(args: Namespace, text: str, mode: str = "w") -> None:
    if _prints_json(args):
        print(text, end="")
        return
    try:
        with args.json.open(mode) as file:
            file.write(text)
    except OSError as error:
        raise BenchmarkError(
            f"{args.json} can't be written ({error.strerror}); name another file."
        ) from error


def _say(message: str) -> None:
    print(message, file=sys.stderr)
