"""A shard in this process, driven as the router drives it."""

import itertools
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch

from lorikeet_proto.shard_pb2 import SamplingParams, Settings, Start, StateWrite, StepRequest, Work
from lorikeet_router.engine import interface as jobs
from lorikeet_router.engine.messages import limits_of, outcomes_of, step_message
from lorikeet_router.scheduling.scheduler import Scheduler
from lorikeet_server.adapters.loader import AdapterLoader
from lorikeet_server.runner.model_runner import ModelRunner
from lorikeet_server.startup import loading

KERNELS = ["reference", "cpu", *["gpu"] * bool(find_spec("triton"))]  # Triton is for Linux only
EVERY_TOKEN = 10**6
FLOAT32_TOLERANCE = 1e-4  # in a logprob
CLEARLY_WRONG = 100 * FLOAT32_TOLERANCE


def settings(folder, kernels="cpu", **overrides):
    defaults = {
        "dtype": "float32",
        "device": "auto" if kernels == "gpu" else "cpu",  # a GPU if there is one, or else the interpreter
        "shards": 1,
        "cache_tokens": 1024,
        "adapter_memory": 1 << 20,
        "batch_size": 8,
        "added_tokens": 8,
        "cuda_memory_fraction": 1,
        "graph_sizes": [2, 8],
    }
    return Settings(model_folder=str(folder), kernels=kernels, **(defaults | overrides))


def sampling(**overrides):
    """Greedy, with no penalty."""
    return SamplingParams(**({"top_p": 1, "repetition_penalty": 1} | overrides))


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    adapter: Path | None = None
    sampling: dict = field(default_factory=dict)


@dataclass
class Generation:
    prompt: list[int]
    outcomes: list = field(default_factory=list)
    cached_tokens: list = field(default_factory=list)  # at each start

    @property
    def tokens(self):
        return [outcome.token for outcome in self.outcomes]

    @property
    def error(self):
        return self.outcomes[-1].error if self.outcomes else ""

    @property
    def logprobs(self):
        """[generated tokens, vocabulary]"""
        assert not self.error, self.error
        rows = [sorted(zip(each.top_ids, each.top_logprobs, strict=True)) for each in self.outcomes]
        return torch.tensor([[logprob for _, logprob in row] for row in rows])

    def distance(self, judge, switch=0):
        """The largest difference in any token's logprob, at any generated position.

        Under LongRoPE, the positions up to the `switch` are judged without the later ones.
        """
        tokens = self.prompt + self.tokens[:-1]
        expected = judge.logprobs(tokens)
        if len(self.prompt) <= switch < len(tokens):
            expected[:switch] = judge.logprobs(tokens[:switch])
        expected = expected[len(self.prompt) - 1 :]
        assert self.logprobs.shape == expected.shape
        return float((self.logprobs - expected).abs().max())


class Shard:
    def __init__(self, folder, kernels="cpu", warm_up=False, **overrides):
        """The warm-up takes seconds under the interpreter, so only the tests about it have one."""
        with nullcontext() if warm_up else mock.patch.object(loading, "warm_up"):
            self.model = loading.load_model(settings(folder, kernels, **overrides))
        torch.set_num_threads(1)  # more only slow down products this small
        self.loader = AdapterLoader(self.model.partition, self.model.backend, folder)
        self.blends = {}  # names that requests may give in place of a folder
        self._adapters = {}
        self._numbers = itertools.count()
        self._scheduler = Scheduler(limits_of(self.model.info, batch_size=8))
        self.runner = ModelRunner(self.model, self._adapters)
        self.step = self.runner.step

    def load(self, folder, number=None):
        """The number by which a Start names the adapter."""
        number = next(self._numbers) if number is None else number
        blend = self.blends.get(folder)
        loaded = self.loader.load(folder, self.loader.check(folder, blend).size_bytes, blend)
        self._adapters[number] = replace(loaded, packed=self.model.backend.upload_adapter(loaded.packed))
        return number

    def route(self, requests, new_tokens):
        """Like `generate`, but the real scheduler plans the steps, and keeps its cache between calls."""
        scheduler, answers, ended = self._scheduler, {}, 0
        for request in requests:
            sampling = jobs.SamplingParams(top_n=EVERY_TOKEN)
            ref = None
            if request.adapter:
                traits = self.loader.check(request.adapter)
                ref = jobs.AdapterRef(request.adapter, "", traits.size_bytes, tuple(traits.invocation))
            number = next(self._numbers)
            scheduler.add(number, jobs.Job(tuple(request.prompt), new_tokens, frozenset(), sampling, ref), 0)
            answers[number] = Generation(request.prompt)
        while ended < len(requests):
            for load in scheduler.plan_adapters(0):
                self.load(load.ref.folder, load.adapter)
                scheduler.adapter_loaded(load.ref, str(load.ref.folder).encode())
            for step in list(iter(scheduler.plan_step, None)):
                for start in step.starts:
                    answers[start.sequence].cached_tokens.append(start.cached_tokens)
                response = self.step(step_message(step))
                for outcome in response.outcomes:
                    assert not outcome.error
                    answers[outcome.sequence].outcomes.append(outcome)
                ended += sum(bool(token.finish) for _, token in scheduler.complete(outcomes_of(response)))
        return list(answers.values())

    def generate(self, requests, new_tokens=4, chunk=None):
        """Runs the requests as one batch, each feeding at most `chunk` tokens a step."""
        info = self.model.info
        adapters = {folder: self.load(folder) for folder in {each.adapter for each in requests} if folder}
        starts = [
            Start(
                sequence=number,
                tokens=each.prompt,
                prompt_length=len(each.prompt),
                sampling=sampling(**({"top_n": EVERY_TOKEN} | each.sampling)),
                adapter=adapters.get(each.adapter),
            )
            for number, each in enumerate(requests)
        ]
        answers = [Generation(each.prompt) for each in requests]
        computed = dict.fromkeys(range(len(requests)), 0)
        free_blocks = list(range(info.block_count))  # taken from the end, so that no id equals its index
        window_blocks = list(reversed(range(info.window_block_count)))
        while computed:
            work = []
            for number, position in computed.items():
                known = len(answers[number].prompt) + len(answers[number].outcomes)
                end = computed[number] = min(known, position + (chunk or known))
                blocks = [free_blocks.pop() for at in range(position, end) if at % info.block_size == 0]
                work.append(
                    Work(
                        sequence=number,
                        position=position,
                        count=end - position,
                        new_blocks=blocks,
                        sample=end == known,
                        new_window_blocks=[window_blocks.pop() for _ in blocks if info.window],
                        slot=number,
                        state_writes=[StateWrite(count=end - position, slot=number)]
                        if info.slot_count
                        else [],
                    )
                )
            for outcome in self.step(StepRequest(starts=starts, work=work)).outcomes:
                answers[outcome.sequence].outcomes.append(outcome)
                if outcome.error or len(answers[outcome.sequence].outcomes) == new_tokens:
                    del computed[outcome.sequence]
            starts = []
        self.step(StepRequest(releases=range(len(requests))))
        return answers
