import base64

import numpy as np
import pytest

from lorikeet_router.errors import AdapterError, GenerationError
from tests.support.fake_engine import write_adapter


@pytest.fixture
def vector(engine):
    """The engine's answer to every prompt, to be changed in place."""
    numbers, pool = [3.0, 4.0, 12.0], engine.pool

    async def fixed(job, pooling):
        await pool(job, pooling)
        return numbers

    engine.pool = fixed
    return numbers


@pytest.fixture
def mood(engine, tmp_path):
    engine.labels = {b"head": ("sad", "glad", "flat"), b"one": ("good",)}
    write_adapter(tmp_path / "adapters" / "mood", b"head")
    write_adapter(tmp_path / "adapters" / "reward", b"one")


def post(client, path, inputs="the fox", **parameters):
    return client.post(path, json={"inputs": inputs, "parameters": parameters})


@pytest.mark.parametrize(
    ("options", "pooling", "expected"),
    [
        ({}, "last", [3 / 13, 4 / 13, 12 / 13]),
        ({"pooling": "mean", "normalize": False}, "mean", [3, 4, 12]),
        ({"dimensions": 2}, "last", [0.6, 0.8]),
    ],
)
def test_both_dialects_pool_cut_and_scale(client, engine, vector, options, pooling, expected):
    assert post(client, "/embed", **options).json() == {"embeddings": pytest.approx(expected)}
    body = {"input": "the fox", **options}
    (item,) = client.post("/v1/embeddings", json=body).json()["data"]
    assert item == {"object": "embedding", "index": 0, "embedding": pytest.approx(expected)}
    (packed,) = client.post("/v1/embeddings", json=body | {"encoding_format": "base64"}).json()["data"]
    assert np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist() == item["embedding"]
    assert {asked for _, asked in engine.pooled} == {pooling}


def test_a_zero_vector_stays_zero(client, vector):
    vector[:] = [0.0, 0.0]
    assert post(client, "/embed").json() == {"embeddings": [0, 0]}


def test_the_servers_dimensions_are_a_default(client_with, vector):
    client = client_with(embedding_dim=2)
    assert [len(post(client, "/embed", dimensions=n).json()["embeddings"]) for n in (None, 3)] == [2, 3]
    assert "`dimensions` may be at most 3" in post(client, "/embed", dimensions=4).json()["error"]


def test_a_batch_of_texts_and_token_ids_keeps_its_order(client, engine, tokenizer):
    texts = ["the fox", "hello world again", "a", "b"]  # more than a completions request may have
    response = client.post("/v1/embeddings", json={"input": [*texts[:3], tokenizer.encode(texts[3])]})
    reply = response.json()
    assert [item["embedding"] for item in reply["data"]] == [
        post(client, "/embed", text).json()["embeddings"] for text in texts
    ]
    assert (reply["embeddings"], reply["model"]) == (reply["data"], "org/base")
    assert reply["usage"] == {"prompt_tokens": 7, "total_tokens": 7}
    assert response.headers["x-prompt-tokens"] == "7"


def test_every_way_to_name_the_adapter_takes_effect(client, engine, pirate):
    for path, body in [
        ("/embed", {"inputs": "a", "parameters": {"adapter_id": "pirate"}, "stream": False}),
        ("/v1/embeddings", {"input": "a", "model": "pirate", "user": "someone"}),
        ("/v1/embeddings", {"input": "a", "model": "org/base", "parameters": {"adapter_id": "pirate"}}),
        (
            "/v1/embeddings",
            {"input": "a", "parameters": {"merged_adapters": {"ids": ["pirate"], "weights": [1]}}},
        ),
    ]:
        assert client.post(path, json=body).headers["x-adapter-id"] == "pirate"
        assert engine.pooled[-1][0].adapter is not None
    assert client.get("/adapters").json()["adapters"][0]["requests"] == 4


