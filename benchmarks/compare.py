"""Run Lorikeet and transformers with PEFT side by side.

python -m benchmarks.compare --workload W --mix distinct --rounds 3
"""

import argparse
import json
import random
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.checkpoints import DEFAULT_WORK_DIR, prepare_files
from benchmarks.contestant import Contestant
from benchmarks.lorikeet_side import LorikeetSide
from benchmarks.machine import describe_hardware
from benchmarks.peft_side import PeftSide
from benchmarks.report import Report, Result, format_report
from benchmarks.workloads import (
    MIXES,
    WORKLOADS,
    BenchmarkError,
    Request,
    Workload,
    adapter_names,
    draw_requests,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run Lorikeet and transformers with PEFT side by side.")
    parser.add_argument("--workload", choices=list(WORKLOADS), default="W")
    parser.add_argument("--mix", nargs="+", choices=MIXES, default=["distinct"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peft-dtype",
        nargs="+",
        choices=["bfloat16", "float32"],
        default=["bfloat16"],
        help="float32 can be the faster one on a CPU without bf16 instructions",
    )
    parser.add_argument("--no-peft", action="store_true", help="measure Lorikeet alone")
    parser.add_argument(
        "--restart",
        action="store_true",
        help="start each contestant anew for every turn, for models that don't fit in memory twice",
    )
    parser.add_argument(
        "--server-args", type=shlex.split, default=[], help='as in --server-args="--kernels reference"'
    )
    parser.add_argument(
        "--work-dir", type=Path, default=DEFAULT_WORK_DIR, help="for generated files and logs"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def show_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def measure(
    contestants: list[Contestant],
    workload: Workload,
    draw: Callable[[Workload], list[Request]],
    rounds: int,
    restart: bool,
) -> list[Result]:
    """The contestants take turns on the same prompts, so that a slow spell of the machine hits them all."""
    speeds: dict[Contestant, list[float]] = {contestant: [] for contestant in contestants}
    with ExitStack() as running:
        for number in range(1, rounds + 1):
            requests = draw(workload)
            for contestant in contestants:
                if not contestant.is_running:
                    show_progress(f"  starting and warming up {contestant.name}")
                    running.callback(contestant.stop)
                    contestant.start()
                    contestant.run(draw(workload.warm_up()))
                speed = workload.requests * workload.new_tokens / contestant.run(requests)
                speeds[contestant].append(speed)
                show_progress(f"  round {number} of {rounds}, {contestant.name}: {speed:.1f} tokens/s")
                if restart:
                    contestant.stop()
    return [
        Result(side.name, speeds[side], side.start_seconds, side.peak_bytes, side.details) for side in speeds
    ]


def compare(args: argparse.Namespace) -> Report:
    workload = WORKLOADS[args.workload]
    show_progress(f"Preparing {workload.model} and its adapters in {args.work_dir}")
    files = prepare_files(workload, args.work_dir)
    mixes = {}
    for mix in args.mix:
        show_progress(f"Workload {args.workload}, mix {mix}")
        contestants: list[Contestant] = [
            LorikeetSide(files, workload.concurrency, args.server_args, log=args.work_dir / "server.log")
        ]
        for dtype in [] if args.no_peft else args.peft_dtype:
            contestants.append(PeftSide(files, adapter_names(workload, mix), workload.concurrency, dtype))
        draw = partial(draw_requests, mix=mix, vocab_size=files.vocab_size, rng=random.Random(0))
        mixes[mix] = measure(contestants, workload, draw, args.rounds, args.restart)
    return Report(describe_hardware(), args.workload, workload, mixes)


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that the contestants are stopped.
    try:
        report = compare(args)
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    print(format_report(report))
    if args.json:
        args.json.write_text(json.dumps(asdict(report), indent=2) + "\n")


if __name__ == "__main__":
    main()
