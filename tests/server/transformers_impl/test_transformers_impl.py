"""The shard of --model-impl transformers, under the real scheduler, against transformers with PEFT."""

import gc
import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from peft.tuners.lora import LoraModel
from safetensors.torch import load_file

from lorikeet_proto import shard_pb2 as messages
from lorikeet_router.engine.interface import AdapterRef, Job, SamplingParams
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from tests.support.local_engine import together
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, settings
from tests.support.tiny_models import (
    Judge,
    edit_json,
    edit_tensors,
    load,
    prompt,
    write_adapter,
    write_model,
)

with mock.patch.dict(os.environ):  # the package turns the hub off for its whole process
    from lorikeet_server.transformers_impl.startup import inspect, start_service

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NEMOTRON = {
    "hybrid_override_pattern": "ME*M",
    "num_hidden_layers": 4,
    "head_dim": 8,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 8,
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 24,
}
NEMOTRON_TARGETS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "up_proj", "down_proj"],
    "target_parameters": ["experts.up_proj", "experts.down_proj"],
}


class Context:
    def abort(self, code, reason):
        raise RefusalError(reason)

    def is_active(self):
        return True


class Shard:
    """What `together` needs of a shard."""

    def __init__(self, folder, **overrides):
        self.service = start_service(settings(folder, **overrides), give_up=pytest.fail)
        torch.set_num_threads(1)
        self.model = SimpleNamespace(info=self.service.Info(None, None))
        self._runner = self.service._new_runner(self.service._adapters)

    def step(self, request):
        return self._runner.enqueue(request)()

    def check(self, folder, **fields):
        return self.service.CheckAdapter(
            messages.CheckAdapterRequest(folder=str(folder), **fields), Context()
        )

    def load(self, folder, number):
        request = messages.LoadAdapterRequest(adapter=number, folder=str(folder), max_bytes=1 << 20)
        self.service.LoadAdapter(request, Context())

    def job(self, tokens, adapter, new_tokens=6, **fields):
        ref = adapter and AdapterRef(adapter, "", self.check(adapter).size_bytes)
        return Job(tuple(tokens), new_tokens, adapter=ref, **fields)


def distance(judge, job, answer):
    scored, sampled = answer
    tokens = [*job.prompt, *(one.id for one in sampled)]
    expected = judge.logprobs(tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
    found = torch.tensor([one.logprob for one in (*scored, *sampled)])
    assert len(found) == job.max_new_tokens + job.prompt_logprobs * (len(job.prompt) - 1)
    return float((found - expected[-len(found) :]).abs().max())


def assert_served_as_by_peft(base, adapters):
    """The cache is too small for all requests, so some are preempted."""
    shard, sampling = Shard(base, cache_tokens=112), SamplingParams(temperature=1, seed=3)
    folders = [None, *adapters]
    jobs = [
        shard.job(prompt(9 + at, at), folder, 40, prompt_logprobs=at == 1, sampling=sampling)
        for at, folder in enumerate(folders * (4 // len(folders)))
    ]
    answers, steps = together(shard, *jobs)
    assert sum(len(step.starts) for step in steps) > len(jobs)
    judges = {folder: Judge(base, folder) for folder in folders}
    for job, answer in zip(jobs, answers, strict=True):
        assert distance(judges[job.adapter and job.adapter.folder], job, answer) < FLOAT32_TOLERANCE
        assert not job.adapter or distance(judges[None], job, answer) > CLEARLY_WRONG


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("opt"), "opt", ffn_dim=48, word_embed_proj_dim=32)


@pytest.fixture(scope="module")
def shard(opt):
    return Shard(opt)


def test_adapters_of_several_kinds_share_a_model(opt, tmp_path):
    kinds = [
        {"use_rslora": True, "rank_pattern": {"fc1": 2}, "target_modules": r".*\.(q_proj|fc1|embed_tokens)"},
        {"use_dora": True, "target_modules": ["v_proj"], "layers_to_transform": 0},
        {"modules_to_save": ["final_layer_norm"], "trainable_token_indices": {"embed_tokens": [3, 5, 70]}},
    ]
    adapters = [write_adapter(tmp_path / str(at), opt, seed=at, **kind) for at, kind in enumerate(kinds)]
    assert_served_as_by_peft(opt, adapters)


@pytest.mark.parametrize("is_published", [False, True])
def test_nemotron(request, tmp_path, is_published):
    published = {}
    if is_published:
        path = request.getfixturevalue("corpus") / "newer/configs/nemotron-3-nano-30b-a3b/config.json"
        published = json.loads(path.read_text())
    shrunk = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    fields = {name: value for name, value in published.items() if name not in ("model_type", "auto_map")}
    base = write_model(tmp_path / "base", "nemotron_h", **fields | shrunk | NEMOTRON)
    if published:  # with its `auto_map`, whose files aren't there
        (base / "config.json").write_text(json.dumps(published | shrunk | NEMOTRON))
    with pytest.raises(RefusalError, match=r'"nemotron_h".*--model-impl transformers'):
        read_spec(base)
    assert_served_as_by_peft(base, [write_adapter(tmp_path / "adapter", base, **NEMOTRON_TARGETS)])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bamba", {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]}),
        ("gpt_neox", {}),  # its config says that it is no decoder
        ("openai-gpt", {}),  # it has no cache
        ("rwkv", {"rescale_every": 1}),  # it rescales its weights in place
    ],
)
def test_models_with_habits_of_their_own(tmp_path, family, config):
    base = write_model(tmp_path / "base", family, **config)
    targets = ["in_proj"] if family == "bamba" else "all-linear"
    served, adapter = Shard(base), write_adapter(tmp_path / "adapter", base, target_modules=targets)
    job = served.job(prompt(11), adapter)
    assert bool(served._runner._base.logits([1], 1, {}).cache) == (family != "openai-gpt")
    assert distance(Judge(base, adapter), job, together(served, job)[0][0]) < FLOAT32_TOLERANCE


