"""schemathesis, which reads the OpenAPI document and holds the server to it."""

import re
import shutil

from ..support.server import serve

# Going through every bound of every field takes most of the time, so it is done once for each kind of body.
CONFIG = """
[[operations]]
include-path = [
  "/generate", "/generate_stream", "/tokenize", "/chat_tokenize", "/invocations", "/v1/messages/count_tokens"
]
phases.coverage.enabled = false
"""


def test_schemathesis_finds_no_5xx_and_nothing_untrue(run, model, root, tmp_path):
    """The server has the adapters that the examples name, and little room, so that answers are short."""
    names = {"pirate": "writer", "json": "poet", "sql": "poet", "sentiment": "critic"}
    for name, adapter in names.items():
        shutil.copytree(root / adapter, tmp_path / "adapters" / name)
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    flags = ["--adapter-root", tmp_path / "adapters", "--allowed-adapter-sources", "local"]
    with serve("--model-id", model, *flags, "--max-total-tokens", 400) as server:
        report = run(
            "schemathesis.cli",
            "run",
            f"{server.url}/openapi.json",
            "--checks=all",
            # A body that fits its schema may still name a missing adapter, or contradict itself.
            "--exclude-checks=positive_data_acceptance",
            "--phases=examples,coverage,fuzzing",
            "--max-examples=5",
            "--generation-deterministic",
            "--suppress-health-check=all",
            "--no-shrink",
        )
        assert "Traceback" not in server.log
    assert int(re.search(r"(\d+) generated", report)[1]) > 1000
