"""`make gpu-check` and `make gpu-tune`. Only the standard library is imported until the rest is found."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu.parts import ROOT
from benchmarks.gpu.requirements import unmet_requirement


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description="Test and time the GPU back end, and write a report.")
    parser.add_argument("--tune", action="store_true", help="measure this GPU's best tile sizes instead")
    parser.add_argument("--toy", action="store_true", help="toy sizes, under Triton's interpreter")
    parser.add_argument("--out", type=Path, help="the folder for the report and the logs, or for the table")
    args = parser.parse_args()

    # The checkout needn't be installed, for this process or for those that it starts.
    sources = [str(ROOT / folder) for folder in ("", "router", "server", "kernels", "proto")]
    sys.path[:0] = sources
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": str(int(args.toy))}
    if args.toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The interpreter can't drive a GPU.
    if reason := unmet_requirement(args.toy):
        sys.exit(reason)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that the running part is stopped.
    try:
        (_tune if args.tune else _check)(args.toy, args.out and args.out.resolve(), began)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The results so far have been written.")


def _tune(toy: bool, out: Path | None, began: float) -> None:
    from benchmarks.gpu.sizes import FULL, TOY
    from benchmarks.gpu.tune import tune
    from lorikeet_kernels.gpu.kernels.tiles import FOLDER_VARIABLE, table_path

    if out or toy:  # A toy table must not end up in the package.
        os.environ[FOLDER_VARIABLE] = str(out or ROOT / "build" / "gpu-tune")
    _require_writable(table_path("any").parent / ".writable")
    tune(TOY if toy else FULL, began)


def _check(toy: bool, out: Path | None, began: float) -> None:
    from benchmarks.gpu.check import run_check
    from benchmarks.gpu.sizes import FULL, TOY

    path = (out or ROOT / "build" / "gpu-check") / "report.md"
    _require_writable(path)  # It also removes an earlier report, which could pass for this run's.
    report = run_check(TOY if toy else FULL, path.parent, began)
    print(f"\n{path.read_text(encoding='utf-8')}\nThis report is {path}, and the logs are beside it.")
    sys.exit(1 if report.failures else 0)


def _require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.unlink()
    except OSError as error:
        sys.exit(f"Nothing can be written to {path.parent} ({error.strerror}); name another folder in OUT.")


if __name__ == "__main__":
    main()
