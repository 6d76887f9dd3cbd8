"""`LLM` over an engine whose answers say which adapter gave them. integration-tests/ has the numbers."""

import asyncio
import math
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from lorikeet import LLM, LoRARequest, SamplingParams
from lorikeet.llm import PoolingParams, StructuredOutputsParams, TokensPrompt
from lorikeet_router.errors import GenerationError
from tests.support.fake_engine import STALL, write_adapter
from tests.support.live_app import wait_until
from tests.support.offline import use_parrot

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return use_parrot(monkeypatch, tmp_path)


@pytest.fixture
def llm(engine):
    with LLM("model", adapter_root="adapters", max_num_seqs=2) as llm:
        yield llm


def texts(results):
    return [result.outputs[0].text for result in results]


def test_a_vllm_script_runs(engine, capsys):
    llm = LLM(
        model="model", tokenizer="model", enable_lora=True, max_lora_rank=64, max_loras=2, dtype="auto",
        max_model_len=200, trust_remote_code=True, tensor_parallel_size=1, gpu_memory_utilization=0.9,
        enforce_eager=True, quantization=None, runner="generate", swap_space=4, disable_log_stats=True,
    )  # fmt: skip
    lora = LoRARequest("sql", 1, "adapters/a")
    (result,) = llm.generate("hi", SamplingParams(temperature=0, n=2), lora_request=lora)
    assert (result.prompt, result.prompt_token_ids) == ("hi", engine.tokens_of("hi"))
    assert (result.lora_request, result.finished, result.prompt_logprobs) == (lora, True, None)
    for index, output in enumerate(result.outputs):
        assert (output.index, output.text, output.finish_reason) == (index, "I am a", "stop")
        assert (output.token_ids[:-1], output.logprobs) == (engine.tokens_of("I am a"), None)
    assert [job.max_new_tokens for job in engine.jobs] == [16, 16]
    assert "1/1" in capsys.readouterr().err
    llm.generate("hi", use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_every_form_of_a_prompt_is_taken(llm, engine):
    ids = engine.tokens_of("hi there")
    forms = ["hi there", {"prompt": "hi there"}, ids, np.array(ids), TokensPrompt(prompt_token_ids=ids)]
    results = llm.generate(iter(forms)) + [llm.generate(form)[0] for form in forms]
    assert [result.prompt_token_ids for result in results] == [ids] * 10
    assert [result.prompt for result in results[:5]] == ["hi there"] * 2 + [None] * 3
    assert len({result.request_id for result in results}) == 10
    assert llm.generate([]) == []


def test_each_prompt_has_its_own_adapter_and_parameters_and_keeps_its_place(llm, engine, tmp_path):
    write_adapter(tmp_path / "elsewhere", b"from afar")
    adapters = ["b", None, "a", "elsewhere", Path("adapters/b"), LoRARequest("x", 1, "./elsewhere")] * 10
    prompts = [f"prompt {at}" for at in range(60)]
    results = llm.generate(prompts, [SamplingParams(seed=at) for at in range(60)], adapter=adapters)
    assert [result.prompt for result in results] == prompts
    assert texts(results) == ["I am b", "hello world", "I am a", "from afar", "I am b", "from afar"] * 10
    seeds = dict(zip(engine.prompts, (job.sampling.seed for job in engine.jobs), strict=True))
    assert seeds == {prompt: at for at, prompt in enumerate(prompts)}


def test_a_folder_that_was_just_saved_again_is_not_stale(llm, tmp_path):
    for speech in ("first", "again"):
        lora = LoRARequest("same", 1, str(write_adapter(tmp_path / "run", speech.encode())))
        assert texts(llm.generate("hi", lora_request=lora)) == [speech]


def test_a_root_wins_over_a_folder_of_the_same_name(llm, tmp_path):
    write_adapter(tmp_path / "a", b"local")
    assert texts(llm.generate(["hi", "hi"], adapter=["a", "./a"])) == ["I am a", "local"]


def test_the_default_adapter_and_names_from_flags_apply(engine):
    with LLM("model", adapter_id="adapters/a", lora_modules="dummy=adapters/b") as llm:
        assert texts(llm.generate(["hi"] * 3, adapter=[None, "dummy", "model"])) == [
            "I am a",
            "I am b",
            "hello world",
        ]


def test_logprobs_and_reasons_have_vllms_shape(llm, engine):
    (result,) = llm.generate("hi there", SamplingParams(logprobs=2, max_tokens=2))
    (output,) = result.outputs
    assert (output.finish_reason, output.stop_reason, output.cumulative_logprob) == ("length", None, -1.0)
    for token, position in zip(output.token_ids, output.logprobs, strict=True):
        assert [(at, one.logprob, one.rank) for at, one in position.items()] == [
            (token, -0.5, 1),
            (token + 1, -1.5, 2),
        ]
    assert "".join(next(iter(one.values())).decoded_token for one in output.logprobs) == output.text


def test_the_routes_fields_take_effect(llm, engine):
    last = engine.tokens_of("hello world")[-1]
    params = [
        SamplingParams(stop="wor", include_stop_str_in_output=True, min_p=0.1, prompt_logprobs=1),
        SamplingParams(stop_token_ids=[last]),
    ]
    by_text, by_id = llm.generate([{"prompt": "hi there", "cache_salt": "pepper"}, "hi"], params)
    assert (by_text.outputs[0].text, by_text.outputs[0].stop_reason) == ("hello wor", "wor")
    assert (by_id.outputs[0].finish_reason, by_id.outputs[0].stop_reason) == ("stop", last)
    assert (engine.jobs[0].sampling.min_p, engine.jobs[0].cache_salt) == (0.1, "pepper")
    first, *scored = by_text.prompt_logprobs
    assert first is None and [list(one) for one in scored] == [[at] for at in by_text.prompt_token_ids[1:]]


def test_an_answer_is_cut_where_the_context_ends(llm, engine):
    llm.generate([[5] * 197] * 6, SamplingParams(max_tokens=200))
    assert {job.max_new_tokens for job in engine.jobs} == {3}


def test_chat_renders_each_conversation(llm):
    params = SamplingParams(logprobs=0, max_tokens=30)
    results = llm.chat(
        [HI, [{"role": "user", "content": "yo"}]], params, False, [LoRARequest("a", 1, "a"), None]
    )
    assert [result.prompt for result in results] == ["[user] hi\n", "[user] yo\n"]
    assert texts(results) == ["I am a", "hello world"]
    assert {len(position) for position in results[0].outputs[0].logprobs} == {1}
    (result,) = llm.chat(HI, tools=[{"type": "function", "function": {"name": "ring"}}])
    assert "ring" in result.prompt and result.outputs[0].text == "hello world"


def test_a_format_is_enforced(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert set(texts(llm.generate(["hi"] * 6, params))) <= {"yes", "no"}


def test_parameters_can_be_read_changed_and_given_as_python_values(llm, engine):
    params = SamplingParams(logit_bias={5: np.float32(1)}, stop=("x",), detokenize=False)
    assert (params.max_tokens, params.temperature, params.presence_penalty, params.seed) == (
        16,
        1.0,
        0.0,
        None,
    )
    other = params.clone()
    other.max_tokens = np.int64(3)
    llm.generate(["hi", "hi"], [params, other])
    assert [(job.max_new_tokens, job.sampling.logit_bias) for job in engine.jobs] == [
        (16, ((5, 1),)),
        (3, ((5, 1),)),
    ]


def test_the_models_seed_repeats_a_run_but_no_request(engine):
    for _ in range(2):
        with LLM("model", seed=7) as llm:
            llm.generate([[5], [6]])
    jobs = sorted(engine.jobs, key=lambda job: job.prompt)  # a call's requests reach the engine in any order
    first, first_again, second, second_again = [job.sampling.seed for job in jobs]
    assert first == first_again != second == second_again


def test_a_call_takes_priorities_and_cuts_prompts(llm, engine):
    cut, last = {"truncate_prompt_tokens": 1}, engine.tokens_of("hello world")[-1:]
    results = llm.generate(["hello world"] * 2, priority=[3, -1], tokenization_kwargs=cut)
    assert [job.priority for job in engine.jobs] == [3, -1]
    results += llm.embed("hello world", tokenization_kwargs=cut)
    assert [one.prompt_token_ids for one in results] == [last] * 3
    assert engine.pooled[0][0].prompt == tuple(last)
    assert len(llm.chat(HI, tokenization_kwargs=cut)[0].prompt_token_ids) == 1
    with pytest.raises(ValueError, match="no 'padding'"):
        llm.generate("hi", tokenization_kwargs={"padding": True})


def test_embeddings_and_labels(llm, engine, tmp_path):
    plain, adapted = llm.embed(["hi", "hi"], adapter=[None, "a"])
    assert plain.prompt_token_ids == engine.tokens_of("hi") and plain.outputs != adapted.outputs
    assert math.hypot(*plain.outputs.embedding) == pytest.approx(1)
    (raw,) = llm.embed(
        plain.prompt_token_ids, pooling_params=PoolingParams(dimensions=3, use_activation=False)
    )
    assert raw.outputs.hidden_size == 3 and math.hypot(*raw.outputs.embedding) != pytest.approx(1)

    engine.labels = {b"two": ("bad", "good"), b"one": ("spam",)}
    folders = [write_adapter(tmp_path / name, name.encode()) for name in ("two", "one")]
    two, one = (each.outputs for each in llm.classify(["hi", "hi"], adapter=folders))
    logits = llm.classify(["hi", "hi"], adapter=folders, pooling_params={"use_activation": False})
    (bad, good), (spam,) = (each.outputs.probs for each in logits)
    assert two.labels == ["bad", "good"]
    assert two.probs == pytest.approx([1 / (1 + math.exp(good - bad)), 1 / (1 + math.exp(bad - good))])
    assert one.probs == pytest.approx([1 / (1 + math.exp(-spam))])


@pytest.mark.parametrize(
    ("call", "kind", "complaint"),
    [
        (lambda llm: SamplingParams(temperature=-1), ValueError, "`temperature` should be greater"),
        (lambda llm: SamplingParams(temprature=1), TypeError, "did you mean temperature"),
        (lambda llm: SamplingParams(model="a"), TypeError, "no field 'model'"),
        (lambda llm: SamplingParams(use_beam_search=True), ValueError, "not supported"),
        (lambda llm: LLM("model", max_modl_len=9), ValueError, "did you mean max_model_len"),
        (lambda llm: llm.generate("hi", {"n": 2}), TypeError, "must be SamplingParams"),
        (lambda llm: llm.generate(["hi", ""]), ValueError, "prompt 1: `prompt` must not be empty"),
        (lambda llm: llm.generate([["hi", "ho"]]), ValueError, "prompt 0: `prompt` must be a string"),
        (lambda llm: llm.generate({"prompt": "hi", "multi_modal_data": {}}), ValueError, "multi_modal_data"),
        (lambda llm: llm.generate(["hi"] * 3, adapter=["a"]), ValueError, "3 prompts and 1 of `adapter`"),
        (lambda llm: llm.generate("hi", adapter="./gone"), ValueError, "there is no folder ./gone"),
        (lambda llm: llm.generate("hi", adapter="a", lora_request="b"), ValueError, "give one of them"),
        (lambda llm: llm.generate(["hi"] * 9, adapter=["a"] * 8 + ["z"]), ValueError, "prompt 8: .*'z'"),
        (lambda llm: llm.generate(["hi"] * 8 + [[5] * 200]), ValueError, "prompt 8: .* at most 199"),
        (lambda llm: llm.chat(HI, chat_template="x"), ValueError, r"LLM\(chat_template"),
        (lambda llm: llm.classify("hi"), ValueError, "no classification head"),
    ],
)
def test_bad_input_is_refused_before_anything_is_computed(llm, engine, call, kind, complaint):
    with pytest.raises(kind, match=complaint):
        call(llm)
    assert not engine.has_generated
    assert texts(llm.generate("hi")) == ["hello world"]


def test_a_failure_of_the_model_and_a_closed_model_are_runtime_errors(llm, engine):
    engine.ending = GenerationError("a step failed")
    with pytest.raises(RuntimeError, match="prompt 0: a step failed"):
        llm.generate("hi")
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("hi")


def test_it_works_in_a_running_loop_and_after_an_interruption(llm, engine):
    def interrupt():
        wait_until(lambda: engine.has_generated)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def cell():
        engine.ending = STALL
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["hi"] * 20)
        wait_until(lambda: engine.open_streams == 0)
        engine.ending = None
        assert texts(llm.generate("hi", adapter="a")) == ["I am a"]

    loop = asyncio.new_event_loop()  # as in a notebook; asyncio.run would take the signal for itself
    loop.run_until_complete(cell())
    loop.close()


def test_a_call_without_parameters_follows_the_generation_config(engine):
    with LLM("model", override_generation_config={"temperature": 0.5, "max_new_tokens": 40}) as llm:
        llm.generate("hi")
        llm.generate("hi", llm.get_default_sampling_params())
    assert [(job.sampling.temperature, job.max_new_tokens) for job in engine.jobs] == [(0.5, 40)] * 2
