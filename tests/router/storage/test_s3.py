import asyncio
import fcntl
import json
from datetime import datetime

import boto3
import pytest
from botocore.config import Config
from moto.s3.models import s3_backends

from lorikeet_router.adapters.ids import AdapterName
from lorikeet_router.adapters.resolver import Resolver
from lorikeet_router.config import NamedAdapter
from lorikeet_router.errors import AdapterError, AdapterNotFoundError, LaunchError
from lorikeet_router.storage import model_download
from lorikeet_router.storage.location import File
from lorikeet_router.storage.model_name import parse_model_name
from lorikeet_router.storage.model_source import find_model
from lorikeet_router.storage.s3 import S3Client
from lorikeet_router.storage.s3_address import S3Address
from tests.support.http_app import source_config
from tests.support.mock_hub import ADAPTER
from tests.support.mock_s3 import serve_mock_s3

WEIGHTS = "adapter_model.safetensors"
TEAM = (S3Address.parse("adapters/team"),)


@pytest.fixture(autouse=True)
def s3(monkeypatch):
    with serve_mock_s3(monkeypatch) as mock:
        mock.put("adapters/team/a", ADAPTER | {"optimizer.pt": b"large"})
        mock.requests.clear()
        yield mock


def test_fifty_requests_and_every_spelling_share_one_download(start, s3):
    server = start(adapter_root=TEAM)
    (files,) = server.find_at_once("s3://adapters/team/a", 50)
    assert (files.source, files.private) == ("s3", False)
    assert {path.name: path.read_bytes() for path in files.folder.iterdir()} == ADAPTER
    for name in [("a",), ("a", "s3"), ("a", "local"), ("adapters/team/a/", "s3")]:
        assert server.find(*name) == files
    assert start(allowed_s3_buckets=TEAM, default_adapter_source="hub").find("s3://adapters/team/a") == files
    assert sorted(s3.downloads) == sorted(ADAPTER)


def test_only_what_the_operator_names_is_asked_for(start, s3):
    for address in ("secrets/team/a", "adapters/team-b", "adapters/b"):
        s3.put(address, ADAPTER)
    s3.requests.clear()
    with pytest.raises(AdapterNotFoundError, match="S3 is off until"):
        start().find("s3://adapters/team/a")
    with pytest.raises(AdapterNotFoundError, match="'s3' is turned off"):
        start(allowed_s3_buckets=TEAM, allowed_adapter_sources=("local",)).find("s3://adapters/team/a")
    server = start(adapter_root=TEAM)
    for name in (
        "s3://secrets/team/a",
        "s3://adapters/team-b",
        "s3://adapters/team/../b",
        "../b",
        "..\\b",
        "\ud800",
    ):
        with pytest.raises(AdapterNotFoundError, match="--allowed-s3-buckets"):
            server.find(name, "s3")
    assert s3.requests == []
    with pytest.raises(AdapterNotFoundError):
        server.find("%2e%2e/b")


def test_the_hub_comes_after_a_root_and_an_upload_is_found_at_once(start, s3, hub):
    server = start(adapter_root=TEAM)
    hub.publish("org/a")
    assert server.find("org/a").source == "hub"
    with pytest.raises(AdapterNotFoundError):
        server.find("new one+é")
    s3.put("adapters/team/new one+é", ADAPTER)
    assert server.weights("new one+é") == b"weights"


def test_a_new_upload_takes_effect_once_it_is_at_rest(start, s3, clock):
    server = start(adapter_root=TEAM)
    clock.ahead = -600  # so that the next look is due when the upload is fresh
    old = server.find("a")
    s3.put("adapters/team/a", {WEIGHTS: b"new, beside the old config"})
    clock.ahead = 1
    assert server.find("a") == old
    s3.put("adapters/team/a", {"adapter_config.json": b"{}"})
    clock.ahead = 602
    assert (server.find("a").folder / "adapter_config.json").read_bytes() == b"{}"


