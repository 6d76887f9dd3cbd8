"""The tests stand on their own, and CI runs every one of them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAKEFILE = (ROOT / "Makefile").read_text()


def test_no_test_imports_the_benchmarks():
    files = [ROOT / "conftest.py", *ROOT.glob("tests/**/*.py"), *ROOT.glob("integration-tests/**/*.py")]
    statement = re.compile(r"^ *(from|import) benchmarks\b", re.MULTILINE)
    assert [file for file in files if statement.search(file.read_text())] == []


def test_every_integration_test_is_in_a_folder_that_a_target_runs():
    paths = ROOT.glob("integration-tests/**/test_*.py")
    folders = {path.parent.relative_to(ROOT).as_posix() for path in paths}
    assert folders - set(MAKEFILE.split()) == set()


def test_ci_runs_every_test_target():
    targets = re.findall(r"^(test[\w-]*):", MAKEFILE, re.MULTILINE)
    in_ci = " ".join(re.findall(r"^make (.+)", (ROOT / ".ci/run").read_text(), re.MULTILINE)).split()
    assert targets
    assert set(targets) - set(in_ci) == set()
