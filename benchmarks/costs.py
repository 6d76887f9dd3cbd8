"""What requests cost a real server at a usual size, at ten times that, and past the limits.

Run `python -m benchmarks.costs`, on Linux. It reads CPU time and memory, which a busy machine barely moves.
The model is a toy with SmolLM2's tokenizer, so that the work around the model shows.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from huggingface_hub import hf_hub_download

from benchmarks.checkpoints import write_random_adapter, write_random_model
from benchmarks.models import PHI_3_TOY
from lorikeet.commands.bench.table import markdown_table

CONTEXT = 32768
MODEL = PHI_3_TOY | {"vocab_size": 49152, "max_position_embeddings": CONTEXT}
MODEL |= {"original_max_position_embeddings": CONTEXT}
REPEATS = 5
CROWD = 6
HUGE = 400_000  # words, which nearly fill a body
_WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "it",
    "was",
    "for",
    "on",
    "are",
    "with",
    "they",
    "be",
    "at",
    "one",
    "have",
    "this",
    "from",
]  # a token each

Post = tuple[str, dict[str, Any] | bytes]
rng = random.Random(0)


class Server:
    def __init__(self, folder: Path, pid: int, url: str) -> None:
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=600)
        self._folder = folder
        self._router = psutil.Process(pid)

    def post(self, path: str, body: dict[str, Any] | bytes, status: int = 200) -> None:
        content = body if isinstance(body, bytes) else json.dumps(body)
        reply = self.http.post(path, content=content, headers={"content-type": "application/json"})
        if reply.status_code != status:
            raise SystemExit(f"{path} answered {reply.status_code}: {reply.text[:300]}")

    def cpu(self, action: Callable[[], object]) -> tuple[float, float]:
        """Milliseconds of the router with its helpers, and of the shard."""
        before = self._clocks()
        action()
        spent = [0.0, 0.0]
        for key, seconds in self._clocks().items():
            spent[key[1]] += 1000 * (seconds - before.get(key, 0))
        return spent[0], spent[1]

    def peak(self, action: Callable[[], object]) -> float:
        Path(f"/proc/{self._router.pid}/clear_refs").write_text("5")  # resets it
        action()
        return self.memory("VmHWM")

    def memory(self, field: str) -> float:
        """The router's, in MiB."""
        status = Path(f"/proc/{self._router.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    def new_adapter(self, rank: int) -> str:
        folder = Path(tempfile.mkdtemp(dir=self._folder / "adapters"))
        write_random_adapter(MODEL, rng.getrandbits(32), folder, rank)
        return folder.name

    def _clocks(self) -> dict[tuple[int, bool], float]:
        """Each process's own CPU clock. /proc counts only in hundredths of a second."""
        return {
            (one.pid, "lorikeet_server" in one.cmdline()): time.clock_gettime(~one.pid << 3 | 2)
            for one in (self._router, *self._router.children(recursive=True))
        }


def words(count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def native(path: str, count: int, **parameters: object) -> Post:
    return path, {"inputs": words(count), "parameters": {"max_new_tokens": 1} | parameters}


def chat(count: int) -> Post:
    messages = [{"role": ("user", "assistant")[at % 2], "content": words(30)} for at in range(count)]
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 1}


def schema(count: int) -> Post:
    fields = {f"f{rng.getrandbits(32)}": {"type": "string"} for _ in range(count)}
    return native(
        "/generate", 10, grammar={"type": "json", "value": {"type": "object", "properties": fields}}
    )


def stream(tokens: int, **parameters: object) -> Post:
    return native("/generate_stream", 10, max_new_tokens=tokens, ignore_eos_token=True, **parameters)


def scaling(server: Server) -> list[list[str]]:
    members = [server.new_adapter(16) for _ in range(30)]

    def blend(count: int) -> Post:
        merged = {"ids": members[:count], "weights": [rng.random() for _ in range(count)]}
        return native("/generate", 10, merged_adapters=merged)

    jobs: list[tuple[str, int, Callable[[int], Post]]] = [
        ("Prompt, tokens", 2000, partial(native, "/generate")),
        ("`/tokenize`, tokens", 2000, partial(native, "/tokenize")),
        ("Chat, messages", 50, chat),
        ("Streamed answer, tokens", 100, stream),
        ("Four stop strings, characters each", 100, lambda size: stream(100, stop=[words(size)[:size]] * 4)),
        ("New schema, properties", 30, schema),
        ("New blend, adapters", 3, blend),
        ("New adapter, rank", 16, lambda rank: native("/generate", 10, adapter_id=server.new_adapter(rank))),
        (
            "Choices of 20 tokens",
            10,
            lambda n: ("/v1/completions", {"prompt": words(200), "n": n, "max_tokens": 20}),
        ),
    ]
    rows = [["Job", "Sizes", "Router, ms", "Times", "Shard, ms", "Times"]]
    for name, usual, make in jobs:
        small, large = (
            _median_cpu(server, [make(size) for _ in range(REPEATS)]) for size in (usual, 10 * usual)
        )
        rows.append([name, f"{usual}, {10 * usual}"])
        for one, ten in zip(small, large, strict=True):
            rows[-1] += [f"{one:.1f}, {ten:.1f}", f"{ten / one:.1f}"] if ten > 0.5 else ["", ""]
    return rows


def refusals(server: Server) -> list[list[str]]:
    rows = [["Refused", "Router, ms"]]
    for name, status, post in (
        ("A prompt of 400,000 tokens", 422, native("/generate", HUGE)),
        ("A body of 20 MB", 413, ("/generate", b" " * 20_000_000)),
        ("A million levels", 400, ("/generate", b"[" * 1_000_000)),
        ("600,000 arrays", 413, ("/generate", b"[" + b"[]," * 600_000 + b"0]")),
        ("A stop string of a million characters", 422, native("/generate", 10, stop=["x" * 1_000_000])),
        ("A schema of 10,000 properties", 422, schema(10_000)),
    ):
        rows.append([name, f"{_median_cpu(server, [post] * REPEATS, status)[0]:.1f}"])
    scrapes = server.cpu(lambda: [server.http.get("/metrics") for _ in range(100)])[0]
    return [*rows, ["(For comparison, a scrape of /metrics)", f"{scrapes / 100:.2f}"]]


def memory(server: Server) -> list[list[str]]:
    def crowd(post: Post, count: int) -> None:
        with ThreadPoolExecutor(CROWD) as pool:
            list(pool.map(lambda _: server.post(*post), range(count)))

    rows = [["Of 400,000 tokens", "Router's peak over its usual memory, MiB: one", f"{CROWD} at once"]]
    usual = server.memory("VmRSS")
    for name, post in (
        ("A prompt with `truncate`", native("/generate", HUGE, truncate=100)),
        ("`/tokenize`", native("/tokenize", HUGE)),
    ):
        peaks = [server.peak(partial(crowd, post, count)) - usual for count in (1, CROWD)]
        rows.append([name, *(f"{peak:.0f}" for peak in peaks)])
    return rows


def _median_cpu(server: Server, posts: list[Post], status: int = 200) -> tuple[float, float]:
    router, shard = zip(*(server.cpu(partial(server.post, *post, status)) for post in posts), strict=True)
    return median(router), median(shard)


@contextmanager
def started() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("wb") as log:
        folder = Path(name)
        for part in ("model", "adapters"):
            (folder / part).mkdir()
        write_random_model(MODEL, folder / "model")
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(
                hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file), folder / "model" / file
            )
        flags = {"model-id": "model", "adapter-root": "adapters", "adapter-cache": "cache"}
        options = [f"--{flag}={folder / part}" for flag, part in flags.items()]
        with subprocess.Popen(
            [sys.executable, "-m", "lorikeet", "serve", "--port=0", *options], stderr=log
        ) as process:
            try:
                while not (ready := re.search(r"Ready on (\S+)\n", text := (folder / "log").read_text())):
                    if process.poll() is not None:
                        raise SystemExit(text)
                    time.sleep(0.1)
                yield Server(folder, process.pid, ready[1])
            finally:
                process.terminate()


def main() -> None:
    with started() as server:
        for measure in (scaling, refusals, memory):
            print(*markdown_table(measure(server)), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
