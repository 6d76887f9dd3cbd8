from contextlib import ExitStack

import pytest
from starlette.testclient import TestClient

from tests.support.live_app import make_app


@pytest.fixture
def start(hub, tmp_path, engine, tokenizer):
    with ExitStack() as stack:

        def start(**changes):
            app = make_app(tmp_path, engine, tokenizer, **changes)
            client = stack.enter_context(TestClient(app))
            client.portal.call(app.state.server.models.first.registry.preload)
            return client

        yield start
