"""--draft self on the real Phi-1.5, at one stream with an adapter, on prose and on code."""

import random
from dataclasses import replace

from tokenizers import Tokenizer

from benchmarks.contestants.server import Server
from benchmarks.ratios import Ratio
from benchmarks.results import Figures
from benchmarks.scenarios.speculation import SELF_DRAFTS, figures_of, require_same_texts
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS, adapter_names
from lorikeet.commands.bench.traffic import Request

POINT = "Text"
_PROMPTS = {
    "prose": (
        "Question: Why is the sky blue?\n\nAnswer:",
        "The lighthouse keeper had lived alone on the island for eleven years, until one morning",
    ),
    "code": (
        'def merge_sorted(first, second):\n    """Merge two sorted lists into one."""\n',
        'def word_counts(path):\n    """Count how often each word occurs in a text file."""\n',
    ),
}


def run(session: Session) -> list[Ratio]:
    work = session.size(replace(WORKLOADS["W-phi"], adapters=1, new_tokens=64), WORKLOADS["toy"])
    files, results = session.prepare(work), session.results
    contestants = [
        session.lorikeet(files, work),
        session.lorikeet(files, work, *SELF_DRAFTS, name="draft-self"),
    ]
    session.take_turns(contestants, list(_PROMPTS), answer)
    require_same_texts(results, "draft-self", list(_PROMPTS))
    return [
        Ratio(
            f"draft-self on {point}",
            results.median("draft-self", point),
            results.median("lorikeet", point),
            1.5,
        )
        for point in _PROMPTS
    ]


def answer(server: Server, point: str, rng: random.Random) -> Figures:
    tokenizer, (adapter,) = Tokenizer.from_file(str(server.files.model / "tokenizer.json")), adapter_names(1)
    server.send([Request([1, 2, 3], 4, adapter)], 1)  # loads the adapter
    prompts = [tokenizer.encode(prompt).ids for prompt in _PROMPTS[point]]
    requests = [Request(prompt, server.workload.new_tokens, adapter, ignore_end=False) for prompt in prompts]
    return figures_of(server.send(requests, 1))