def test_a_repair_needs_no_wait_in_a_prefix_that_a_flag_names(s3, tmp_path):
    address = "s3://adapters/team/a"
    named = NamedAdapter("mine", AdapterName(address), S3Address.parse(address))
    resolver = Resolver(source_config(tmp_path))
    asyncio.run(resolver.resolve_named(named))
    s3.put("adapters/team/a", {WEIGHTS: b"repaired"})
    resolver.invalidate(address)
    assert (asyncio.run(resolver.resolve_named(named)).folder / WEIGHTS).read_bytes() == b"repaired"


def test_an_object_replaced_during_the_download_never_gets_the_old_version(start, s3):
    s3.faults = [lambda: s3.put("adapters/team/a", {WEIGHTS: b"WEIGHTS"})]
    assert start(adapter_root=TEAM).find("a") == start(adapter_root=TEAM).find("a")
    assert start(adapter_root=TEAM).weights("a") == b"WEIGHTS"


def test_faults_fail_one_try_and_a_cached_copy_outlasts_an_outage(start, s3):
    server = start(adapter_root=TEAM)
    for s3.status, s3.faults, message in [
        ("403 Forbidden", [], "refuses the server's credentials"),
        ("503 Slow Down", [], "no usable answer"),
        (None, ["cut"] * 3, "try again"),
    ]:
        with pytest.raises(AdapterError, match=message) as raised:
            server.find("a")
        assert s3.url not in str(raised.value)
    files = server.find("a")
    with pytest.raises(AdapterNotFoundError, match="no such bucket"):
        start(allowed_s3_buckets=(S3Address("absent"),)).find("s3://absent/a")
    s3.status = "503 Slow Down"
    assert start(adapter_root=TEAM).find("a") == files


