"""vLLM's launch lines."""

import sys

import pytest

from lorikeet import cli
from lorikeet.config import vllm
from lorikeet.config.settings import Settings
from lorikeet_router.config.flag import variable_of
from lorikeet_router.errors import LaunchError


def test_its_spellings_mean_ours(parse):
    theirs = """--model org/m --host 127.0.0.2 -tp 2 --dtype half --gpu-memory-utilization 0.8 --enforce-eager
        --max-num-seqs 8 --max-num-batched-tokens 512 --no-enable-prefix-caching --max-logprobs 20 -q int8
        --download-dir /models --otlp-traces-endpoint localhost:4317"""
    ours = """--model-id org/m --hostname 127.0.0.2 --num-shard 2 --dtype float16
        --cuda-memory-fraction 0.8 --eager
        --max-batch-size 8 --max-batch-prefill-tokens 512 --prefix-caching false --max-top-n-tokens 20
        --quantize int8 --huggingface-hub-cache /models --otlp-endpoint localhost:4317"""
    assert parse(*theirs.split()) == parse(*ours.split())
    assert parse("--dtype", "auto", "--enable-prefix-caching", PREFIX_CACHING="false") == Settings()
    with pytest.raises(LaunchError, match="--num-shard 2 and --tensor-parallel-size 4 set the same thing"):
        parse("--num-shard", 2, "--tensor-parallel-size", 4)


def test_what_changes_nothing_gets_a_line(read):
    line = """--enable-lora --max-loras=8 --max-lora-rank=64 --enable-auto-tool-choice
        --load-format=auto --pipeline-parallel-size=1
        --tool-call-parser=hermes --no-enable-chunked-prefill --speculative-config={}"""
    settings, notices = read(*line.split())
    assert settings == Settings()
    assert {notice.split()[0] for notice in notices} == {flag.partition("=")[0] for flag in line.split()}


@pytest.mark.parametrize("flag", ["--tokenizer=org/t", "--load-format=dummy", "--pipeline-parallel-size=12"])
def test_what_would_change_something_is_refused_with_a_remedy(parse, flag):
    with pytest.raises(LaunchError, match=r" is refused: .+; .+"):
        parse(flag)


def test_transformers_runs_a_model_only_if_asked(parse):
    assert not any(parse("--model-impl", value).uses_transformers for value in ("auto", "vllm"))
    settings = parse("--model-impl", "transformers", "-tp", 1, "--enforce-eager", "--speculate", 0)
    assert settings.uses_transformers and not settings.prefix_caching
    for flag in (
        *("-tp=2", "--sharded=true", "--enable-prefix-caching", "--speculate=3", "--draft=self"),
        *("--quantize=int8", "--kv-cache-dtype=fp8", "--adapter-dtype=int8", "--kernels=cpu"),
    ):
        with pytest.raises(LaunchError, match=f"transformers can't honour .*{flag.partition('=')[0]}"):
            parse("--model-impl", "transformers", *flag.split("="))


def test_they_have_no_variables(read):
    names = [name for names in vllm.SPELLINGS.values() for name in names]
    names += [name for row in vllm.FOREIGN for name in row.names.split()]
    assert read(**{variable_of(name): "2" for name in names}) == (Settings(), [])


def test_its_key_still_closes_the_server(read, parse):
    settings, notices = read(VLLM_API_KEY="sesame")
    assert (settings.api_key, notices) == (("sesame",), ["VLLM_API_KEY stands in for --api-key"])
    assert parse(VLLM_API_KEY="sesame", API_KEY="ours").api_key == ("ours",)


def test_the_model_as_an_operand_and_underscores(monkeypatch):
    launched = []
    monkeypatch.setattr(cli, "_run", lambda command, settings, *_: launched.append(settings))
    for effect in ("start_log", "configure_hub"):
        monkeypatch.setattr(cli, effect, lambda settings: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *handler: None)
    line = "lorikeet serve org/my_model --max_model_len=99 --served_model_name=a_b"
    monkeypatch.setattr(sys, "argv", line.split())
    cli.main()
    (got,) = launched
    assert (got.model_id, got.max_total_tokens, got.served_model_name) == ("org/my_model", 99, ("a_b",))
