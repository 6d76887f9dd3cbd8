"""Both clients against the real router, over a scripted engine."""

import asyncio
import json
import math

import pydantic
import pytest

from lorikeet import AsyncClient, Blend
from lorikeet import client as ours
from lorikeet.client import options
from lorikeet_router.config import VERSION
from lorikeet_router.errors import GenerationError, IncompleteError
from tests.support.fake_engine import HIDDEN_SIZE, STALL
from tests.support.live_app import live_app, under_prefix, wait_until
from tests.support.mock_hub import ADAPTER, serve_mock_hub

ARR, ODD = "Arr\u2028héllo 🦜", "é 100%"
ADAPTERS = {"pirate": ARR, "sql": "SELECT", "tone": "a head", ODD: "odd"}
STREAMS = ("generate_stream", "chat_stream")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    sent = []

    def wrap(app):
        async def recording(scope, receive, send):
            sent.append(dict(scope["headers"]).get(b"x-adapter-id"))
            await app(scope, receive, send)

        return under_prefix("/llm")(recording)

    folder = tmp_path_factory.mktemp("client")
    with (
        pytest.MonkeyPatch.context() as patch,
        serve_mock_hub(patch, folder / "hub") as hub,
        live_app(folder, ADAPTERS, wrap, max_concurrent_requests=2) as app,
    ):
        app.hub, app.adapter_headers = hub, sent
        app.engine.labels = {b"a head": ("glad", "sad")}
        yield app


@pytest.fixture
def app(shared):
    yield shared
    shared.engine.ending, shared.engine.script = None, [70]
    wait_until(lambda: shared.engine.open_streams == 0)


@pytest.fixture
def client(app, connect):
    return connect(f"{app.url}/llm")


def test_generate_and_its_stream_agree(app, client):
    asked = {"adapter": "pirate", "temperature": 0.5, "seed": 7, "top_n_tokens": 2}
    answer = client.generate("the fox", **asked)
    ids = app.engine.tokens_of(ARR)
    assert (answer.text, answer.finish_reason, answer.seed) == (ARR, "eos_token", 7)
    assert answer.usage == ours.Usage(len(app.engine.tokens_of("the fox")), len(ids) + 1)
    assert [token.id for token in answer.tokens if not token.special] == ids
    assert [top.logprob for top in answer.tokens[0].top] == [-0.5, -1.5]

    *chunks, last = client.generate_stream("the fox", **asked)
    assert "".join(chunk.text for chunk in (*chunks, last)) == ARR
    assert [chunk.token for chunk in (*chunks, last)] == answer.tokens
    assert {chunk.finish_reason for chunk in chunks} == {None}
    assert (last.finish_reason, last.usage, last.seed) == ("eos_token", answer.usage, 7)

    scored = client.generate("the lazy dog", prompt_logprobs=True)
    assert (scored.text, [token.logprob for token in scored.prompt]) == ("hello world", [None, -0.25, -0.5])


def test_chat_and_its_stream_agree(app, client):
    answer = client.chat("Hi", adapter="pirate")
    assert (answer.text, answer.finish_reason) == (ARR, "stop")
    assert answer.usage == ours.Usage(len(app.engine.jobs[-1].prompt), len(app.engine.tokens_of(ARR)) + 1)

    chunks = list(client.chat_stream([answer.message, {"role": "user", "content": "More"}], max_tokens=2))
    assert app.engine.prompts[-1] == f"[assistant] {ARR}\n[user] More\n"
    usage = ours.Usage(len(app.engine.jobs[-1].prompt), 2)
    assert chunks == [ours.ChatChunk("hello"), ours.ChatChunk(" world", "length", usage)]


@pytest.mark.parametrize(
    ("method", "known"),
    [
        ("generate", options.GenerateOptions),
        ("chat", options.ChatOptions),
        ("embed", options.EmbedOptions),
        ("embed_batch", options.EmbedOptions),
        ("classify", options.ClassifyOptions),
        ("tokenize", options.TokenizeOptions),
    ],
)
def test_the_server_reads_every_option(app, method, known):
    """It would ignore a field that it doesn't know, but it refuses a value of the wrong type."""
    with ours.Client(f"{app.url}/llm") as client:
        with pytest.raises(TypeError, match="a string or a `Blend`"):
            getattr(client, method)("a", adapter={"pirate": 1})
        for name in known.__annotations__.keys() - {"adapter"}:
            with pytest.raises(ours.ValidationError, match=r"must|should"):
                getattr(client, method)("a", **{name: [[]]})
        with pytest.raises(TypeError, match="no option 'adapter_id'"):
            getattr(client, method)("a", adapter_id="pirate")


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_blends(app, client, method):
    ask = getattr(client, method)
    assert ask("a", adapter=Blend({"sql": 0.5, ODD: 2})).text == "cat: 0.5 SELECT, 2 odd"
    assert app.adapter_headers[-1] == b"sql,%C3%A9%20100%25"
    ask("a", adapter=Blend({"sql": 1, "pirate": 1}, "ties", 0.25, "frequency"))
    blend = app.engine.jobs[-1].adapter.blend
    assert (blend.strategy, blend.density, blend.sign_method) == ("ties", 0.25, "frequency")


def test_formats(client):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        ok: bool

    Verdict.model_validate_json(client.chat("a", schema=Verdict, seed=1).text)
    assert json.loads(client.generate("a", schema={"const": [1]}, seed=1).text) == [1]
    assert client.generate("a", regex="x{3}").text == "xxx"
    assert client.chat("a", choices=["yes", "no"]).text in ("yes", "no")
    with pytest.raises(ours.ValidationError):
        client.generate("a", regex="x", choices=["y"])


