"""--speculate at one stream on editing and extraction, and what it costs on prose and on W.

W has too many streams for drafts, so only the prose shows the cost of wrong ones. Answers end at the model's
end token. Past it a small model repeats itself, which any draft would guess.
"""

import random
import zlib

from tokenizers import Tokenizer

from benchmarks.contestants.server import Server
from benchmarks.ratios import Ratio
from benchmarks.results import SPEED, Figures, Results
from benchmarks.session import Session
from benchmarks.workloads import WORKLOADS
from lorikeet.commands.bench.completions import Reply
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.summary import summarize
from lorikeet.commands.bench.traffic import Request

POINT = "Work"
POINTS = ["edits", "prose", "W"]
DRAFTS = (4, 8)
SELF_DRAFTS = ("--speculate", "8", "--draft", "self")
CHECKSUM = "checksum of the texts"

_CODE = """```python
def total_price(items, discount):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    if discount is not None:
        total -= total * discount.percent / 100
    return round(total, 2)
```"""
_NOTICE = (
    "The library will be closed on Monday while the heating is repaired. Books that are due on that day may "
    "be returned on Tuesday without a fine. The reading room on the second floor stays open until six, and "
    "the story hour for children moves to the town hall."
)
_ORDERS = """Order 1042: 3 oak shelves, sent to Harbour Street 12, paid by card.
Order 1043: 1 reading lamp, sent to Mill Lane 7, paid by invoice.
Order 1044: 6 dining chairs, sent to Station Road 31, paid by card.
Order 1045: 2 wool blankets, sent to Orchard Way 5, paid by card."""
_CONFIG = """```json
{"name": "inventory", "port": 8080, "workers": 4, "log_level": "info", "database": {"host": "localhost",
"user": "shop", "pool_size": 10}, "features": ["search", "export", "reports"]}
```"""
# Each question, and the start of its answer, without which a model this small talks about the task instead.
_EDITS = (
    (f"{_CODE}\nRename the function to order_total, and change nothing else.", "```python\ndef order_total("),
    (
        f"{_NOTICE}\nRepeat this notice with Friday in place of Monday.",
        "The library will be closed on Friday",
    ),
    (f"{_ORDERS}\nCopy the lines of the orders that were paid by card.", "Order 1042:"),
    (
        f"{_CONFIG}\nChange the port to 9090, and keep the rest.",
        '```json\n{"name": "inventory", "port": 9090',
    ),
)
_PROSE = (
    ("Why is the sky blue?", ""),
    ("Write a short story about a lighthouse keeper.", ""),
    ("How do I bake bread?", ""),
    ("Explain how a bank makes money.", ""),
)
_TASKS = {"edits": _EDITS, "prose": _PROSE}


def run(session: Session) -> list[Ratio]:
    work, results = session.size(WORKLOADS["W"], WORKLOADS["toy"]), session.results
    files, flags = session.prepare(work), ("--prefix-caching", "false")  # the edits begin alike
    drafting = [
        session.lorikeet(files, work, *flags, "--speculate", str(n), name=f"speculate-{n}") for n in DRAFTS
    ]
    drafting.append(session.lorikeet(files, work, *flags, *SELF_DRAFTS, name="draft-self"))
    session.take_turns([session.lorikeet(files, work, *flags), *drafting], POINTS, answer)

    ratios = []
    for name in (server.name for server in drafting):
        require_same_texts(results, name, POINTS)
        ratios += [
            Ratio(f"{name} on {point}", results.median(name, point), results.median("lorikeet", point), least)
            for point, least in zip(POINTS, (1.8, None, 0.97), strict=True)
        ]
    return ratios


def require_same_texts(results: Results, name: str, points: list[str]) -> None:
    for point in points:
        plain = {one.round: one.figures[CHECKSUM] for one in results.of("lorikeet", point)}
        for one in results.of(name, point):
            if one.figures[CHECKSUM] != plain.get(one.round, one.figures[CHECKSUM]):
                raise BenchmarkError(f"{name} has changed the texts of {point} in round {one.round}.")


def answer(server: Server, point: str, rng: random.Random) -> Figures:
    work = server.workload
    server.warm_up(work.adapters if point == "W" else 0)
    if point == "W":
        replies = server.send(server.draw(work.adapters, rng))
    else:
        replies = server.send(_requests(server, point), 1)
    return figures_of(replies)


def figures_of(replies: list[Reply]) -> Figures:
    tokens = sum(reply.new_tokens for reply in replies)
    return {
        SPEED: tokens / summarize(replies).seconds,
        "tokens": tokens,
        CHECKSUM: zlib.crc32("\0".join(reply.text for reply in replies).encode(errors="replace")),
    }


def _requests(server: Server, point: str) -> list[Request]:
    tokenizer = Tokenizer.from_file(str(server.files.model / "tokenizer.json"))
    prompts = [
        f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n{start}" for task, start in _TASKS[point]
    ]
    most = 2 * server.workload.new_tokens
    return [Request(tokenizer.encode(prompt).ids, most, None, ignore_end=False) for prompt in prompts]
