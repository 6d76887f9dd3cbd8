"""Quantised weights through `lorikeet serve`, on one shard and on two."""

import shutil

import pytest
import torch

from tests.support.quantized_models import WIDE, QuantizedJudge
from tests.support.tiny_models import edit_tensors, prompt, write_adapter, write_model

from ..support.server import at_once, completion, launch, serve
from .libraries import gptq

ROUNDING_TOLERANCE = 0.1  # in a logprob: bfloat16, and inputs rounded to 8 bits, which the judge leaves exact
NAMES = [None, "lora", "dora"]
# Shorter than a block, so that the prefix cache can't hand over an earlier run's numbers.
BODIES = [completion(prompt(9 + seed, seed), name, max_tokens=4) for seed, name in enumerate(NAMES)]


@pytest.fixture(scope="module")
def root(toy, tmp_path_factory):
    """`base` has the weights that AutoGPTQ reads from `gptq`."""
    root = tmp_path_factory.mktemp("serving")
    base = write_model(root / "base", "llama", **WIDE, vocab_size=512, max_position_embeddings=2**20)
    weights = gptq(base, root / "gptq", desc_act=True)
    edit_tensors(base / "model.safetensors", {name: each.contiguous() for name, each in weights.items()})
    for model in ("base", "gptq"):
        shutil.copy(toy / "tokenizer.json", root / model)
    write_adapter(root / "lora", base)
    write_adapter(root / "dora", base, use_dora=True)
    return root


@pytest.mark.parametrize(
    ("model", "flags", "bits", "held"),
    [
        ("base", "--quantize int8 --num-shard 2", 8, "int8"),
        ("base", "--quantize int4 --num-shard 2", 4, "int4"),
        ("base", "--quantize bitsandbytes-nf4", 4, "int4"),
        ("gptq", "--quantize gptq --num-shard 2", None, "int4 from gptq"),
    ],
)
def test_answers_match_peft_and_do_not_depend_on_the_batch(root, model, flags, bits, held):
    with serve("--model-id", root / model, "--adapter-root", root, "--device=cpu", *flags.split()) as server:
        assert server.get("/info").json()["quantize"] == held
        assert f"with weights in {held};" in server.log
        assert ("int4 is used instead" in server.log) == ("bitsandbytes" in flags)
        alone = [server.complete(body) for body in BODIES]
        with server.crowd(NAMES):
            assert at_once(server.complete, BODIES) == alone

    def errors(body, answer, adapter):
        judge = QuantizedJudge(root / "base", adapter and root / adapter, bits, shards=1 + ("shard" in flags))
        rows = judge.logprobs(body["prompt"] + answer.ids[:-1])[-len(answer.ids) :]
        return (rows[range(len(rows)), answer.ids] - torch.tensor(answer.logprobs)).abs()

    for body, answer in zip(BODIES, alone, strict=True):
        assert errors(body, answer, body["model"]).max() < ROUNDING_TOLERANCE
        assert body["model"] is None or errors(body, answer, None).max() > 5 * ROUNDING_TOLERANCE


def test_the_name_of_another_format_is_refused(root):
    with launch("--model-id", root / "gptq", "--quantize", "awq") as server:
        assert server.wait_for_exit() == 1
        assert server.log.splitlines()[-1].endswith("this one is in gptq; leave the flag out.")
