"""Every variant that PEFT saves, in one batch, against PEFT."""

import pytest
import torch
from safetensors.torch import load_file
from torch.profiler import profile

from tests.support.adapter_variants import ON_A_BIASED_BASE, ON_A_TIED_BASE, ON_ANY_BASE, prompt_for
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Request, Shard
from tests.support.threaded_shards import Exchange, start
from tests.support.tiny_models import Judge, edit_tensors, prompt, write_adapter, write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

BASES = {
    "llama": ("llama", {}, ON_ANY_BASE | {"lora_bias": {"lora_bias": True}}),
    "gemma, tied": ("gemma3_text", {}, ON_ANY_BASE | ON_A_TIED_BASE),
    "phi, biased": ("phi", {}, ON_ANY_BASE | ON_A_BIASED_BASE),
    "phi3, fused": (
        "phi3",
        {},
        {
            "dora": {"use_dora": True},
            "saved": {"target_modules": ["down_proj"], "modules_to_save": ["qkv_proj"]},
        },
    ),
    "gpt2, transposed": (
        "gpt2",
        {},
        {
            "dora": {"use_dora": True, "bias": "all"},
            "saved": {"target_modules": ["c_fc"], "modules_to_save": ["c_attn", "ln_1", "wte"]},
        },
    ),
}
# The interpreter is slow, so the gpu kernels get one adapter for each thing that they can do.
FOR_THE_INTERPRETER = {
    "gemma, tied": ["dora on the tables", "saved norms", "grown and saved"],
    "phi, biased": ["dora with all biases", "trained tokens", "shrunk"],
}


class Table:
    def __init__(self, folder, family, config, variants):
        self.base, self.variants = write_model(folder / "base", family, **config), variants
        self.requests = {"base": Request(prompt_for({}))}
        for seed, (name, options) in enumerate(variants.items()):
            self.requests[name] = Request(
                prompt_for(options), write_adapter(folder / name, self.base, seed=seed, **options)
            )

    def check(self, generate, names=None):
        requests = {name: self.requests[name] for name in ["base", *(names or self.variants)]}
        plain, errors = Judge(self.base), {}
        for (name, request), answer in zip(requests.items(), generate(list(requests.values())), strict=True):
            vocab_size = self.variants.get(name, {}).get("vocab_size")
            errors[name] = answer.distance(Judge(self.base, request.adapter, vocab_size=vocab_size))
            # With another vocabulary, the base's answer wouldn't even have the right shape.
            assert name == "base" or vocab_size or answer.distance(plain) > CLEARLY_WRONG, name
        assert {name: error for name, error in errors.items() if not error < FLOAT32_TOLERANCE} == {}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    made = {}

    def table(name):
        if name not in made:
            made[name] = Table(tmp_path_factory.mktemp("variants"), *BASES[name])
        return made[name]

    return table


@pytest.mark.parametrize("base", BASES)
def test_all_variants_share_a_batch(tables, kernels, base):
    interpreted = kernels == "gpu" and not torch.cuda.is_available()
    if interpreted and base not in FOR_THE_INTERPRETER:
        pytest.skip("the other bases reach every kernel")
    shard = Shard(tables(base).base, kernels, graph_sizes=[4, 32], batch_size=32)
    tables(base).check(
        lambda requests: shard.generate(requests, 2), FOR_THE_INTERPRETER[base] if interpreted else None
    )


def test_a_few_trained_tokens_need_no_float32_copy_of_a_large_table(tmp_path):
    vocab, ids = 9000, [8999, 3, 4096]
    base = write_model(tmp_path / "base", "gemma3_text", vocab_size=vocab)
    weights = base / "model.safetensors"
    edit_tensors(weights, {name: each.bfloat16() for name, each in load_file(weights).items()})
    adapter = write_adapter(
        tmp_path / "adapter", base, target_modules=["q_proj"], trainable_token_indices=ids
    )
    shard = Shard(base, adapter_memory=1 << 24)
    with profile(profile_memory=True) as seen:
        shard.loader.check(adapter)
    assert vocab < max(each.self_cpu_memory_usage for each in seen.events()) < 4 * vocab * 32
    (answer,) = shard.generate([Request(ids, adapter)], 1)
    assert answer.distance(Judge(base, adapter)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("base", BASES)
def test_all_variants_on_two_shards(tables, base, tmp_path, monkeypatch):
    exchange = Exchange(2, monkeypatch)
    shards = start(tables(base).base, "cpu", 2, tmp_path)
    tables(base).check(lambda requests: exchange.each(lambda rank: shards[rank].generate(requests, 2))[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_bits_alone_and_beside_other_variants_and_vocabularies(tables, dtype):
    table, sampling = tables("phi, biased"), {"temperature": 1, "top_p": 0.9, "top_k": 95, "seed": 3}
    shard = Shard(table.base, dtype=dtype)
    requests = [Request(each.prompt, each.adapter, sampling) for each in table.requests.values()]
    for request, answer in zip(requests, shard.generate(requests, 6, chunk=3), strict=True):
        (alone,) = shard.generate([request], 6)
        assert answer.tokens == alone.tokens and answer.logprobs.equal(alone.logprobs)


def test_copies_of_the_base_take_no_room_and_a_few_rows_take_little(tables):
    table = tables("llama")
    check = Shard(table.base, "reference").loader.check
    head, tokens = (check(table.requests[name].adapter) for name in ("lora on the head", "trained tokens"))
    rows = 128  # the vocabulary with its spare room
    assert (head.size_bytes, head.rank, head.changes) == (4 * 20 * (rows + 32), 20, ["LoRA: head"])
    assert tokens.size_bytes == 4 * (3 * (rows + 32) + 2 * 4 * (32 + 16 + 48 + 32))
    assert tokens.changes == ["replaced: embedding", "LoRA: down, v"]


def test_alora_acts_from_its_last_invocation_and_shares_the_bases_cache_before_it(llama, tmp_path, kernels):
    invocation, text = [7, 8], [token + 10 for token in prompt(40, vocab_size=80)]
    adapter = write_adapter(tmp_path, llama, alora_invocation_tokens=invocation)
    shard, judge, plain = Shard(llama, kernels), Judge(llama, adapter), Judge(llama)
    twice = [*text[:3], *invocation, *text[5:21], *invocation, *text[23:34]]
    shard.route([Request(twice)], 1)
    invoked, silent = shard.route([Request(twice, adapter), Request([7, *text[:3], 8], adapter)], 2)
    assert invoked.distance(judge) < FLOAT32_TOLERANCE < CLEARLY_WRONG < invoked.distance(plain)
    assert silent.distance(plain) < FLOAT32_TOLERANCE
    again, base = shard.route([Request(twice, adapter), Request(twice)], 1)
    assert again.distance(judge) < FLOAT32_TOLERANCE and base.distance(plain) < FLOAT32_TOLERANCE
    assert [each.cached_tokens for each in (invoked, again, base)] == [[16], [32], [32]]
