"""python -m benchmarks SCENARIO: measures it, and prints its ratios beside their targets."""

import argparse
import shlex
import signal
import sys
import time
from pathlib import Path

from benchmarks.checkpoints import DEFAULT_WORK_DIR
from benchmarks.machine import describe_hardware
from benchmarks.ratios import format_ratios
from benchmarks.results import Results
from benchmarks.scenarios import SCENARIOS
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.flags import count_from

FORMAT_VERSION = 1


def main(arguments: list[str]) -> int:
    """The status is 1 if a measurement has failed. A missed target is a result, and no failure."""
    args = _parser().parse_args(arguments)
    args.work_dir = args.work_dir.absolute()
    scenario = SCENARIOS[args.scenario]
    setting = {"version": FORMAT_VERSION, "scenario": args.scenario, "toy": args.toy}
    setting |= {"workload": args.workload} if args.workload else {}
    setting |= {"server_args": args.server_args, "hardware": describe_hardware()}
    session = Session(args, Results(_results_path(args), setting))
    ratios = scenario.run(session)

    print(f"\n{_purpose(args.scenario)}\nOn {setting['hardware']}")
    print("AT A TOY SIZE: these figures mean nothing.\n" if args.toy else "")
    print(*session.results.format(scenario.POINT), sep="\n")
    if ratios:
        print("", *format_ratios(ratios), sep="\n")
    if session.results.all:
        print("\nSaved:", *sorted(session.results.path.parent.glob(f"{session.results.path.stem}.*")))
    if session.is_interrupted:
        print("Interrupted; --resume goes on from here.")
    return int(session.is_interrupted or bool(session.results.failures()))


def _results_path(args: argparse.Namespace) -> Path:
    folder = Path(args.work_dir, "results", args.scenario + "-toy" * args.toy)
    if args.resume is None:
        return folder / time.strftime("%Y%m%d-%H%M%S.jsonl")
    path = Path(args.resume) if args.resume else max(folder.glob("*.jsonl"), default=folder)
    if not path.is_file():
        raise BenchmarkError(f"There is no run to resume at {path}; leave --resume out.")
    return path


def _purpose(name: str) -> str:
    return str(SCENARIOS[name].__doc__).partition("\n")[0]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog="scenarios:\n" + "\n".join(f"  {name:15}{_purpose(name)}" for name in SCENARIOS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenario", choices=list(SCENARIOS), metavar="SCENARIO")
    add("--only", nargs="+", metavar="NAME", help="these contestants (default: all that are installed)")
    add("--points", nargs="+", metavar="POINT", help="these points, such as numbers of adapters")
    add(
        "--workload",
        choices=list(WORKLOADS),
        help="for fastest-peer, families, bandwidth, sampling and start",
    )
    add("--rounds", type=count_from(0), default=3, metavar="N", help="default: 3")
    add(
        "--budget",
        type=count_from(1),
        default=180,
        metavar="S",
        help="a contestant stops repeating a point that has taken it this many seconds (default: 180)",
    )
    add(
        "--resume",
        nargs="?",
        const="",
        metavar="FILE",
        help="add what the last run, or that one, lacks; with --rounds 0, only report it",
    )
    add("--server-args", type=shlex.split, default=[], help='for Lorikeet, as --server-args="--num-shard 2"')
    add("--toy", action="store_true", help="a tiny model and little work, to try the scenario itself")
    add("--work-dir", type=Path, default=DEFAULT_WORK_DIR, help="for generated files, logs and results")
    return parser


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)  # Unwind, so that the contestant is stopped.
    try:
        sys.exit(main(sys.argv[1:]))
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
