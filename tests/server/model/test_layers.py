"""Everything follows from the layer specs, so layers of different shapes need no code of their own."""

from copy import deepcopy
from dataclasses import replace

from transformers import AutoModelForCausalLM

from lorikeet_kernels.interface import CacheShape
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.model.config import read_spec
from lorikeet_server.startup import loading
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.tiny_models import Judge, edit_tensors, load, prompt, write_adapter, write_model


def test_a_model_whose_layers_differ_matches_peft(tmp_path, monkeypatch, kernels):
    base = write_model(tmp_path / "base", "llama")
    other = write_model(
        tmp_path / "other",
        "llama",
        head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=20,
    )
    spec = replace(read_spec(base), layers=(read_spec(base).layers[0], read_spec(other).layers[1]))
    assert Partition(spec).cache_groups() == [(CacheShape(1, 2, 8), [0]), (CacheShape(1, 1, 8), [1])]

    grafted = deepcopy(load(base))  # a copy, since the file is overwritten
    grafted.model.layers[1] = load(other).model.layers[1]
    edit_tensors(base / "model.safetensors", grafted.state_dict())
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: deepcopy(grafted))
    adapter = write_adapter(tmp_path / "adapter", base)
    monkeypatch.setattr(loading, "read_spec", lambda *_: spec)
    (answer,) = Shard(base, kernels).generate([Request(prompt(20), adapter)], 2)
    assert answer.distance(Judge(base, adapter)) < FLOAT32_TOLERANCE
    assert answer.distance(Judge(base)) > CLEARLY_WRONG
