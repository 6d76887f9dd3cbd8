import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.parity import parity_arguments

from .server import PATIENCE


def test_the_comparison_with_peft_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "benchmarks.compare", "--workload", "toy", "--rounds", "1"]
    command += ["--work-dir", tmp_path, "--json", tmp_path / "report.json"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=PATIENCE)

    ours, theirs = json.loads((tmp_path / "report.json").read_text())["mixes"]["distinct"]
    assert ours["contestant"] == "Lorikeet"
    assert "PEFT" in theirs["contestant"]
    for side in (ours, theirs):
        assert len(side["tokens_per_second"]) == 1
        assert f"| {side['contestant']} " in table


def test_the_gpu_check_finds_its_parity_tests():
    pytest.importorskip("triton")
    command = [sys.executable, *parity_arguments(toy=True), "--collect-only"]
    listed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=PATIENCE)
    for graphs in ("off", "on"):
        assert f"test_mixed_adapters_match_peft[graphs {graphs}]" in listed
