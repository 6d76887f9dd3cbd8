"""Prompt logprobs and pooling, through the engine and against transformers with PEFT."""

import pytest
import torch

from lorikeet_router.engine.interface import Job, SamplingParams, Watermark
from lorikeet_router.errors import GenerationError
from lorikeet_server.runner.compiled_model import CompiledModel
from lorikeet_server.runner.sampling import SCORED_AT_ONCE
from tests.support.local_engine import Cycle, ref, together
from tests.support.scoring import hidden_states, score_error, scoring
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Shard
from tests.support.tiny_models import (
    Judge,
    edit_json,
    prompt,
    write_adapter,
    write_classifier,
    write_model,
)


@pytest.fixture(scope="module")
def adapter(phi3, tmp_path_factory):
    """It also changes the head and the final norm, which run apart from the blocks here."""
    options = {"target_modules": ["qkv_proj", "down_proj", "lm_head"], "modules_to_save": ["model.norm"]}
    return write_adapter(tmp_path_factory.mktemp("adapter"), phi3, **options)


def test_scoring_pooling_and_generating_share_chunked_steps(phi3, adapter, kernels):
    shard, tokens = Shard(phi3, kernels, prefill_tokens=24), prompt(21)
    own = Job(tuple(tokens), 3, adapter=ref(shard, adapter))
    jobs = [scoring(tokens, own.adapter), own, (own, "mean"), (own, "last"), (Job(own.prompt, 0), "mean")]
    (scored, generated, mean, last, base_mean, single), steps = together(shard, *jobs, scoring([5]))
    assert sum(work.sequence == 0 for step in steps for work in step.work) > 1, "chunks"

    judge = Judge(phi3, adapter)
    assert score_error(scored[0], tokens, judge) < FLOAT32_TOLERANCE
    assert score_error(scored[0], tokens, Judge(phi3)) > CLEARLY_WRONG
    assert [each.top[0][0] for each in scored[0]] == judge.logits(tokens)[:-1].argmax(1).tolist()
    assert generated[0] == single[0] == []
    assert [each.id for each in generated[1]] == judge.generate(tokens, 3)[0]
    assert scored[1][0].id == generated[1][0].id

    states, base = hidden_states(phi3, adapter, tokens), hidden_states(phi3, None, tokens)
    for vector, expected in [(mean, states.mean(0)), (last, states[-1]), (base_mean, base.mean(0))]:
        assert (torch.tensor(vector) - expected).abs().max() < FLOAT32_TOLERANCE
    assert (states - base).mean(0).abs().max() > CLEARLY_WRONG


@pytest.mark.parametrize("family", ["gemma2", "phi"])  # a cap on the logits; a layer norm and a head's bias
def test_a_long_prompt_is_scored_a_few_rows_at_a_time(tmp_path, monkeypatch, family):
    rows, logits = [], CompiledModel.logits
    monkeypatch.setattr(
        CompiledModel, "logits", lambda *args: rows.append(len(args[1][0][0])) or logits(*args)
    )
    tokens = prompt(200)
    ((scored, _),), _ = together(Shard(write_model(tmp_path, family)), scoring(tokens))
    assert max(rows) == SCORED_AT_ONCE
    assert score_error(scored, tokens, Judge(tmp_path)) < FLOAT32_TOLERANCE


def test_an_alora_scores_and_pools_from_its_invocation_on(llama, tmp_path):
    shard, tokens = Shard(llama), prompt(20)
    own = ref(shard, write_adapter(tmp_path, llama, alora_invocation_tokens=tokens[9:11]))
    (scored, mean), _ = together(shard, scoring(tokens, own), (scoring(tokens, own), "mean"))
    assert score_error(scored[0], tokens, Judge(llama, tmp_path)) < FLOAT32_TOLERANCE
    assert (
        torch.tensor(mean) - hidden_states(llama, tmp_path, tokens).mean(0)
    ).abs().max() < FLOAT32_TOLERANCE


def test_on_the_cpu_all_are_the_same_bits_alone_and_crowded_and_past_longropes_switch(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 8.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = write_model(tmp_path / "model", rope_parameters=rope, original_max_position_embeddings=32)
    roomy = Shard(model, dtype="bfloat16")
    tight = Shard(model, dtype="bfloat16", cache_tokens=112, prefill_tokens=7)
    own = ref(roomy, write_adapter(tmp_path / "adapter", model))
    classifier = ref(roomy, write_classifier(tmp_path / "classifier", model))
    steered = SamplingParams(1.0, typical_p=0.8, logit_bias=((4, 2.0),), watermark=Watermark(0.5, 2), top_n=1)

    def jobs():
        return [
            Job(tuple(prompt(14, 1)), 40, sampling=steered, adapter=own, constraint=Cycle()),
            Job(tuple(prompt(15, 2)), 40, sampling=SamplingParams(1.0)),
            scoring(prompt(30, 3), own, new_tokens=30),
            scoring(prompt(45, 4), new_tokens=9),
            (Job(tuple(prompt(50, 5)), 1, adapter=own), "mean"),
            (Job(tuple(prompt(19, 6)), 1, adapter=classifier), "classify"),
        ]

    crowded, steps = together(tight, *jobs())
    assert not any(isinstance(each, Exception) for each in crowded)
    assert sum(len(step.starts) for step in steps) > len(crowded) + 3, "preemptions beyond the switch's"
    assert crowded == [together(roomy, job)[0][0] for job in jobs()]
    assert together(Shard(model), jobs()[3])[0][0][0] != crowded[3][0]
    ((scored, _),), _ = together(Shard(model, prefill_tokens=7), jobs()[3])
    assert score_error(scored, prompt(45, 4), Judge(model)) < FLOAT32_TOLERANCE


def test_an_adapter_that_overflows_fails_its_scores_and_vectors_alone(phi3, tmp_path):
    edit_json(write_adapter(tmp_path, phi3) / "adapter_config.json", lora_alpha=1e30)
    shard, tokens = Shard(phi3, prefill_tokens=16), prompt(20)
    bad = scoring(tokens, ref(shard, tmp_path))
    (*failed, (scored, _)), _ = together(shard, bad, (bad, "mean"), scoring(tokens))
    assert all(isinstance(error, GenerationError) and "NaN" in str(error) for error in failed)
    assert score_error(scored, tokens, Judge(phi3)) < FLOAT32_TOLERANCE
