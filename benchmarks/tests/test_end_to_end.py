import itertools
import json
import re

import pytest

from benchmarks.__main__ import main


@pytest.fixture
def measure(tmp_path, capsys, monkeypatch):
    """Runs a scenario at its toy size, and returns what it printed and each contestant's figures."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(scenario, *flags):
        assert main([scenario, "--toy", "--rounds", "1", "--work-dir", str(tmp_path), *flags]) == 0
        (file,) = tmp_path.glob(f"results/{scenario}-toy/*.jsonl")
        _, *lines = map(json.loads, file.read_text().splitlines())
        return capsys.readouterr().out, {(one["contestant"], one["point"]): one["figures"] for one in lines}

    return run


def test_the_race_with_peft_runs_and_is_drawn(measure, tmp_path):
    printed, figures = measure("adapters", "--only", "lorikeet", "peft")

    assert set(figures) == {("machine", ""), *itertools.product(["lorikeet", "peft"], "04")}
    ratio = figures["lorikeet", "4"]["tokens/s"] / figures["peft", "4"]["tokens/s"]
    assert re.search(rf"distinct to the best peer \(peft\).*\| {ratio:.3f} ", printed)
    assert re.search(r"vLLM with LoRA off.*not measured", printed)
    (chart,) = tmp_path.glob("results/*/*.svg")
    assert f"{figures['peft', '4']['tokens/s']:.0f}  PEFT" in chart.read_text()


def test_adapters_pass_through_a_pool_that_is_really_small(measure):
    assert 0 < measure("churn")[1]["lorikeet", "40"]["resident"] <= 4


def test_the_wait_is_measured_beside_a_flood_and_alone(measure):
    printed, figures = measure("flood")
    assert set(figures) == {("lorikeet", size) for size in ("0", "8", "32")}
    assert "not measured" not in printed


def test_the_router_runs_on_the_simulated_shard(measure):
    assert 0 < measure("overlap")[1]["router", "4"]["shard busy, share"] <= 1


def test_run_batch_is_compared_with_the_server(measure):
    printed, figures = measure("run-batch", "--only", "lorikeet", "run-batch")
    ratio = figures["run-batch", "4"]["tokens/s"] / figures["lorikeet", "4"]["tokens/s"]
    assert re.search(rf"run-batch to the server .*\| {ratio:.3f} ", printed)


def test_a_mixture_of_experts_is_compared_with_peft(measure):
    printed, figures = measure("families", "--only", "lorikeet", "peft")
    ratio = figures["lorikeet", "4"]["tokens/s"] / figures["peft", "4"]["tokens/s"]
    assert re.search(rf"transformers with PEFT .*\| {ratio:.3f} ", printed)


def test_self_drafting_keeps_its_texts(measure, tmp_path):
    printed, _ = measure("self-drafting", "--only", "draft-self", "--points", "prose")
    assert "from drafts, share" in printed and "draft-self to lookup on prose" in printed
    (texts,) = tmp_path.glob("results/*/*.txt")
    assert texts.read_text().count("Why is the sky blue?") == 2  # with the base model's


def test_each_sampling_parameter_is_compared_with_greedy(measure):
    printed, _ = measure("sampling")
    assert "watermark to greedy" in printed and "not measured" not in printed
