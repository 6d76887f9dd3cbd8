from argparse import Namespace
from contextlib import contextmanager

import pytest

from benchmarks.contestants.contestant import Contestant
from benchmarks.limits import MACHINE, bytes_read, operations, speed_limit
from benchmarks.models import PHI_3_MINI
from benchmarks.ratios import Ratio
from benchmarks.results import SPEED, Measurement, Results
from benchmarks.session import Session
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import LOADS


class Fake(Contestant):
    def __init__(self, name, story):
        super().__init__(name, None, None)
        self.story = story

    @contextmanager
    def running(self, log):
        self.story.append(f"+{self.name}")
        try:
            yield
        finally:
            self.story.append(f"-{self.name}")

    def time(self, requests):
        raise NotImplementedError


@pytest.fixture
def race(tmp_path):
    def run(*outcomes, **flags):
        """a and b race at the points x and y. Each measurement takes the next outcome, or else 1."""
        story, draws, outcomes = [], {}, list(outcomes)

        def measure(contestant, point, rng):
            story.append(point)
            draws.setdefault(contestant.name, []).append(rng.random())
            if isinstance(outcome := outcomes.pop(0) if outcomes else 1, BaseException):
                raise outcome
            return {SPEED: outcome}

        usual = {"only": None, "points": None, "rounds": 2, "budget": 100, "work_dir": tmp_path}
        session = Session(
            Namespace(server_args=[], **usual | flags), Results(tmp_path / "run.jsonl", {"toy": True})
        )
        session.take_turns([Fake(name, story) for name in "ab"], ["x", "y"], measure)
        return Namespace(story=" ".join(story), draws=draws, results=session.results)

    return run


def test_contestants_take_turns_alone_on_the_same_prompts(race):
    run = race(9, 0, 0, 0, 1, 0, 0, 0, 2, rounds=3)
    assert run.story == " ".join(["+a x y -a +b x y -b"] * 3)
    assert run.draws["a"] == run.draws["b"]
    assert len(set(run.draws["a"])) == 6
    assert run.results.median("a", "x") == 2


def test_an_interrupted_run_is_resumed(race, tmp_path):
    assert race(5, 5, 5, KeyboardInterrupt()).story == "+a x y -a +b x y -b"
    run = race()
    assert run.story == "+b y -b +a x y -a +b x y -b"
    assert run.results.median("a", "x") == 3
    with pytest.raises(BenchmarkError, match="another setting"):
        Results(tmp_path / "run.jsonl", {"toy": False})


def test_a_failure_is_reported_until_it_is_made_good(race):
    run = race(BenchmarkError("no memory"))
    assert run.story == "+a x -a +b x y -b +b x y -b"
    assert any(line.startswith("a FAILED at x: no memory") for line in run.results.format("Point"))
    assert race().results.failures() == []


def test_choosing_what_runs(race, tmp_path):
    assert race(only=["b"], points=["y"], rounds=1).story == "+b y -b"
    with pytest.raises(BenchmarkError, match="choose from: a b"):
        race(only=["c"])
    race(rounds=0).results.add(Measurement("a", "x", 1, seconds=100, figures={SPEED: 1}))
    assert race(only=["a"]).story == "+a y -a +a y -a"  # x has used up its budget


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [
        (Ratio("", 6, 1, at_least=6), "met"),
        (Ratio("", 5.9, 1, at_least=6), "MISSED"),
        (Ratio("", 3, 2, at_most=1.5), "met"),
        (Ratio("", 3.1, 2, at_most=1.5), "MISSED"),
        (Ratio("", 3, None, at_most=1.5), "not measured"),
        (Ratio("", 3, 1), ""),
    ],
)
def test_verdicts(ratio, verdict):
    assert ratio.cells()[-1] == verdict


def test_the_limit_is_the_slower_of_arithmetic_and_reading(tmp_path):
    # By hand: Phi-3-mini has 3.624e9 weights in its blocks and 0.0985e9 in its head, and an adapter 0.0252e9.
    work, read = operations(PHI_3_MINI, LOADS["P"]), bytes_read(PHI_3_MINI, LOADS["P"])
    assert work == pytest.approx(2 * 16 * (95 * (3.624e9 + 0.0252e9) + 32 * 0.0985e9), rel=0.005)
    assert read == pytest.approx(
        2 * 32 * (3.624e9 + 0.0985e9 + 16 * 0.0252e9) + 512 * 80 * 393_216, rel=0.005
    )

    for bandwidth, seconds in ((1000, work / 800e9), (1, read / 1e9)):
        results = Results(tmp_path / f"{bandwidth}.jsonl", {})
        figures = {"read GB/s": bandwidth, "float32 Gop/s": 400, "bfloat16 Gop/s": 800, "int8 Gop/s": 1600}
        results.add(Measurement(MACHINE, "", 1, 0, figures))
        assert speed_limit(results, PHI_3_MINI, LOADS["P"]) == pytest.approx(512 / seconds)
