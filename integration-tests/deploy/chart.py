"""Renders the chart, and finds things in what it makes."""

import json
from pathlib import Path

import yaml

from .programs import free_ports, output

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "deploy/helm/lorikeet"
TEMPLATE = ("helm", "template", "lorikeet", CHART, "--namespace", "ml", "--values", "-")
REPLICAS_HOST = "lorikeet-replicas.ml.svc.cluster.local"


def render(values):
    """The objects, by "Kind/name"."""
    objects = filter(None, yaml.safe_load_all(output(*TEMPLATE, input=json.dumps(values))))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in objects}


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def container_of(deployment):
    [container] = pod_of(deployment)["containers"]
    return container


def free_pod_ports():
    return dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
