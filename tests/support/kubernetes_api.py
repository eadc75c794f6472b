"""A real Kubernetes API server on the loopback address, with RBAC on and the manifests of deploy/ applied."""

import contextlib
import json
import secrets
import signal
import socket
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
    manifest
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for manifest in yaml.safe_load_all(path.read_bytes())
]


@dataclass(frozen=True)
class ApiServer:
    """A client of the running API server. It acts as the cluster's administrator unless it is given a token."""

    port: int
    folder: Path
    admin_token: str

    def request(self, method, path, body=None, *, token=None, **query):
        """Send a request and return the response, whatever its status."""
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

    def call(self, method, path, body=None, **query):
        """Send a request that must succeed, and return its JSON body."""
        response = self.request(method, path, body, **query)
        assert response.ok, response.text
        return response.json()

    def apply(self, manifest, **query):
        """Create an object and return its path. Warnings fail too: for a Deployment, Pod Security only warns."""
        version, namespace = manifest["apiVersion"], manifest["metadata"].get("namespace")
        kinds = f"{manifest['kind'].lower()}s".replace("ys", "ies")
        api = f"/apis/{version}" if "/" in version else f"/api/{version}"
        path = f"{api}/namespaces/{namespace}/{kinds}" if namespace else f"{api}/{kinds}"
        response = self.request("POST", path, manifest, fieldValidation="Strict", **query)
        assert (response.status_code, response.headers.get("Warning")) == (201, None), response.text
        return f"{path}/{manifest['metadata']['name']}"

    def pods(self, **labels):
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return self.call("GET", PODS, labelSelector=selector)["items"]

    def token_of(self, account="windward", namespace="windward"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def settings(self, folder, *, token=None, port=None):
        """Return the variables that point Windward at this cluster, with the account and pod template of deploy/."""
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
    """Return the first manifest of a kind in deploy/kubernetes."""
    return next(manifest for manifest in MANIFESTS if manifest["kind"] == kind)


@contextlib.contextmanager
def api_server():
    """Run etcd and kube-apiserver, and yield an `ApiServer`."""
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
            server.request("GET", "/readyz").raise_for_status()

        with (
            run_server([etcd, *store.split()], data, signal.SIGKILL, is_up, unprivileged=False),
            run_server([program, *options.split()], folder, signal.SIGKILL, is_ready, unprivileged=False),
        ):
            for manifest in MANIFESTS:
                server.apply(manifest)
            # A controller would make this.
            server.call("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "default"}})
            yield server
