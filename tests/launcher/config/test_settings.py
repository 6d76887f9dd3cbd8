import logging
import os

import pytest

from lorikeet.config.parsing import settings_from_keywords
from lorikeet_router.errors import LaunchError


def test_the_defaults_suit_a_laptop(parse):
    settings = parse(HOSTNAME="a-containers-name")
    assert (settings.model_id, settings.dtype) == ("microsoft/Phi-3-mini-4k-instruct", "bfloat16")
    assert (settings.hostname, settings.port, settings.max_concurrent_requests) == ("127.0.0.1", 3000, 1024)
    assert (settings.adapter_root, settings.adapter_memory, settings.max_total_tokens) == ((), None, 0)


def test_adapter_roots_keep_their_order_and_become_absolute(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "ab":
        (tmp_path / name).mkdir()
    settings = parse("--adapter-root", "b", "--adapter-root", "~/a")
    assert settings.adapter_root == (tmp_path / "b", tmp_path / "a")


def test_sizes_and_other_spellings(parse):
    settings = parse("--adapter-memory", "64MiB", "--max-input-length", 7, "-p", 0)
    assert (settings.adapter_memory, settings.max_input_tokens, settings.port) == (64 * 2**20, 7, 0)


@pytest.mark.parametrize(("text", "sizes"), [("0", ()), ("1,8,32", (1, 8, 32)), ("4, 2", (4, 2))])
def test_graph_sizes(parse, text, sizes):
    assert parse("--cuda-graphs", text).cuda_graphs == sizes


@pytest.mark.parametrize(
    ("flag", "values", "reason"),
    [
        ("--port", ["65536", "-1", "http", ""], "is not a port"),
        ("--max-total-tokens", ["0", "-5", "1.5", "2147483648", "²"], "is not a whole number"),
        ("--num-shard", ["0", "-2", "two", "65"], "is not a whole number from 1 to 64"),
        ("--cuda-memory-fraction", ["0", "1.01", "90%", "nan", ""], "is not a number above 0"),
        ("--cuda-graphs", ["", ",", "1,-2", "off", "4097"], "is neither 0 nor sizes"),
        ("--adapter-host-memory", ["lots"], "is not a size"),
        ("--adapter-memory", ["lots", "-1GiB"], "is not a size"),
        ("--adapter-memory", ["9999999TiB"], "is more than any machine has"),
        ("--adapter-root", ["", "missing", __file__, "~no-such-user/a", "a" * 5000], "is not a folder"),
        ("--adapter-memory-fraction", ["1", "-0.1"], "is not a number from 0 to below 1"),
        ("--rope-factor", ["0.5", "inf", "nan"], "is not a number of at least 1"),
        ("--rope-scaling", ["yarn"], "is not one of linear, dynamic"),
        ("--sharded", ["2"], "is neither true nor false"),
        ("--validation-workers", ["0"], "is not a whole number"),
        ("--max-batch-size", ["0"], "is not a whole number"),
        ("--tokenizer-config-path", ["missing.json", "."], "is not a file"),
        ("--chat-template", ["missing.jinja", ""], "is not a file or a Jinja template"),
        ("--cors-allow-origin", ["example.com", "https://example.com/page"], "is neither * nor origins"),
        ("--log-level", ["loud"], "is not one of"),
    ],
)
def test_a_bad_value_is_named_with_its_flag(parse, flag, values, reason):
    for value in values:
        with pytest.raises(LaunchError) as caught:
            parse(f"{flag}={value}")
        assert f"{flag}: {value!r} {reason}" in str(caught.value)


def test_a_flag_wins_over_a_variable_and_an_empty_variable_is_unset(parse):
    variables = {
        "PORT": "80",
        "MAX_INPUT_TOKENS": "9",
        "MAX_MODEL_LEN": "32K",
        "REVISION": "",
        "QUANTIZE": "",
    }
    settings = parse("--max-input-length", "7", **variables)
    assert (settings.port, settings.max_input_tokens, settings.max_total_tokens) == (80, 7, 32768)
    assert settings.revision is None
    assert parse("--port", 1, PORT="no port").port == 1
    with pytest.raises(LaunchError, match="the variable PORT: 'no port' is not a port"):
        parse(PORT="no port")


def test_switches_bools_and_lists(parse):
    assert parse("--json-output").json_output and parse(JSON_OUTPUT="true").json_output
    assert not parse(JSON_OUTPUT="false").json_output
    assert (
        not parse("--prefix-caching", "false").prefix_caching and not parse(PREFIX_CACHING="0").prefix_caching
    )
    assert parse("-e").env and not parse(ENV="production").env
    sites = ("https://a.test", "http://b.test:8080")
    assert (
        parse("--cors-allow-origin", "https://A.test/", "--cors-allow-origin", sites[1]).cors_allow_origin
        == sites
    )
    assert parse(CORS_ALLOW_ORIGIN=",".join(sites)).cors_allow_origin == sites
    assert parse("--served-model-name", "a", "b", "--served-model-name", "c").served_model_name == (
        "a",
        "b",
        "c",
    )


@pytest.mark.parametrize(
    ("text", "level"),
    [("WARN", logging.WARNING), ("debug,hyper=off", logging.DEBUG), ("lorax_router=debug", logging.INFO)],
)
def test_the_log_level_as_lorax_and_tgi_write_it(parse, text, level):
    assert parse(LOG_LEVEL=text).log_level == level


def test_a_chat_template_is_a_file_or_its_text(parse, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(template := "{{ messages[0].content }} é\n", "utf-8")
    assert parse("--chat-template", path).chat_template == template
    assert parse("--chat-template", template).chat_template == template


def test_the_key_is_never_shown(parse):
    settings = parse(API_KEY="sesame\n")
    assert settings.api_key == ("sesame",) and "sesame" not in repr(settings)
    for key in ("", "sesame\u00e9"):
        with pytest.raises(LaunchError, match="visible ASCII") as caught:
            parse("--api-key", key)
        assert "sesame" not in str(caught.value)


def test_a_value_that_is_not_utf8(parse):
    with pytest.raises(LaunchError, match="--model-id isn't valid UTF-8"):
        parse("--model-id", os.fsdecode(b"/models/caf\xe9"))


def test_s3_in_flags_and_in_loraxs_variables(parse):
    flags = ["--adapter-root=s3://a/b/", "--allowed-s3-buckets=c,s3://d/e", "--source=s3", "--model-id=f/g"]
    settings = parse(*flags, PREDIBASE_MODEL_BUCKET="h", PREDIBASE_MODEL_FOLDER="i/")
    sources = settings.runtime.sources
    assert list(map(str, sources.adapter_root + sources.allowed_s3_buckets)) == [
        "s3://a/b",
        "s3://h/i",
        "s3://c",
        "s3://d/e",
    ]
    assert settings.model_id == "s3://f/g"
    for flag in ("--adapter-root=s3://a/../b", "--allowed-s3-buckets=*", "--allowed-adapter-sources="):
        with pytest.raises(LaunchError, match=flag.partition("=")[0]):
            parse(flag)
    with pytest.raises(LaunchError, match="leaves out the default source"):
        parse("--allowed-adapter-sources=local", "--adapter-source=hub")


def test_keywords_mean_what_the_flags_mean(parse, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTER_ID", "of/another-model")
    settings = settings_from_keywords(
        model="org/m", tensor_parallel_size=2, enforce_eager=True, prefix_caching=False, revision=None,
        adapter_root=[tmp_path], adapter_memory="64MiB",
        lora_modules=[{"name": "a", "path": "org/a"}, "b=org/b"],
    )  # fmt: skip
    flags = "--model-id org/m --num-shard 2 --eager --prefix-caching false --adapter-memory 64MiB"
    assert settings == parse(
        *flags.split(), "--adapter-root", tmp_path, "--lora-modules", "a=org/a", "b=org/b"
    )
    assert (settings.runtime.hardware.num_shard, settings.server.network.port) == (2, 3000)
    with pytest.raises(LaunchError, match="did you mean max_total_tokens"):
        settings_from_keywords(max_totl_tokens=5)
    with pytest.raises(LaunchError, match="--max-batch-size: '0' is not a whole number"):
        settings_from_keywords(max_batch_size=0)
