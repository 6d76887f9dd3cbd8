"""LoRAX's and TGI's launch lines: each flag works, is ignored with a line, or is refused."""

import socket
from pathlib import Path

import pytest

from lorikeet.cli import build_parser
from lorikeet.config import environment
from lorikeet.config.reference import reference
from lorikeet.config.settings import Settings
from lorikeet_proto.shard_pb2 import InfoResponse
from lorikeet_router.config.flag import variable_of
from lorikeet_router.errors import LaunchError
from lorikeet_router.runtime import _warn_of_idle_flags
from lorikeet_router.startup.shard_settings import shard_settings

# Every flag of the two launchers, with a value that isn't our default.
WORKING = """
    --model-id=org/m --revision=v1 --tokenizer-config-path=FILE --weights-cache-override=/ --num-shard=2
    --dtype=float16 --max-concurrent-requests=128 --max-stop-sequences=6 --max-total-tokens=4096
    --max-input-length=100 --max-input-tokens=100 --max-batch-prefill-tokens=4096
    --max-batch-total-tokens=8192 --port=80 --cuda-memory-fraction=0.9 --cors-allow-origin=* --json-output
    --adapter-source=hub --default-adapter-source=hub --adapter-memory-fraction=0.1 --prefix-caching=false
    --eager --download-only --cors-allow-header=x-a --cors-expose-header=x-b --cors-allow-method=POST
    --cors-allow-credentials=true --max-top-n-tokens=9 --max-client-batch-size=8 --max-batch-size=4
    --cuda-graphs=1,2 --rope-scaling=dynamic --rope-factor=2 --api-key=k --payload-limit=100
    --graceful-termination-timeout=30 --source=s3 --lorax-use-global-hf-token --adapter-id=org/a
    --preloaded-adapter-ids=org/a --preloaded-adapter-source=hub --lora-adapters=org/a,b=org/b@v2
    --max-best-of=3 --watermark-gamma=0.25 --watermark-delta=4 --embedding-dim=64
    --otlp-endpoint=localhost:4317 --otlp-service-name=s --prometheus-port=9000
    --disable-grammar-support --speculate=2 --speculative-tokens=3 --quantize=gptq --kv-cache-dtype=int8
    --adapter-dtype=int8
"""
IGNORED = """
    --validation-workers=4 --max-waiting-tokens=20
    --waiting-served-ratio=1.2 --shard-uds-path=/tmp/s --master-addr=localhost --master-port=29500
    --trust-remote-code --disable-custom-kernels --ngrok
    --ngrok-authtoken=secret --ngrok-edge=e --merge-adapter-weights
    --predibase-api-token=secret --max-active-adapters=8
    --adapter-cycle-time-s=2 --eager-prefill=false --chunked-prefill=true
    --speculation-max-batch-size=32 --compile-max-batch-size=128 --compile-max-rank=64 --compile-batch-size=32
    --backend=flashinfer --memory-wiggle-room=0.9 --compile --disable-sgmv
    --usage-stats=off
    --enable-prefill-logprobs
"""
REFUSED = """
    --preloaded-adapter-source=pbase
    --source=pbase --adapter-source=pbase --default-adapter-source=pbase
"""


def both_ways(flag):
    """As (name, flags, variables)."""
    name, _, value = flag.partition("=")
    return [(name, [flag], {}), (variable_of(name), [], {variable_of(name): value or "true"})]


def test_flags_that_work_do_so_as_variables_too(parse):
    for flag in WORKING.replace("FILE", __file__).split():
        by_flag, by_variable = (parse(*flags, **variables) for _, flags, variables in both_ways(flag))
        assert by_flag == by_variable != Settings(), flag


def test_flags_that_are_ignored_get_one_line_without_their_value(read):
    others = [(name, [], {name: "secret"}) for name in ("ATTENTION", "REQUEST_LOGGER_URL")]
    for name, flags, variables in [way for flag in IGNORED.split() for way in both_ways(flag)] + others:
        settings, (line,) = read(*flags, **variables)
        assert settings == Settings()
        assert line.startswith(f"{name} is ignored: ") and "secret" not in line


