"""config.json is read as transformers reads it, or refused by name."""

import json

import pytest
from transformers import AutoConfig

from lorikeet_server.errors import RefusalError
from lorikeet_server.model.families import FAMILIES
from lorikeet_server.model.spec import read_spec


def write_config(folder, family, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | fields))
    return folder


def assert_read_as_transformers_does(folder):
    config, spec = AutoConfig.from_pretrained(folder, trust_remote_code=False), read_spec(folder)
    phi3, rope, ends = config.model_type == "phi3", config.rope_parameters, config.eos_token_id
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    expected = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "inner_size": config.intermediate_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": head_size,
        "rotary_size": int(head_size * rope["partial_rotary_factor"]) if phi3 else head_size,
        "rope_theta": rope["rope_theta"],
        "norm_epsilon": config.rms_norm_eps,
        "window": config.sliding_window if phi3 else None,
        "context_length": config.max_position_embeddings,
        "tied_head": config.tie_word_embeddings,
        "end_ids": set(ends if isinstance(ends, list) else [ends]) - {None},
    }
    assert rope["rope_type"] == "default"
    assert {name: getattr(spec, name) for name in expected} == expected
    return spec


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_that_is_left_out_takes_transformers_default(tmp_path, family):
    assert not assert_read_as_transformers_does(write_config(tmp_path, family)).biased_parts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "fields",
    [
        {"num_key_value_heads": None, "sliding_window": None, "rope_scaling": None, "eos_token_id": None},
        {"num_attention_heads": 16, "eos_token_id": [5, 7], "sliding_window": 9},
        {"rope_theta": 500, "partial_rotary_factor": 0.75},
        {"rope_theta": 500, "rope_parameters": {"rope_theta": 700.0, "partial_rotary_factor": 0.5}},
        {"rope_theta": 500, "rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {"rope_theta": 700.0}, "rope_scaling": {"type": "default"}},
        {"hidden_act": "swish", "is_causal": True, "quantization_config": None, "something_new": 1},
    ],
    ids=str,
)
def test_fields_are_read_as_transformers_reads_them(tmp_path, family, fields):
    assert_read_as_transformers_does(write_config(tmp_path, family, **fields))


def test_an_end_id_outside_the_vocabulary_is_dropped(tmp_path):
    assert read_spec(write_config(tmp_path, "phi3", vocab_size=10, eos_token_id=[9, 10])).end_ids == {9}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2.*phi3 or llama"),
        ({"model_type": None}, "model_type"),
        ({"model_type": ["phi3"]}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"is_causal": None}, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"type": "su"}}, "su"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": "linear"}, "linear"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"head_dim": 10, "partial_rotary_factor": 0.5}, "rotates 5"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"max_position_embeddings": 2**40}, "max_position_embeddings"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, fields, named):
    with pytest.raises(RefusalError, match=named):
        read_spec(write_config(tmp_path, "phi3", **fields))


def test_an_adapter_given_as_the_model_is_recognised(tmp_path):
    with pytest.raises(RefusalError, match=r"config\.json is missing"):
        read_spec(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(RefusalError, match="is an adapter"):
        read_spec(tmp_path)


def test_real_configs_are_read_as_transformers_reads_them_or_refused_by_name(corpus):
    served = 0
    for path in sorted(corpus.glob("configs/*/config.json")):
        raw = json.loads(path.read_text())
        scaling = raw.get("rope_scaling") or {}
        obstacle = scaling.get("type") or scaling.get("rope_type")
        if obstacle := obstacle if raw["model_type"] in FAMILIES else raw["model_type"]:
            with pytest.raises(RefusalError, match=f'"{obstacle}"'):
                read_spec(path.parent)
        else:
            assert_read_as_transformers_does(path.parent)
            served += 1
    assert served
