import random
import re

import pytest
from peft.utils.other import get_pattern_key

from lorikeet_server.adapters import patterns
from lorikeet_server.adapters.patterns import Patterns
from lorikeet_server.errors import RefusalError

MODULES = ["model.layers.10.self_attn.q_proj", "model.layers.3.mlp.down_proj"]


@pytest.mark.parametrize(
    "pattern",
    [
        r".*\.(q|k)_proj$",
        r"(?i).*Q_PROJ",
        r"^(?!.*mlp).*",
        r"model\.layers\.[\d]{2,}\..*",
        r"model.layers.\d{1}.mlp.down_proj",
        "|".join(rf"model\.layers\.\d{{2}}\.self_attn\.{letter}_proj" for letter in "abcdefghijklmnopq"),
    ],
    ids=lambda pattern: pattern[:40],
)
def test_ordinary_patterns_match_as_in_peft(pattern):
    expected = [re.fullmatch(pattern, module) is not None for module in MODULES]
    assert sorted(expected) == [False, True]
    assert [Patterns().matches(pattern, module, "target_modules") for module in MODULES] == expected


@pytest.mark.parametrize(
    "pattern",
    [
        r"(.|..|...|.?.?.)*(.*)*\2\d",
        "((a{999}){999}){999}",
        "(((a{9}|b){9}[)]){9}\\)){999}",
        "(?x) (a{ 99999 }){ 99999 }",
        "a{999}" * 3000,
        "(" * 16 + "a" + ")+" * 16,  # each level doubles what is compiled
        "(" + ".[ab]" * 500 + "){999}",
        "(" * 5000 + ")" * 5000,
        "a" * 100_000,
    ],
    ids=lambda pattern: pattern[:30],
)
def test_a_costly_pattern_is_refused(pattern, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.1)
    with pytest.raises(RefusalError, match="`rank_pattern` is too costly"):
        Patterns().matches(pattern, MODULES[0], "rank_pattern")


def test_all_of_an_adapters_patterns_share_one_budget(monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(patterns.time, "thread_time", lambda: next(clock))
    shared = Patterns()
    with pytest.raises(RefusalError, match="too costly"):
        for _ in range(50):
            shared.matches("q_proj", MODULES[0], "rank_pattern")


def test_time_between_matches_is_not_counted(monkeypatch):
    shared, now = Patterns(), patterns.time.thread_time()
    monkeypatch.setattr(patterns.time, "thread_time", lambda: now + 1000)
    assert shared.matches(".*", MODULES[0], "target_modules")


def test_the_first_key_is_pefts():
    rng = random.Random(0)

    def word(pieces, most):
        return "".join(rng.choices(pieces, k=rng.randint(1, most)))

    for _ in range(100):
        keys, shared = dict.fromkeys(word([*"aabb..", "[ab]"], 4) for _ in range(6)), Patterns()
        for path in (word("ab.", 6) for _ in range(20)):
            assert (shared.first_key(keys, path, "rank_pattern") or path) == get_pattern_key(keys, path)


def test_a_key_for_each_expert_needs_no_regular_expression(monkeypatch):
    monkeypatch.delattr(Patterns, "matches")
    paths = [f"model.layers.{layer}.mlp.experts.{at}.up_proj" for layer in range(12) for at in range(128)]
    shared = Patterns()
    assert [shared.first_key(paths, path, "rank_pattern") for path in paths] == paths


@pytest.mark.parametrize("pattern", ["*_proj", "(q_proj", "[z-a]", r"\1", "(?au)q"])
def test_a_broken_pattern_is_refused(pattern):
    with pytest.raises(RefusalError, match="`target_modules` is not a regular expression"):
        Patterns().matches(pattern, MODULES[0], "target_modules")
