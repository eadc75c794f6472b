"""Answers of the Kubernetes API that a real server gives only in a race."""

import contextlib
import json
from http.server import BaseHTTPRequestHandler

import pytest

from windward.executors.kubernetes.cluster import Cluster, ClusterError
from windward.settings.schema import KubernetesExecutor

from support import servers


@contextlib.contextmanager
def cluster_that_answers_409(folder, reason, message):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(409)
            self.end_headers()
            self.wfile.write(json.dumps({"kind": "Status", "code": 409, "reason": reason, "message": message}).encode())

        def log_message(self, *_):
            pass

    with servers.http(Handler) as url:
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        yield Cluster(KubernetesExecutor(config_file=str(folder / "kubeconfig")))


def test_only_a_pod_that_exists_counts_as_created(tmp_path):
    pod = {"metadata": {"name": "load"}}
    with cluster_that_answers_409(tmp_path, "AlreadyExists", 'pods "load" already exists') as cluster:
        cluster.create(pod)

    conflict = 'Operation cannot be fulfilled on resourcequotas "team": the object has been modified'
    with cluster_that_answers_409(tmp_path, "Conflict", conflict) as cluster, pytest.raises(ClusterError) as raised:
        cluster.create(pod)

    # The executor tries again after any error but an invalid manifest.
    assert (str(raised.value), raised.value.is_invalid) == (conflict, False)
