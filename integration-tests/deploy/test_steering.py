"""The chart's HAProxy, before stand-ins that tell which of them got a request."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import httpx
import pytest

from ..support.server import PATIENCE, wait_until
from .chart import free_pod_ports
from .echo import start_echo
from .pods import start_proxy
from .programs import output

ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.5"]
NAMES = [f"org/adapter-{number}" for number in range(12)]
# What a parser could stumble over: a decoy, escapes, and a backslash before the closing quote.
PROMPT = '{"model": "decoy"} } \u00e9 \U0001f99c \\' * 100
HTTP = httpx.Client(timeout=PATIENCE, trust_env=False, headers={"Connection": "close"})


def send(proxy, body, path="/", **headers):
    """The address of the replica that got it."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    response = HTTP.post(proxy.url + path, content=content, headers=headers)
    assert response.status_code == 200
    assert response.json()["bytes"] == len(content)
    return response.json()["address"]


def home_of(proxy, name):
    return send(proxy, {}, **{"x-adapter-id": quote(name, safe="/,")})


@contextmanager
def fleet(addresses=ADDRESSES, **steering):
    ports, values = free_pod_ports(), {"flags": {"model-id": "org/base@v2"}, "steering": steering}
    with ExitStack() as stack:
        echoes = {address: stack.enter_context(start_echo(address, ports["http"])) for address in addresses}
        proxy = stack.enter_context(start_proxy(values, ports, addresses))
        proxy.wait_for_probe("readinessProbe")
        wait_until(lambda: {send(proxy, {}) for _ in range(30)} == set(addresses))
        yield proxy, echoes


@contextmanager
def holding(proxy, echoes, name, count):
    """Keeps requests open, and yields how many each replica has."""
    with ThreadPoolExecutor(count) as pool:
        try:
            answers = []
            for _ in range(count):
                answers.append(pool.submit(send, proxy, {"model": name}, "/hold"))
                wait_until(lambda: sum(len(echo.held) for echo in echoes.values()) == len(answers))
            yield Counter({address: len(echo.held) for address, echo in echoes.items() if echo.held})
        finally:
            for echo in echoes.values():
                echo.release.set()
        for answer in answers:
            answer.result()


@pytest.fixture(scope="module")
def proxy():
    with fleet() as (proxy, _):
        yield proxy


BODIES = {
    "native": lambda name: {"inputs": PROMPT, "parameters": {"stop": ["a"], "adapter_id": name}},
    "openai": lambda name: {"messages": [{"content": PROMPT, "model": "decoy"}], "model": name},
    "after the base's id": lambda name: {"model": f"org/base:{name}"},
    "after a schema": lambda name: {"tools": [{"parameters": {"adapter_id": "decoy"}}], "model": name},
    "at the payload limit": lambda name: {"prompt": "x" * 1_999_900, "model": name},
    "after token ids": lambda name: {"prompt": [12345] * 131_072, "model": name},
    "unescaped": lambda name: json.dumps({"model": name}, ensure_ascii=False, indent=2).encode(),
    "a blend of one": lambda name: {"parameters": {"merged_adapters": {"ids": [name], "weights": [1]}}},
    "loading": lambda name: {"lora_path": "decoy", "lora_name": name},
}


@pytest.mark.parametrize("form", BODIES)
def test_a_name_in_the_body_goes_where_the_header_goes(proxy, form):
    names = [*NAMES, 'caf\u00e9 "100%"', "\U0001f99c\\", "a\u00e9ab"]
    homes = [home_of(proxy, name) for name in names]
    assert len(set(homes)) > 1
    assert [send(proxy, BODIES[form](name)) for name in names] == homes


def test_a_blend_goes_by_all_its_ids(proxy):
    for name in NAMES:
        body = {"model": "org/base", "merged_adapters": {"ids": ["first", name], "merge_strategy": "cat"}}
        assert send(proxy, body) == home_of(proxy, f"first,{name}")


@pytest.mark.parametrize(
    "body",
    [{"inputs": "Hi"}, {"model": "org/base"}, {"model": "tgi"}, {"model": ""}, b'}}{"model": "cut', b""],
)
def test_requests_without_an_adapter_go_anywhere(proxy, body):
    assert {send(proxy, body) for _ in range(80)} == set(ADDRESSES)


def test_a_body_past_the_buffer_arrives_whole(proxy):
    """It is for the replica to refuse it."""
    assert send(proxy, {"prompt": "x" * 5_000_000, "model": NAMES[0]}) in ADDRESSES


def test_the_header_steers_without_a_large_buffer():
    with fleet(bodyBytes=0) as (proxy, _):
        for name in NAMES:
            assert send(proxy, {"prompt": "x" * 200_000}, **{"x-adapter-id": name}) == home_of(proxy, name)


def test_a_proxy_that_starts_after_a_replica_has_gone_agrees_with_the_others(proxy):
    if output("haproxy", "-v").startswith("HAProxy version 2."):
        pytest.skip("needs HAProxy 3.0")
    gone, *others = ADDRESSES
    homes = {name: home for name in NAMES if (home := home_of(proxy, name)) != gone}
    with fleet(others) as (later, _):
        assert {name: home_of(later, name) for name in homes} == homes


def test_a_busy_adapter_spills_over_only_past_the_light_load():
    with fleet(lightLoad=8) as (proxy, echoes):
        home = home_of(proxy, NAMES[0])
        with holding(proxy, echoes, NAMES[0], 8 + 32) as held:
            assert held.most_common(1)[0][0] == home
            assert 8 + 32 / 4 < held[home] <= 8 + 1.5 * 32 / 4


def test_only_the_adapters_of_a_draining_replica_move():
    with fleet() as (proxy, echoes):
        homes = {name: home_of(proxy, name) for name in NAMES}
        draining = homes[NAMES[0]]
        echoes[draining].status = 503
        for name, home in homes.items():
            now = home_of(proxy, name)
            assert now != draining if home == draining else now == home


def test_a_full_proxy_passes_its_probes_and_a_stopped_one_finishes_its_requests():
    with fleet(maxConnections=4) as (proxy, echoes):
        with holding(proxy, echoes, NAMES[0], 4):
            assert proxy.probe("livenessProbe") == 200
            proxy.process.send_signal(signal.SIGUSR1)  # the image's stop signal
            wait_until(lambda: proxy.probe("readinessProbe") is None)
        assert proxy.process.wait(PATIENCE) == 0
