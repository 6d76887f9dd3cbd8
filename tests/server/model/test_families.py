"""Each family's own mathematics and names, with an adapter, against transformers with PEFT."""

import pytest
from safetensors.torch import load_file, save_file

from lorikeet_server.errors import RefusalError
from tests.support.old_phi import LAYOUTS, share_a_among_qkv, write_old_adapter, write_old_phi
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_json, prompt, write_adapter, write_model

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

MODELS = {
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "phi": ("phi", {}),
    "phi with norms for q and k": ("phi", {"qk_layernorm": True}),
}


def check(shard, base, adapter, served=None):
    """`served` is the adapter in another form."""
    adapted, plain = shard.generate([Request(prompt(21), served or adapter), Request(prompt(8))], 3, chunk=17)
    assert adapted.distance(Judge(base, adapter)) < FLOAT32_TOLERANCE
    assert adapted.distance(Judge(base)) > CLEARLY_WRONG
    assert plain.distance(Judge(base)) < FLOAT32_TOLERANCE


def rename(folder, change, **more):
    tensors = {
        change(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | more, folder / "model.safetensors")


@pytest.mark.parametrize(("family", "config"), MODELS.values(), ids=MODELS)
def test_a_family_matches_peft(tmp_path, kernels, family, config):
    base = write_model(tmp_path / "base", family, **config)
    check(Shard(base, kernels), base, write_adapter(tmp_path / "adapter", base))


def test_gpt2_as_it_was_published_without_a_prefix_and_with_masks(tmp_path, caplog):
    base, published = (write_model(tmp_path / name, "gpt2") for name in ("base", "published"))
    mask = load_file(base / "model.safetensors")["transformer.wpe.weight"] > 0
    rename(published, lambda name: name.removeprefix("transformer."), **{"h.0.attn.bias": mask})
    check(Shard(published), base, write_adapter(tmp_path / "adapter", base))
    assert "aren't used" not in caplog.text


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    base = write_model(tmp_path_factory.mktemp("phi"), "phi", num_key_value_heads=4)
    return base, share_a_among_qkv(write_adapter(tmp_path_factory.mktemp("adapter"), base))


@pytest.mark.parametrize("layout", ["today", *LAYOUTS])
def test_every_phi_serves_the_adapters_of_every_other(phi, tmp_path, layout):
    base, adapter = phi
    shard = Shard(base if layout == "today" else write_old_phi(tmp_path / "base", base, layout))
    check(shard, base, adapter)
    for trained_on in LAYOUTS:
        check(shard, base, adapter, write_old_adapter(tmp_path / trained_on, adapter, base, trained_on))


@pytest.mark.parametrize("layout", ["phi-msft", "mixformer-sequential"])
def test_an_old_phi_with_grouped_queries_and_todays_type(tmp_path, layout):
    base = write_model(tmp_path / "base", "phi")
    edit_json(write_old_phi(tmp_path / "old", base, layout) / "config.json", model_type="phi")
    shard = Shard(tmp_path / "old")
    check(shard, base, write_adapter(tmp_path / "adapter", base))
    assert not shard.model.info.eos_token_ids, "today's default is 2, which is `#` in Phi's vocabulary"


@pytest.mark.parametrize(("up", "down"), [("fc_in", "fc_out"), ("mlp.fc1", "mlp.fc2")])
def test_mixformers_other_names_for_the_mlp(phi, tmp_path, up, down):
    old = write_old_phi(tmp_path / "old", phi[0], "mixformer-sequential")
    rename(old, lambda name: name.replace("fc1", up).replace("fc2", down))
    check(Shard(old), *phi)


def test_an_adapter_of_another_network_is_refused(phi, llama, tmp_path):
    with pytest.raises(RefusalError, match=r"mlp\.down_proj.* phi model"):
        Shard(phi[0]).load(write_adapter(tmp_path, llama))
    with pytest.raises(RefusalError, match=r"mlp\.fc1.* llama model"):
        Shard(llama).load(phi[1])
