"""The fast path for plain LoRA, against the general path. PEFT judges its answers in the other files."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_server.adapters import fast_load
from lorikeet_server.adapters.loader import AdapterLoader
from lorikeet_server.adapters.saved import WEIGHTS
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from tests.support.tiny_models import edit_tensors, write_adapter

TYPES = [torch.float32, torch.bfloat16, torch.float16]


def loader_for(model, rank=0, count=1):
    return AdapterLoader(
        Partition(read_spec(model, None), rank, count), ReferenceBackend(torch.float32), model
    )


def numbers_of(updates):
    terms = [(site, term) for site, update in sorted(updates.items()) for term in update.terms]
    return [(site, t.scale, t.a.tolist(), {part: b.tolist() for part, b in t.b.items()}) for site, t in terms]


@pytest.mark.parametrize("dtype", TYPES)
def test_a_second_adapter_of_a_layout_gets_its_own_numbers_on_each_shard(phi3, tmp_path, monkeypatch, dtype):
    options = {"stored_as": dtype, "rank_pattern": {"qkv_proj": 3}}
    first, second = (write_adapter(tmp_path / str(seed), phi3, seed=seed, **options) for seed in range(2))
    for loader in [loader_for(phi3), loader_for(phi3, 0, 2), loader_for(phi3, 1, 2)]:
        digest = loader.load(first, 1 << 30).digest
        with monkeypatch.context() as patch:
            patch.setattr(fast_load, "open_adapter", None)  # nothing is placed again
            _, updates, other_digest = loader._fast.read(second)
            traits = loader.check(second)
        expected, expected_traits, *_ = loader._read(second, None, shapes_only=False)
        assert (numbers_of(updates), traits) == (numbers_of(expected), expected_traits)
        assert other_digest.result() != digest


@pytest.mark.parametrize("dtype", TYPES)
def test_every_number_that_is_not_finite_is_found(phi3, tmp_path, dtype):
    loader, good = loader_for(phi3), write_adapter(tmp_path / "good", phi3, stored_as=dtype)
    name, tensor = sorted(load_file(good / WEIGHTS).items())[-1]
    for value in (math.inf, -math.inf, math.nan, -math.nan, torch.finfo(dtype).max, torch.finfo(dtype).min):
        folder = shutil.copytree(good, tmp_path / "other", dirs_exist_ok=True)
        edit_tensors(folder / WEIGHTS, {name: tensor.clone().index_fill_(0, torch.tensor(1), value)})
        if math.isfinite(value):
            assert loader._fast.read(folder)
            continue
        with pytest.raises(RefusalError, match=f"{name} holds NaN or infinity"):
            loader.load(folder, 1 << 30)