def test_an_adapter_on_parameters_runs_while_another_loads(opt, tmp_path, monkeypatch):
    """Its forward pass registers parameters, which PEFT would move to the meta device during a load."""
    adapter = write_adapter(tmp_path, opt, target_modules=[], target_parameters=["fc1.weight"])
    shard, tokens, passes = Shard(opt), prompt(5), []
    shard.load(adapter, 1)
    model, add_layer = shard.service._adapters[1].packed, LoraModel._create_and_replace
    with ThreadPoolExecutor(1) as steps:

        def add_during_a_step(*args, **options):
            passes.append(steps.submit(model.logits, tokens, 5, {}))
            wait(passes, timeout=0.2)
            add_layer(*args, **options)

        monkeypatch.setattr(LoraModel, "_create_and_replace", add_during_a_step)
        shard.load(adapter, 2)
    monkeypatch.undo()
    assert torch.allclose(passes[0].result().logits, Judge(opt, adapter).logits(tokens), atol=1e-4)


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(RefusalError, match="has an encoder"):
        Shard(write_model(tmp_path, "bert"))


def test_pooling(shard, opt, tmp_path):
    adapter, tokens = write_adapter(tmp_path, opt), prompt(9)
    job = shard.job(tokens, adapter, 1)
    (mean, last), _ = together(shard, (job, "mean"), (job, "last"))
    states = load(opt, adapter).base_model.model.model(torch.tensor([tokens])).last_hidden_state[0]
    assert torch.allclose(torch.tensor([mean, last]), torch.stack([states.mean(0), states[-1]]), atol=1e-5)


def test_an_adapter_shares_the_base_and_unloading_frees_it(shard, opt, tmp_path):
    adapter = write_adapter(tmp_path, opt)
    assert shard.check(adapter).size_bytes == sum(one.nbytes for one in load_file(adapter / WEIGHTS).values())
    request = messages.InspectRequest(adapter_folder=os.fsencode(adapter))
    assert inspect(settings(opt), request).adapter == shard.check(adapter)
    shard.load(adapter, 7)
    shard.load(adapter, 8)
    first, second = (dict(shard.service._adapters[at].packed.module.named_parameters()) for at in (7, 8))
    assert all(
        (one.data_ptr() != second[name].data_ptr()) == (".lora_" in name) for name, one in first.items()
    )
    held = [weakref.ref(one) for one in first.values()]
    del first
    gc.disable()  # the shard rarely collects
    try:
        shard.service.UnloadAdapter(messages.UnloadAdapterRequest(adapter=7), None)
        assert not any(one() is not None for one in held)
    finally:
        gc.enable()


