"""A fake Kubernetes scheduler and node, which runs each pod's command locally and writes the pod's status.

It pulls no images. The image `absent` cannot be pulled, and the image `bare` has no Windward in it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from support.kubernetes_api import PODS

NODE, NODE_LABELS = "node-1", {"disk": "ssd"}


class Kubelet(contextlib.AbstractContextManager):
    """Polls the API server in a thread, and starts, stops and reports pods."""

    def __init__(self, cluster, folder):
        self._cluster, self._folder = cluster, folder
        #: Every pod that it has seen, by name.
        self.seen = {}
        self._processes, self._endings, self._ignored = {}, {}, set()
        self._stopping, self._lock, self._thread = threading.Event(), threading.Lock(), ThreadPoolExecutor(1)
        self._work = self._thread.submit(self._poll)

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.shutdown()
        for name in self._processes:
            self._kill(name)
        self._work.result()

    def pods_of(self, dag_id):
        """Return the pods that have been seen for a DAG."""
        if self._work.done():
            self._work.result()
        return [pod for pod in list(self.seen.values()) if pod["metadata"]["annotations"]["dag_id"] == dag_id]

    def kill_for_memory(self, name):
        """Kill a pod, and report it as OOMKilled."""
        with self._lock:
            self._endings[name] = {"reason": "OOMKilled"}, {}
            self._kill(name)

    def evict(self, name):
        """Kill a pod with no time to clean up, and report it as evicted for lack of disk space."""
        with self._lock:
            self._endings[name] = (
                {},
                {"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."},
            )
            self._kill(name)

    def stop_reporting(self, name):
        """Stop updating a pod's status. Its process keeps running."""
        with self._lock:
            self._ignored.add(name)

    def lose_node(self, name, *, dies):
        """Delete a pod as the cluster does when its node is lost. Its process keeps running unless `dies` is set."""
        with self._lock:
            self._ignored.add(name)
            if dies:
                self._kill(name)
        self._cluster.call("DELETE", f"{PODS}/{name}", gracePeriodSeconds=0)

    def _poll(self):
        while not self._stopping.wait(0.15):
            for pod in self._cluster.pods():
                self.seen[name := pod["metadata"]["name"]] = pod
                with self._lock:
                    if name not in self._ignored:
                        self._sync_pod(name, pod)

    def _sync_pod(self, name, pod):
        process, is_terminating = self._processes.get(name), "deletionTimestamp" in pod["metadata"]
        if pod["status"]["phase"] in ("Succeeded", "Failed") or (is_terminating and not process):
            if is_terminating:
                self._cluster.request("DELETE", f"{PODS}/{name}", gracePeriodSeconds=0)
        elif not process:
            self._start(name, pod)
        elif (status := process.poll()) is not None:
            of_container, of_pod = self._endings.get(name, ({}, {}))
            ended = {"exitCode": status if status >= 0 else 128 - status, "reason": "Error" if status else "Completed"}
            if status and pod["spec"]["containers"][0]["terminationMessagePolicy"] == "FallbackToLogsOnError":
                ended["message"] = (self._folder / name / "log").read_text("utf-8", "replace")[-2048:]
            self._set_status(pod, "Failed" if status else "Succeeded", {"terminated": ended | of_container}, **of_pod)
        elif is_terminating and name not in self._endings:
            self._endings[name] = {}, {}
            process.terminate()

    def _start(self, name, pod):
        base = pod["spec"]["containers"][0]
        if not pod["spec"].get("nodeSelector", {}).items() <= NODE_LABELS.items():
            message = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector."
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
            self._cluster.request("PATCH", f"{PODS}/{name}/status", {"status": {"conditions": [condition]}})
        elif not pod["spec"].get("nodeName"):
            self._cluster.request(
                "POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": NODE}}
            )
        elif base["image"] == "absent":
            waiting = {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "absent"'}
            self._set_status(pod, "Pending", {"waiting": waiting})
        else:
            self._run(name, base)
            self._set_status(pod, "Running", {"running": {}})

    def _run(self, name, container):
        (folder := self._folder / name).mkdir()
        programs = folder if container["image"] == "bare" else f"{Path(sys.executable).parent}:{os.defpath}"
        environment = {"PATH": str(programs), "HOME": str(folder), "HOSTNAME": name}
        environment |= {variable["name"]: variable.get("value", "") for variable in container.get("env", [])}
        with (folder / "log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [*container.get("command", ["/usr/bin/env"]), *container.get("args", [])],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _kill(self, name):
        if (process := self._processes[name]).poll() is None:
            first = psutil.Process(process.pid)
            for member in (first, *first.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
            process.wait()

    def _set_status(self, pod, phase, state, **more):
        base = pod["spec"]["containers"][0]
        container = {"name": base["name"], "image": base["image"], "imageID": "", "ready": False, "restartCount": 0}
        status = {"phase": phase, "containerStatuses": [container | {"state": state}], **more}
        response = self._cluster.request("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})
        assert response.status_code in (200, 404), response.text
