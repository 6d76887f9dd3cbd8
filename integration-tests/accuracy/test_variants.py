"""Every variant of adapter at once, through HTTP, on two shards."""

import shutil

import pytest
import torch

from tests.support.adapter_variants import ON_A_TIED_BASE, ON_ANY_BASE, prompt_for
from tests.support.tiny_models import Judge, write_adapter, write_model

from ..support.server import at_once, completion, serve

TOLERANCE = 2e-3
VOCAB = 512  # that of the toy's tokenizer


def for_this_vocabulary(options):
    """The variants are written for 96 tokens."""
    if "vocab_size" not in options:
        return options
    options = options | {"vocab_size": options["vocab_size"] - 96 + VOCAB}
    return (
        options | {"trainable_token_indices": [VOCAB, VOCAB + 1]}
        if "trainable_token_indices" in options
        else options
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_all_variants_match_peft_in_one_batch(toy, tmp_path):
    base = write_model(
        tmp_path / "base", "llama", vocab_size=VOCAB, tie_word_embeddings=True, max_position_embeddings=2**20
    )
    shutil.copy(toy / "tokenizer.json", base)
    variants = (
        ON_ANY_BASE
        | ON_A_TIED_BASE
        | {"biased": {"lora_bias": True}, "alora": {"alora_invocation_tokens": [17]}}
    )
    variants = {
        name.replace(",", "").replace(" ", "-"): for_this_vocabulary(each) for name, each in variants.items()
    }
    for seed, (name, options) in enumerate(variants.items()):
        write_adapter(tmp_path / name, base, seed=seed, **options)
    bodies = [completion(prompt_for(options), name, max_tokens=4) for name, options in variants.items()]
    flags = "--model-id", base, "--adapter-root", tmp_path, "--device", "cpu", "--dtype", "float32"
    with serve(*flags, "--num-shard", 2) as server, server.crowd([None, *variants]):
        answers = at_once(server.complete, bodies)

    def error(body, answer, judge):
        rows = judge.logprobs(body["prompt"] + answer.ids[:-1])[-len(answer.ids) :]
        return (rows[range(len(rows)), answer.ids] - torch.tensor(answer.logprobs)).abs().max()

    for (name, options), body, answer in zip(variants.items(), bodies, answers, strict=True):
        vocab_size = options.get("vocab_size")
        assert error(body, answer, Judge(base, tmp_path / name, vocab_size=vocab_size)) <= TOLERANCE, name
        assert error(body, answer, Judge(base, vocab_size=vocab_size)) > 10 * TOLERANCE, name
