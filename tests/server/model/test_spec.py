"""config.json is read as transformers reads it, or refused by name."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.families import FAMILIES
from lorikeet_server.model.modules import checkpoint_shapes
from lorikeet_server.model.rotary import frequencies_of


def write_config(folder, family, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | fields))
    return folder


KNOWN_TO_TRANSFORMERS = [name for name in FAMILIES if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]


def assert_read_as_transformers_does(folder):
    config, spec = AutoConfig.from_pretrained(folder, trust_remote_code=False), read_spec(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert checkpoint_shapes(spec, spec.family.weight_names[0]) == shapes
    assert spec.parameters == model.num_parameters() + sum(name.endswith("layer_scalar") for name in shapes)
    stated = "eos_token_id" in json.loads((folder / "config.json").read_text())
    ends = config.eos_token_id if stated else None
    assert spec.eos_token_ids == set(ends if isinstance(ends, list) else [ends]) - {None}
    assert spec.context_length == config.max_position_embeddings

    norm = next(each for each in model.modules() if type(each).__name__.endswith("Norm"))
    assert spec.norm_epsilon == (getattr(norm, "eps", None) or norm.variance_epsilon)
    assert spec.logit_softcap == getattr(config, "final_logit_softcapping", None)
    modules = [each for each in model.modules() if type(each).__name__.endswith("Attention")]
    for ours, theirs in zip(spec.attentions, modules, strict=True):
        assert ours.softcap == getattr(config, "attn_logit_softcapping", None)
        shared_window = (
            config.sliding_window if spec.model_type in ("phi3", "mistral", "ministral3") else None
        )
        assert (ours.scale, ours.window) == (theirs.scaling, getattr(theirs, "sliding_window", shared_window))
        if ours.rotary:
            rotary = type(model.model.rotary_emb)(config)
            prefix = f"{config.layer_types[theirs.layer_idx]}_" if not hasattr(rotary, "inv_freq") else ""
            assert torch.equal(frequencies_of(ours.rotary)[0], getattr(rotary, f"{prefix}inv_freq"))


@pytest.mark.parametrize("family", KNOWN_TO_TRANSFORMERS)
def test_a_field_that_is_left_out_takes_transformers_default(tmp_path, family):
    assert_read_as_transformers_does(write_config(tmp_path, family))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", {"sliding_window": 9, "max_window_layers": 1}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 1, "use_sliding_window": True}),
        ("mistral", {"head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma2", {"hidden_act": "gelu", "sliding_window_pattern": 1, "attn_logit_softcapping": None}),
        (
            "gemma3_text",
            {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_theta": 500.0, "rope_local_base_freq": 50.0}),
        ("gpt2", {"n_embd": 64, "n_head": 2, "n_inner": 10, "layer_norm_epsilon": 0.5, "n_positions": 9}),
        ("phi", {"qk_layernorm": True, "layer_norm_eps": 0.5, "partial_rotary_factor": 0.25}),
    ],
    ids=str,
)
def test_a_familys_own_fields(tmp_path, family, fields):
    assert_read_as_transformers_does(write_config(tmp_path, family, num_hidden_layers=2, **fields))


@pytest.mark.parametrize("family", ["phi3", "llama"])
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
    assert_read_as_transformers_does(write_config(tmp_path, family, num_hidden_layers=1, **fields))


@pytest.mark.parametrize("family", FAMILIES)
def test_no_end_id_is_made_up_for_a_config_without_one(tmp_path, family):
    assert not read_spec(write_config(tmp_path, family)).eos_token_ids


def test_an_end_id_outside_the_vocabulary_is_dropped_with_a_warning(tmp_path, caplog):
    assert read_spec(write_config(tmp_path, "phi3", vocab_size=10, eos_token_id=[9, 10])).eos_token_ids == {9}
    assert "outside the vocabulary: [10]" in caplog.text


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    def read(kind):
        fields = {name: kind(16) for name in ("num_attention_heads", "sliding_window", "pad_token_id")}
        rope = {"type": "yarn", "factor": kind(2), "original_max_position_embeddings": kind(64)}
        fp8 = {"quant_method": "fp8", "weight_block_size": [kind(128)] * 2}
        others = {"eos_token_id": [kind(2), kind(7)], "rope_scaling": rope, "quantization_config": fp8}
        return read_spec(write_config(tmp_path, "phi3", **fields, **others))

    assert repr(read(float)) == repr(read(int))
    assert read(float).pad_token_id == 16


@pytest.mark.parametrize("pad", [None, -1])
def test_a_config_may_say_that_no_token_pads(tmp_path, pad):
    assert read_spec(write_config(tmp_path, "phi3", pad_token_id=pad)).pad_token_id == pad


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "falcon"}, "falcon.*phi3, phi,"),
        ({"model_type": "phi-msft", "num_local_experts": 4}, "mixture of experts"),
        ({"model_type": "llama", "vision_config": {"image_size": 1}}, "llama.*vision"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "encoder"),
        ({"model_type": "gpt2", "n_embd": "wide"}, "n_embd"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 32}, "layer_types"),
        ({"model_type": None}, "model_type"),
        ({"model_type": ["phi3"]}, "model_type"),
        ({"hidden_act": "gelu"}, "gelu.*hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"is_causal": None}, "is_causal"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised.*hqq"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"type": "su"}}, "short_factor"),
        ({"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "1 numbers.* 48"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"type": ["linear"]}}, "linear"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": "linear"}, "linear"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"head_dim": 10, "partial_rotary_factor": 0.5}, "rotates 5"),
        ({"hidden_size": "wide"}, "hidden_size"),
        *(({"pad_token_id": pad}, "pad_token_id") for pad in (1.5, "<pad>", True)),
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
