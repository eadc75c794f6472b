"""A real Kubernetes API server on the loopback address, with RBAC on and the manifests of deploy/ applied."""

import contextlib
import json
import secrets
import signal
import socket
import socketserver
import threading
from dataclasses import dataclass
from pathlib import Path

import requests
import yaml

from support.instance import ROOT
from support.servers import HOST, START_TIMEOUT, certificate, find_program, free_port, run_server, server_folder

#: Where .ci/run installs them.
PROGRAMS = "/opt/windward-kubernetes/bin"
NAMESPACE = "windward-tasks"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
MANIFESTS = [
    each
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for each in yaml.safe_load_all(path.read_bytes())
]


@dataclass(frozen=True)
class ApiServer:
    port: int
    folder: Path
    admin_token: str

    def ask(self, method, path, body=None, *, token=None, **query):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method,
                f"https://{HOST}:{self.port}{path}",
                params=query,
                data=body and json.dumps(body),
                headers={
                    "Authorization": f"Bearer {token or self.admin_token}",
                    "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
                },
                verify=str(self.folder / "server.pem"),
                timeout=START_TIMEOUT,
            )

    def do(self, method, path, body=None, **query):
        response = self.ask(method, path, body, **query)
        assert response.ok, response.text
        return response.json()

    def apply(self, manifest, **query):
        """A warning fails it too: that is all that Pod Security says of a Deployment."""
        version, namespace = manifest["apiVersion"], manifest["metadata"].get("namespace")
        kinds = f"{manifest['kind'].lower()}s".replace("ys", "ies")
        path = f"/api{'s' * ('/' in version)}/{version}{f'/namespaces/{namespace}' * bool(namespace)}/{kinds}"
        response = self.ask("POST", path, manifest, fieldValidation="Strict", **query)
        assert (response.status_code, response.headers.get("Warning")) == (201, None), response.text
        return f"{path}/{manifest['metadata']['name']}"

    def pods(self, **labels):
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return self.do("GET", PODS, labelSelector=selector)["items"]

    def token_of(self, account="windward", namespace="windward"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.do("POST", path, {"spec": {}})["status"]["token"]

    def settings(self, folder, *, token=None, port=None):
        """Points a server at this cluster and no other, with the account and the pod template that we ship."""
        cluster = {
            "server": f"https://{HOST}:{port or self.port}",
            "certificate-authority": f"{self.folder}/server.pem",
        }
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token or self.token_of()}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "pod.yaml").write_text(shipped_manifest("ConfigMap")["data"]["pod.yaml"])
        return {
            "WINDWARD__CORE__EXECUTOR": "KubernetesExecutor",
            "WINDWARD__KUBERNETES_EXECUTOR__IN_CLUSTER": "False",
            "WINDWARD__KUBERNETES_EXECUTOR__CONFIG_FILE": str(folder / "kubeconfig"),
            "WINDWARD__KUBERNETES_EXECUTOR__NAMESPACE": NAMESPACE,
            "WINDWARD__KUBERNETES_EXECUTOR__POD_TEMPLATE_FILE": str(folder / "pod.yaml"),
        }


def shipped_manifest(kind):
    return next(each for each in MANIFESTS if each["kind"] == kind)


@contextlib.contextmanager
def api_server():
    etcd, program = (find_program("Kubernetes", [name], [PROGRAMS]) for name in ("etcd", "kube-apiserver"))
    with server_folder() as folder, server_folder() as data:
        server = ApiServer(free_port(), folder, secrets.token_hex())
        port = free_port()
        clients, peers = f"http://{HOST}:{port}", f"http://{HOST}:{free_port()}"
        certificate(folder)
        (folder / "tokens").write_text(f"{server.admin_token},admin,admin,system:masters\n")
        store = f"""--data-dir=data --unsafe-no-fsync --listen-client-urls={clients} --advertise-client-urls={clients}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
        options = f"""--etcd-servers={clients} --bind-address={HOST} --advertise-address={HOST}
            --secure-port={server.port} --tls-cert-file=server.pem --tls-private-key-file=server.key --cert-dir=.
            --authorization-mode=RBAC --token-auth-file=tokens --endpoint-reconciler-type=none
            --service-account-issuer=https://{HOST} --service-account-key-file=server.pem
            --service-account-signing-key-file=server.key --service-cluster-ip-range=10.0.0.0/24"""

        def is_up():
            socket.create_connection((HOST, port)).close()

        def is_ready():
            server.ask("GET", "/readyz").raise_for_status()

        with (
            run_server([etcd, *store.split()], data, signal.SIGKILL, is_up, unprivileged=False),
            run_server([program, *options.split()], folder, signal.SIGKILL, is_ready, unprivileged=False),
        ):
            for manifest in MANIFESTS:
                server.apply(manifest)
            # A controller would make this.
            server.do("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "default"}})
            yield server


class Line(socketserver.ThreadingTCPServer):
    """A way to a port, which a test can cut, or let fall silent."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__((HOST, 0), None)
        self.port, self.is_cut, self._target = self.server_address[1], False, port
        self._open, self._silent = set(), set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.cut()
        self.server_close()

    def cut(self):
        self.is_cut = True
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """The connections that are open now stay so, and carry nothing more."""
        self._silent = set(self._open)

    def finish_request(self, near, _):
        if not self.is_cut:
            with socket.create_connection((HOST, self._target)) as far:
                self._open |= {near, far}
                threading.Thread(target=self._carry, args=[far, near], daemon=True).start()
                self._carry(near, far)
                self._open -= {near, far}

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silent:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
