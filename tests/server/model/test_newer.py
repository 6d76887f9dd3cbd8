"""The newer families against transformers with PEFT: from generated configs, and from published ones."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lorikeet_router.engine.interface import Job, SamplingParams
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from tests.support.local_engine import ref, together
from tests.support.newer_models import (
    GEMMA_4,
    GEMMA_4_E2B,
    LAYER_TYPES,
    LFM2,
    LFM3,
    QWEN_3_5,
    TOWERS,
    shrink,
    store_as_fp8,
    tiny,
    wrapped,
    write_config_as_model,
    write_full_adapter,
)
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, KERNELS, Request, Shard
from tests.support.threaded_shards import Exchange, start
from tests.support.tiny_models import Judge, load, prompt, train_at_random

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PUBLISHED_TOLERANCE = 2e-3
_MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 8}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
# Families with mathematics of their own, which run on every back end.
NEW_MATHEMATICS = {
    "granite": tiny(
        "granite",
        embedding_multiplier=3,
        attention_multiplier=0.2,
        residual_multiplier=0.4,
        logits_scaling=1.5,
        rms_norm_eps=0.1,
        mlp_bias=True,
    ),
    "olmo3": tiny(
        "olmo3", sliding_window=9, layer_types=LAYER_TYPES, rope_scaling=_YARN, attention_bias=True
    ),
    "ministral3": wrapped(
        "mistral3",
        tiny("ministral3", head_dim=8, rope_parameters=_YARN | {"llama_4_scaling_beta": 0.5}),
        tie_word_embeddings=False,
    ),
    "gemma4 with shared keys and per-layer inputs": GEMMA_4_E2B,
    "gemma4 with experts": tiny("gemma4_text", **GEMMA_4, **_K_AS_V, hidden_size_per_layer_input=0)
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "lfm3": LFM3,
    "qwen3_5": wrapped("qwen3_5", QWEN_3_5),
}
MODELS = NEW_MATHEMATICS | {
    "lfm2_vl": wrapped("lfm2_vl", LFM2, projector_hidden_size=16),
    "smollm3": tiny("smollm3", no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=9),
    "gemma3": wrapped("gemma3", tiny("gemma3_text", head_dim=8, sliding_window=9, sliding_window_pattern=2)),
    "gemma4_unified": wrapped(
        "gemma4_unified",
        tiny("gemma4_unified_text", **GEMMA_4, **_K_AS_V, num_hidden_layers=4, layer_types=2 * LAYER_TYPES)
        | {"num_kv_shared_layers": 2},
    ),
    "smolvlm": wrapped("smolvlm", tiny("llama")),
    "mistral3": wrapped("mistral3", tiny("mistral", head_dim=8), tie_word_embeddings=False),
    "qwen2_5_vl": tiny("qwen2_5_vl", vision_config=TOWERS["qwen2_5_vl"], **_MROPE),
    "qwen3_vl": wrapped("qwen3_vl", tiny("qwen3_vl_text", head_dim=8), tie_word_embeddings=True),
    "qwen3_5_moe": wrapped("qwen3_5_moe", QWEN_3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text"}),
    "qwen3_vl_moe": wrapped("qwen3_vl_moe", tiny("qwen3_vl_moe_text", **_EXPERTS), tie_word_embeddings=False),
}


def pytest_generate_tests(metafunc):
    if "published" in metafunc.fixturenames:
        corpus = metafunc.config.getoption("--corpus")
        folders = sorted(corpus.glob("newer/configs/*")) if corpus else []
        metafunc.parametrize("published", folders, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A function from a name in MODELS to its folder, its adapter's, and judges with and without that."""
    written = {}

    def of(name):
        if name not in written:
            base = write_config_as_model(tmp_path_factory.mktemp("base"), MODELS[name])
            adapter = write_full_adapter(tmp_path_factory.mktemp("adapter"), base)
            written[name] = base, adapter, Judge(base, adapter), Judge(base)
        return written[name]

    return of


def assert_parity(answers, with_adapter, without, tolerance=FLOAT32_TOLERANCE):
    adapted, plain = answers
    assert adapted.distance(with_adapter) < tolerance
    assert plain.distance(without) < tolerance
    assert plain.distance(with_adapter) > max(CLEARLY_WRONG, 5 * tolerance)


