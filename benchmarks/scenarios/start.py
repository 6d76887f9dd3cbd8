"""From the start to a first token on a workload's model, and the memory by then, against vLLM."""

import random
from dataclasses import replace

from benchmarks.contestants.llama import Llama
from benchmarks.contestants.server import Server
from benchmarks.contestants.vllm import Vllm
from benchmarks.machine import GIB, resident_bytes
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.session import Session

POINT = "Adapters"
SECONDS, RESIDENT = "start to first token, s", "resident GiB"


def run(session: Session) -> list[Ratio]:
    # The peers load their adapters at the start, so they get only one. Asking for it has us load it too.
    work = replace(session.workload("W"), requests=1, prompt_tokens=8, new_tokens=1, adapters=1)
    files, median = session.prepare(work), session.results.median
    for path in files.model.glob("*.safetensors"):
        path.read_bytes()  # into the system's cache
    contestants = [session.lorikeet(files, work), Vllm(files, work, lora=True), Llama(files, work)]
    session.take_turns(contestants, ["1"], first_token)
    return [
        Ratio("start to vLLM's", median("lorikeet", "1", SECONDS), median("vllm", "1", SECONDS), at_most=0.2),
        Ratio("memory to 1 GiB", median("lorikeet", "1", RESIDENT), 1, at_most=1),
        Ratio(
            "memory to vLLM's, with its 1 GiB of KV",
            median("lorikeet", "1", RESIDENT),
            median("vllm", "1", RESIDENT),
        ),
    ]


def first_token(server: Server, point: str, rng: random.Random) -> Figures:
    (reply,) = server.send(server.draw(int(point), rng))
    return {
        SECONDS: reply.ended - server.launched_at,
        RESIDENT: resident_bytes(server.process.pid) / GIB,
        "peak GiB": server.memory.so_far() / GIB,
    }
