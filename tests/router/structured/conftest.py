import asyncio

import pytest

from tests.support.grammars import Rig, load


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(tmp_path_factory.mktemp("model"), "byte-level")


@pytest.fixture(scope="module")
def rig(tokenizer):
    return Rig(tokenizer)
