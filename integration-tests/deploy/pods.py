"""Does a kubelet's part without a container: starts what a rendered pod says, on an address of loopback."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from ..support.server import Server, wait_until
from .chart import CHECKOUT, REPLICAS_HOST, container_of, pod_of, render
from .programs import LOOPBACK, free_ports, running, status

ENTRYPOINT = CHECKOUT / "deploy/entrypoint.sh"


def image_variables():
    """Those that the Dockerfile gives both images."""
    runtime = (CHECKOUT / "Dockerfile").read_text().partition(" AS runtime\n")[2].partition("\nFROM ")[0]
    pairs = " ".join(re.findall(r"^ENV (.*)", runtime, re.M)).split()
    variables = dict(pair.split("=", 1) for pair in pairs)
    return variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}


class Pod(Server):
    def __init__(self, process, folder, container, address):
        super().__init__(process, folder)
        self._container, self._address = container, address
        self.url = f"http://{self.endpoint('http')}"

    def endpoint(self, port_name):
        [port] = [port["containerPort"] for port in self._container["ports"] if port["name"] == port_name]
        return f"{self._address}:{port}"

    def probe(self, name):
        """The status that this probe gets, or None."""
        request = self._container[name]["httpGet"]
        return status(f"http://{self.endpoint(request['port'])}{request['path']}")

    def wait_for_probe(self, name):
        wait_until(lambda: self.probe(name) == 200 or self.process.poll() is not None)
        assert self.process.poll() is None, "the pod has exited"

    def use_key(self, key):
        self._http.headers["authorization"] = f"Bearer {key}"


@contextmanager
def start_replica(values, ports, address=LOOPBACK, secrets=None):
    """`secrets` has each Secret's texts by their keys."""
    deployment = values.get("deployment", {}) | {"hostname": address, "ports": ports}
    rendered = render(values | {"device": "cpu", "deployment": deployment})["Deployment/lorikeet"]
    container = container_of(rendered)
    assert "command" not in container, "the image's entry point must run"
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        root = Path(folder)
        mounts = _mount(pod_of(rendered), root, secrets)
        env = image_variables() | {"TMPDIR": "/tmp"} | _variables(container, secrets)
        for name, value in env.items():
            if name != "PATH" and any(Path(value).is_relative_to(mount) for mount in mounts):
                env[name] = folder + value
        with (root / "tmp/log").open("wb") as log:
            command = [ENTRYPOINT, *container["args"]]
            process = subprocess.Popen(command, env=env | {"HF_HUB_OFFLINE": "1"}, stdout=log, stderr=log)
            replica = Pod(process, root / "tmp", container, address)
            try:
                yield replica
            finally:
                replica.close()
                print(replica.log)  # pytest shows it if the test has failed


def _mount(pod, root, secrets):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    for path, volume in mounts.items():
        folder = root / path.lstrip("/")
        folder.mkdir(parents=True)
        if secret := volume.get("secret"):
            for item in secret["items"]:
                (folder / item["path"]).write_text(secrets[secret["secretName"]][item["key"]])
    return list(mounts)


def _variables(container, secrets):
    def value(variable):
        if "valueFrom" not in variable:
            return variable["value"]
        reference = variable["valueFrom"]["secretKeyRef"]
        return secrets[reference["name"]][reference["key"]]

    return {variable["name"]: value(variable) for variable in container.get("env", [])}


@contextmanager
def start_dns(addresses):
    """Stands for the cluster's DNS, and knows only the headless Service. Yields its ADDRESS:PORT."""
    [port] = free_ports(1)
    alone = ["--keep-in-foreground", "--conf-file=", "--pid-file=", "--no-resolv", "--no-hosts"]
    listening = ["--bind-interfaces", f"--listen-address={LOOPBACK}", f"--port={port}"]
    records = [f"--host-record={REPLICAS_HOST},{address}" for address in addresses]
    with running("dnsmasq", *alone, *listening, *records, "--log-facility=-"):
        yield f"{LOOPBACK}:{port}"


@contextmanager
def start_proxy(values, ports, replica_addresses, address=LOOPBACK):
    """HAProxy, with its pod's command and files. It is alive, but may not have found the replicas yet."""
    with start_dns(replica_addresses) as nameserver, tempfile.TemporaryDirectory() as folder:
        steering = values.get("steering", {}) | {"enabled": True, "nameserver": nameserver}
        objects = render(values | {"steering": steering, "deployment": {"hostname": address, "ports": ports}})
        rendered = objects["Deployment/lorikeet-steering"]
        container, [volume] = container_of(rendered), pod_of(rendered)["volumes"]
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == [container["workingDir"]]
        for name, text in objects[f"ConfigMap/{volume['configMap']['name']}"]["data"].items():
            Path(folder, name).write_text(text)
        with running(*container["command"], cwd=folder) as process:
            proxy = Pod(process, Path(folder), container, address)
            proxy.wait_for_probe("livenessProbe")
            yield proxy
