"""The metrics and the log's lines, on the fake engine. Traces are in integration-tests."""

import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.engine.interface import Occupancy, StepReport
from lorikeet_router.errors import GenerationError
from lorikeet_router.monitoring import counts
from lorikeet_router.text.tokenizer import Tokenizer
from tests.support.fake_engine import write_adapter

ODD = 'a"\\é{x}'  # a label's value that needs escapes


def generate(client, headers=None, **parameters):
    body = {"inputs": "the fox", "parameters": {"max_new_tokens": 3} | parameters}
    return client.post("/generate", json=body, headers=headers)


def scrape(client):
    """name -> the values of its labels -> the number"""
    found = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            found.setdefault(sample.name, {})[tuple(sample.labels.values())] = sample.value
    return found


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "lorikeet_router.requests")
    return lambda: [
        {"route": one.getMessage(), **one.fields} for one in caplog.records if hasattr(one, "fields")
    ]


def test_requests_are_counted_under_both_names(client, engine, pirate, tokenizer):
    generate(client), generate(client, adapter_id="pirate"), generate(client, adapter_id="pirate")
    generate(client, top_p=2), generate(client, adapter_id="nobody")
    engine.script = [70, GenerationError("no")]
    client.post("/generate_stream", json={"inputs": "the fox"})
    found, prompt = scrape(client), len(tokenizer.encode("the fox"))
    for prefix in ("lorax", "tgi"):
        assert (found[f"{prefix}_request_count"], found[f"{prefix}_request_success"]) == ({(): 6}, {(): 3})
        failures = {cause: count for (cause,), count in found[f"{prefix}_request_failure"].items() if count}
        assert failures == {"validation": 1, "download_adapter": 1, "generation": 1}
        assert found[f"{prefix}_request_input_length_sum"] == {(): 3 * prompt}
        buckets = found[f"{prefix}_request_generated_tokens_bucket"]
        assert [buckets[(edge,)] for edge in ("2", "4", "+Inf")] == [0, 3, 3]
    assert found["lorikeet_adapter_generated_tokens_total"] == {("(base)",): 3 + 1, ("pirate",): 6}
    assert found["lorikeet_adapter_prompt_tokens_total"][("pirate",)] == 2 * prompt


def test_steps_are_counted_and_a_bucket_includes_its_edge(client, engine):
    client.app.state.server.models.first.counts.step_done(StepReport(4, 100, 3, 0.5))
    client.app.state.server.models.first.counts.step_done(StepReport(4, 0, 4, 0.25))
    client.app.state.server.models.first.counts.drafts_checked(5, 2)
    found = scrape(client)
    assert found["tgi_batch_inference_duration_sum"] == {("prefill",): 0.5, ("decode",): 0.25}
    assert found["lorikeet_step_tokens_total"] == {("prefill",): 100, ("decode",): 7}
    assert [found["lorax_batch_next_size_bucket"][(edge,)] for edge in ("2", "4")] == [0, 2]
    assert (found["lorikeet_drafted_tokens_total"], found["lorikeet_accepted_tokens_total"]) == (
        {(): 5},
        {(): 2},
    )


def test_a_gateway_reads_what_is_resident_and_no_private_name(client, engine, hub, tmp_path):
    for name in (ODD, "cold"):
        write_adapter(tmp_path / "adapters" / name, name.encode())
    hub.publish("org/secret")
    hub.tokens["org/secret"] = ["hf_mine"]
    for name in (ODD, "org/secret", "cold"):
        assert generate(client, adapter_id=name, api_token="hf_mine").status_code == 200
    odd, secret, cold = (job.adapter for job in engine.jobs)
    engine.held = Occupancy(7, 2, 128, frozenset(), frozenset({cold, odd}), frozenset({odd, secret}), 1 << 18)
    found, model = scrape(client), ("org/base", "0")
    assert list(found["vllm:lora_requests_info"]) == [("8", ODD, "cold")]
    assert (found["vllm:num_requests_waiting"], found["vllm:num_requests_running"]) == (
        {model: 7},
        {model: 2},
    )
    assert found["vllm:kv_cache_usage_perc"] == found["vllm:gpu_cache_usage_perc"] == {model: 0.25}
    assert found["lorax_queue_length"] == found["tgi_queue_size"] == {(): 7}
    assert found["lorikeet_adapter_requests_total"] == {(ODD,): 1, ("(private)",): 1, ("cold",): 1}


