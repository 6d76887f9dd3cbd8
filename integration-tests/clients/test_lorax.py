"""The package `lorax-client`."""

import lorax
import pytest
from lorax import errors
from lorax.types import MergedAdapters

from lorikeet_router.errors import GenerationError, IncompleteError

from ..support.server import PATIENCE
from .common import COUNT, KEY, PROMPT, SCHEMA, assert_pefts, assert_valid, settled

# It calls pydantic's `dict`.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
WRITER = {"adapter_id": "writer", "max_new_tokens": COUNT}


@pytest.fixture(params=[lorax.Client, lorax.AsyncClient], ids=["sync", "async"])
def connect(request):
    return lambda server, **options: request.param(server.url, timeout=PATIENCE, **options)


@pytest.fixture
def client(connect, server):
    return connect(server)


@pytest.fixture(params=["generate", "generate_stream"])
def ask(request):
    return lambda client, **options: settled(getattr(client, request.param)(PROMPT, **options))


def test_an_answer_and_its_details(client, judge, story):
    answer = settled(client.generate(PROMPT, **WRITER, decoder_input_details=True, return_k_alternatives=2))
    details, tokens = answer.details, answer.details.tokens
    assert (answer.generated_text, details.finish_reason, details.seed) == (story, "length", None)
    assert "".join(token.text for token in details.prefill) == PROMPT
    assert (details.prompt_tokens, details.generated_tokens) == (len(details.prefill), COUNT)
    assert_pefts(judge, PROMPT, [token.id for token in tokens], [token.logprob for token in tokens])
    assert [(token.alternative_tokens[0].id, len(token.alternative_tokens)) for token in tokens] == [
        (token.id, 2) for token in tokens
    ]


def test_a_stream(client, story):
    *earlier, last = events = settled(client.generate_stream(PROMPT, **WRITER, adapter_source="local"))
    assert "".join(event.token.text for event in events) == last.generated_text == story
    assert last.details.generated_tokens == len(events) == COUNT
    assert {(event.generated_text, event.details) for event in earlier} == {(None, None)}


def test_sampling(client):
    options = WRITER | {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "typical_p": 0.95, "watermark": True}
    best = settled(client.generate(PROMPT, **options, best_of=2, ignore_eos_token=True))
    (loser,) = best.details.best_of_sequences
    for answer, seed in ((best, best.details.seed), (loser, loser.seed)):
        again = settled(client.generate(PROMPT, **options, seed=seed, ignore_eos_token=True))
        assert again.generated_text == answer.generated_text
    assert best.generated_text != loser.generated_text


def test_stopping_truncating_and_the_full_text(client, story):
    stop = next(character for character in story[2:] if character.isascii())
    answer = settled(client.generate(PROMPT, **WRITER, stop_sequences=[stop], return_full_text=True))
    assert answer.generated_text == PROMPT + story[: story.index(stop) + 1]
    assert answer.details.finish_reason == "stop_sequence"
    assert settled(client.generate(PROMPT, **WRITER, truncate=3)).details.prompt_tokens == 3


def test_a_blend(client, story):
    def blended(**weights):
        blend = MergedAdapters(ids=list(weights), weights=list(weights.values()), density=0.5)
        return settled(client.generate(PROMPT, merged_adapters=blend, max_new_tokens=COUNT)).generated_text

    assert blended(writer=1, poet=0) == story != blended(writer=1, poet=1)


def test_a_schema(client):
    wanted = {"type": "json_object", "schema": SCHEMA}
    assert_valid(settled(client.generate(PROMPT, response_format=wanted)).generated_text)


def test_an_embedding(client, server):
    expected = server.post("/embed", {"inputs": PROMPT}).json()["embeddings"]
    assert settled(client.embed(PROMPT)).embeddings == expected


def test_refusals(ask, client):
    with pytest.raises(errors.ValidationError, match="at most 2048 tokens"):
        ask(client, max_new_tokens=3000)
    with pytest.raises(errors.GenerationError, match="nobody"):
        ask(client, adapter_id="nobody")
    with pytest.raises(errors.GenerationError, match="IA3"):
        ask(client, adapter_id="refused")


def test_the_key_and_overload(ask, connect, strict, occupied):
    with pytest.raises(errors.UnknownError, match="401: Unauthorized"):
        ask(connect(strict), **WRITER)
    client = connect(strict, headers={"Authorization": f"Bearer {KEY}"})
    with occupied(), pytest.raises(errors.OverloadedError):
        ask(client, **WRITER)
    assert ask(client, **WRITER)


def test_failures_after_the_first_tokens(ask, connect, scripted):
    for failure, raised in [
        (GenerationError, errors.GenerationError),
        (IncompleteError, errors.IncompleteGenerationError),
    ]:
        scripted.engine.ending = failure("it broke")
        with pytest.raises(raised, match="it broke"):
            ask(connect(scripted))