def test_a_profile_and_loraxs_endpoint_variable(start, s3, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("[ours]\naws_access_key_id=from-profile\naws_secret_access_key=dummy\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "ours")
    monkeypatch.setenv("S3_ENDPOINT_URL", s3.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.url}/elsewhere")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    start(adapter_root=TEAM).find("a")
    assert all("Credential=from-profile/" in authorization for *_, authorization in s3.requests)


def test_a_workloads_identity(start, s3, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "identity"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/server")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", s3.url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    server = start(adapter_root=TEAM)
    with pytest.raises(AdapterError, match="credentials"):
        server.find("a")
    (tmp_path / "identity").write_text("a dummy identity")
    assert server.weights("a") == b"weights"
    signatures = [authorization for method, _, authorization in s3.requests if method == "GET"]
    assert signatures and all("Credential=ASIA" in signature for signature in signatures)


def test_a_model_is_approved_before_its_weights_and_downloaded_once(s3):
    index = json.dumps({"weight_map": {"a": "part.safetensors"}}).encode()
    model = {"config.json": b"{}", "model.safetensors.index.json": index, "part.safetensors": b"weights"}
    s3.put("adapters/base", model | {"modeling.py": b"unwanted"})
    shown = []

    def find(model_id="s3://adapters/base/"):
        return find_model(parse_model_name(model_id, None), lambda _: shown.append(s3.downloads))

    source = find()
    assert {path.name: path.read_bytes() for path in source.folder.iterdir()} == model
    assert find() == source
    assert (shown, s3.downloads) == ([list(model)[:2]], list(model))
    s3.put("adapters/base", {"part.safetensors": b"newer"})
    assert (find().folder / "part.safetensors").read_bytes() == b"newer"
    for model_id, message in [("s3://adapters/none", "has no objects"), ("s3://absent/a", "no such bucket")]:
        with pytest.raises(LaunchError, match=message):
            find(model_id)


def test_a_model_download_does_not_wait_for_good_on_another_process(s3, monkeypatch):
    monkeypatch.setattr(model_download, "LOCK_SECONDS", 0.05)
    s3.put("adapters/base", {"config.json": b"{}", "model.safetensors": b"weights"})
    address = parse_model_name("s3://adapters/base", None)
    folder = find_model(address, None).folder
    with folder.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert find_model(address, None).folder == folder
        with pytest.raises(LaunchError, match="another process has held"):
            find_model(address, lambda _: None)


def test_retry_after_is_honoured_and_passed_on(start, s3, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    s3.slow_downs = ["120"]
    with pytest.raises(AdapterError, match="try again in 120 seconds") as raised:
        start(adapter_root=TEAM).find("a")
    assert raised.value.retry_after == 120
    s3.slow_downs = ["7"]
    assert start(adapter_root=TEAM).weights("a") == b"weights"
    assert [pause for pause in pauses if pause] == [7]


def test_odd_keys_hide_no_adapter(start, s3):
    odd = ["logs//run.txt", "/doubled", "", "tab\there", "bell\a", "100%+é &", "x/../y"]
    for key in odd:
        s3_backends["123456789012"]["aws"].put_object("adapters", f"team/a/{key}", b"")
    assert start(adapter_root=TEAM).weights("a") == b"weights"

    async def keys():
        return {key async for key in S3Client().keys(TEAM[0], "a/")}

    assert asyncio.run(keys()) == {f"a/{key}" for key in (*odd, *ADAPTER, "optimizer.pt")}


def test_an_adapter_is_found_behind_a_page_of_other_keys(start, s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    s3.put("adapters/team/a", dict.fromkeys("012", b""))
    assert start(adapter_root=TEAM).weights("a") == b"weights"
    assert sum(path == "/adapters" for _, path, _ in s3.requests) == 3


def test_requests_are_signed_as_boto3_signs_them(s3, monkeypatch):
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2026, 1, 1))
    s3.put("adapters/team/new one+é", ADAPTER)
    address, buckets = S3Address.parse("adapters/team/new one+é"), S3Client()

    async def ours():
        await buckets.list(address)
        return [chunk async for chunk in buckets.read(address, File(WEIGHTS, 7, ""))]

    assert asyncio.run(ours()) == [b"weights"]
    client = boto3.Session().client(
        "s3", "us-east-1", config=Config(response_checksum_validation="when_required")
    )
    client.list_objects_v2(Bucket="adapters", Prefix="team/new one+é/", Delimiter="/")
    client.get_object(Bucket="adapters", Key=f"team/new one+é/{WEIGHTS}")["Body"].read()
    assert s3.requests[:2] == s3.requests[2:]


def test_a_runs_checkpoints(start, s3, clock):
    for step, files in {9: ADAPTER, 10: ADAPTER | {WEIGHTS: b"ten"}, 11: {WEIGHTS: b"eleven"}}.items():
        s3.put(f"adapters/team/run/checkpoint-{step}", files)
    server, run = start(adapter_root=TEAM), "s3://adapters/team/run"
    with pytest.raises(AdapterNotFoundError, match="checkpoint-11, checkpoint-10, checkpoint-9"):
        server.find("run")
    with pytest.raises(LaunchError, match="checkpoint-11, checkpoint-10, checkpoint-9"):
        find_model(parse_model_name(run, None), None)
    assert server.weights("run/latest") == b"ten"
    assert (find_model(parse_model_name(f"{run}/latest", None), None).folder / "adapter_config.json").exists()
    s3.put("adapters/team/run/checkpoint-11", {"adapter_config.json": b"{}"})
    clock.ahead = 601
    assert server.weights("run/latest") == b"eleven"


def test_a_load_sees_an_upload_at_once_for_every_spelling_and_takes_no_outage_copy(start, s3):
    server = start(adapter_root=TEAM)
    assert server.weights("a") == server.weights("s3://adapters/team/a") == b"weights"
    s3.put("adapters/team/a", {WEIGHTS: b"newer"})
    assert server.weights("a", fresh=True) == server.weights("s3://adapters/team/a") == b"newer"
    s3.status = "503 Slow Down"
    with pytest.raises(AdapterError, match="no usable answer"):
        server.find("a", fresh=True)
    assert start(adapter_root=TEAM).weights("a") == b"newer"
