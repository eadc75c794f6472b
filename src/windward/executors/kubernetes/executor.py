"""Keeps one pod for each launch and none for any other, and says why when a pod does not get to its task."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from windward.executors.base import Listener, News
from windward.executors.kubernetes import verdicts
from windward.executors.kubernetes.cluster import Cluster, ClusterError
from windward.executors.kubernetes.manifests import pod_for, pod_name
from windward.executors.kubernetes.sightings import Sighting, Stage
from windward.executors.kubernetes.view import View
from windward.model.failures import Failure
from windward.model.reasons import Reason, Why
from windward.protocol.reports import Delayed, Finished, Interrupted, NotStarted, Recalled
from windward.protocol.workers import Offer
from windward.settings import Settings
from windward.supervisor.groups import until_the_end

log = logging.getLogger(__name__)

REVIEW_SECONDS = 0.5
#: A pod makes its last report a moment before it exits.
LINGER_SECONDS = 10.0
#: A call that failed is made again at doubling intervals, up to this.
MAX_RETRY_SECONDS = 10.0
CALLS_AT_ONCE = 8
_SETBACKS_REMEMBERED = 1000
_ENDED = (Stage.REMOVED, Stage.FAILED, Stage.EXITED)
_TIMEOUT = "[kubernetes_executor] worker_pods_pending_timeout"


@dataclass(eq=False)
class _Launch:
    offer: Offer
    name: str
    #: The pending timeout counts from here. Like all times here, it is on the monotonic clock.
    since: float
    #: What became of the attempt's last pod.
    setback: str = ""
    making: asyncio.Task[None] | None = None
    refusal: ClusterError | None = None
    #: A time at which its pod existed.
    made_at: float | None = None
    pod: Sighting | None = None
    told: Reason | None = None
    is_decided: bool = False


class KubernetesExecutor:
    def __init__(self, settings: Settings, cluster: Cluster, listener: Listener) -> None:
        self._settings, self._options = settings, settings.kubernetes_executor
        self._cluster, self._listener = cluster, listener
        self._view = View(cluster, listener.installation, self._saw)
        #: By the name of the pod.
        self._launches: dict[str, _Launch] = {}
        self._names: dict[str, str] = {}
        #: The pods that have no launch and cannot stay as they are, each with how long it may take to end by itself.
        self._spare: dict[str, float] = {}
        self._deleting: set[str] = set()
        self._setbacks: OrderedDict[object, tuple[str, float]] = OrderedDict()
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)
        self._group: asyncio.TaskGroup | None = None

    def offer(self, offer: Offer) -> None:
        name = self._names[offer.id] = pod_name(offer)
        if not (launch := self._launches.get(name)):
            setback, since = self._setbacks.pop(_attempt_of(offer), ("", time.monotonic()))
            launch = self._launches[name] = _Launch(offer, name, since, setback)
        # What it was told may have been refused, or lost with a transaction.
        launch.offer, launch.told, launch.is_decided = offer, None, False
        self._review(launch)

    def release(self, launch: str) -> None:
        if name := self._names.pop(launch, None):
            over = self._launches.pop(name)
            if over.making:
                over.making.cancel()  # If its call goes through all the same, the view shows a spare pod.
            self._spare[name] = time.monotonic() + LINGER_SECONDS * over.offer.taken
            self._sweep(name)

    async def run(self) -> None:
        self._view.open()
        try:
            async with until_the_end() as self._group:
                while True:
                    await asyncio.sleep(REVIEW_SECONDS)
                    for launch in list(self._launches.values()):
                        self._review(launch)
                    for name in list(self._spare):
                        self._sweep(name)
        finally:
            self._group = None
            self._view.close()

    def _saw(self, pod: Sighting) -> None:
        if launch := self._launches.get(pod.name):
            launch.pod = pod
            self._review(launch)
        self._sweep(pod.name)

    def _review(self, launch: _Launch) -> None:
        launch.pod = self._view.pods.get(launch.name, launch.pod)
        if launch.is_decided or not self._group:
            return
        if launch.offer.taken:
            self._decide(launch, *verdicts.of_claimed(launch.offer.id, launch.pod) if launch.pod else ())
        elif self._view.trouble:
            launch.since = time.monotonic()
            self._explain(launch, Reason(Why.NO_CLUSTER, detail=self._view.trouble))
        elif self._view.listed_at is not None:
            self._review_unclaimed(launch, self._view.listed_at)

    def _review_unclaimed(self, launch: _Launch, listed_at: float) -> None:
        offer, pod, timeout = launch.offer, launch.pod, self._options.worker_pods_pending_timeout
        report = pod and verdicts.of_unclaimed(offer.id, pod)
        if not report and launch.name not in self._view.pods and (pod or (launch.made_at or listed_at) < listed_at):
            report = Interrupted(offer.id, f"its pod {launch.name} was removed", planned=True)
        is_over_quota = launch.refusal and launch.refusal.is_over_quota
        if is_over_quota and any(each.offer.taken for each in self._launches.values()):
            launch.since = time.monotonic()  # Our own pods will make room.
        reason = _reason(launch)
        if time.monotonic() - launch.since > timeout and not isinstance(report, Finished):
            said = f"its pod {launch.name} did not start within {timeout:g} s, which is {_TIMEOUT} ({reason.detail})"
            report = verdicts.failed(offer.id, Failure("PodPending", said))
        if report:
            self._recall(launch, report)
        elif pod or launch.making:
            self._explain(launch, reason)
        elif self._group:
            launch.making = self._group.create_task(self._make(launch))

    async def _make(self, launch: _Launch) -> None:
        def create() -> None:
            self._cluster.create(pod_for(offer, self._settings, self._listener.installation, self._listener.epoch))

        offer, pause = launch.offer, REVIEW_SECONDS
        if launch.setback:  # A node that turns every pod away must not be asked as fast as it answers.
            await asyncio.sleep(pause)
        while not launch.pod and not launch.offer.taken:
            try:
                await self._call(create)
            except Exception as error:  # Whatever a task's own template leads to, it harms only that task.
                if not isinstance(error, ClusterError) or error.is_invalid:
                    self._recall(launch, verdicts.failed(offer.id, Failure("InvalidPod", str(error))))
                    launch.making = None
                    return
                launch.refusal = error
            else:
                launch.made_at = time.monotonic()
                break
            await asyncio.sleep(pause := min(2 * pause, MAX_RETRY_SECONDS))
        launch.refusal = None

    def _explain(self, launch: _Launch, reason: Reason) -> None:
        if reason != launch.told:
            launch.told = reason
            self._listener.tell(Delayed(launch.offer.id, reason))

    def _recall(self, launch: _Launch, report: NotStarted | Interrupted | Finished) -> None:
        if not isinstance(report, Finished):
            words = launch.pod.words if launch.pod and launch.pod.stage in _ENDED else "Deleted"
            # A failure is counted, and so ends by itself. A removal is free, and only the timeout ends those.
            since = launch.since if isinstance(report, Interrupted) else time.monotonic()
            self._setbacks[_attempt_of(launch.offer)] = words, since
            if len(self._setbacks) > _SETBACKS_REMEMBERED:
                self._setbacks.popitem(last=False)
        self._decide(launch, Recalled(launch.offer.id, report))

    def _decide(self, launch: _Launch, *news: News) -> None:
        for each in news:
            launch.is_decided = True
            self._listener.tell(each)

    def _sweep(self, name: str) -> None:
        pod, until = self._view.pods.get(name), self._spare.pop(name, time.monotonic() + LINGER_SECONDS)
        # A pod of a later epoch shows that another server schedules by now, and has launches that we know nothing of.
        if not pod or pod.is_terminating or pod.epoch > self._listener.epoch or name in self._launches:
            return
        options = self._options
        is_unwanted = options.delete_worker_pods and (
            options.delete_worker_pods_on_failure or pod.stage is Stage.EXITED
        )
        if pod.is_idle and not is_unwanted:
            return
        self._spare[name] = until
        is_due = pod.is_idle or pod.is_dead or self._has_overstayed(pod, until)
        if is_due and self._group and name not in self._deleting:
            self._deleting.add(name)
            self._group.create_task(self._delete(name))

    def _has_overstayed(self, pod: Sighting, until: float) -> bool:
        """Return whether to delete a pod that has no launch here and has not ended."""
        if pod.base_url in (None, self._settings.base_url):
            return time.monotonic() >= until
        # A copy of a database has the same installation id, so this pod may have its launch in the other.
        # If it has none there, it ends by itself once it runs, and any server gives up on it at the pending timeout.
        timeout = self._options.worker_pods_pending_timeout
        return pod.stage is not Stage.RUNNING and time.monotonic() >= until + timeout

    async def _delete(self, name: str) -> None:
        try:
            await self._call(partial(self._cluster.delete, name))
        except ClusterError as error:
            if not self._view.trouble:
                log.warning("The pod %s cannot be deleted: %s", name, error)
        await asyncio.sleep(MAX_RETRY_SECONDS)  # If the view still has it by then, it is tried again.
        self._deleting.discard(name)

    async def _call(self, call: Callable[[], None]) -> None:
        """In a thread that no exit waits for, as it would for one of a pool."""
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def work() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # It was cancelled.
                try:
                    call()
                except Exception as error:
                    done.set_exception(error)
                else:
                    done.set_result(None)

        async with self._turns:
            threading.Thread(target=work, name="pods", daemon=True).start()
            await asyncio.wrap_future(done)


def _reason(launch: _Launch) -> Reason:
    pod, refusal = launch.pod, launch.refusal
    if refusal and not pod:
        is_stuck = refusal.status in (400, 401, 403, 404, 422) and not refusal.is_over_quota
        words = str(refusal).removeprefix(f'pods "{launch.name}" is forbidden: ')
    else:
        is_stuck, words = bool(pod and pod.stage is Stage.STUCK), pod.words if pod else "Pending"
    if launch.setback and not is_stuck and launch.setback != words:
        words = f"{words}; its last pod ended with: {launch.setback}"
    return Reason(Why.POD_STUCK if is_stuck else Why.POD, launch.name, words)


def _attempt_of(offer: Offer) -> object:
    """The same for a launch and for the one that takes its place."""
    return offer.dag_id, offer.run_id, offer.task_id, offer.map_index, offer.try_number
