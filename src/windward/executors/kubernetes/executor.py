"""The Kubernetes executor: check the cluster at start-up, and keep one pod for each launch."""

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

from windward.async_utils import service_group
from windward.executors.base import ExecutorListener, ExecutorReport
from windward.executors.kubernetes import pod_status
from windward.executors.kubernetes.cluster import VERBS, Cluster, ClusterError
from windward.executors.kubernetes.manifests import URL_VARIABLE, pod_for, pod_name
from windward.executors.kubernetes.pod_status import PodInformer, PodStage, PodStatus
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED
from windward.protocol.pods import Manifest
from windward.protocol.reports import Finished, Interrupted, NotStarted, OfferDelayed, OfferRevoked
from windward.protocol.worker_api import Offer
from windward.settings import Settings
from windward.worker.http_client import is_loopback

log = logging.getLogger(__name__)

REVIEW_SECONDS = 0.5
#: A pod makes its last report a moment before it exits.
LINGER_SECONDS = 10.0
#: A call that failed is made again at doubling intervals, up to this.
MAX_RETRY_SECONDS = 10.0
CALLS_AT_ONCE = 8
_SETBACKS_REMEMBERED = 1000
_ENDED = (PodStage.REMOVED, PodStage.FAILED, PodStage.EXITED)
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
    pod: PodStatus | None = None
    told: Reason | None = None
    is_decided: bool = False


class KubernetesExecutor:
    def __init__(self, settings: Settings, cluster: Cluster, listener: ExecutorListener) -> None:
        self._settings, self._options = settings, settings.kubernetes_executor
        self._cluster, self._listener = cluster, listener
        self._view = PodInformer(cluster, listener.installation, self._saw)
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
            async with service_group() as self._group:
                while True:
                    await asyncio.sleep(REVIEW_SECONDS)
                    for launch in list(self._launches.values()):
                        self._review(launch)
                    for name in list(self._spare):
                        self._sweep(name)
        finally:
            self._group = None
            self._view.close()

    def _saw(self, pod: PodStatus) -> None:
        if launch := self._launches.get(pod.name):
            launch.pod = pod
            self._review(launch)
        self._sweep(pod.name)

    def _review(self, launch: _Launch) -> None:
        launch.pod = self._view.pods.get(launch.name, launch.pod)
        if launch.is_decided or not self._group:
            return
        if launch.offer.taken:
            self._decide(launch, *pod_status.reports_for_claimed(launch.offer.id, launch.pod) if launch.pod else ())
        elif self._view.trouble:
            launch.since = time.monotonic()
            self._explain(launch, Reason(ReasonCode.NO_CLUSTER, detail=self._view.trouble))
        elif self._view.listed_at is not None:
            self._review_unclaimed(launch, self._view.listed_at)

    def _review_unclaimed(self, launch: _Launch, listed_at: float) -> None:
        offer, pod, timeout = launch.offer, launch.pod, self._options.worker_pods_pending_timeout
        report = pod and pod_status.report_for_unclaimed(offer.id, pod)
        if not report and launch.name not in self._view.pods and (pod or (launch.made_at or listed_at) < listed_at):
            report = Interrupted(offer.id, f"its pod {launch.name} was removed", planned=True)
        is_over_quota = launch.refusal and launch.refusal.is_over_quota
        if is_over_quota and any(each.offer.taken for each in self._launches.values()):
            launch.since = time.monotonic()  # Our own pods will make room.
        reason = _reason(launch)
        if time.monotonic() - launch.since > timeout and not isinstance(report, Finished):
            said = f"its pod {launch.name} did not start within {timeout:g} s, which is {_TIMEOUT} ({reason.detail})"
            report = pod_status.failed_report(offer.id, Failure("PodPending", said))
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
                    self._recall(launch, pod_status.failed_report(offer.id, Failure("InvalidPod", str(error))))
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
            self._listener.tell(OfferDelayed(launch.offer.id, reason))

    def _recall(self, launch: _Launch, report: NotStarted | Interrupted | Finished) -> None:
        if not isinstance(report, Finished):
            words = launch.pod.words if launch.pod and launch.pod.stage in _ENDED else "Deleted"
            # A failure is counted, and so ends by itself. A removal is free, and only the timeout ends those.
            since = launch.since if isinstance(report, Interrupted) else time.monotonic()
            self._setbacks[_attempt_of(launch.offer)] = words, since
            if len(self._setbacks) > _SETBACKS_REMEMBERED:
                self._setbacks.popitem(last=False)
        self._decide(launch, OfferRevoked(launch.offer.id, report))

    def _decide(self, launch: _Launch, *news: ExecutorReport) -> None:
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
            options.delete_worker_pods_on_failure or pod.stage is PodStage.EXITED
        )
        if pod.is_idle and not is_unwanted:
            return
        self._spare[name] = until
        is_due = pod.is_idle or pod.is_dead or self._has_overstayed(pod, until)
        if is_due and self._group and name not in self._deleting:
            self._deleting.add(name)
            self._group.create_task(self._delete(name))

    def _has_overstayed(self, pod: PodStatus, until: float) -> bool:
        """Return whether to delete a pod that has no launch here and has not ended."""
        if pod.base_url in (None, self._settings.base_url):
            return time.monotonic() >= until
        # A copy of a database has the same installation id, so this pod may have its launch in the other.
        # If it has none there, it ends by itself once it runs, and any server gives up on it at the pending timeout.
        timeout = self._options.worker_pods_pending_timeout
        return pod.stage is not PodStage.RUNNING and time.monotonic() >= until + timeout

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
        is_stuck, words = bool(pod and pod.stage is PodStage.STUCK), pod.words if pod else "Pending"
    if launch.setback and not is_stuck and launch.setback != words:
        words = f"{words}; its last pod ended with: {launch.setback}"
    return Reason(ReasonCode.POD_STUCK if is_stuck else ReasonCode.POD, launch.name, words)


