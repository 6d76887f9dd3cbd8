"""The chart, as a real API server judges it."""

import json

import pytest

from .chart import CHART, container_of
from .cluster import start_cluster

EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
EVERYTHING = {
    "flags": {"adapter-root": ["s3://ml/a", "s3://ml/b"], "json-output": True, "prefix-caching": False},
    "secrets": {field: {"name": "keys"} for field in ("hubToken", "apiKey", "adminKey", "tenantKeys")},
    "deployment": {
        "image": {"pullSecrets": ["registry"]},
        "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
        "envFrom": [{"secretRef": {"name": "aws"}}],
        "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}},
        "volumes": [{"name": "adapters", "persistentVolumeClaim": {"claimName": "adapters"}}],
        "volumeMounts": [{"name": "adapters", "mountPath": "/adapters", "readOnly": True}],
        "livenessProbe": {"tcpSocket": {"port": "http"}},
        "nodeSelector": {"pool": "gpu"},
        "additionalPodLabels": {"team": "ml"},
        "additionalPodAnnotations": {"note": "a: b"},
    },
    "service": {"name": "lorax", "serviceType": "LoadBalancer"},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "reader"}},
    "autoscaling": {"enabled": True, "waitingPerReplica": 2.5},
    "steering": {"enabled": True},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.restricted_namespace()


def install(namespace, values, release="lorikeet"):
    return namespace.helm("install", release, CHART, "--values", "-", input=json.dumps(values))


def test_install_upgrade_and_rollback(namespace):
    def state():
        """The model, and the pods that get the requests."""
        model = container_of(namespace.get("deployment/lorikeet"))["args"][-1]
        return model, namespace.get("service/lorikeet")["spec"]["selector"]["app.kubernetes.io/component"]

    assert install(namespace, {"flags": {"model-id": "/models/old"}}) == ""
    assert state() == ("--model-id=/models/old", "server")
    first = namespace.names()

    changes = "flags.model-id=/models/new,steering.enabled=true,autoscaling.enabled=true"
    assert namespace.helm("upgrade", "lorikeet", CHART, "--set", changes) == ""
    assert state() == ("--model-id=/models/new", "steering")
    assert namespace.names() - first == {
        "configmap/lorikeet-steering",
        "deployment.apps/lorikeet-steering",
        "horizontalpodautoscaler.autoscaling/lorikeet",
        "poddisruptionbudget.policy/lorikeet-steering",
    }

    assert namespace.helm("rollback", "lorikeet", "1") == ""
    assert state() == ("--model-id=/models/old", "server")
    assert namespace.names() == first

    assert namespace.helm("uninstall", "lorikeet") == ""
    assert namespace.names() == set()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples_install(namespace, example):
    assert namespace.helm("install", "phi", CHART, "--values", example) == ""


def test_the_pods_of_every_option_are_admitted(namespace):
    """Some of a pod's rules are checked only once it is made from its template."""
    assert install(namespace, EVERYTHING) == ""
    namespace.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})
    for name in ("lorikeet", "lorikeet-steering"):
        template = namespace.get(f"deployment/{name}")["spec"]["template"]
        template["metadata"]["name"] = name
        namespace.create({"apiVersion": "v1", "kind": "Pod"} | template)

    def selected_by(service):
        labels = namespace.get(f"service/{service}")["spec"]["selector"]
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return namespace.kubectl("get", "pods", "--selector", selector, "--output", "name").split()

    assert selected_by("lorax") == ["pod/lorikeet-steering"]
    assert selected_by("lorax-grpc") == selected_by("lorikeet-replicas") == ["pod/lorikeet"]
    annotations = namespace.get("serviceaccount/lorikeet")["metadata"]["annotations"]
    assert annotations["eks.amazonaws.com/role-arn"] == "reader"


@pytest.mark.parametrize("release", ["x" * 53, "7b", "phi-3.5"])
def test_any_name_of_a_release_will_do(namespace, release):
    assert install(namespace, {"steering": {"enabled": True}}, release) == ""


def test_a_pod_security_warning_would_be_seen(namespace):
    values = {"deployment": {"securityContext": {"allowPrivilegeEscalation": True}}}
    assert "would violate PodSecurity" in install(namespace, values)
