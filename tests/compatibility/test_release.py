"""What version 0.1.0 (commit 1776195) offered and stored still works. Never edit its folder to pass."""

import shutil

import pytest

from .surface import HERE, generate, serving, surface

RELEASE = HERE / "0.1.0"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The cache is as a server of that release left it, once it had fetched the LoRA from a mock hub."""
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(RELEASE / "cache", folder / "cache")
    with serving(folder) as server:
        yield server


def test_nothing_of_the_public_surface_has_disappeared(server):
    released = set((RELEASE / "surface.txt").read_text().splitlines())
    assert sorted(released - surface(HERE.parents[1], server)) == []


def test_an_offline_server_answers_from_the_disk_cache(server):
    cached, local, base = (generate(server, name) for name in ("acme/cached", "acme/local", None))
    assert cached.status_code == 200, cached.text
    assert cached.json()["details"]["tokens"] == local.json()["details"]["tokens"]
    assert cached.json()["generated_text"] != base.json()["generated_text"]


def test_the_tenants_file_means_what_it_did(server):
    def status(key, adapter=None, prompts=1):
        body = {"model": adapter, "prompt": ["ABC"] * prompts, "max_tokens": 1}
        return server.http.post(
            "/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}
        ).status_code

    assert [status(key, "acme/local") for key in ("first-key", "second-key", "third-key")] == [200, 200, 403]
    assert [status(key) for key in ("third-key", "fourth-key")] == [200, 401]
    assert [status("first-key", prompts=count) for count in (2, 3)] == [200, 422]
