"""What each sampling parameter costs against greedy decoding, when all of W's 32 streams use it."""

import asyncio
import json
import random
import time
from dataclasses import replace

from benchmarks.contestants.server import PATIENCE_SECONDS, Server
from benchmarks.ratios import Ratio
from benchmarks.results import SPEED, Figures
from benchmarks.session import Session
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.exchange import Exchange
from lorikeet.commands.bench.load import run_client

POINT = "Sampling"
_PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
# Short prompts leave nearly all the time to decoding, where sampling costs the most.
_PARAMETERS: dict[str, dict[str, object]] = {
    "greedy": {},
    "top-k": {"top_k": 40},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "typical-p": {"typical_p": 0.9},
    "penalties": {"do_sample": True, **_PENALTIES},
    "logprobs": {"top_n_tokens": 5},
    "watermark": {"do_sample": True, "watermark": True},
}


def run(session: Session) -> list[Ratio]:
    work = session.workload("W")
    work = replace(work, requests=work.concurrency)
    session.take_turns([session.lorikeet(session.prepare(work), work)], list(_PARAMETERS), _speed)
    greedy, *others = (session.results.median("lorikeet", point) for point in _PARAMETERS)
    return [
        Ratio(f"{point} to greedy", speed, greedy, at_least=0.85)
        for point, speed in zip(list(_PARAMETERS)[1:], others, strict=True)
    ]


def _speed(server: Server, point: str, rng: random.Random) -> Figures:
    """It uses the native route, which alone has the watermark."""
    server.warm_up(server.workload.adapters)
    exchanges, requests = [], server.draw(server.workload.adapters, rng)
    for request in requests:
        fixed = {"adapter_id": request.adapter, "max_new_tokens": request.new_tokens, "ignore_eos": True}
        parameters = fixed | _PARAMETERS[point] | {"seed": rng.getrandbits(32)}
        body = {"inputs": " ".join(map(str, request.prompt[:4])), "parameters": parameters}
        exchanges.append(Exchange(server.target.address, "/generate_stream", json.dumps(body).encode()))

    async def send() -> None:
        await asyncio.gather(*(exchange.run(PATIENCE_SECONDS) for exchange in exchanges))

    began = time.perf_counter()
    run_client(send())
    seconds, tokens = time.perf_counter() - began, sum(request.new_tokens for request in requests)
    if sum(exchange.body.count(b'"token":') for exchange in exchanges) != tokens:
        raise BenchmarkError("a request wasn't answered in full")
    return {SPEED: tokens / seconds}
