"""--config, and several keys."""

import sys

import pytest

from lorikeet import cli
from lorikeet_router.errors import LaunchError


@pytest.fixture
def from_file(parse, tmp_path):
    def from_file(text, *flags, encoding="utf-8", **variables):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return parse("--config", tmp_path / "config.yaml", *flags, **variables)

    return from_file


VLLMS = """\
# As in vLLM's manual.
model: org/base
host: "127.0.0.1"
port: 6379
max_model_len: 4096
enable-lora: true
enforce-eager: False
no-enable-prefix-caching: yes
uvicorn-log-level: info
dtype: auto
revision: 1234e56
chat-template:
log-level: off
api-key: [0123, second]
lora-modules:
  - sql=org/sql
  - {name: chat, path: org/chat, pinned: true}
"""


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_file_means_what_its_command_line_does(from_file, parse, ending, encoding):
    line = """--model org/base --port 6379 --max-model-len 4096 --no-enable-prefix-caching --revision 1234e56
        --log-level off --api-key 0123 second --lora-modules sql=org/sql
        {"name":"chat","path":"org/chat","pinned":true}"""
    assert from_file(VLLMS.replace("\n", ending), encoding=encoding) == parse(*line.split())


def test_the_command_line_wins_over_variables_and_those_over_the_file(from_file):
    text = "port: 1\nmax-model-len: 100\nmax_batch_size: 7"
    settings = from_file(text, "--max-total-tokens", 300, PORT="2", MAX_TOTAL_TOKENS="200")
    assert (settings.port, settings.max_total_tokens, settings.max_batch_size) == (2, 300, 7)


def test_models_inherit_what_is_not_about_one_checkpoint(from_file):
    text = """
model-id: org/first
served-model-name: first
dtype: float32
max-batch-size: 7
models:
  - &small {model: org/second, max-batch-size: 3}
  - <<: *small
    model: org/third
    dtype: half
"""
    settings = from_file(text)
    found = [(*one.listed_names, one.model.dtype, one.limits.max_batch_size) for one in settings.models]
    assert found == [("first", "float32", 7), ("org/second", "float32", 3), ("org/third", "float16", 3)]
    assert settings.runtime == settings.models[0]
    assert from_file("models: [{model: org/only}]").runtime.model.model_id == "org/only"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-model-length: 1", "did you mean max_model_len"),
        ("port: many", "--port: 'many' is not a port"),
        ("max-best-of: 1\nmax_best_of: 2", "line 2: --max-best-of is given twice"),
        ("port: 1\napi-key: 's3cret", "line 2"),
        ("--port 8000", "as in `port: 8000`"),
        ("tokenizer: org/other", "--tokenizer org/other is refused"),
        ("models: org/base", "must be a list"),
        ("models: [{dtype: half}]", "item 1 under `models` names no model"),
        ("models: [{model: a/b, port: 1}]", "--port is the server's"),
        ("revision: v1\nmodels: [{model: a/b}]", "--revision is about one model"),
        ("config: other.yaml", "unknown setting config"),
    ],
)
def test_a_mistake_is_named(from_file, text, words):
    with pytest.raises(LaunchError, match=words) as refusal:
        from_file(text)
    assert "s3cret" not in str(refusal.value)


def test_keys_are_separated_by_spaces_and_may_hold_commas(parse):
    assert parse(API_KEY="a,b c\n", ADMIN_KEY="d e").server.auth.api_key == ("a,b", "c")
    assert parse("--api-key", "a", "--api-key", "b").api_key == ("a", "b")


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--api-key k org/base", ("k",)),
        ("org/base --api-key k l", ("k", "l")),
        ("--api-key=k org/base", ("k",)),
    ],
)
def test_a_model_after_a_key_is_no_key(monkeypatch, line, keys):
    seen = []
    monkeypatch.setattr(sys, "argv", ["lorikeet", "serve", *line.split()])
    monkeypatch.setattr(cli, "start_log", lambda _: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli, "_run", lambda _, settings, *__: seen.append(settings))
    cli.main()
    assert (seen[0].model_id, seen[0].api_key) == ("org/base", keys)
