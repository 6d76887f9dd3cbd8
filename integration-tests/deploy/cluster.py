"""A real Kubernetes API server on loopback. It has no nodes, so it judges objects but runs no pod."""

import json
import os
import secrets
from contextlib import contextmanager

from ..support.server import wait_until
from .programs import LOOPBACK, free_ports, output, run, running


class Cluster:
    def __init__(self, folder):
        # Whatever else the variables name, only this cluster is reached.
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("HELM", "KUBE"))
        }
        self.env = inherited | {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def restricted_namespace(self):
        """A new one, under the strictest level of Pod Security."""
        namespace = Namespace(f"test-{secrets.token_hex(4)}", self.env)
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("warn", "enforce")}
        metadata = {"name": namespace.name, "labels": labels}
        namespace.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return namespace


class Namespace:
    def __init__(self, name, env):
        self.name, self._env = name, env

    def helm(self, *arguments, **options):
        """The warnings of a command that must succeed."""
        done = run("helm", "--namespace", self.name, *arguments, env=self._env, **options)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def kubectl(self, *arguments, **options):
        return output("kubectl", "--namespace", self.name, *arguments, env=self._env, **options)

    def get(self, name):
        return json.loads(self.kubectl("get", name, "--output", "json"))

    def create(self, item):
        self.kubectl("create", "--filename", "-", input=json.dumps(item))

    def names(self):
        kinds = "configmaps,deployments,hpa,pdb,serviceaccounts,services"
        return set(self.kubectl("get", kinds, "--output", "name").split())


@contextmanager
def start_cluster(folder):
    *etcd_ports, port = free_ports(3)
    clients, peers = (f"http://{LOOPBACK}:{number}" for number in etcd_ports)
    url, token, key = f"https://{LOOPBACK}:{port}", secrets.token_hex(16), folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, "2048", check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(_kubeconfig(url, folder / "certs/apiserver.crt", token)))
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    apiserver = {
        "etcd-servers": clients,
        "bind-address": LOOPBACK,
        "advertise-address": LOOPBACK,
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder / "certs",
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": url,
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    cluster = Cluster(folder)
    with running("etcd", *_flags(etcd)), running("kube-apiserver", *_flags(apiserver)) as server:

        def ready():
            assert server.poll() is None, "kube-apiserver has exited"
            return run("kubectl", "get", "--raw", "/readyz", env=cluster.env).returncode == 0

        wait_until(ready)
        yield cluster
        server.kill()  # it would take its time over a signal that it can handle


def _flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


def _kubeconfig(url, certificate, token):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
