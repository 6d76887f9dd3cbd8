"""The images' entry point, before a stand-in for `lorikeet` that tells what it was given."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from .pods import ENTRYPOINT, image_variables
from .programs import run

# Root may write anywhere.
USER = {"user": 10001, "group": 10001, "extra_groups": []} if os.getuid() == 0 else {}


@pytest.fixture
def root():
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        root = Path(name)
        shutil.copy(ENTRYPOINT, root)
        (root / "lorikeet").write_text('#!/bin/sh\nprintf "%s\\n" "$HF_HUB_CACHE" "$@"\n')
        (root / "data").mkdir()
        for path in (root, *root.iterdir()):
            path.chmod(0o777)
        yield root


def enter(root, *arguments):
    ours = {"PATH": f"{root}:{os.defpath}", "HF_HOME": str(root / "data"), "TMPDIR": str(root)}
    return run(root / ENTRYPOINT.name, *arguments, env=image_variables() | ours, **USER)


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ([], ["serve", "--hostname", "0.0.0.0"]),
        (["--model-id", "a b"], ["serve", "--hostname", "0.0.0.0", "--model-id", "a b"]),
        (["serve", "-p", "81"], ["serve", "--hostname", "0.0.0.0", "-p", "81"]),
        (["inspect", "org/m"], ["inspect", "org/m"]),
        (["--version"], ["--version"]),
    ],
)
def test_flags_go_to_serve_and_commands_run(root, given, passed):
    done = enter(root, *given)
    assert (done.stdout.splitlines(), done.stderr) == ([str(root / "data/hub"), *passed], "")


def test_the_models_in_a_volume_of_lorax_are_found(root):
    (root / "data/models--org--m").mkdir()
    assert enter(root).stdout.splitlines()[0] == str(root / "data")


def test_a_volume_of_another_user_is_read_and_left_alone(root):
    model = root / "data/models--org--m"
    for folder in ("blobs", "refs", "snapshots/c0"):
        (model / folder).mkdir(parents=True)
    (model / "blobs/b1").write_text("weights")
    (model / "refs/main").write_text("c0")
    (model / "snapshots/c0/model.safetensors").symlink_to("../../blobs/b1")
    (root / "data").chmod(0o555)

    done = enter(root)
    assert "new downloads are lost with the container" in done.stderr
    stand_in = Path(done.stdout.splitlines()[0], model.name)
    assert stand_in != model
    assert (stand_in / "snapshots/c0/model.safetensors").resolve() == (model / "blobs/b1").resolve()
    (stand_in / "refs/main").write_text("c1")
    assert (model / "refs/main").read_text() == "c0"

    done = enter(root, "--download-only")
    assert (done.returncode, done.stdout) == (1, "")
    assert "chown" in done.stderr
