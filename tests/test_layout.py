"""The tests stand on their own, and CI runs every one of them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAKEFILE = (ROOT / "Makefile").read_text()


def importers(package, *patterns):
    statement = re.compile(rf"^ *(from|import) {package}\b", re.MULTILINE)
    return [file for each in patterns for file in ROOT.glob(each) if statement.search(file.read_text())]


def test_the_tests_and_the_benchmarks_never_import_each_other():
    assert importers("benchmarks", "conftest.py", "tests/**/*.py", "integration-tests/**/*.py") == []
    assert importers("tests", "benchmarks/**/*.py") == []


def test_every_integration_test_is_in_a_folder_that_a_target_runs():
    paths = ROOT.glob("integration-tests/**/test_*.py")
    folders = {path.parent.relative_to(ROOT).as_posix() for path in paths}
    assert folders - set(MAKEFILE.split()) == set()


def test_ci_runs_every_test_target():
    targets = re.findall(r"^(test[\w-]*):", MAKEFILE, re.MULTILINE)
    in_ci = " ".join(re.findall(r"^make (.+)", (ROOT / ".ci/run").read_text(), re.MULTILINE)).split()
    assert targets
    assert set(targets) - set(in_ci) == set()
