"""The Kubernetes executor: check the cluster at start-up, and keep one pod for each launch."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tenacity

from windward.async_utils import service_group, to_daemon_thread
from windward.executors import ExecutorListener, ExecutorReport
from windward.executors.kubernetes import pods
from windward.executors.kubernetes.cluster import VERBS, Cluster, ClusterError
from windward.executors.kubernetes.pods import URL_VARIABLE, PodInformer, PodStage, PodStatus, pod_for, pod_name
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
#: How long a pod may take to exit after its last report.
LINGER_SECONDS = 10.0
#: A call that failed is made again at doubling intervals, up to this.
MAX_RETRY_SECONDS = 10.0
CALLS_AT_ONCE = 8
#: The most attempts for which the outcome of the last pod is remembered.
_MAX_LAST_PODS = 1000
_ENDED = (PodStage.REMOVED, PodStage.FAILED, PodStage.EXITED)
_TIMEOUT = "[kubernetes_executor] worker_pods_pending_timeout"
#: A sample offer, whose pod is created as a dry run at start-up.
_SAMPLE = Offer(
    id="sample",
    executor=ExecutorName.KUBERNETES,
    token="none",
    claimed=False,
    queue="",
    dag_id="windward",
    run_id="check",
    task_id="check",
    map_index=UNMAPPED,
    try_number=1,
    config={},
)


@dataclass(eq=False)
class _PodLaunch:
    offer: Offer
    name: str
    #: The pending timeout counts from here. Like all times here, it is on the monotonic clock.
    since: float
    #: How the attempt's previous pod ended.
    last_pod_detail: str = ""
    creating: asyncio.Task[None] | None = None
    rejection: ClusterError | None = None
    #: A time at which the pod was known to exist.
    created_at: float | None = None
    pod: PodStatus | None = None
    reported: Reason | None = None
    end_reported: bool = False


class KubernetesExecutor:
    """Creates a pod for each launch, reports pods that fail or stay pending, and deletes pods without a launch."""

    def __init__(self, settings: Settings, cluster: Cluster, listener: ExecutorListener) -> None:
        self._settings, self._options = settings, settings.kubernetes_executor
        self._cluster, self._listener = cluster, listener
        self._informer = PodInformer(cluster, listener.installation, self._on_pod_change)
        #: By the name of the pod.
        self._launches: dict[str, _PodLaunch] = {}
        self._names: dict[str, str] = {}
        #: Pods that have no launch, each with the time after which it is deleted if it has not exited.
        self._orphans: dict[str, float] = {}
        self._deleting: set[str] = set()
        #: For an attempt whose launch was revoked: how its pod ended, and since when the attempt has been pending.
        self._last_pods: OrderedDict[object, tuple[str, float]] = OrderedDict()
        self._call_slots = asyncio.Semaphore(CALLS_AT_ONCE)
        self._group: asyncio.TaskGroup | None = None

    def offer(self, offer: Offer) -> None:
        name = self._names[offer.id] = pod_name(offer)
        launch = self._launches.get(name)
        if not launch:
            last_pod_detail, since = self._last_pods.pop(_attempt_key(offer), ("", time.monotonic()))
            launch = self._launches[name] = _PodLaunch(offer, name, since, last_pod_detail)
        # An earlier report may have been rejected, or lost in a rolled-back transaction.
        launch.offer, launch.reported, launch.end_reported = offer, None, False
        self._review(launch)

    def release(self, launch: str) -> None:
        if name := self._names.pop(launch, None):
            released = self._launches.pop(name)
            if released.creating:
                released.creating.cancel()  # If the pod is created anyway, the informer finds it as an orphan.
            self._orphans[name] = time.monotonic() + (LINGER_SECONDS if released.offer.claimed else 0)
            self._clean_up(name)

    async def run(self) -> None:
        self._informer.open()
        try:
            async with service_group() as self._group:
                while True:
                    await asyncio.sleep(REVIEW_SECONDS)
                    for launch in list(self._launches.values()):
                        self._review(launch)
                    for name in list(self._orphans):
                        self._clean_up(name)
        finally:
            self._group = None
            self._informer.close()

    def _on_pod_change(self, pod: PodStatus) -> None:
        if launch := self._launches.get(pod.name):
            launch.pod = pod
            self._review(launch)
        self._clean_up(pod.name)

    def _review(self, launch: _PodLaunch) -> None:
        """Compare a launch with its pod: create the pod, or report why it waits or how it ended."""
        launch.pod = self._informer.pods.get(launch.name, launch.pod)
        if launch.end_reported or not self._group:
            return
        if launch.offer.claimed:
            if launch.pod:
                self._report_end(launch, *pods.reports_for_claimed(launch.offer.id, launch.pod))
        elif self._informer.error:
            launch.since = time.monotonic()
            self._report_reason(launch, Reason(ReasonCode.NO_CLUSTER, detail=self._informer.error))
        elif self._informer.listed_at is not None:
            self._review_unclaimed(launch, self._informer.listed_at)

    def _review_unclaimed(self, launch: _PodLaunch, listed_at: float) -> None:
        offer, pod, timeout = launch.offer, launch.pod, self._options.worker_pods_pending_timeout
        report = pod and pods.report_for_unclaimed(offer.id, pod)
        has_existed = pod or (launch.created_at is not None and launch.created_at < listed_at)
        if not report and has_existed and launch.name not in self._informer.pods:
            report = Interrupted(offer.id, f"its pod {launch.name} was removed", planned=True)
        is_over_quota = launch.rejection and launch.rejection.is_over_quota
        if is_over_quota and any(other.offer.claimed for other in self._launches.values()):
            launch.since = time.monotonic()  # Restart the timeout: our running pods will free quota.
        reason = _reason(launch)
        if time.monotonic() - launch.since > timeout and not isinstance(report, Finished):
            message = f"its pod {launch.name} did not start within {timeout:g} s, which is {_TIMEOUT} ({reason.detail})"
            report = pods.failed_report(offer.id, Failure("PodPending", message))
        if report:
            self._revoke(launch, report)
        elif pod or launch.creating:
            self._report_reason(launch, reason)
        elif self._group:
            launch.creating = self._group.create_task(self._create_pod(launch))

    async def _create_pod(self, launch: _PodLaunch) -> None:
        """Create the launch's pod, trying again while the cluster rejects it for a reason that may pass."""
        offer = launch.offer
        build = partial(pod_for, offer, self._settings, self._listener.installation, self._listener.epoch)
        if launch.last_pod_detail:  # Back off, in case a Kubernetes node rejects every pod.
            await asyncio.sleep(REVIEW_SECONDS)
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, ClusterError) and not error.is_invalid),
            wait=tenacity.wait_exponential(2 * REVIEW_SECONDS, MAX_RETRY_SECONDS),
            before_sleep=lambda state: setattr(launch, "rejection", state.outcome and state.outcome.exception()),
        )
        try:
            async for attempt in attempts:
                with attempt:
                    if not launch.pod and not launch.offer.claimed:
                        manifest = await to_daemon_thread(build)
                        if offer.mutates_pod:
                            result = await self._listener.mutate_pod(manifest, offer.token)
                            if result.error:
                                self._fail(launch, result.error)
                                return
                            manifest = pods.with_required_parts(result.manifest, manifest)
                        await self._call(partial(self._cluster.create, manifest))
                        launch.created_at = time.monotonic()
        except Exception as error:  # A bad pod template must fail only its own task.
            self._fail(launch, Failure("InvalidPod", str(error)))
        else:
            launch.rejection = None

    def _fail(self, launch: _PodLaunch, failure: Failure) -> None:
        """Fail the attempt of a launch whose pod cannot be created."""
        self._revoke(launch, pods.failed_report(launch.offer.id, failure))
        launch.creating = None

    def _report_reason(self, launch: _PodLaunch, reason: Reason) -> None:
        if reason != launch.reported:
            launch.reported = reason
            self._listener.tell(OfferDelayed(launch.offer.id, reason))

    def _revoke(self, launch: _PodLaunch, report: NotStarted | Interrupted | Finished) -> None:
        """Withdraw the offer of a launch whose pod will not claim it."""
        if not isinstance(report, Finished):
            detail = launch.pod.detail if launch.pod and launch.pod.stage in _ENDED else "Deleted"
            # Relaunches after a failure are limited. Those after a removal are not, so the timeout keeps running.
            since = launch.since if isinstance(report, Interrupted) else time.monotonic()
            self._last_pods[_attempt_key(launch.offer)] = detail, since
            if len(self._last_pods) > _MAX_LAST_PODS:
                self._last_pods.popitem(last=False)
        self._report_end(launch, OfferRevoked(launch.offer.id, report))

    def _report_end(self, launch: _PodLaunch, *reports: ExecutorReport) -> None:
        for report in reports:
            launch.end_reported = True
            self._listener.tell(report)

    def _clean_up(self, name: str) -> None:
        """Delete a pod that has no launch, once it has ended or is overdue, unless the settings keep it."""
        pod, until = self._informer.pods.get(name), self._orphans.pop(name, time.monotonic() + LINGER_SECONDS)
        # A pod from a later epoch belongs to a newer leader, whose launches this server does not know.
        if not pod or pod.is_terminating or pod.epoch > self._listener.epoch or name in self._launches:
            return
        options = self._options
        may_be_deleted = options.delete_worker_pods_on_failure or pod.stage is PodStage.EXITED
        if pod.is_idle and not (options.delete_worker_pods and may_be_deleted):
            return
        self._orphans[name] = until
        is_due = pod.is_idle or pod.is_dead or self._is_overdue(pod, until)
        if is_due and self._group and name not in self._deleting:
            self._deleting.add(name)
            self._group.create_task(self._delete(name))

    def _is_overdue(self, pod: PodStatus, until: float) -> bool:
        """Return whether to delete a pod that has no launch here and has not ended."""
        if pod.base_url in (None, self._settings.base_url):
            return time.monotonic() >= until
        # A copy of the database has the same installation id, so this pod may belong to the copy's server. If not, the
        # pod exits by itself once it runs, and every server gives up on it at the pending timeout.
        timeout = self._options.worker_pods_pending_timeout
        return pod.stage is not PodStage.RUNNING and time.monotonic() >= until + timeout

    async def _delete(self, name: str) -> None:
        try:
            await self._call(partial(self._cluster.delete, name))
        except ClusterError as error:
            if not self._informer.error:
                log.warning("The pod %s cannot be deleted: %s", name, error)
        await asyncio.sleep(MAX_RETRY_SECONDS)  # If the pod is still listed then, the delete is retried.
        self._deleting.discard(name)

    async def _call(self, call: Callable[[], None]) -> None:
        async with self._call_slots:
            await to_daemon_thread(call)


