"""The pipeline as a caller in this process uses it, with no server around it."""

import asyncio

from lorikeet_router.auth.keys import Caller
from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.pipeline.context import RequestContext
from lorikeet_router.pipeline.request import Request
from lorikeet_router.runtime import ModelRuntime
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import FakeEngine
from tests.support.http_app import make_configs
from tests.support.tiny_tokenizers import write_tokenizer


def test_each_prompt_gets_its_samples_without_a_servers_limit(tmp_path):
    write_tokenizer(tmp_path)
    config, server = make_configs(tmp_path)
    runtime = ModelRuntime(config, FakeEngine(), Tokenizer.load(tmp_path))
    request = Request(((1, 2), (3,)), SamplingParams(temperature=1), seed=7, n=3, max_new_tokens=2)
    assert len(request.prompts) * request.n > server.network.max_concurrent_requests

    by_prompt = asyncio.run(runtime.pipeline.generate(request, RequestContext("generate", Caller())))

    assert [[one.generation.prompt for one in samples] for samples in by_prompt] == [[(1, 2)] * 3, [(3,)] * 3]
    first, second = ([one.generation.seed for one in samples] for samples in by_prompt)
    assert first == second and first[0] == 7 and len(set(first)) == 3
    assert all([token.finish for token in one.tokens] == [None, "length"] for one in by_prompt[0])