def _attempt_of(offer: Offer) -> object:
    """The same for a launch and for the one that takes its place."""
    return offer.dag_id, offer.run_id, offer.task_id, offer.map_index, offer.try_number


_SAMPLE = Offer(
    id="sample",
    executor=ExecutorName.KUBERNETES,
    token="none",
    taken=False,
    queue="",
    dag_id="windward",
    run_id="check",
    task_id="check",
    map_index=UNMAPPED,
    try_number=1,
    config={},
)


def connect_to_cluster(settings: Settings) -> Cluster:
    cluster, sample = Cluster(settings.kubernetes_executor), pod_for(_SAMPLE, settings, "sample", 0)
    check_server_url(sample, cluster.url)
    try:
        lacking = [verb for verb in VERBS if not cluster.may(verb)]
    except ClusterError as error:
        fix = "Check its credentials." if error.status in (401, 403) else "Check its address, and that it is up."
        raise WindwardError(f"The cluster at {cluster.url} cannot be used: {str(error).rstrip('.')}. {fix}") from None
    if lacking:
        raise WindwardError(
            f"This server may not {' or '.join(lacking)} pods in namespace {cluster.namespace}. "
            "Check [kubernetes_executor] namespace, and bind its account to a Role that allows that."
        )
    try:
        cluster.create(sample, dry_run=True)
    except ClusterError as error:
        # A quota or a policy can change while we run, and each task that it holds up says so.
        if error.is_invalid or error.status == 404:
            raise WindwardError(
                f"The cluster refuses a task's pod: {str(error).rstrip('.')}. "
                "Check [kubernetes_executor] namespace and pod_template_file."
            ) from None
    return cluster


def check_server_url(pod: Manifest, cluster_url: str) -> None:
    url = next(each for each in pod["spec"]["containers"][0]["env"] if each["name"] == URL_VARIABLE).get("value", "")
    if is_loopback(url) and not is_loopback(cluster_url):
        raise WindwardError(
            f"A pod cannot reach this server at {url}. Set [api] base_url to an address that works inside the "
            "cluster, such as that of a Service, and [api] host to 0.0.0.0."
        )