_Q = "base_model.model.model.decoder.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"target_modules": ["k_proj"]}, {}, "PEFT would skip its tensors"),
        ({}, {f"{_Q}x.lora_A.weight": torch.ones(4, 32)}, "PEFT would skip its tensors"),
        ({}, {f"{_Q}.lora_A.weight": None}, "it lacks the tensors"),
        ({}, {f"{_Q}.lora_A.weight": torch.full((4, 32), torch.nan)}, "NaN"),
        ({"bias": "all"}, {f"{_Q}.base_layer.bias": torch.ones(32)}, "all requests share"),
        ({"r": 100_000}, {}, "has the shape"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base weights"),
        ({"target_modules": ["absent"]}, {}, "PEFT can't apply it.*absent"),
        ({"alora_invocation_tokens": [3]}, {}, "aLoRA"),
        ({"target_parameters": ["fc1.weight"], "peft_version": "0.18.0"}, {}, "before 0.19.1"),
        ({"target_parameters": ["fc1.weight"], "lora_B_layout": "grouped_by_expert"}, {}, "from Unsloth"),
        ({"rank_pattern": {f"key{at}": 4 for at in range(999)}}, {}, "more keys than"),
        ({"task_type": "SEQ_CLS"}, {}, "classifier"),
    ],
)
def test_refusals_leave_the_base_as_it_was(shard, opt, tmp_path, config, tensors, cause):
    adapter = write_adapter(tmp_path, opt)
    edit_json(adapter / CONFIG, **config)
    edit_tensors(adapter / WEIGHTS, tensors)
    for attempt in (shard.check, lambda folder: shard.load(folder, 0)):
        with pytest.raises(RefusalError, match=cause):
            attempt(adapter)
    job = shard.job(prompt(5), None, 1)
    assert distance(Judge(opt), job, together(shard, job)[0][0]) < FLOAT32_TOLERANCE


def test_a_blend_is_refused_and_an_untrained_adapter_reported(shard, opt, tmp_path):
    adapter = write_adapter(tmp_path, opt)
    assert not shard.check(adapter).warnings
    with pytest.raises(RefusalError, match="blend"):
        shard.check("", blend=messages.Blend(folders=[str(adapter)] * 2))
    edit_json(adapter / CONFIG, lora_alpha=0)
    assert "base model's answers" in shard.check(adapter).warnings[0]


class _Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_from_a_checkpoint_is_run(tmp_path):
    base, marker = write_model(tmp_path / "base", "falcon"), tmp_path / "ran"
    (base / "own.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(base / "config.json", auto_map=classes, attn_implementation="someone/kernel")
    adapter = write_adapter(tmp_path / "adapter", write_model(tmp_path / "plain", "falcon"))
    edit_json(adapter / CONFIG, megatron_config={"a": 1}, megatron_core="absent.module")
    served = Shard(base)
    job = served.job(prompt(5), adapter)
    edit_json(adapter / CONFIG, megatron_config=None)
    assert distance(Judge(tmp_path / "plain", adapter), job, together(served, job)[0][0]) < FLOAT32_TOLERANCE

    edit_tensors(base / "model.safetensors", {"transformer.ln_f.weight": None})
    with pytest.raises(RefusalError, match=r"lacks the tensors.*ln_f"):
        Shard(base)
    (base / "model.safetensors").unlink()
    torch.save({"weight": _Marker(marker)}, base / "pytorch_model.bin")
    with pytest.raises(RefusalError, match="can't load the model"):
        Shard(base)
    edit_json(base / "config.json", model_type="own")
    with pytest.raises(RefusalError, match='no causal language model of the type "own"'):
        Shard(base)
    assert not marker.exists()
