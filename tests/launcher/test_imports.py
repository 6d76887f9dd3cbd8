"""What the launcher imports before it needs it delays --help, or the start of the shards."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("lorikeet.cli", ["huggingface_hub", "pydantic", "tokenizers", "grpc"]),
        (
            "lorikeet.commands.serve.command",
            ["uvicorn", "grpc", "huggingface_hub.utils", "pydantic", "tokenizers"],
        ),
    ],
)
def test_slow_imports_wait(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in imported and not set(unwanted) & set(imported)