def test_embed_classify_and_tokenize(client):
    vectors = client.embed_batch(["a", "b"], adapter="pirate")
    assert vectors == [client.embed(text, adapter="pirate") for text in "ab"]
    assert vectors[0] not in (vectors[1], client.embed("a"))
    assert (len(vectors[0]), math.hypot(*vectors[0])) == (HIDDEN_SIZE, pytest.approx(1))

    first, second = client.classify("a", adapter="tone")
    assert {first.label, second.label} == {"glad", "sad"}
    assert first.score == pytest.approx(1 - second.score)
    assert client.classify_batch(["a", "a"], adapter="tone", top_k=1) == [[first], [first]]

    spans = client.tokenize("hello world")
    assert [(span.text, span.start, span.stop) for span in spans] == [("hello", 0, 5), (" world", 5, 11)]


def test_info_and_names(app, client):
    info = client.info()
    assert (info.model_id, info.max_total_tokens, info.version) == ("org/base", 1000, VERSION)
    client.load_adapter("pirate", name="captain")
    assert client.generate("a", adapter="captain").text == ARR
    with pytest.raises(ours.ValidationError, match="taken"):
        client.load_adapter("sql", name="captain")
    client.load_adapter("sql", name="captain", replace=True, pinned=True)
    assert client.generate("a", adapter="captain").text == "SELECT"
    (listed,) = [one for one in client.adapters() if one.id == "captain"]
    assert (listed.source, listed.tier, listed.rank, listed.requests) == ("local", "device", 8, 1)
    assert listed.pinned and client.available_adapters("pir") == ours.AvailableAdapters(["pirate"], False)
    client.unload_adapter("captain")
    assert app.adapter_headers[-1] == b"captain"
    with pytest.raises(ours.NotFoundError):
        client.unload_adapter("captain")


def test_every_request_that_names_an_adapter_has_it_in_a_header(app, client):
    app.adapter_headers.clear()
    for method in ("generate", "chat", "embed", "embed_batch", "tokenize"):
        getattr(client, method)("a", adapter=ODD)
    for method in STREAMS:
        list(getattr(client, method)("a", adapter=ODD))
    client.load_adapter(ODD)
    client.unload_adapter(ODD)
    client.classify("a", adapter="tone")
    client.classify_batch(["a"], adapter="tone")
    client.generate("a")
    assert app.adapter_headers == [b"%C3%A9%20100%25"] * 9 + [b"tone", b"tone", None]


def test_a_hub_token_counts_for_its_own_request_only(app, client):
    app.hub.publish("org/private", ADAPTER)
    app.hub.tokens["org/private"] = ["hf_mine"]
    for ask in (client.generate, client.chat):
        assert ask("a", adapter="org/private", hub_token="hf_mine").text == "weights"
        with pytest.raises(ours.ServerError, match="org/private"):
            ask("a", adapter="org/private")
    assert "org/private" in [one.id for one in client.adapters(hub_token="hf_mine")]
    assert "org/private" not in [one.id for one in client.adapters()]


def test_the_api_key(connect, tmp_path):
    with live_app(tmp_path, {}, api_key="s3cret") as app:
        assert connect(app.url, api_key="s3cret").generate("a").text == "hello world"
        with pytest.raises(ours.UnauthorizedError):
            connect(app.url, api_key="wrong").adapters()
        with pytest.raises(ValueError, match="hub_token"):
            connect(app.url, api_key="s3cret").adapters(hub_token="hf_mine")


def test_each_kind_of_error_has_its_class(app, client):
    def refused(ask, *args, **options):
        with pytest.raises(ours.ServerError) as raised:
            ask(*args, **options)
        return type(raised.value), raised.value.status

    assert refused(client.generate, "a", top_p=2) == (ours.ValidationError, 422)
    assert refused(next, client.generate_stream("")) == (ours.ValidationError, 422)
    assert refused(client.generate, "a", adapter="missing") == (ours.GenerationError, 424)
    assert refused(client.chat, "a", adapter="missing") == (ours.NotFoundError, 404)
    app.engine.ending = IncompleteError("it ended")
    assert refused(client.generate, "a") == (ours.IncompleteGenerationError, 500)
    app.engine.ending = RuntimeError("a bug")
    assert refused(client.chat, "a") == (ours.InternalError, 500)
    app.engine.script = [GenerationError("it fell over")]
    assert refused(client.embed, "a") == (ours.EmbeddingError, 500)
    assert refused(client.classify, "a", adapter="tone") == (ours.ClassificationError, 500)


@pytest.mark.parametrize("method", STREAMS)
def test_an_error_within_a_stream_comes_after_its_tokens(app, client, method):
    app.engine.ending = GenerationError("it fell over")
    stream = getattr(client, method)("a")
    assert next(stream).text + next(stream).text == "hello world"
    with pytest.raises(ours.GenerationError, match="it fell over") as raised:
        next(stream)
    assert (raised.value.status, raised.value.kind) == (None, "generation")


def test_closing_a_stream_frees_its_request(app, client):
    app.engine.ending = STALL
    with client.generate_stream("a") as first, client.chat_stream("a") as second:
        assert next(first).text == next(second).text == "hello"
        assert app.engine.open_streams == 2
        with pytest.raises(ours.OverloadedError):
            client.generate("a")
    wait_until(lambda: app.engine.open_streams == 0)
    assert list(first) == []


def test_cancelling_a_task_frees_its_request(app):
    async def main():
        async with AsyncClient(f"{app.url}/llm") as client:
            task = asyncio.create_task(client.generate("a"))
            await asyncio.to_thread(wait_until, lambda: app.engine.open_streams == 1)
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: app.engine.open_streams == 0)
            assert task.cancelled()

    app.engine.ending = STALL
    asyncio.run(main())
