"""A server with --model-impl transformers."""

from ..support.server import Completion, completion, serve


def test_transformers_serves_the_routes_and_outlives_its_shard(toy, toy_adapters):
    body = completion("Once", "a", max_tokens=120)
    flags = "--model-impl", "transformers", "--adapter-root", toy_adapters, "--dtype", "float32"
    with serve("--model-id", toy, *flags) as server:
        (shard,) = server.children()
        info = server.get("/info").json()
        assert info["model_impl"] == "transformers" and "prefix cache" in info["model_impl_lacks"]
        assert info["kv_cache_dtype"] == info["adapter_dtype"] == info["model_dtype"]
        assert "prefix cache, speculation, several shards" in server.log
        expected = server.complete(body)
        assert expected.logprobs[:16] != server.complete(completion("Once")).logprobs
        assert server.complete(completion("Once upon a time " * 9, n=2)).cached_tokens == 0
        assert server.complete(completion("Once", "a", guided_regex="ab?c", ignore_eos=False)).text in (
            "ac",
            "abc",
        )
        with server.stream(body) as events:
            shard.kill()
            parts = [event["choices"][0] for event in events]
        assert Completion.of(parts).ids == expected.ids
        assert "Restarting the shard" in server.log
