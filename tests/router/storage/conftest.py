import asyncio
import time
from types import SimpleNamespace

import pytest

from lorikeet_router.adapters import hub_access, versions
from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.storage import transfer
from tests.support.http_app import source_config
from tests.support.mock_hub import serve_mock_hub


class Server:
    """One server's sources. All of a test's servers share a disk cache."""

    def __init__(self, config):
        self.sources = Resolver(config)

    def find(self, adapter_id, source=None, token=None, leases=None, fresh=False):
        return asyncio.run(self.sources.resolve(AdapterName(adapter_id, source, token), leases, fresh))

    def weights(self, *name, **options):
        return (self.find(*name, **options).folder / "adapter_model.safetensors").read_bytes()

    def find_at_once(self, adapter_id, count):
        async def all_of_them():
            return await asyncio.gather(
                *(self.sources.resolve(AdapterName(adapter_id)) for _ in range(count))
            )

        return set(asyncio.run(all_of_them()))


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(transfer, "PAUSES", (0, 0))
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as mock:
        yield mock


@pytest.fixture
def roots(tmp_path):
    return tmp_path / "first", tmp_path / "second"


@pytest.fixture
def start(tmp_path, roots):
    return lambda **changes: Server(source_config(tmp_path, **{"adapter_root": roots} | changes))


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def clock(monkeypatch):
    """Set `ahead` to let seconds pass."""
    clock = SimpleNamespace(ahead=0)
    clock.time = lambda: time.time() + clock.ahead
    clock.monotonic = lambda: time.monotonic() + clock.ahead
    monkeypatch.setattr(versions, "time", clock)
    monkeypatch.setattr(hub_access, "time", clock)
    monkeypatch.setattr("lorikeet_router.storage.hub.time", clock)
    return clock
