"""Real servers, started as their rendered pods say."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lorikeet import Client

from ..support.models import write_toy_adapter
from ..support.server import PATIENCE, completion, wait_until
from .chart import free_pod_ports, render
from .pods import start_proxy, start_replica

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
ADDRESSES = ["127.0.0.2", "127.0.0.3"]
NAMES = [f"tenant-{number}" for number in range(12)]


@pytest.fixture(scope="module")
def values(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(NAMES):
        write_toy_adapter(root / name, seed)
    return {"flags": {"model-id": str(toy), "adapter-root": str(root)}}


def test_a_pod_passes_its_probes_takes_its_secrets_and_drains(values):
    tenants = 'version = 1\n[tenants.one]\nkeys = ["of-a-tenant"]\nadapters = ["tenant-1"]\n'
    # A Secret that was made from a file ends with a newline.
    secret = {"token": "hf_dummy", "api-key": "of-users\n", "admin-key": "of-admins", "tenant-keys": tenants}
    values = values | {
        "secrets": {field: {"name": "keys"} for field in ("hubToken", "apiKey", "adminKey", "tenantKeys")},
        "autoscaling": {"enabled": True},
        "serviceMonitor": {"enabled": True},
    }
    with start_replica(values, free_pod_ports(), secrets={"keys": secret}) as pod:
        pod.wait_for_probe("startupProbe")
        assert [pod.probe(name) for name in PROBES] == [200, 200, 200]
        assert "is ignored" not in pod.log

        with grpc.insecure_channel(pod.endpoint("grpc"), [("grpc.enable_http_proxy", 0)]) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), PATIENCE)
        assert reply.status == reply.SERVING

        objects = render(values)
        [scrape] = objects["ServiceMonitor/lorikeet"]["spec"]["endpoints"]
        [scaled_by] = objects["HorizontalPodAutoscaler/lorikeet"]["spec"]["metrics"]
        url = f"http://{pod.endpoint(scrape['port'])}{scrape['path']}"
        metrics = httpx.get(url, timeout=PATIENCE, trust_env=False).text
        assert f"\n{scaled_by['pods']['metric']['name']} 0" in metrics

        def allowed(key):
            pod.use_key(key)
            generating = [pod.post("/v1/completions", completion("Hi", name)) for name in NAMES[1:3]]
            loading = pod.post("/v1/load_lora_adapter", {"lora_name": NAMES[1], "lora_path": NAMES[1]})
            return [response.is_success for response in (*generating, loading)]

        assert allowed("of-nobody") == [False, False, False]
        assert allowed("of-a-tenant") == [True, False, False]
        assert allowed("of-admins")[2]
        assert allowed("of-users") == [True, True, False]

        with pod.stream(completion("Once", NAMES[0], max_tokens=None)):
            pod.process.terminate()
            wait_until(lambda: pod.probe("readinessProbe") == 503)
            assert pod.probe("livenessProbe") == 200
        assert pod.wait_for_exit() == 0


def resident(replica):
    return {entry["id"] for entry in replica.get("/adapters").json()["adapters"] if entry["tier"] == "device"}


def test_two_replicas_share_the_adapters_and_one_can_stop(values):
    ports = free_pod_ports()
    with ExitStack() as stack:
        first, second = (stack.enter_context(start_replica(values, ports, address)) for address in ADDRESSES)
        for replica in (first, second):
            replica.wait_for_probe("readinessProbe")
        proxy = stack.enter_context(start_proxy(values, ports, ADDRESSES))
        proxy.wait_for_probe("readinessProbe")
        client = stack.enter_context(Client(proxy.url))

        def ask(name):
            return proxy.complete(completion("Once upon a time", name))

        answers = {name: ask(name) for name in NAMES}
        assert len({tuple(answer.logprobs) for answer in answers.values()}) == len(NAMES)
        for name in NAMES:
            client.generate("Hi", adapter=name, max_tokens=1)
            # Far more than HAProxy's usual buffer of 16 kB.
            parameters = {"truncate": 8, "max_new_tokens": 1, "adapter_id": name}
            assert proxy.post("/generate", {"inputs": "word " * 40_000, "parameters": parameters}).is_success
        with proxy.crowd(NAMES[:3] * 2):
            ours, theirs = resident(first), resident(second)
        assert ours and theirs
        assert sorted([*ours, *theirs]) == sorted(NAMES)

        stopped = threading.Event()

        def traffic():
            for name in cycle(NAMES):
                assert ask(name) == answers[name]
                if stopped.is_set():
                    return

        with ThreadPoolExecutor(3) as pool:
            streams = [pool.submit(traffic) for _ in range(3)]
            try:
                first.process.terminate()
                assert first.wait_for_exit() == 0
            finally:
                stopped.set()
        for stream in streams:
            stream.result()
        assert {name: ask(name) for name in NAMES} == answers
        assert resident(second) == set(NAMES)

        second.close()
        wait_until(lambda: proxy.probe("readinessProbe") == 503)