def test_adapters_labels_are_bounded_and_an_idle_one_gives_way():
    def add(name, now, tenant=""):
        adapter = SimpleNamespace(id=name, private=False, members=())
        requests._usage_of(adapter, tenant, now).add(
            SimpleNamespace(prompt_tokens=1, generated_tokens=1), now
        )

    requests = counts.RequestCounts()
    for number in range(1000):
        add(str(number), 0)
    assert len(requests.by_adapter) == 257 and requests.by_adapter['adapter="(other)"'].requests == 744
    add("0", 4000), add("new", 4000)
    assert len(requests.by_adapter) == 257
    assert [f'adapter="{name}"' in requests.by_adapter for name in ("0", "1", "new")] == [True, False, True]
    for number in range(1000):
        add(f"late {number}", 4000, "late")
    assert sum("late" in label for label in requests.by_adapter) == 255 - 1  # the idle ones gave way
    for number in range(1000):
        add(f"newcomer {number}", 4000, "newcomer")
    assert sum("newcomer" in label for label in requests.by_adapter) == 127


@pytest.mark.skipif(not shutil.which("promtool"), reason=".ci/promtool brings it")
def test_promtool_objects_only_to_the_colon_in_the_gateways_names(client_with, tmp_path):
    def check(lines):
        text = "".join(lines)
        done = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
        return done.returncode, sorted((done.stdout + done.stderr).splitlines())

    write_adapter(tmp_path / "adapters" / ODD)
    with client_with(api_key="own", tenant_keys=(Tenant("acme", ("a",), ("*",)),)) as client:
        assert generate(client, {"authorization": "Bearer a"}, adapter_id=ODD).status_code == 200
        page = client.get("/metrics", headers={"authorization": "Bearer own"}).text.splitlines(keepends=True)
    assert len(page) > 500 and check(line for line in page if "vllm:" not in line) == (0, [])
    names = sorted(line.split()[2] for line in page if line.startswith("# TYPE vllm:"))
    assert check(page) == (3, [f"{name} metric names should not contain ':'" for name in names])


@pytest.mark.skipif(not shutil.which("promtool"), reason=".ci/promtool brings it")
def test_promtool_takes_the_alerts_in_the_docs_and_their_series_exist(client, tmp_path):
    page = (Path(__file__).parents[3] / "docs/guides/operations.md").read_text()
    (rules,) = re.findall(r"```yaml\n(groups:.*?)```", page, re.S)
    (tmp_path / "rules").write_text(rules)
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules"], check=True)
    assert set() < set(re.findall(r"lor(?:ax|ikeet)_\w+", rules)) <= scrape(client).keys()


def test_a_request_gets_one_line_with_its_id_and_no_secret(client_with, pirate, lines, caplog):
    with client_with(tenant_keys=(Tenant("acme", ("s3cret",), ("pirate",)),)) as client:
        key = {"authorization": "Bearer s3cret"}
        ids = [
            response.headers["x-request-id"]
            for response in (
                generate(client, key | {"x-request-id": "mine-1"}, adapter_id="pirate", api_token="s3cret"),
                generate(client, key | {"x-request-id": "not one"}, adapter_name="the fox"),
                client.post("/a%0Ab?key=s3cret", headers={"authorization": "Bearer s3cret?"}),
            )
        ]
        client.get("/health"), client.get("/info", headers=key)
    answered, refused, stranger = lines()
    assert [line["request_id"] for line in lines()] == ids and ids[0] == "mine-1" and len(ids[1]) == 32
    expected = {"route": "POST /generate", "status": 200, "tenant": "acme", "adapter": "pirate"}
    assert answered.items() > (expected | {"generated_tokens": 3, "finish": "length"}).items()
    assert {"total_ms", "prepare_ms", "queue_ms", "prefill_ms", "decode_ms"} < answered.keys()
    assert (refused["status"], refused["error"]) == (422, "validation")
    assert (stranger["route"], stranger["status"]) == ("POST /a%0Ab", 401)
    assert "s3cret" not in str(lines()) and "fox" not in str(lines())


def test_every_refusal_is_logged_with_its_reason(client, lines):
    generate(client, top_p=2), generate(client, adapter_id="nobody")
    client.post("/v1/images/edits", json={}), client.get("/generate")
    assert [line["status"] for line in lines()] == [422, 424, 404, 405]
    for line, words in zip(lines(), ("top_p", "--adapter-root", "Not Found", "Not Allowed"), strict=True):
        assert words in line["reason"]


def test_what_a_template_quotes_is_logged_only_for_debugging(client_with, tokenizer, lines, caplog):
    quoting = Tokenizer.load(
        tokenizer.origin.folder, chat_template="{{ raise_exception(messages[0].content) }}"
    )
    body = {"messages": [{"role": "user", "content": "my diary"}]}
    with client_with(quoting) as client:
        client.post("/v1/chat/completions", json=body)
        caplog.set_level(logging.DEBUG, "lorikeet_router.requests")
        client.post("/v1/chat/completions", json=body)
    assert ["my diary" in line["reason"] for line in lines()] == [False, True]
    assert "chat template" in lines()[0]["reason"]


def test_a_start_without_traces_imports_none_of_their_code():
    code = "import sys, lorikeet.commands.serve.server; sys.exit('opentelemetry.sdk' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
