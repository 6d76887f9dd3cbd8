import pytest

from lorikeet_router.adapters.sources import Sources
from lorikeet_router.adapters.store import AdapterStore
from lorikeet_router.text.tokenizer import Tokenizer
from tests.router.fake_engine import FakeEngine
from tests.router.http_app import source_config
from tests.router.mock_hub import serve_mock_hub
from tests.router.tiny_tokenizers import write_tokenizer


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as mock:
        yield mock


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path / "model", "metaspace")
    return Tokenizer.load(tmp_path / "model")


@pytest.fixture
def roots(tmp_path):
    return tmp_path / "first", tmp_path / "second"


@pytest.fixture
def store(hub, tmp_path, roots, engine, tokenizer):
    return AdapterStore(Sources(source_config(tmp_path, roots=roots)), engine, tokenizer)
