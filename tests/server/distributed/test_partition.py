"""Tensor-parallel shards against PEFT, run in threads of one process."""

from contextlib import nullcontext

import pytest
import torch

from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.distributed import tp_group
from lorikeet_server.errors import RefusalError
from tests.support.old_phi import LAYOUTS, share_a_among_qkv, write_old_adapter, write_old_phi
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.threaded_shards import Exchange, start
from tests.support.tiny_models import Judge, prompt, write_adapter, write_model


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_self_test_checks_the_collectives(llama, tmp_path, monkeypatch, is_faulty):
    exchange, socket = Exchange(2, monkeypatch), str(tmp_path / "shard")
    if is_faulty:
        monkeypatch.setattr(tp_group.TpGroup, "all_reduce", lambda *_: None)
    with pytest.raises(RefusalError, match="all-reduce") if is_faulty else nullcontext():
        shards = exchange.each(
            lambda rank: Shard(llama, shards=2, rank=rank, socket_path=socket, self_test=True)
        )
        assert all(0 < shard.model.info.self_test.largest_error < 1e-4 for shard in shards)


MODELS = {
    "fused, grouped": ("phi3", 2, {}),
    "one key for both shards": ("gemma3_text", 2, {"num_key_value_heads": 1}),
    "side by side, biased head": ("phi", 2, {}),
    "transposed, with positions": ("gpt2", 2, {}),
    "biased, tied, uneven": (
        "llama",
        3,
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "vocab_size": 97}
        | {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 24, "intermediate_size": 50},
    ),
}


@pytest.mark.parametrize(("family", "count", "config"), MODELS.values(), ids=MODELS)
def test_shards_together_match_peft(tmp_path, monkeypatch, kernels, family, count, config):
    if kernels == "gpu" and torch.cuda.is_available():
        pytest.skip("these shards share one process, and so need the interpreter")
    model = write_model(tmp_path / "model", family, **config)
    adapter, exchange = write_adapter(tmp_path / "adapter", model, r=5), Exchange(count, monkeypatch)
    shards = start(model, kernels, count, tmp_path)
    requests = [Request(prompt(18), adapter), Request([0, 95, 47, 48])]
    first, *others = exchange.each(lambda rank: shards[rank].generate(requests, new_tokens=2, chunk=9))
    assert all(other == first for other in others)
    assert first[0].distance(Judge(model, adapter)) < FLOAT32_TOLERANCE
    assert first[0].distance(Judge(model)) > CLEARLY_WRONG
    assert first[1].distance(Judge(model)) < FLOAT32_TOLERANCE
    steps, embedding, blocks, head = 3, 1, 2 * 2, 1
    assert exchange.collectives == steps * (embedding + blocks + head), "adapters need none of their own"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_slice_the_old_layouts_of_phi_and_its_adapters(tmp_path, monkeypatch, layout):
    model = write_model(tmp_path / "model", "phi", num_key_value_heads=4)
    adapter = share_a_among_qkv(write_adapter(tmp_path / "adapter", model))
    exchange, request = (
        Exchange(2, monkeypatch),
        Request(prompt(9), write_old_adapter(tmp_path / "old", adapter, model, layout)),
    )
    shards = start(write_old_phi(tmp_path / "base", model, layout), "cpu", 2, tmp_path)
    (answer,), _ = exchange.each(lambda rank: shards[rank].generate([request]))
    assert answer.distance(Judge(model, adapter)) < FLOAT32_TOLERANCE


def test_each_shard_reads_only_its_slice(phi3, tmp_path, monkeypatch):
    Exchange(2, monkeypatch)
    sizes, read = [], SafetensorsFile.read

    def counted(*args):
        tensor = read(*args)
        sizes.append(tensor.numel() * (tensor.dim() == 2))
        return tensor

    monkeypatch.setattr(SafetensorsFile, "read", counted)
    Shard(phi3, "reference", added_tokens=0)
    whole = sum(sizes)
    sizes.clear()
    Shard(phi3, "reference", shards=2, rank=1, added_tokens=0, socket_path=str(tmp_path / "shard"))
    assert sum(sizes) == whole / 2


def test_a_count_that_does_not_divide_the_heads_is_refused_with_those_that_do(tmp_path):
    model = write_model(tmp_path, num_attention_heads=12, num_key_value_heads=6, hidden_size=48)
    with pytest.raises(RefusalError, match=r"4 shards .* 6 key-value heads.* one of 1, 2, 3, 6, 12$"):
        Shard(model, shards=4)
