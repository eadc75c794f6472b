"""Finds at start-up what would keep every pod from running."""

from windward.executors.kubernetes.cluster import VERBS, Cluster, ClusterError
from windward.executors.kubernetes.manifests import URL_VARIABLE, pod_for
from windward.executors.remote import is_loopback
from windward.model.errors import WindwardError
from windward.model.fleet import ExecutorName
from windward.model.records import UNMAPPED
from windward.protocol.pods import Manifest
from windward.protocol.workers import Offer
from windward.settings import Settings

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


def checked_cluster(settings: Settings) -> Cluster:
    cluster, sample = Cluster(settings.kubernetes_executor), pod_for(_SAMPLE, settings, "sample", 0)
    check_way_back(sample, cluster.url)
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


def check_way_back(pod: Manifest, cluster_url: str) -> None:
    url = next(each for each in pod["spec"]["containers"][0]["env"] if each["name"] == URL_VARIABLE).get("value", "")
    if is_loopback(url) and not is_loopback(cluster_url):
        raise WindwardError(
            f"A pod cannot reach this server at {url}. Set [api] base_url to an address that works inside the "
            "cluster, such as that of a Service, and [api] host to 0.0.0.0."
        )
