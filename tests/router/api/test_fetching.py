"""What a request does with its adapter's files."""

import fcntl

import pytest

from lorikeet_router.errors import AdapterError

BODY = {"inputs": "Hi", "parameters": {"max_new_tokens": 1, "adapter_id": "pirate"}}


def test_a_request_holds_its_copy_until_it_ends(client, engine, pirate, monkeypatch):
    def try_to_evict(job):
        with job.adapter.folder.with_suffix(".lease").open() as lease:
            fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def submit(job, submit=engine.submit):
        with pytest.raises(BlockingIOError):
            try_to_evict(job)
        return submit(job)

    monkeypatch.setattr(engine, "submit", submit)
    assert [client.post("/generate", json=BODY).status_code for _ in range(2)] == [200, 200]
    try_to_evict(engine.jobs[0])
    assert len(engine.checked) == 1


def test_a_refusal_names_the_id_hides_the_path_and_is_not_remembered(client, engine, pirate):
    engine.refusal = lambda folder: AdapterError(f"{folder}/adapter_config.json in {folder} is odd")
    error = client.post("/generate", json=BODY).json()["error"]
    assert error.endswith("adapter 'pirate': adapter_config.json in its folder is odd")
    engine.refusal = None
    assert client.post("/generate", json=BODY).status_code == 200