def test_labels_come_best_first_with_the_scores_asked_for(client, engine, vector, mood):
    def scores(**parameters):
        reply = post(client, "/classify", **{"adapter_id": "mood"} | parameters).json()
        return [one["label"] for one in reply], [one["score"] for one in reply]

    vector[:] = np.log([1, 4, 3])
    assert scores() == (["glad", "flat", "sad"], pytest.approx([4 / 8, 3 / 8, 1 / 8]))
    assert scores(function_to_apply="sigmoid", top_k=2) == (["glad", "flat"], pytest.approx([4 / 5, 3 / 4]))
    assert scores(function_to_apply="none", top_k=1) == (["glad"], pytest.approx([np.log(4)]))
    vector[:] = [-1000.0, 1000.0, 0.0]
    assert scores()[1] == [1, 0, 0]
    vector[:] = np.log([3])
    assert scores(adapter_id="reward") == (["good"], pytest.approx([3 / 4]))
    assert {pooling for _, pooling in engine.pooled} == {"classify"}


def test_a_batch_is_classified_like_its_texts(client, mood):
    texts = ["the fox", "hello"]
    alone = [post(client, "/classify", text, adapter_id="mood").json() for text in texts]
    assert post(client, "/classify_batch", texts, adapter_id="mood").json() == alone
    assert alone[0] != alone[1]


def test_a_classifier_can_be_loaded_by_name(client, engine, mood):
    assert (
        client.post("/v1/load_lora_adapter", json={"lora_name": "m", "lora_path": "mood"}).status_code == 200
    )
    assert (engine.jobs, len(engine.pooled)) == ([], 1)
    assert client.get("/adapters").json()["adapters"][0]["labels"] == ["sad", "glad", "flat"]


def test_refusals_name_the_remedy(client, engine, mood, pirate):
    mood_parameters = {"parameters": {"adapter_id": "mood"}}
    for path, body, remedy in [
        ("/generate", {"inputs": "a", **mood_parameters}, "post to /classify"),
        ("/v1/completions", {"prompt": "a", "model": "mood"}, "post to /classify"),
        ("/classify", {"inputs": "a"}, "SEQ_CLS"),
        ("/classify_batch", {"inputs": ["a"], "parameters": {"adapter_id": "pirate"}}, "SEQ_CLS"),
        ("/classify_batch", {"inputs": [], **mood_parameters}, "`inputs`"),
        ("/classify", {"inputs": "a", "model": "mood"}, "adapter_id"),
        ("/embed", {"inputs": "a", "pooling": "mean"}, "move it into `parameters`"),
        ("/embed", {"inputs": "a", "parameters": {"normalise": False}}, "`normalize`"),
        ("/embed", {"inputs": "a", "stream": True}, "`stream`"),
        ("/embed", {"inputs": "a " * 60}, "at most 50 tokens"),
        ("/v1/embeddings", {"input": [5, 1000]}, "0 to 999"),
        ("/v1/embeddings", {"input": list("abcde")}, "at most 4 prompts"),
        ("/v1/embeddings", {"input": "a", "adapter_id": "pirate"}, "`model`"),
        ("/v1/embeddings", {"input": "a", "model": "pirate", **mood_parameters}, "keep one"),
        ("/v1/embeddings", {"input": "a", "parameters": {"pooling": "mean"}}, "beside `input`"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 3, "truncate": 2}, "keep one"),
    ]:
        response = client.post(path, json=body)
        assert response.status_code == 422 and remedy in response.text, (body, response.text)
    assert engine.pooled == engine.jobs == []


def test_failures_have_loraxs_kinds_and_free_their_places(client, engine, mood):
    for path, error, status, kind in [
        ("/embed", GenerationError("NaN"), 500, "embedding_failure"),
        ("/classify", GenerationError("NaN"), 500, "classification_failure"),
        ("/classify", AdapterError("NaN"), 424, "generation"),
    ]:
        engine.script = [error]
        response = post(client, path, adapter_id="mood")
        assert (response.status_code, response.json()["error_type"]) == (status, kind)
    engine.script = [70]
    assert client.post("/v1/embeddings", json={"input": list("abcd")}).status_code == 200
