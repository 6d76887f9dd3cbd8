"""An adapter with tokens and a template of its own, from `inspect --verify` to its unloading."""

import json
import subprocess
import sys

import pytest

from tests.support.shard_rig import FLOAT32_TOLERANCE
from tests.support.tiny_models import Judge, write_adapter, write_model
from tests.support.tiny_tokenizers import write_tokenizer

from ..support.server import completion, serve, wait_until


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("grown")
    tokenizer = write_tokenizer(root / "base")
    size = tokenizer.get_vocab_size()
    base = write_model(root / "base", "llama", vocab_size=size)
    write_adapter(root / "plain", base, seed=1)
    grown = write_adapter(
        root / "grown", base, vocab_size=size + 1, modules_to_save=["embed_tokens", "lm_head"]
    )
    tokenizer.add_special_tokens(["<ask>"])
    tokenizer.save(str(grown / "tokenizer.json"))
    (grown / "chat_template.jinja").write_text("<ask>{{ messages[0].content }}")
    return root


def test_it_is_served_on_its_base_beside_a_named_adapter(root):
    def tiers():
        return {
            card["id"]: (card["tier"], card["running"]) for card in server.get("/adapters").json()["adapters"]
        }

    flags = ["--dtype", "float32", "--lora-modules", f"mine={root / 'plain'}", f"twin={root / 'plain'}"]
    with serve("--model-id", root / "grown", *flags) as server:
        assert set(tiers().values()) == {("device", 0)}
        chat = {
            "messages": [{"role": "user", "content": "hello"}],
            "logprobs": True,
            "return_token_ids": True,
        }
        (choice,) = server.post("/v1/chat/completions", chat | {"max_tokens": 1}).json()["choices"]
        prompt, (token,) = choice["prompt_token_ids"], choice["token_ids"]
        assert prompt[0] == json.loads((root / "base/config.json").read_text())["vocab_size"]
        expected = Judge(root / "base", root / "grown", vocab_size=prompt[0] + 1).logprobs(prompt)[-1, token]
        assert abs(choice["logprobs"]["content"][0]["logprob"] - expected) < FLOAT32_TOLERANCE
        assert server.post("/v1/completions", completion(prompt, "__base_model__")).status_code == 422

        halves = {"ids": ["mine", "twin"], "weights": [0.25, 0.75], "merge_strategy": "cat"}
        whole = server.complete(completion("hello", "mine"))
        blended = server.complete(completion("hello", merged_adapters=halves))
        assert blended.logprobs == pytest.approx(whole.logprobs, abs=FLOAT32_TOLERANCE)

        assert server.post("/v1/unload_lora_adapter", {"lora_name": "mine"}).status_code == 200
        wait_until(lambda: tiers()["twin"] == ("disk", 0))
        assert server.complete(completion("hello", "twin")) == whole


def test_inspect_describes_and_verifies_it(root):
    command = [
        sys.executable,
        "-m",
        "lorikeet",
        "inspect",
        root / "base",
        "--adapter",
        root / "grown",
        "--verify",
        *(
            "--quantize",
            "int8",
            "--adapter-dtype",
            "int8",
            "--kv-cache-dtype",
            "int8",
        ),  # which must not count
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "its own added tokens (1), chat template" in done.stdout
    assert done.stdout.endswith("It matches PEFT.\n")
