"""Imports only the standard library until the rest is known to be there."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu.requirements import unmet_requirement


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description="Test and time the GPU back end, and write a report.")
    parser.add_argument("--toy", action="store_true", help="toy sizes, under Triton's interpreter")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the report and the logs")
    args = parser.parse_args()

    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": str(int(args.toy))}
    if args.toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The interpreter can't drive a GPU.
    if reason := unmet_requirement(args.toy):
        sys.exit(reason)

    from benchmarks.gpu.check import run_check
    from benchmarks.gpu.report import format_report
    from benchmarks.gpu.sizes import FULL, TOY

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that the running part is stopped.
    path = args.out / "report.md"
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # It could pass for this run's.
    except OSError as error:
        sys.exit(f"The report can't be written to {args.out} ({error.strerror}); name another folder in OUT.")
    try:
        report = run_check(TOY if args.toy else FULL, args.out, began)
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The logs so far are in {args.out}.")
    text = format_report(report)
    path.write_text(text, encoding="utf-8")
    print(f"\n{text}\nThis report is {path}, and the logs are beside it.")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
