import pytest
from starlette.testclient import TestClient

from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine, write_adapter
from tests.support.live_app import make_app
from tests.support.mock_hub import serve_mock_hub
from tests.support.tiny_tokenizers import write_tokenizer


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as mock:
        yield mock


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(folder)
    return Tokenizer.load(folder)


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def pirate(tmp_path):
    return write_adapter(tmp_path / "adapters" / "pirate")


@pytest.fixture
def client(hub, tmp_path, engine, tokenizer):
    with TestClient(make_app(tmp_path, engine, tokenizer)) as client:
        yield client


@pytest.fixture
def client_with(tmp_path, engine, tokenizer):
    def client(tokenizer=tokenizer, **changes):
        return TestClient(make_app(tmp_path, engine, tokenizer, **changes))

    return client
