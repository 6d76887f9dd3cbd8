"""What the chart makes of its values, and which it refuses."""

import argparse
import json

import pytest
import yaml

from lorikeet.config.parsing import add_flags, read_settings

from .chart import CHART, CHECKOUT, TEMPLATE, container_of, pod_of, render
from .pods import image_variables
from .programs import run


def settings_of(values):
    """What the server reads from its pod's arguments and variables."""
    container = container_of(render(values)["Deployment/lorikeet"])
    variables = {variable["name"]: variable["value"] for variable in container.get("env", [])}
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser)
    return read_settings(vars(parser.parse_args(container["args"])), image_variables() | variables)[0]


def test_flags_of_each_type_reach_the_server():
    flags = {
        "payload-limit": 20_000_000,
        "watermark-gamma": 0.25,
        "json-output": True,
        "return-full-text": False,
        "cors-allow-credentials": True,
        "prefix-caching": False,
        "served-model-name": ["one", "two"],
        "chat-template": "{{ \"a\": 'b' }}\n# c=d",
        "revision": None,
        "lora-modules": ["a=org/a", "b=org/b"],
        "otlp-endpoint": "http://127.0.0.1:4317",
        "shard-timeout": 300,
        "speculate": 3,
    }
    settings = settings_of({"flags": flags})
    assert (settings.payload_limit, settings.watermark_gamma) == (20_000_000, 0.25)
    assert (settings.json_output, settings.return_full_text) == (True, False)
    assert (settings.cors_allow_credentials, settings.prefix_caching) == (True, False)
    assert (settings.served_model_name, settings.chat_template) == (("one", "two"), flags["chat-template"])
    assert (len(settings.lora_modules), settings.otlp_endpoint) == (2, flags["otlp-endpoint"])
    assert (settings.shard_timeout, settings.speculate) == (300, 3)
    assert (settings.hostname, settings.port, settings.grpc_port) == ("0.0.0.0", 8000, 50051)


@pytest.mark.parametrize("example", sorted((CHART / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_server_takes_the_flags_of_each_example(example):
    values = yaml.safe_load(example.read_text())
    settings = settings_of(values)
    assert settings.model_id == values["flags"]["model-id"]
    gpus = values["deployment"]["resources"]["limits"].get("nvidia.com/gpu")
    assert (settings.device, settings.num_shard) == (("cuda", gpus) if gpus else ("cpu", 1))


def test_values_in_the_form_of_lorax_carry_over():
    arguments = {
        "--model-id": "org/m",
        "--max-input-length": "700",
        "--eager-prefill": "false",
        "--compile": "",
    }
    deployment = {
        "replicas": 3,
        "args": [{"name": name, "value": value} for name, value in arguments.items()],
        "env": [{"name": "HUGGING_FACE_HUB_TOKEN", "value": ""}],
        "resources": {"limits": {"nvidia.com/gpu": "2"}},
        "livenessProbe": {"httpGet": {"path": "/health"}, "failureThreshold": 100},
        "readinessProbe": {},
        "additionalLabels": {"team": "ml"},
        "priorityClassName": "high",
    }
    values = {"deployment": deployment, "service": {"name": "lorax", "serviceType": "NodePort", "port": 81}}
    settings, objects = settings_of(values), render(values)
    assert (settings.model_id, settings.max_input_tokens) == ("org/m", 700)
    server, service = objects["Deployment/lorikeet"], objects["Service/lorax"]["spec"]
    assert (server["spec"]["replicas"], server["metadata"]["labels"]["team"]) == (3, "ml")
    assert pod_of(server)["priorityClassName"] == "high"
    assert container_of(server)["resources"] == deployment["resources"]
    probe = container_of(server)["livenessProbe"]
    assert (probe["httpGet"], probe["failureThreshold"]) == ({"path": "/health", "port": "http"}, 100)
    assert (service["type"], service["ports"][0]["port"]) == ("NodePort", 81)


def test_a_pod_is_not_killed_before_its_drain_ends():
    values = {
        "deployment": {"drain": {"delaySeconds": 20, "timeoutSeconds": 300}},
        "steering": {"enabled": True},
    }
    assert settings_of(values).graceful_termination_timeout == 300
    objects = render(values)
    for deployment in (objects["Deployment/lorikeet"], objects["Deployment/lorikeet-steering"]):
        assert container_of(deployment)["lifecycle"]["preStop"]["sleep"]["seconds"] == 20
        assert pod_of(deployment)["terminationGracePeriodSeconds"] > 320


def test_the_monitor_and_the_pool_select_the_replicas_alone():
    pool = {"enabled": True, "endpointPicker": {"name": "picker"}}
    objects = render(
        {"inferencePool": pool, "serviceMonitor": {"enabled": True}, "steering": {"enabled": True}}
    )

    def selected(spec, kind, labelled):
        wanted = spec["selector"]["matchLabels"].items()
        candidates = [item for item in objects.values() if item["kind"] == kind]
        return [item for item in candidates if wanted <= labelled(item)["metadata"]["labels"].items()]

    monitor, pool = objects["ServiceMonitor/lorikeet"]["spec"], objects["InferencePool/lorikeet"]["spec"]
    [service] = selected(monitor, "Service", lambda service: service)
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    [server] = selected(pool, "Deployment", lambda deployment: deployment["spec"]["template"])
    assert {"name": "http", "containerPort": pool["targetPorts"][0]["number"]} in container_of(server)[
        "ports"
    ]


def test_the_chart_has_the_version_of_the_package():
    """It is part of the image's default tag."""
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (CHECKOUT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        ({"deployment": {"replica": 2}}, "'replica' not allowed"),
        ({"device": "gpu"}, "must be one of 'cuda', 'cpu'"),
        ({"deployment": {"args": {"modelId": "org/m"}}}, "want array"),
        ({"flags": {"port": 80}}, "use the value deployment.ports.http"),
        ({"flags": {"api-key": "in plain sight"}}, "use the value secrets.apiKey"),
        ({"deployment": {"args": [{"name": "--device", "value": "cpu"}]}}, "use the value device"),
        ({"deployment": {"env": [{"name": "PORT", "value": "80"}]}}, "use the value deployment.ports.http"),
        (
            {"secrets": {"apiKey": {"name": "k"}}, "deployment": {"env": [{"name": "API_KEY"}]}},
            "leave one out",
        ),
        ({"inferencePool": {"enabled": True}}, "set inferencePool.endpointPicker.name"),
        ({"serviceAccount": {"create": False, "annotations": {"a": "b"}}}, "set serviceAccount.create"),
    ],
)
def test_wrong_values_are_refused(values, remedy):
    done = run(*TEMPLATE, input=json.dumps(values))
    assert done.returncode == 1
    assert remedy in done.stderr
