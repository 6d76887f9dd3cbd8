"""--draft self on the real Phi-1.5, at one stream with an adapter, on prose and on code.

It is compared with no drafts, and with the lookup drafts that it includes. Text that loops would flatter both
kinds, so every answer is saved beside the results, as is the base model's.
"""

import random
import re
from dataclasses import replace
from functools import partial

from tokenizers import Tokenizer

from benchmarks.checkpoints import new_folder, write_random_adapter
from benchmarks.contestants.server import PATIENCE_SECONDS, Server
from benchmarks.ratios import Ratio
from benchmarks.results import Figures, Results
from benchmarks.scenarios.speculation import SELF_DRAFTS, figures_of, require_same_texts
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS
from lorikeet.commands.bench.completions import Reply
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.exchange import Exchange
from lorikeet.commands.bench.load import run_client
from lorikeet.commands.bench.traffic import Request

POINT = "Text"
# At this scale a random adapter changes each of Phi-1.5's answers, and they still make sense.
_ADAPTER, _SCALE = "scale-3", 3
_PROMPTS = {
    "prose": (
        "Question: Why is the sky blue?\n\nAnswer:",
        "The lighthouse keeper had lived alone on the island for eleven years, until one morning",
        "A bank makes money in several ways. First,",
    ),
    "code": (
        'def merge_sorted(first, second):\n    """Merge two sorted lists into one."""\n',
        'def word_counts(path):\n    """Count how often each word occurs in a text file."""\n',
        'def parse_duration(text):\n    """Turn a text such as "1h30m" into a number of seconds."""\n',
    ),
}
_COMPARISONS = (("draft-self", "lorikeet", 1.5), ("lookup", "lorikeet", None), ("draft-self", "lookup", None))


def run(session: Session) -> list[Ratio]:
    work = session.size(replace(WORKLOADS["W-phi"], adapters=0, new_tokens=64), WORKLOADS["toy"])
    files, results, points = session.prepare(work), session.results, list(_PROMPTS)
    if not (files.adapter_root / _ADAPTER).exists():
        with new_folder(files.adapter_root / _ADAPTER) as folder:
            write_random_adapter(files.config, 0, folder, scale=_SCALE)
    contestants = [
        session.lorikeet(files, work),
        session.lorikeet(files, work, *SELF_DRAFTS[:2], name="lookup"),
        session.lorikeet(files, work, *SELF_DRAFTS, name="draft-self"),
    ]
    session.take_turns(contestants, points, partial(answer, results))
    for name in ("lookup", "draft-self"):
        require_same_texts(results, name, points)
    return [
        Ratio(f"{one} to {other} on {point}", results.median(one, point), results.median(other, point), least)
        for one, other, least in _COMPARISONS
        for point in points
    ]


def answer(results: Results, server: Server, point: str, rng: random.Random) -> Figures:
    tokenizer = Tokenizer.from_file(str(server.files.model / "tokenizer.json"))

    def ask(adapter: str | None, concurrency: int) -> list[Reply]:
        prompts, most = [tokenizer.encode(each).ids for each in _PROMPTS[point]], server.workload.new_tokens
        replies = server.send(
            [Request(each, most, adapter, ignore_end=False) for each in prompts], concurrency
        )
        results.path.parent.mkdir(parents=True, exist_ok=True)
        with results.path.with_suffix(".txt").open("a") as file:
            for prompt, reply in zip(_PROMPTS[point], replies, strict=True):
                print(f"--- {server.name}, {adapter or 'no adapter'}\n{prompt}{reply.text}\n", file=file)
        return replies

    server.send([Request([1, 2, 3], 4, _ADAPTER)], 1)  # loads the adapter
    before, replies = _accepted_tokens(server), ask(_ADAPTER, 1)
    figures = figures_of(replies)
    figures["from drafts, share"] = (_accepted_tokens(server) - before) / figures["tokens"]
    if all(one.point != point for one in results.all):
        plain = ask(None, len(replies))
        if any(ours.text == theirs.text for ours, theirs in zip(replies, plain, strict=True)):
            raise BenchmarkError(f"the adapter leaves an answer of {point} as it was")
    return figures


def _accepted_tokens(server: Server) -> float:
    metrics = Exchange(server.target.address, "/metrics")
    run_client(metrics.run(PATIENCE_SECONDS))
    return float(re.findall(rb"^lorikeet_accepted_tokens_total.* (\S+)$", metrics.body, re.MULTILINE)[0])
