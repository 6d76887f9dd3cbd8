import pytest


def test_the_defaults_suit_a_laptop(parse, monkeypatch):
    monkeypatch.setenv("HOSTNAME", "a-containers-name")
    settings = parse()
    assert (settings.model_id, settings.dtype) == ("microsoft/Phi-3-mini-4k-instruct", "bfloat16")
    assert (settings.hostname, settings.port, settings.max_concurrent_requests) == ("127.0.0.1", 3000, 1024)
    assert (settings.adapter_roots, settings.adapter_memory, settings.max_total_tokens) == ([], None, None)


def test_adapter_roots_keep_their_order_and_become_absolute(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "ab":
        (tmp_path / name).mkdir()
    settings = parse("--adapter-root", "b", "--adapter-root", "~/a")
    assert settings.adapter_roots == [tmp_path / "b", tmp_path / "a"]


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
    ],
)
def test_a_bad_value_is_named_with_its_flag(parse, capsys, flag, values, reason):
    for value in values:
        with pytest.raises(SystemExit):
            parse(f"{flag}={value}")
        assert f"{flag}: {value!r} {reason}" in capsys.readouterr().err