def test_flags_that_would_change_the_answers_are_refused_with_a_remedy(parse):
    for name, flags, variables in (way for flag in REFUSED.split() for way in both_ways(flag)):
        with pytest.raises(LaunchError, match=f"^{name} .+ is refused: .+; .+"):
            parse(*flags, **variables)


@pytest.mark.parametrize(
    ("names", "ours"),
    [("bitsandbytes eetq fp8", "int8"), ("bitsandbytes-nf4 bitsandbytes-fp4 hqq-4bit", "int4")],
)
def test_ways_to_quantise_at_load_become_ours_with_a_line(read, names, ours):
    for name in names.split():
        settings, (line,) = read("--quantize", name)
        assert settings.quantize == ours and line.startswith(f"--quantize {name}: {ours} is used instead")


@pytest.mark.parametrize("flag", ["--adapter-dtype", "--lora-dtype"])
def test_adapters_in_fp8_become_int8_with_a_warning(read, flag):
    settings, (line,) = read(flag, "fp8")
    assert settings.adapter_dtype == "int8" and line.startswith(f"{flag} fp8: int8 is used instead")
    assert read(flag, "int8") == (settings, []) and read(flag, "auto") == (Settings(), [])
    with pytest.raises(LaunchError, match="not one of auto, int8"):
        read(flag, "int4")


@pytest.mark.parametrize("flag", ["--lora-dtype", "--kv-cache-dtype"])
@pytest.mark.parametrize("others", ["", "--model-impl transformers"])
def test_the_model_s_own_type_means_auto(parse, flag, others):
    assert parse(flag, "bfloat16", *others.split()) == parse(*others.split())
    assert parse(flag, "float16", "--dtype", "half") == parse("--dtype", "float16")


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2"])
def test_a_kv_cache_in_fp8_becomes_int8_with_a_warning(read, name):
    settings, (line,) = read("--kv-cache-dtype", name)
    assert settings.kv_cache_dtype == "int8" and line.startswith(
        f"--kv-cache-dtype {name}: int8 is used instead"
    )
    assert read("--kv-cache-dtype", "auto") == (Settings(), [])
    with pytest.raises(LaunchError, match="not one of auto, int8"):
        read("--kv-cache-dtype", "int4")


@pytest.mark.parametrize("name", ["exl2", "marlin", "fp8-kv", "hqq-3bit", "hqq-2bit"])
def test_ways_to_quantise_that_have_no_counterpart_are_refused_with_a_remedy(parse, name):
    with pytest.raises(LaunchError, match=f"^--quantize: {name} is refused: .+; use .+"):
        parse("--quantize", name)


def test_what_asks_for_nothing_gets_no_line(read):
    variables = {"TRUST_REMOTE_CODE": "false", "HOSTNAME": socket.gethostname(), "CUDA_VISIBLE_DEVICES": "3"}
    assert read("--adapter-id", "", "--quantize=", **variables) == (Settings(), [])


def test_the_line_for_phi3_with_128k_tokens(read):
    line = (
        "--num-shard 2 --max-input-length 57344 --max-total-tokens 65536 --max-batch-prefill-tokens 57344 "
        "--max-batch-total-tokens 65536 --cuda-memory-fraction 0.99 --trust-remote-code"
    )
    settings, notices = read(*line.split())
    shard = shard_settings(settings.runtime, Path("/model"))
    assert (settings.max_input_tokens, settings.max_total_tokens, len(notices)) == (57344, 65536, 1)
    assert (shard.shards, shard.prefill_tokens, shard.cache_tokens) == (2, 57344, 65536)
    assert (shard.input_tokens, shard.total_tokens) == (57344, 65536)


