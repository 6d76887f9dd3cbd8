"""A training step's new version of an adapter: from the load call to the first token, against a warm request.

The trainer has just saved the version. It is loaded in place under one name with vLLM's route, or uploaded.
"""

import random
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.contestants.server import Server
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet import Client
from lorikeet.commands.bench.traffic import draw_requests

POINT = "Route"
POINTS = ["load", "upload"]
CALL = "the call, ms"
NEW = "call and first token, ms"
WARM = "warm first token, ms"
_TARGETS = {"load": 2.0, "upload": None}


def run(session: Session) -> list[Ratio]:
    work = session.size(replace(WORKLOADS["W"], adapters=17), replace(WORKLOADS["toy"], adapters=5))
    work = replace(work, requests=2, concurrency=1, new_tokens=1)
    with tempfile.TemporaryDirectory() as root:
        server = session.lorikeet(session.prepare(work), work, "--adapter-upload-root", root)
        session.take_turns([server], POINTS, partial(first_tokens, Path(root)))
    median = session.results.median
    return [
        Ratio(
            f"new to warm, {p}", median("lorikeet", p, NEW), median("lorikeet", p, WARM), at_most=_TARGETS[p]
        )
        for p in POINTS
    ]


def first_tokens(root: Path, server: Server, point: str, rng: random.Random) -> Figures:
    calls, new, warm = [], [], []
    with Client(server.target.address.url) as client:
        for name in adapter_names(server.workload.adapters)[POINTS.index(point) :: 2]:
            saved = shutil.copytree(server.files.adapter_root / name, root / "step", dirs_exist_ok=True)
            requests = draw_requests(server.workload, [point], server.files.vocab_size, rng)
            started_at = time.perf_counter()
            if point == "load":
                client.load_adapter("step", name=point, replace=True)
            else:
                client.upload_adapter(saved, point, progress=False)
            calls.append(time.perf_counter() - started_at)
            first, second = server.send(requests)
            new.append(calls[-1] + first.first_token_seconds)
            warm.append(second.first_token_seconds)
    # The first version is left out, since only later ones replace another.
    return {
        key: 1000 * statistics.median(row[1:]) for key, row in {CALL: calls, NEW: new, WARM: warm}.items()
    }
