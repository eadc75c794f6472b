"""An installation's pods as last seen, kept fresh by listing and watching them."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from windward.executors.kubernetes.cluster import Cluster, ClusterError
from windward.executors.kubernetes.manifests import INSTALLATION_LABEL
from windward.executors.kubernetes.sightings import Sighting, sighting_of

log = logging.getLogger(__name__)

RELIST_SECONDS = 1.0


class View:
    """Its attributes change only in the loop."""

    def __init__(self, cluster: Cluster, installation: str, on_change: Callable[[Sighting], None]) -> None:
        """`on_change` is called for each pod of a listing too, and a last time for one that is gone."""
        self.pods: dict[str, Sighting] = {}
        #: On the monotonic clock. A pod that was made before then, and is not in `pods`, is gone.
        self.listed_at: float | None = None
        self.trouble: str | None = None
        self._cluster, self._selector, self._on_change = cluster, f"{INSTALLATION_LABEL}={installation}", on_change
        self._loop, self._over = asyncio.get_running_loop(), threading.Event()

    def open(self) -> None:
        threading.Thread(target=self._keep_watching, name="pods", daemon=True).start()

    def close(self) -> None:
        self._over.set()

    def _keep_watching(self) -> None:
        while not self._over.is_set():
            began, version = time.monotonic(), ""
            try:
                pods, version = self._cluster.listing(self._selector, sighting_of)
                self._soon(partial(self._listed, pods, began))
                for pod, is_gone in self._cluster.changes(self._selector, version):
                    if self._over.is_set():
                        return
                    self._soon(partial(self._changed, sighting_of(pod), is_gone))
            except Exception as error:
                if not isinstance(error, ClusterError):
                    log.exception("A pod's status cannot be read.")
                if not version:  # A watch that breaks is no trouble, as long as listing works.
                    self._soon(partial(self._set_trouble, str(error)))
            self._over.wait(began + RELIST_SECONDS - time.monotonic())

    def _listed(self, pods: list[Sighting], began: float) -> None:
        self.pods, self.listed_at = {each.name: each for each in pods}, began
        self._set_trouble(None)
        for each in pods:
            self._on_change(each)

    def _changed(self, pod: Sighting, is_gone: bool) -> None:
        if is_gone:
            self.pods.pop(pod.name, None)
        else:
            self.pods[pod.name] = pod
        self._on_change(pod)

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble and not self.trouble:
            log.error("The cluster at %s cannot be used: %s", self._cluster.url, trouble)
        elif self.trouble and not trouble:
            log.info("The cluster answers again.")
        self.trouble = trouble

    def _soon(self, call: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(lambda: None if self._over.is_set() else call())