def test_the_addresses_that_kubernetes_injects_are_not_ports(read):
    settings, notices = read(PORT="tcp://10.0.0.1:80", PROMETHEUS_PORT="tcp://10.0.0.2:9090")
    assert settings.port == 3000
    assert [line.split()[0] for line in notices if "a service's address" in line] == [
        "PORT",
        "PROMETHEUS_PORT",
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            "--max-input-length 64 --max-model-len 64",
            r"input-length \(64\) must be below --max-model-len \(64",
        ),
        ("--max-input-tokens 70 --max-batch-total-tokens 64", r"\(70\) must be below .*\(64\)"),
        ("--max-total-tokens 65 --max-batch-total-tokens 64", r"\(65\) must be at most .*\(64\)"),
        ("--max-batch-prefill-tokens 65 --max-batch-total-tokens 64", r"\(65\) must be at most .*\(64\)"),
        ("--max-input-tokens 5 --max-input-length 6", "--max-input-tokens 5 and --max-input-length 6"),
        ("--sharded true --num-shard 1", r"--sharded true contradicts --num-shard \(1\)"),
        ("--eager --cuda-graphs 8", "--eager turns off what --cuda-graphs asks for"),
        ("--adapter-memory 5 --adapter-memory-fraction 0.5", r"\(5\) contradicts .*\(0.5\)"),
        ("--draft self", "add --speculate"),
        ("--draft self --speculate 4 --quantize hqq-4bit", r"4 bits, which --quantize \(hqq-4bit\) has"),
        ("--lora-dtype float16", r"--lora-dtype \(float16\) must be int8 or .*\(bfloat16\)"),
        ("--kv-cache-dtype bfloat16 --dtype float32", r"\(bfloat16\) must be int8 or .*\(float32\)"),
        ("--cors-allow-origin * --cors-allow-credentials true", "any site could call"),
    ],
)
def test_contradictions_are_refused_with_both_values(parse, line, reason):
    with pytest.raises(LaunchError, match=reason):
        parse(*line.split())


def test_a_prompt_may_be_longer_than_a_step(parse):
    assert parse("--max-input-tokens", 900, "--max-batch-prefill-tokens", 64).max_input_tokens == 900


@pytest.mark.parametrize(
    ("flags", "variables", "line"),
    [
        ("", {"HOSTNAME": "0.0.0.0"}, "use --hostname 0.0.0.0"),
        ("", {"API_KEY": ""}, "requests need no key"),
        ("", {"CUDA_VISIBLE_DEVICES": "0,1"}, "Only the first of 2 visible GPUs"),
        ("--sharded false --num-shard 2", {}, "--sharded is ignored"),
        ("--rope-scaling dynamic", {}, "without --rope-factor"),
        ("--adapter-source local", {}, "under an --adapter-root"),
        ("--cors-allow-header x-a", {}, "until --cors-allow-origin"),
        ("--rope-scaling dynamic --rope-factor 1", {}, "--rope-scaling has no effect"),
        ("", {"OTLP_SERVICE_NAME": "s"}, "OTLP_SERVICE_NAME has no effect"),
        ("", {"PREDIBASE_MODEL_FOLDER": "f"}, "PREDIBASE_MODEL_FOLDER has no effect"),
        ("--preloaded-adapter-source hub --lora-adapters a/b", {}, "--preloaded-adapter-source has no"),
        ("--adapter-source s3 --default-adapter-source hub", {}, "--adapter-source has no effect"),
        ("--allowed-adapter-sources hub --allowed-s3-buckets b", {}, "--allowed-s3-buckets has no effect"),
        ("--allowed-adapter-sources hub --adapter-root /", {}, "The root / has no effect"),
        ("--allowed-adapter-sources s3 --use-global-hf-token", {}, "--use-global-hf-token has no effect"),
        ("--allowed-adapter-sources local --adapter-refresh-interval 1", {}, "interval has no effect"),
        ("--max-num-seqs 9 --max-concurrent-requests 8", {}, "--max-num-seqs has no effect"),
        ("--env --log-level warning", {}, "--env has no effect"),
        ("--source hub", {}, "--source is ignored"),
        ("--port 1 --port 2", {}, "only the last counts"),
        ("--download-only --port 80", {}, "--port is ignored"),
        ('--lora-modules {"name":"a","path":"b","base_model_name":"c"}', {}, "base_model_name in"),
    ],
)
def test_what_would_surprise_gets_a_line(read, flags, variables, line):
    (notice,) = read(*flags.split(), **variables)[1]
    assert line in notice


