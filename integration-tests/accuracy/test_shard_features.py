"""Prompt logprobs, pooling, classifying, masks and biases on two real shards, in one batch."""

import asyncio

import torch

from lorikeet_router.engine.interface import AdapterRef, Job, SamplingParams
from lorikeet_router.engine.processes import start_shards
from lorikeet_router.engine.shard_client import Shards
from tests.support.local_engine import Cycle, answer, running
from tests.support.scoring import hidden_states, score_error, scoring
from tests.support.shard_rig import FLOAT32_TOLERANCE, settings
from tests.support.tiny_models import (
    Judge,
    class_logits,
    prompt,
    write_adapter,
    write_classifier,
    write_model,
)

TOKENS = prompt(30)


async def together_and_alone(socket_paths, adapter, classifier):
    shards = Shards(socket_paths)
    async with running(shards, await shards.connect()) as engine:
        traits = [await engine.check_adapter(folder) for folder in (adapter, classifier)]
        assert [len(each.labels) for each in traits] == [0, 3]
        own, head = (
            AdapterRef(adapter, "", traits[0].size_bytes),
            AdapterRef(classifier, "", traits[1].size_bytes),
        )

        def calls():
            biased = SamplingParams(
                logit_bias=((90, 50.0), (92, 60.0))
            )  # the mask forbids the second at first
            return [
                answer(engine, scoring(TOKENS, own)),
                answer(engine, Job(tuple(TOKENS), 1, adapter=own), "mean"),
                answer(engine, Job(tuple(TOKENS), 1, adapter=head), "classify"),
                answer(engine, Job(tuple(TOKENS[:9]), 3, sampling=biased, constraint=Cycle())),
            ]

        return await asyncio.gather(*calls()), [await call for call in calls()]


def test_two_shards_match_peft_and_give_the_same_bits_in_a_batch(tmp_path):
    model = write_model(tmp_path / "model", "llama")
    adapter = write_adapter(tmp_path / "adapter", model, modules_to_save=["lm_head", "model.norm"])
    classifier = write_classifier(tmp_path / "classifier", model)
    with start_shards(settings(model, shards=2, prefill_tokens=16)) as processes:
        processes.wait_until_ready()
        together, alone = asyncio.run(together_and_alone(processes.socket_paths, adapter, classifier))
    assert together == alone
    (scored, _), mean, logits, (_, tokens) = together
    assert score_error(scored, TOKENS, Judge(model, adapter)) < FLOAT32_TOLERANCE
    assert (
        torch.tensor(mean) - hidden_states(model, adapter, TOKENS).mean(0)
    ).abs().max() < FLOAT32_TOLERANCE
    assert (torch.tensor(logits) - class_logits(model, classifier, TOKENS)).abs().max() < FLOAT32_TOLERANCE
    assert (tokens[0].id, tokens[1].id % 3, tokens[2].id) == (90, 1, 92)
    assert abs(tokens[0].logprob - Judge(model).logprobs(TOKENS[:9])[-1, 90]) < FLOAT32_TOLERANCE
