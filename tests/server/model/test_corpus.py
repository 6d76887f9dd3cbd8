"""Every published config is served as transformers serves it, or refused by name."""

import json

import pytest

from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.modules import checkpoint_shapes
from tests.support.newer_models import write_full_adapter
from tests.support.shard_rig import CLEARLY_WRONG, Request, Shard
from tests.support.shrunk import write_shrunk
from tests.support.tiny_models import Judge, prompt

TOLERANCE = 2e-3
LONGEST = 4096  # of the windows and switches that are crossed here


def pytest_generate_tests(metafunc):
    corpus = metafunc.config.getoption("--corpus")
    names = sorted(path.parent.name for path in corpus.glob("configs/*/config.json")) if corpus else ["none"]
    metafunc.parametrize("name", names)


def test_a_published_config(corpus, tmp_path, name):
    published = corpus / "configs" / name
    raw = json.loads((published / "config.json").read_text())
    if name.endswith("other-architecture") and raw["model_type"] != "phimoe":
        named = raw["model_type"]
        with pytest.raises(RefusalError, match=f'"{named}"'):
            read_spec(published)
        return

    spec = read_spec(published)
    if (index := published / "model.safetensors.index.json").exists():
        assert (
            checkpoint_shapes(spec, spec.family.weight_names[0]).keys()
            == json.loads(index.read_text())["weight_map"].keys()
        )

    served, judged = write_shrunk(tmp_path, published)
    adapter, switch, window = (
        write_full_adapter(tmp_path / "adapter", judged),
        spec.rotaries[0].switch,
        spec.layers[0].mixer.window,
    )
    length = switch - 1 if switch else window + 200 if window and window <= LONGEST else 200
    if spec.model_type == "phimoe":  # transformers never takes its long factors; see test_experts.py
        length = switch - 4
    requests = [Request(prompt(length), adapter), Request(prompt(20), adapter)]
    long, short = Shard(served, cache_tokens=3 * LONGEST, adapter_memory=1 << 24).route(requests, 4)
    judge = Judge(judged, adapter)
    assert max(long.distance(judge, switch), short.distance(judge)) < TOLERANCE
    assert short.distance(Judge(judged)) > 10 * CLEARLY_WRONG
