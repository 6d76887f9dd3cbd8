"""Masks on their way from a Constraint, through the engine, to the sampler."""

import asyncio
from copy import copy

import pytest

from lorikeet_router.engine.interface import Job
from lorikeet_router.errors import GenerationError, InvalidRequestError
from tests.support.local_engine import Cycle, LocalShards, answer, running, together
from tests.support.shard_rig import FLOAT32_TOLERANCE, Shard
from tests.support.tiny_models import Judge, prompt

PROMPT = tuple(prompt(9))


class Troubled(Cycle):
    """Awaits `trouble` before its mask for the token of that `number`."""

    def __init__(self, number, trouble):
        super().__init__()
        self._number, self._trouble = number, trouble

    async def masks(self, taken, drafts=()):
        masks = await super().masks(taken)
        return (len(self.taken) == self._number and await self._trouble()) or masks


def test_the_likeliest_allowed_token_is_chosen_and_has_the_models_own_logprob(phi3, kernels):
    constraint = Cycle(vocab_size=40)  # as with a tokenizer that has fewer ids than the model
    jobs = Job(PROMPT, 6, constraint=constraint), Job(PROMPT, 6)
    ((_, tokens), (_, free)), steps = together(Shard(phi3, kernels), *jobs)
    ids, judge = [each.id for each in tokens], Judge(phi3)
    assert constraint.taken == ids[:-1]
    for at, row in enumerate(judge.logprobs([*PROMPT, *ids[:-1]])[-6:]):
        assert ids[at] == max(constraint.allowed(ids[:at]), key=row.__getitem__)
        assert abs(tokens[at].logprob - row[ids[at]]) < FLOAT32_TOLERANCE
    assert [each.id for each in free] == judge.generate(list(PROMPT), 6)[0] != ids
    assert any(len(step.work) == 2 for step in steps)


@pytest.mark.parametrize("number", [0, 2])
def test_others_finish_while_a_mask_is_stuck_and_closing_cancels_it(phi3, number):
    async def run():
        reached, cancelled = asyncio.Event(), asyncio.Event()

        async def stick():
            reached.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        shard = Shard(phi3)
        async with running(LocalShards(shard), shard.model.info) as engine, asyncio.timeout(60):
            stream = engine.submit(Job(PROMPT, 9, constraint=Troubled(number, stick)))
            await reached.wait()
            assert len((await answer(engine, Job(PROMPT, 20, constraint=Cycle())))[1]) == 20
            stream.close()
            await cancelled.wait()
            assert len([token async for token in stream]) == number

    asyncio.run(run())


NONE_ALLOWED = "the grammar, `allowed_token_ids`, `bad_words` and `min_tokens` together allow none"


@pytest.mark.parametrize(
    ("trouble", "kind", "reason"),
    [
        (InvalidRequestError("too deep"), InvalidRequestError, "too deep"),
        (KeyError("secret"), GenerationError, "the grammar failed (KeyError)"),
        (asyncio.CancelledError(), GenerationError, "the grammar failed (CancelledError)"),
        ([b""], GenerationError, NONE_ALLOWED),
        ([bytes(12) + b"\xff"], GenerationError, NONE_ALLOWED),
    ],
)
def test_a_constraint_that_fails_ends_its_job_alone(phi3, trouble, kind, reason):
    async def fail():
        if isinstance(trouble, BaseException):
            raise copy(trouble)  # a parameter's traceback would keep the shard alive
        return trouble

    jobs = [Job(PROMPT, 6, constraint=each) for each in (Troubled(0, fail), Troubled(2, fail), Cycle())]
    (*errors, (_, tokens)), _ = together(Shard(phi3), *jobs)
    assert all(isinstance(error, kind) and str(error).startswith(reason) for error in errors)
    assert len(tokens) == 6