def test_the_flags_that_a_cpu_would_ignore(parse, caplog):
    given = parse("--gpu-memory-utilization=0.5", "--eager", "--adapter-host-memory=0").runtime
    _warn_of_idle_flags(parse("--num-shard=2").runtime, InfoResponse(device="cpu", kernels="cpu"))
    _warn_of_idle_flags(given, InfoResponse(device="cpu", kernels="gpu"))
    assert not caplog.messages
    _warn_of_idle_flags(given, InfoResponse(device="cpu", kernels="cpu"))
    assert [line.split()[0] for line in caplog.messages] == [
        "--cuda-memory-fraction",
        "--eager",
        "--adapter-host-memory",
    ]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve --max-totl-tokens 5", "did you mean --max-total-tokens?"),
        ("serve org/m --apikey=sesame", "did you mean --api-key?"),
        ("serve --tensor-parallel 2", "did you mean --tensor-parallel-size?"),
        ("serve -model-id m", "did you mean --model-id?"),
        ("serve --Hostname sesame", "did you mean --hostname?"),
        ("inspect org/m --verfy", "did you mean --verify?"),
        ("bench localhost --selcet model", "did you mean --select?"),
        ("serve --zzz", "see --help"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(line, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(line.split())
    said = capsys.readouterr().err
    assert advice in said and "sesame" not in said


def test_the_keys_of_a_lora_module(parse):
    (alias,) = parse('--lora-modules={"lora_name": "a", "lora_path": "b", "pinned": true}').lora_modules
    assert (alias.name, alias.path, alias.pinned) == ("a", "b", True)
    for extra, reason in [
        ('"rank": 8', "'rank' is unknown"),
        ('"is_3d_lora_weight": 3', "not JSON of the form"),
    ]:
        with pytest.raises(LaunchError, match=reason):
            parse(f'--lora-modules={{"name": "a", "path": "b", {extra}}}')


def test_sharded_takes_every_visible_gpu(parse, monkeypatch):
    monkeypatch.setattr(environment, "describe_gpus", lambda: ["a GPU"] * 8)
    assert parse(SHARDED="true", NVIDIA_VISIBLE_DEVICES="all").num_shard == 8
    assert parse(SHARDED="true", NVIDIA_VISIBLE_DEVICES="GPU-a,GPU-b,GPU-c").num_shard == 3
    assert parse(SHARDED="true", NVIDIA_VISIBLE_DEVICES="all", CUDA_VISIBLE_DEVICES="2,3").num_shard == 2
    assert parse(SHARDED="true", NUM_SHARD="4").num_shard == 4
    for devices in ("", "0", "0,-1,1"):
        with pytest.raises(LaunchError, match="needs two or more GPUs"):
            parse(SHARDED="true", CUDA_VISIBLE_DEVICES=devices)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("", 0)),
        ("--rope-factor 2", ("linear", 2)),
        ("--rope-scaling dynamic", ("dynamic", 1)),
        ("--rope-scaling dynamic --rope-factor 4", ("dynamic", 4)),
    ],
)
def test_rotary_scaling_reaches_the_shard_as_in_tgi(parse, flags, expected):
    shard = shard_settings(parse(*flags.split()).runtime, Path("/model"))
    assert (shard.rope_scaling, shard.rope_factor) == expected


def test_flags_that_stand_in_for_others(parse):
    assert parse("--eager").cuda_graphs == ()
    assert parse("--adapter-source", "hub").default_adapter_source == "hub"
    assert parse("--adapter-source=hub", "--default-adapter-source=local").default_adapter_source == "local"


def test_the_page_of_flags_is_current():
    page = Path(__file__).parents[3] / "docs/reference/flags.md"
    assert page.read_text() == reference(), (
        "run: python -m lorikeet.config.reference > docs/reference/flags.md"
    )
