"""The service, over a real socket."""

import errno
import gc
import shutil
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from lorikeet_proto import shard_pb2 as messages
from lorikeet_proto.shard_pb2_grpc import ShardStub, add_ShardServicer_to_server
from lorikeet_server.adapters.loader import AdapterLoader, LoadedAdapter
from lorikeet_server.errors import RefusalError
from lorikeet_server.service import ShardService
from tests.support.shard_rig import CLEARLY_WRONG, FLOAT32_TOLERANCE, Shard, sampling
from tests.support.tiny_models import Judge, prompt, write_adapter


@pytest.fixture
def host_tier_bytes():
    return 0


@pytest.fixture
def stub(phi3, host_tier_bytes):
    server = grpc.server(ThreadPoolExecutor(2))
    model = replace(Shard(phi3, "reference").model, host_tier_bytes=host_tier_bytes)
    service = ShardService(model, give_up=pytest.fail)
    add_ShardServicer_to_server(service, server)
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        server.add_insecure_port(f"unix:{folder}/shard")
        server.start()
        with grpc.insecure_channel(f"unix:{folder}/shard") as channel:
            stub = ShardStub(channel)
            stub.steps = service.steps
            yield stub
        server.stop(None).wait()


def first_outcome(stub, tokens, adapter):
    start = messages.Start(tokens=tokens, prompt_length=len(tokens), sampling=sampling(), adapter=adapter)
    work = messages.Work(count=len(tokens), new_blocks=[0], sample=True)
    response = stub.steps()(messages.StepRequest(starts=[start], work=[work]))()
    return response.outcomes[0]


def test_an_adapter_serves_between_its_load_and_its_unload(stub, phi3, tmp_path):
    folder, tokens = str(write_adapter(tmp_path, phi3)), prompt(9)
    size = stub.CheckAdapter(messages.CheckAdapterRequest(folder=folder)).size_bytes
    assert first_outcome(stub, tokens, 0).error
    loaded = stub.LoadAdapter(messages.LoadAdapterRequest(adapter=0, folder=folder, max_bytes=size))
    assert len(loaded.digest) == 32
    outcome = first_outcome(stub, tokens, 0)
    assert abs(Judge(phi3, folder).logprobs(tokens)[-1, outcome.token] - outcome.logprob) < FLOAT32_TOLERANCE
    assert abs(Judge(phi3).logprobs(tokens)[-1, outcome.token] - outcome.logprob) > CLEARLY_WRONG
    stub.UnloadAdapter(messages.UnloadAdapterRequest(adapter=0))
    assert first_outcome(stub, tokens, 0).error


@pytest.mark.parametrize("host_tier_bytes", [1 << 20])
def test_the_host_tier_brings_back_an_adapter_but_never_an_older_version(stub, phi3, tmp_path):
    def digest(version):
        load = messages.LoadAdapterRequest(folder=str(tmp_path), max_bytes=1 << 20, version=version)
        loaded = stub.LoadAdapter(load)
        stub.UnloadAdapter(messages.UnloadAdapterRequest())
        return loaded.digest

    write_adapter(tmp_path, phi3, r=2)
    first = digest("first")
    write_adapter(tmp_path, phi3, r=3)
    assert digest("second") != first
    assert digest("first") == first
    held = stub.ListHostTier(messages.ListHostTierRequest()).adapters
    assert [adapter.version for adapter in held] == ["second", "first"]
    stub.DropFromHostTier(held[1])
    assert digest("first") != first


def test_an_unload_lets_go_of_the_weights(stub, monkeypatch):
    class Packed:
        pass

    loads = [LoadedAdapter(Packed(), 100, b"digest", 1)]
    packed = weakref.ref(loads[0].packed)
    monkeypatch.setattr(AdapterLoader, "load", lambda *_: loads.pop())
    stub.LoadAdapter(messages.LoadAdapterRequest(adapter=3))
    assert packed() is not None
    stub.UnloadAdapter(messages.UnloadAdapterRequest(adapter=3))
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RefusalError("the reason"), "the reason"),
        (RefusalError("é" * 10**5), "éé"),
        (MemoryError(), "Memory"),
        (OSError(errno.EIO, "Input/output error"), "the server's disk failed"),
    ],
    ids=["refusal", "long refusal", "surprise", "disk"],
)
def test_a_failed_load_gives_its_reason_and_the_shard_serves_on(stub, monkeypatch, error, reason):
    def fail(*_):
        raise error

    monkeypatch.setattr(AdapterLoader, "load", fail)
    for _ in range(20):  # past its soft limit, gRPC drops headers at random
        with pytest.raises(grpc.RpcError) as failure:
            stub.LoadAdapter(messages.LoadAdapterRequest())
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert reason in failure.value.details()
    assert not first_outcome(stub, [1], None).error


@pytest.mark.parametrize("lost", ["", "adapter_config.json", "adapter_model.safetensors"])
def test_files_that_vanish_after_the_check_are_laid_on_the_disk(stub, phi3, tmp_path, lost):
    folder = write_adapter(tmp_path / "adapter", phi3)
    stub.CheckAdapter(messages.CheckAdapterRequest(folder=str(folder)))
    (folder / lost).unlink() if lost else shutil.rmtree(folder)
    with pytest.raises(grpc.RpcError, match="missing from the server's disk"):
        stub.LoadAdapter(messages.LoadAdapterRequest(folder=str(folder), max_bytes=1 << 20))


def test_stuck_checks_and_loads_leave_the_threads_of_steps_and_probes_alone(stub, monkeypatch):
    entered, freed = threading.Semaphore(0), threading.Event()

    def stick(*_):
        entered.release()
        freed.wait(120)
        raise RefusalError("late")

    monkeypatch.setattr(AdapterLoader, "check", stick)
    monkeypatch.setattr(AdapterLoader, "load", stick)
    calls = [stub.CheckAdapter.future(messages.CheckAdapterRequest()) for _ in range(40)]
    calls += [stub.LoadAdapter.future(messages.LoadAdapterRequest()) for _ in range(40)]
    try:
        assert all(entered.acquire(timeout=60) for _ in range(2))  # as many as the server has threads
        assert stub.Info(messages.InfoRequest(), timeout=60).model_type == "phi3"
        assert not first_outcome(stub, [1], None).error
    finally:
        freed.set()
    assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}
