"""What one caller may take of what all share, and what ordinary clients send."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from lorikeet_router.api.http.reply import Reply
from lorikeet_router.auth.keys import Caller
from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.errors import OverloadedError
from lorikeet_router.pipeline.admission import Admission
from tests.support.http_app import events, make_configs

CAPPED, GREEDY, QUIET = (
    Tenant("capped", ("c",), (), 1),
    Tenant("greedy", ("g",), ()),
    Tenant("quiet", ("q",), ()),
)


@pytest.fixture
def admission(tmp_path):
    limits = {"max_concurrent_requests": 1024, "payload_limit": 2_000_000}
    return Admission(make_configs(tmp_path, tenant_keys=(CAPPED, GREEDY, QUIET), **limits)[1])


def fill(take):
    for count in range(10_000):
        try:
            take()
        except OverloadedError:
            return count
    pytest.fail("nothing was refused")


def test_unfinished_uploads_are_charged_to_their_tenant(admission):
    with ExitStack() as held:

        def upload(tenant):
            held.enter_context(admission.request(Caller(tenant)))(2_000_000)

        assert fill(lambda: upload(CAPPED)) == 1
        assert 90 < fill(lambda: upload(GREEDY)) < 128
        assert fill(lambda: upload(QUIET)) > 20
    with admission.request(Caller(CAPPED)) as has_grown:
        has_grown(2_000_000)


def test_a_tenant_without_a_limit_leaves_places_for_others(admission):
    with ExitStack() as held:
        counts = [
            fill(lambda one=one: held.enter_context(admission.prompts(Caller(one), 1)))
            for one in (GREEDY, QUIET, CAPPED, None)
        ]
    assert counts == [768, 192, 1, 63]


def test_the_only_tenant_may_take_every_place(tmp_path):
    admission = Admission(make_configs(tmp_path, tenant_keys=(GREEDY,), max_concurrent_requests=8)[1])
    with ExitStack() as held:
        assert fill(lambda: held.enter_context(admission.prompts(Caller(GREEDY), 1))) == 8


def test_a_long_reply_is_made_only_as_it_is_read():
    made, chunks = [], []

    async def scenario():
        reading = asyncio.Event()

        async def send(message):
            chunks.append(message.get("body", b""))
            if chunks[-1]:
                await reading.wait()

        items = (made.append(at) or "x" * 1000 for at in range(1000))
        reply = Reply(send, "id")
        writing = asyncio.create_task(reply.long_json({"items": items, "none": {}}))
        while len(chunks) < 2:
            await asyncio.sleep(0)
        unread = len(made)
        reading.set()
        await writing
        return unread

    assert asyncio.run(scenario()) < 100
    assert json.loads(b"".join(chunks)) == {"items": ["x" * 1000] * 1000, "none": {}}


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_is_scored_once_for_all_its_choices(client, engine, stream):
    body = {"prompt": ["the fox", "hello world again"], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 1}
    response = client.post("/v1/completions", json=body | {"stream": stream})
    replies = events(response)[:-1] if stream else [response.json()]
    scores = {
        one["index"]: one["logprobs"]["token_logprobs"] for reply in replies for one in reply["choices"]
    }
    assert [job.prompt_logprobs for job in engine.jobs] == [True, False, True, False]
    assert scores[0] == scores[1] == [None, -0.25, -0.5]
    assert scores[2] == scores[3] == [None, -0.25, -0.5, -0.5]


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"prompt": ["a"] * 4}, "--max-client-batch-size"),
        ({"prompt": ["a"] * 3, "n": 2}, "--max-concurrent-requests"),
        ({"stop": list("abcde")}, "--max-stop-sequences"),
        ({"logprobs": 6}, "--max-top-n-tokens"),
        ({"best_of": 3}, "--max-best-of"),
        ({"prompt": [1] * 51}, "--max-input-tokens"),
        ({"max_tokens": 64}, "--max-total-tokens"),
        ({"prompt": "a" * 100_000}, "--payload-limit"),
    ],
)
def test_a_limits_error_names_its_flag(client, fields, flag):
    assert flag in client.post("/v1/completions", json={"prompt": "a"} | fields).json()["error"]["message"]


@pytest.mark.parametrize("fields", [{"prompt": [1] * 51}, {"max_tokens": 64}])
def test_an_overflow_has_the_words_that_litellm_looks_for(client, fields):
    response = client.post("/v1/completions", json={"prompt": "a"} | fields)
    assert response.status_code == 422
    assert "This model's maximum context length is 64 tokens" in response.json()["error"]["message"]


@pytest.mark.parametrize("name", ["metadata", "litellm_metadata", "tags"])
def test_the_callers_notes_may_hold_anything(client, name):
    notes = {name: {"model": "x", "lora": "y", "temprature": 1, **dict.fromkeys(map(str, range(200)), 1)}}
    for path, body in (
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/embeddings", {"input": "a"}),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1} | notes}),
    ):
        assert client.post(path, json=body | notes).status_code == 200, path
