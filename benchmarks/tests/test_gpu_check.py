"""What `make gpu-check TOY=1` can't show: its verdicts, and that it runs on a machine with few packages."""

import math
import os
import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib.metadata import packages_distributions

import pytest

pytest.importorskip("triton")

from benchmarks.gpu.parity import SMOKE_TESTS, parity_arguments
from benchmarks.gpu.parts import ROOT
from benchmarks.gpu.report import targets
from benchmarks.gpu.requirements import NEEDED
from benchmarks.gpu.steps import ADAPTED, BASE, Steps
from benchmarks.gpu.tune import fastest
from lorikeet_kernels.gpu.kernels.tiles import CANDIDATES, DEFAULT_TILES

# What torch, transformers and PEFT bring with them.
BROUGHT = {"huggingface_hub", "jinja2", "pyyaml", "safetensors", "tokenizers", "tqdm", "typing_extensions"}
BROUGHT |= {"httpx", "httpx2"}


@pytest.mark.parametrize(("base", "adapted", "missed"), [(4.0, 4.6, 0), (4.0, 4.8, 1), (4.1, 4.9, 2)])
def test_the_targets_are_judged(base, adapted, missed):
    steps = Steps({BASE: base, ADAPTED: adapted}, {}, base_bytes=8.45e9, peak_bandwidth=3e9 * 1000)
    assert "".join(targets(steps)).count("missed") == missed


def test_the_check_and_its_tests_import_without_the_routers_packages(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    lacking = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in listed} - BROUGHT - set(NEEDED)
    modules = {
        module
        for module, packages in packages_distributions().items()
        if {package.lower().replace("-", "_") for package in packages} <= lacking - {"pytest_xdist"}
    }
    assert {"pydantic", "cachetools", "starlette"} <= modules
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr
        return done.stdout

    run("-c", "import benchmarks.gpu.check, benchmarks.gpu.tune, lorikeet_server.__main__")
    collected = run(*parity_arguments(toy=False), "--collect-only").splitlines()
    assert set(SMOKE_TESTS) <= set(collected)


@pytest.mark.parametrize("error", [0.5, math.nan])
def test_a_wrong_candidate_cannot_win_however_fast(error):
    candidates = CANDIDATES["expand_decode"][:3]
    slow, wrong, right = (replace(DEFAULT_TILES, expand_decode=each) for each in candidates)

    class Trial:
        def capture(self, tiles):
            return tiles

        def error(self, tiles):
            return error if tiles == wrong else 0

    seconds = {slow: 3, wrong: 1, right: 2}.get
    assert fastest("expand_decode", [slow, wrong, right], [Trial()], seconds, math.inf) == (right, 3, 2)
    with pytest.raises(SystemExit, match="No tile"):
        fastest("expand_decode", [wrong], [Trial()], seconds, math.inf)