def _reason(launch: _PodLaunch) -> Reason:
    """Return why a launch has not been claimed yet."""
    pod, rejection = launch.pod, launch.rejection
    if rejection and not pod:
        is_stuck = rejection.status in (400, 401, 403, 404, 422) and not rejection.is_over_quota
        detail = str(rejection).removeprefix(f'pods "{launch.name}" is forbidden: ')
    elif pod:
        is_stuck, detail = pod.stage is PodStage.STUCK, pod.detail
    else:
        is_stuck, detail = False, "Pending"
    if launch.last_pod_detail and not is_stuck and launch.last_pod_detail != detail:
        detail = f"{detail}; its last pod ended with: {launch.last_pod_detail}"
    return Reason(ReasonCode.POD_STUCK if is_stuck else ReasonCode.POD, launch.name, detail)


def _attempt_key(offer: Offer) -> object:
    """Return a key that is the same for a launch and for the one that replaces it."""
    return offer.dag_id, offer.run_id, offer.task_id, offer.map_index, offer.try_number


def connect_to_cluster(settings: Settings) -> Cluster:
    """Return the configured cluster. Raise if it is unreachable, or would reject every task's pod."""
    cluster, sample = Cluster(settings.kubernetes_executor), pod_for(_SAMPLE, settings, "sample", 0)
    check_server_url(sample, cluster.url)
    try:
        lacking = [verb for verb in VERBS if not cluster.is_allowed(verb)]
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
        # Other rejections are not fatal: a quota or policy can change, and each blocked task shows the cause.
        if error.is_invalid or error.status == 404:
            raise WindwardError(
                f"The cluster refuses a task's pod: {str(error).rstrip('.')}. "
                "Check [kubernetes_executor] namespace and pod_template_file."
            ) from None
    return cluster


def check_server_url(pod: Manifest, cluster_url: str) -> None:
    """Raise if the pod would be told to reach this server at a loopback address."""
    variables = {variable["name"]: variable for variable in pod["spec"]["containers"][0]["env"]}
    url = variables[URL_VARIABLE].get("value", "")
    if is_loopback(url) and not is_loopback(cluster_url):
        raise WindwardError(
            f"A pod cannot reach this server at {url}. Set [api] base_url to an address that works inside the "
            "cluster, such as that of a Service, and [api] host to 0.0.0.0."
        )
