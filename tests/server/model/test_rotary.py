"""Rotary scaling against transformers, with the real scheduler deciding what is short and what is long."""

import shutil

import pytest

from lorikeet_server.errors import RefusalError
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter, write_model

SWITCH = 34
FACTORS = {"short_factor": [1.1, 1.5, 2.0, 4.0], "long_factor": [2.0, 5.0, 9.0, 30.0]}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"factor": 3.0},
    "llama3": YARN | {"low_freq_factor": 0.5, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn, tuned": YARN | {"beta_fast": 4, "beta_slow": 0.05, "truncate": False, "attention_factor": 1.5},
    "yarn, mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "longrope": FACTORS | YARN,
    "longrope, attention_factor": FACTORS | YARN | {"attention_factor": 1.5},
}


def edited(model, folder, **fields):
    edit_json(
        shutil.copytree(model, folder) / "config.json", without={"rope_parameters"} - {*fields}, **fields
    )
    return folder


@pytest.mark.parametrize(("block", "key"), [("rope_scaling", "type"), ("rope_parameters", "rope_type")])
@pytest.mark.parametrize("name", SCALINGS)
def test_a_scaling_under_the_old_keys_and_the_new(llama, tmp_path, name, block, key):
    model = edited(llama, tmp_path / "model", **{block: {key: name.split(",")[0]} | SCALINGS[name]})
    for answer in Shard(model).route([Request(prompt(40)), Request(prompt(90))], 3):
        assert answer.distance(Judge(model)) < FLOAT32_TOLERANCE
        assert answer.distance(Judge(llama)) > CLEARLY_WRONG


def longrope(phi3, folder, spelling="longrope"):
    return edited(
        phi3, folder, rope_scaling={"type": spelling} | FACTORS, original_max_position_embeddings=SWITCH
    )


@pytest.mark.parametrize("spelling", ["su", "yarn"])
def test_phi_3s_other_names_for_longrope(phi3, tmp_path, spelling):
    model = longrope(phi3, tmp_path / "model", spelling)
    (answer,) = Shard(model).route([Request(prompt(SWITCH - 1))], 4)
    assert answer.distance(Judge(model), SWITCH) < FLOAT32_TOLERANCE


def test_short_long_and_crossing_sequences_share_a_batch_a_prefix_and_the_cache(phi3, tmp_path, kernels):
    model = longrope(phi3, tmp_path / "model")
    adapter = write_adapter(tmp_path / "adapter", model)
    shard, judge = Shard(model, kernels, prefill_tokens=27), Judge(model, adapter)
    requests = [Request(prompt(40)[:length], adapter) for length in (20, SWITCH - 1, SWITCH + 1)]
    short, crossing, long = first = shard.route(requests, 4)
    again = shard.route(requests, 4)
    for answer in first + again:
        assert answer.distance(judge, SWITCH) < FLOAT32_TOLERANCE
    assert crossing.distance(judge) > CLEARLY_WRONG, "its first tokens must have had the short factors"
    assert [len(answer.cached_tokens) for answer in (short, crossing, long)] == [1, 2, 1]
    assert [answer.cached_tokens for answer in again] == [[16], [32, 32], [32]]


def test_longrope_on_part_of_each_head_with_a_tied_head_as_in_phi_4_mini(tmp_path):
    plain = write_model(tmp_path / "plain", hidden_size=64, tie_word_embeddings=True)
    model = longrope(plain, tmp_path / "model")
    edit_json(model / "config.json", partial_rotary_factor=0.5)
    (answer,) = Shard(model).route([Request(prompt(SWITCH - 1))], 4)
    assert answer.distance(Judge(model), SWITCH) < FLOAT32_TOLERANCE


@pytest.fixture(scope="module")
def dynamic(llama, tmp_path_factory):
    scaling = {"type": "dynamic", "factor": 4.0}
    return edited(
        llama,
        tmp_path_factory.mktemp("dynamic") / "model",
        rope_scaling=scaling,
        max_position_embeddings=SWITCH,
    )


DYNAMIC_REQUESTS = [Request(prompt(60)[:length]) for length in (20, SWITCH - 1, SWITCH + 5, 50)]


def test_dynamic_scaling_gives_what_transformers_generates(dynamic, kernels):
    shard = Shard(dynamic, kernels, prefill_tokens=37)
    assert shard.model.info.context_length == 4 * SWITCH
    for answer in shard.route(DYNAMIC_REQUESTS, 5):
        tokens, logprobs = Judge(dynamic).generate(answer.prompt, 5)
        assert answer.tokens == tokens
        assert (answer.logprobs - logprobs).abs().max() < FLOAT32_TOLERANCE


def test_dynamic_scaling_gives_the_same_bits_in_chunks_from_the_cache_and_after_preemption(dynamic):
    alone = [Shard(dynamic).route([request], 40)[0] for request in DYNAMIC_REQUESTS]
    crowded = Shard(dynamic, prefill_tokens=7, cache_tokens=192)
    together = crowded.route(DYNAMIC_REQUESTS * 2, 40)
    assert any(len(answer.cached_tokens) > 1 for answer in together), "preemption"
    assert any(answer.cached_tokens[0] for answer in together), "the cache"
    for answer, expected in zip(together, alone * 2, strict=True):
        assert answer.logprobs.equal(expected.logprobs)


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_the_flags_scale_a_model_that_has_no_scaling(llama, tmp_path, kind):
    shard = Shard(llama, rope_scaling=kind, rope_factor=2)
    assert shard.model.info.context_length == 512
    (answer,) = shard.route([Request(prompt(300))], 1)
    scaled = edited(llama, tmp_path / "model", rope_scaling={"type": kind, "factor": 2.0})
    assert answer.distance(Judge(scaled)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(llama)) > CLEARLY_WRONG


def test_a_model_keeps_its_own_scaling_and_says_so(phi3, tmp_path, caplog):
    model = longrope(phi3, tmp_path / "model")
    (answer,) = Shard(model, rope_scaling="dynamic", rope_factor=2).route([Request(prompt(40))], 1)
    assert answer.distance(Judge(model)) < FLOAT32_TOLERANCE
    assert "its own rotary scaling (longrope)" in caplog.text


def test_the_flags_are_refused_without_rotary_positions(tmp_path):
    with pytest.raises(RefusalError, match="leave out --rope-scaling"):
        Shard(write_model(tmp_path, "gpt2"), rope_scaling="linear", rope_factor=2)