def assert_same_bits(shard, adapter, length):
    """Alone, chunked in a crowd, and from the prefix cache. Returns the answer."""
    request = Request(prompt(length), adapter)
    crowd = [Request(prompt(20, 1)), request, Request(prompt(33, 2), adapter)]
    chunked = shard.generate(crowd, 3, chunk=13 + length // 4)[1]
    (alone,), (cached,) = shard.route([request], 3), shard.route([request], 3)
    assert alone.cached_tokens == [0] and cached.cached_tokens[0] > length // 2
    assert torch.equal(alone.logprobs, chunked.logprobs)
    assert torch.equal(alone.logprobs, cached.logprobs)
    return alone


@pytest.mark.parametrize(
    ("name", "kernels"),
    [(name, each) for name in MODELS for each in (KERNELS if name in NEW_MATHEMATICS else ["cpu"])],
)
def test_a_mixed_batch_matches_peft(files, name, kernels, caplog):
    base, adapter, *judges = files(name)
    shard = Shard(base, kernels, self_test=kernels == "cpu")
    assert "aren't used" not in caplog.text
    assert_parity(shard.generate([Request(prompt(21), adapter), Request(prompt(8))], 2, chunk=17), *judges)


@pytest.mark.parametrize("name", NEW_MATHEMATICS)
def test_two_shards_match_peft(files, name, tmp_path, monkeypatch):
    (base, adapter, *judges), exchange = files(name), Exchange(2, monkeypatch)
    shards = start(base, "cpu", 2, tmp_path)
    requests = [Request(prompt(21), adapter), Request([0, 95, 47, 48])]
    first, second = exchange.each(lambda rank: shards[rank].generate(requests, 2, chunk=17))
    assert first == second
    assert_parity(first, *judges)


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"int8_adapters": True}], ids=str
)
@pytest.mark.parametrize("name", NEW_MATHEMATICS)
def test_rounded_answers_stay_close_and_have_the_same_bits(files, name, options):
    base, adapter, with_adapter, without = files(name)
    answer = assert_same_bits(Shard(base, self_test=True, **options), adapter, 70)
    assert answer.distance(with_adapter) < answer.distance(without) / 4

    def jobs(speculate):
        shard, sampling = Shard(base, **options), SamplingParams(logit_bias=((3, 30.0), (4, 30.0)), top_n=2)
        job = Job((3, 4, 3, 3) * 3, 20, sampling=sampling, adapter=ref(shard, adapter))
        return together(shard, job, speculate=speculate)

    (plain, _), (drafted, steps) = jobs(0), jobs(3)
    assert drafted == plain and any(work.drafts for step in steps for work in step.work)


@pytest.mark.parametrize("name", ["olmo3", "granite", "gemma4 with shared keys and per-layer inputs"])
def test_dora_and_trained_norms_on_two_shards(files, name, tmp_path, monkeypatch):
    (base, _, _, without), exchange = files(name), Exchange(2, monkeypatch)
    norms = ["q_norm", "k_norm", "post_attention_layernorm", "per_layer_projection_norm"]
    adapter = write_full_adapter(tmp_path / "adapter", base, use_dora=True, modules_to_save=norms)
    shards = start(base, "cpu", 2, tmp_path)
    requests = [Request(prompt(12), adapter), Request(prompt(3))]
    answers, _ = exchange.each(lambda rank: shards[rank].generate(requests, 2))
    assert_parity(answers, Judge(base, adapter), without)


@pytest.mark.parametrize(
    ("name", "model"),
    {
        "gemma-4-e4b-towers-excluded": "gemma-4-e2b",
        "qwen3-coder-30b-a3b-unsloth-attention": "qwen3-30b-a3b",
        "qwen3-vl-32b-rslora": "qwen3-vl-2b",
        "qwen3.5-4b-all-linear": "qwen3.5-35b-a3b",
    }.items(),
)
def test_a_published_adapters_config(corpus, tmp_path, name, model):
    published = corpus / "newer" / "adapters" / name
    config = shrink(json.loads((corpus / "newer" / "configs" / model / "config.json").read_text()))
    base, adapter = write_config_as_model(tmp_path / "base", config), tmp_path / "adapter"
    train_at_random(get_peft_model(load(base), LoraConfig.from_pretrained(published))).save_pretrained(
        adapter
    )
    shutil.copy(published / "adapter_config.json", adapter)
    answers = Shard(base, adapter_memory=1 << 24).generate([Request(prompt(21), adapter), Request(prompt(8))])
    assert_parity(answers, Judge(base, adapter), Judge(base), PUBLISHED_TOLERANCE)


def test_a_published_config(published, tmp_path):
    if published.name.startswith("nemotron"):
        pytest.skip("it is served by --model-impl transformers, whose tests have this config")
    config = shrink(json.loads((published / "config.json").read_text()))
    quantization = config.pop("quantization_config", {})
    if published.name.endswith("nvfp4"):
        with pytest.raises(RefusalError, match=r"quantised.*modelopt"):
            read_spec(published)
    served = judged = write_config_as_model(tmp_path / "judged", config)
    if quantization.get("quant_method") == "fp8":
        store_as_fp8(served := shutil.copytree(judged, tmp_path / "served"), judged, quantization)
    adapter = write_full_adapter(tmp_path / "adapter", judged)

    text = config.get("text_config", config)
    length = 100 + ((text.get("use_sliding_window", True) and text.get("sliding_window")) or 0)
    shard = Shard(served, cache_tokens=2 * length + 1024, adapter_memory=1 << 24)
    answers = assert_same_bits(shard, adapter, length), *shard.generate([Request(prompt(20))])
    assert_parity(answers, Judge(judged, adapter), Judge(judged), PUBLISHED_TOLERANCE)
