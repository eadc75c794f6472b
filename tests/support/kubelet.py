"""Stands in for a cluster's scheduler and its one node: it runs each pod's command here, and writes the pod's status.

It pulls no image. One named `absent` cannot be pulled, and one named `bare` has no Windward in it.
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
    def __init__(self, cluster, folder):
        self._cluster, self._folder = cluster, folder
        #: Every pod that it has seen, by name.
        self.seen = {}
        self._processes, self._fates, self._left_alone = {}, {}, set()
        self._over, self._turn, self._thread = threading.Event(), threading.Lock(), ThreadPoolExecutor(1)
        self._work = self._thread.submit(self._keep_tending)

    def __exit__(self, *_):
        self._over.set()
        self._thread.shutdown()
        for name in self._processes:
            self._kill(name)
        self._work.result()

    def made_for(self, dag_id):
        if self._work.done():
            self._work.result()
        return [pod for pod in list(self.seen.values()) if pod["metadata"]["annotations"]["dag_id"] == dag_id]

    def kill_for_memory(self, name):
        with self._turn:
            self._fates[name] = {"reason": "OOMKilled"}, {}
            self._kill(name)

    def evict(self, name):
        """As a node that is short of disk does, with no time to clean up."""
        with self._turn:
            self._fates[name] = {}, {"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."}
            self._kill(name)

    def fall_silent_on(self, name):
        """Its process goes on, but its status stays as it is."""
        with self._turn:
            self._left_alone.add(name)

    def lose(self, name, *, dies):
        """Its node is heard no more, and the cluster in the end forgets the pod."""
        with self._turn:
            self._left_alone.add(name)
            if dies:
                self._kill(name)
        self._cluster.do("DELETE", f"{PODS}/{name}", gracePeriodSeconds=0)

    def _keep_tending(self):
        while not self._over.wait(0.15):
            for pod in self._cluster.pods():
                self.seen[name := pod["metadata"]["name"]] = pod
                with self._turn:
                    if name not in self._left_alone:
                        self._tend(name, pod)

    def _tend(self, name, pod):
        process, is_terminating = self._processes.get(name), "deletionTimestamp" in pod["metadata"]
        if pod["status"]["phase"] in ("Succeeded", "Failed") or (is_terminating and not process):
            if is_terminating:
                self._cluster.ask("DELETE", f"{PODS}/{name}", gracePeriodSeconds=0)
        elif not process:
            self._start(name, pod)
        elif (status := process.poll()) is not None:
            of_container, of_pod = self._fates.get(name, ({}, {}))
            ended = {"exitCode": status if status >= 0 else 128 - status, "reason": "Error" if status else "Completed"}
            if status and pod["spec"]["containers"][0]["terminationMessagePolicy"] == "FallbackToLogsOnError":
                ended["message"] = (self._folder / name / "log").read_text("utf-8", "replace")[-2048:]
            self._say(pod, "Failed" if status else "Succeeded", {"terminated": ended | of_container}, **of_pod)
        elif is_terminating and name not in self._fates:
            self._fates[name] = {}, {}
            process.terminate()

    def _start(self, name, pod):
        base = pod["spec"]["containers"][0]
        if not pod["spec"].get("nodeSelector", {}).items() <= NODE_LABELS.items():
            said = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector."
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": said}
            self._cluster.ask("PATCH", f"{PODS}/{name}/status", {"status": {"conditions": [condition]}})
        elif not pod["spec"].get("nodeName"):
            self._cluster.ask("POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": NODE}})
        elif base["image"] == "absent":
            waiting = {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "absent"'}
            self._say(pod, "Pending", {"waiting": waiting})
        else:
            self._run(name, base)
            self._say(pod, "Running", {"running": {}})

    def _run(self, name, container):
        (folder := self._folder / name).mkdir()
        programs = folder if container["image"] == "bare" else f"{Path(sys.executable).parent}:{os.defpath}"
        environment = {"PATH": str(programs), "HOME": str(folder), "HOSTNAME": name}
        environment |= {each["name"]: each.get("value", "") for each in container.get("env", [])}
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
            for each in (first, *first.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGKILL)
            process.wait()

    def _say(self, pod, phase, state, **more):
        base = pod["spec"]["containers"][0]
        container = {"name": base["name"], "image": base["image"], "imageID": "", "ready": False, "restartCount": 0}
        status = {"phase": phase, "containerStatuses": [container | {"state": state}], **more}
        response = self._cluster.ask("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})
        assert response.status_code in (200, 404), response.text
