"""The soak's clients, and what troubles them."""

import json
import math
import random
import shutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import httpx

from ..support.models import write_toy_adapter
from ..support.server import Completion, completion

LOCAL, ON_HUB, REWRITTEN = 300, 20, 10
WEIGHTS = "adapter_model.safetensors"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_OPENING = list(range(300, 340))  # two blocks, which one adapter's requests share
BODIES = [
    completion([*_OPENING, 7], max_tokens=24),
    completion([*_OPENING, 8, 9] * 3, max_tokens=60, temperature=0.8, seed=1, frequency_penalty=0.1),
    completion([5, 6], max_tokens=40, logit_bias={"400": 30, "401": 30}, temperature=1, seed=2),  # drafts hit
    completion(
        [9], max_tokens=12, ignore_eos=False, response_format={"type": "json_object", "schema": SCHEMA}
    ),
]
BAD = [
    completion("Once", "cut"),
    completion("Once", "overflowing"),
    completion("Once", "../outside"),
    completion("Once", "soak/absent"),
    completion([10**6]),
    completion("Once", max_tokens=10**6),
    completion("Once", response_format={"type": "regex", "value": "("}),
    {"prompt": {"not": "text"}},
]


def write_adapters(root, hub):
    """Each content has a name that never changes, under which its solo run is made."""
    for number in range(LOCAL):
        write_toy_adapter(root / f"c{number}", number)
    for number in range(REWRITTEN):
        shutil.copytree(root / f"c{number}", root / f"live{number}")
    for number in range(ON_HUB):
        hub.publish(
            f"soak/c{number}", {path.name: path.read_bytes() for path in (root / f"c{number}").iterdir()}
        )
    for name in ("cut", "overflowing"):
        shutil.copytree(root / "c0", root / name)
    (root / "cut" / WEIGHTS).write_bytes(b"cut")
    config = root / "overflowing" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1e38}))


@dataclass
class Rewritten:
    contents: list
    written_at: float = 0
    surely_served: int = 0  # an index; until new files have rested, the last that were served go on

    def since(self, oldest, asked_at):
        """What an answer may have had, if it was asked for when `surely_served` was `oldest`."""
        if asked_at - self.written_at > 2:
            self.surely_served = oldest = len(self.contents) - 1
        return self.contents[oldest:]


class Traffic:
    def __init__(self, server, root, hub):
        self.served = set()  # (index in BODIES, the contents that it may have had, its answer's fingerprint)
        self.counts = Counter()
        self._server, self._root, self._hub = server, root, hub
        self._live = {f"live{number}": Rewritten([f"c{number}"]) for number in range(REWRITTEN)}

    def client(self, seed, until):
        rng = random.Random(seed)
        while time.monotonic() < until:
            rng.choices([self._ask, self._ask_badly, self._hang_up], [8, 1, 1])[0](rng)

    def trouble(self, until, kill_every):
        rng, next_kill = random.Random(0), time.monotonic() + kill_every / 2
        while time.monotonic() < until:
            time.sleep(0.5)
            self._rewrite(rng)
            self._hub.faults[:] = rng.choices(["cut", "damaged", (500, {})], k=rng.choice([0, 0, 0, 1, 2]))
            if time.monotonic() > next_kill:
                next_kill += kill_every
                self.shard().kill()
                self.counts["shard kills"] += 1

    def shard(self):
        (shard,) = [each for each in self._server.children() if "lorikeet_server" in each.cmdline()]
        return shard

    def _rewrite(self, rng):
        name, content = f"live{self.counts['rewrites'] % REWRITTEN}", f"c{rng.randrange(LOCAL)}"
        self._live[name].written_at = math.inf
        self._live[name].contents.append(content)
        shutil.copy(self._root / content / WEIGHTS, self._root / "new").replace(self._root / name / WEIGHTS)
        self._live[name].written_at = time.monotonic()
        self.counts["rewrites"] += 1

    def _ask(self, rng):
        popular = int(LOCAL ** rng.random()) - 1
        names = [f"c{popular}", f"c{rng.randrange(LOCAL)}", f"soak/c{rng.randrange(ON_HUB)}"]
        name = rng.choice([None, *names, f"live{rng.randrange(REWRITTEN)}"])
        body, live = rng.randrange(len(BODIES)), self._live.get(name)
        oldest, asked_at = live and live.surely_served, time.monotonic()
        response = self._server.post("/v1/completions", BODIES[body] | {"model": name, "stream": True})
        if response.status_code != 200 and name and name.startswith("soak/"):
            assert name in response.json()["error"]["message"], response.text
            self.counts["refused for the hub's faults"] += 1
            return
        assert response.status_code == 200, (name, response.text)
        events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        assert all("choices" in event for event in events), (name, events[-1])
        contents = live.since(oldest, asked_at) if live else [name and name.removeprefix("soak/")]
        answer = Completion.of([event["choices"][0] for event in events])
        self.served.add((body, frozenset(contents), fingerprint(answer)))
        self.counts["answers"] += 1

    def _ask_badly(self, rng):
        response = self._server.post("/v1/completions", body := rng.choice(BAD))
        assert response.status_code >= 400 and response.json()["error"]["message"], (body, response.text)
        self.counts["bad requests"] += 1

    def _hang_up(self, rng):
        body = completion("Once", f"c{rng.randrange(LOCAL)}", max_tokens=400, stream=True)
        with (
            suppress(httpx.TimeoutException),
            self._server.impatient(body, rng.choice([0.002, 0.02, 0.2])) as reply,
        ):
            next(reply.iter_lines())
        self.counts["hang-ups"] += 1


def fingerprint(answer):
    return hash(repr((answer.text, answer.ids, answer.logprobs, answer.top_logprobs)))
