"""Runs the code blocks of the README and the guides, in order, against real servers.

Every `sh` and `python` block runs, unless a comment on the line above it says otherwise:

    <!-- not run: REASON -->    The block needs something that CI lacks, such as a GPU.
    <!-- prints: PATTERN -->    The block's output must also match this regular expression.
    <!-- file: NAME -->         The block is saved under this name, for later blocks to read.

A page runs in an empty folder that has the repository's `examples/`. Its requests go to the demo's server,
until one of its blocks runs `lorikeet serve`. A command that fails, or a reply of 400 or above to curl,
fails the page.
"""

import io
import os
import re
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ..support.server import PATIENCE, serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]
DOCUMENTED_URL = re.compile(r"http://127\.0\.0\.1:\d+")
DATA_LANGUAGES = {"text", "json", "toml", "yaml"}
STRICT_CURL = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    marker: str | None
    argument: str | None


def blocks(page):
    text = page.read_text()
    lines = text.splitlines()
    for token in MarkdownIt().parse(text):
        if token.type not in ("fence", "code_block"):
            continue
        start = token.map[0]
        place, above = f"{page.name}:{start + 1}", lines[start - 1].strip() if start else ""
        marker = re.fullmatch(r"<!-- (not run|prints|file): (\S.*) -->", above)
        assert marker or not above.startswith("<!--"), f"{place} has an unknown or empty marker"
        assert token.info in {"sh", "python", *DATA_LANGUAGES}, f"{place} needs a known language"
        yield Block(place, token.info, token.content, *(marker.groups() if marker else (None, None)))


def run_shell(code):
    command = ["bash", "-euo", "pipefail", "-c", STRICT_CURL + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, f"{code}exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def run_python(code, place, variables):
    with redirect_stdout(io.StringIO()) as output:
        exec(compile(code, place, "exec"), variables)
    return output.getvalue()


def run_page(page, url):
    variables = {"__name__": "__main__"}
    with ExitStack() as own_server:
        for block in blocks(page):
            if block.marker == "file":
                Path(block.argument).write_text(block.code)
            if block.marker == "not run" or block.language in DATA_LANGUAGES:
                continue
            code = DOCUMENTED_URL.sub(url, block.code)
            if block.language == "python":
                output = run_python(code, block.place, variables)
            elif re.match(r"(\w+=\S+ )*lorikeet serve", code):
                assert "\n" not in code.replace("\\\n", "").strip(), f"{block.place} has several commands"
                own_server.close()
                # Whatever the page says, the server listens on loopback, at the free port that `serve` adds.
                line = code.strip().replace("0.0.0.0", "127.0.0.1")
                server = own_server.enter_context(serve(command=("bash", "-c", f'exec env {line} "$@"', "-")))
                url, output = server.url, server.log
            else:
                output = run_shell(code)
            print(f"--- {block.place}\n{output[:2000]}")
            if block.marker == "prints":
                assert re.search(block.argument, output), f"{block.place} didn't print {block.argument}"


@pytest.fixture(scope="module")
def demo(smollm2):
    """The server that `make demo` starts."""
    with serve(command=(sys.executable, ROOT / "examples/demo.py")) as server:
        server.wait_for("Serving until")
        yield server


@pytest.fixture(autouse=True)
def users_shell(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, demo):
    run_page(page, demo.url)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nfalse\ntrue\n```", "exited with 1"),
        ("```sh\ncurl http://127.0.0.1:3000/nowhere | cat\n```", "404"),
        ("```sh\nlorikeet serve --no-such-flag\n```", "the server exited"),
        ("```python\nassert 1 == 2, 'wrong sum'\n```", "wrong sum"),
        ("<!-- prints: yes -->\n```python\nprint('no')\n```", "didn't print yes"),
        ("<!-- not run: -->\n```sh\ntrue\n```", "unknown or empty marker"),
        ("```bash\ntrue\n```", "needs a known language"),
    ],
)
def test_a_broken_example_fails(text, complaint, demo, tmp_path):
    (tmp_path / "page.md").write_text(text + "\n")
    with pytest.raises(AssertionError, match=complaint):
        run_page(tmp_path / "page.md", demo.url)
