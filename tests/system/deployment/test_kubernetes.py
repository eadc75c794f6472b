"""KubernetesExecutor against a real API server, as the service account of deploy/kubernetes."""

import asyncio
import contextlib
import json
import signal
import uuid

import pytest

from windward.executors import load_executors
from windward.executors.kubernetes import cluster as calls
from windward.executors.kubernetes.pods import PodInformer
from windward.model.errors import WindwardError
from windward.model.reasons import ReasonCode
from windward.settings import load_settings
from windward.store import runs
from windward.store.db import schema

from support import servers
from support.celery_workers import CeleryWorker
from support.instance import WAIT_TIMEOUT, WindwardInstance
from support.kubelet import Kubelet
from support.kubernetes_api import NAMESPACE, PODS, api_server, shipped_manifest
from support.tcp_proxy import TcpProxy
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("kubernetes")]

OPTION = "WINDWARD__KUBERNETES_EXECUTOR__"

#: `one(name)` is a DAG of one task, which notes its pod, waits at its gate, and fails if it ever runs beside itself.
PODS_PY = """
import fcntl

def config(spec={}, **base):
    base["env"] = [{"name": "SIGNALS", "value": os.environ["SIGNALS"]}, *base.get("env", [])]
    return {"pod_override": {"spec": {"containers": [{"name": "base", **base}], **spec}}}

def one(name, spec={}, retries=0, **base):
    with DAG(name):
        @task(executor="KubernetesExecutor", executor_config=config(spec, **base), retries=retries, retry_delay=0)
        def work():
            alone = open(f"{os.environ['SIGNALS']}/{name}.lock", "w")
            fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
            note(name, os.environ["HOSTNAME"])
            print("at the gate")
            pass_gate(name)
        work()
"""

DAGS = """
with DAG("일별_매출"):
    @task
    def here():
        return os.environ.get("HOSTNAME")

    @task(task_id="집계", executor="KubernetesExecutor", executor_config=config(
        {"nodeSelector": {"disk": "ssd"}},
        env=[{"name": "REGION", "value": "서울"}, {"name": "API_KEY", "value": "k-1234"}]
    ))
    def there(given):
        print("hello from a pod")
        note("environment", " ".join(os.environ))
        return os.environ["REGION"]

    @task
    def back(region):
        note("back", region)

    back(there(here()))

for name in ("forgotten", "cleared", "outage", "quota", "silent", "copied"):
    one(name)
one("greedy", retries=1)
one("evicted", retries=2)
one("unschedulable", {"nodeSelector": {"disk": "tape"}})
one("no_image", image="absent")
one("no_windward", image="bare")
one("invalid", {"nodeSelectr": {"disk": "ssd"}})
"""

MIXED = """
one("vanished", retries=1)

with DAG("mixed"):
    @task
    def on_a_worker():
        return os.environ["WORKER"]

    @task(queue="kubernetes", executor_config=config())
    def in_a_pod(worker):
        note("mixed", f"{worker} {os.environ['HOSTNAME']}")

    in_a_pod(on_a_worker())
"""


@pytest.fixture(scope="module")
def cluster():
    with api_server() as server:
        yield server


@pytest.fixture(scope="module")
def kubelet(cluster, tmp_path_factory):
    with Kubelet(cluster, tmp_path_factory.mktemp("node")) as node:
        yield node


@pytest.fixture(scope="module")
def proxy(cluster):
    with TcpProxy(cluster.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def windward(cluster, kubelet, proxy, tmp_path_factory):
    root = tmp_path_factory.mktemp("pods")
    settings = cluster.settings(root, port=proxy.port) | {
        "WINDWARD__CORE__EXECUTOR": "LocalExecutor,KubernetesExecutor"
    }
    with started(root, DAGS, **settings) as instance:
        instance.run("dags", "trigger", "no_windward")  # Its relaunches take a while.
        yield instance


@pytest.fixture(scope="module")
def with_celery(cluster, kubelet, tmp_path_factory):
    """One of its pods has vanished with its node. That lease runs out while other tests go on."""
    root = tmp_path_factory.mktemp("celery")
    with servers.redis() as broker:
        settings = cluster.settings(root) | {
            "WINDWARD__CORE__EXECUTOR": "CeleryKubernetesExecutor",
            "WINDWARD__CELERY__BROKER_URL": broker,
            "WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT": "20",
        }
        with started(root, MIXED, **settings) as instance:
            instance.run("dags", "trigger", "vanished")
            kubelet.lose_node(pod_at_gate(instance, "vanished"), dies=True)
            instance.open_gate("vanished")
            yield instance


@contextlib.contextmanager
def started(root, dags, port=0, **settings):
    with WindwardInstance(root, **settings) as instance:
        instance.write_dag("pods.py", PODS_PY + dags)
        yield instance.start(port)


@pytest.fixture(scope="module")
def admin(windward):
    return WebClient(windward, create_user(windward, "root", "Admin"))


def trigger(admin, dag_id):
    admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": "one"})


def pod_at_gate(windward, dag_id, count=1):
    def running():
        work = windward.tasks(dag_id).get("work")
        return len(windward.notes(dag_id)) == count and work.state == "running"

    windward.wait(running, f"for pod {count} of {dag_id}")
    return windward.notes(dag_id)[-1]


def reason(windward, dag_id, words):
    def found():
        work = windward.tasks(dag_id).get("work")
        return work and words in str(work.reason) and work.reason

    return windward.wait(found, f"for {words!r}")


def outcome(windward, dag_id):
    """Of each attempt, once the run has ended."""
    windward.open_gate(dag_id)
    windward.wait_for_runs(dag_id)
    return [(each.state, each.failure and str(each.failure)) for each in windward.attempts(dag_id, "work")]


def wait_for_no_pods(windward, cluster, dag_id):
    windward.wait(lambda: not cluster.pods(dag_id=dag_id), f"for the pods of {dag_id} to go")


def test_a_task_of_the_queue_kubernetes_runs_in_a_pod_after_one_on_a_celery_worker(with_celery, kubelet):
    with CeleryWorker(with_celery, "w1"):
        with_celery.run("dags", "trigger", "mixed")

        assert with_celery.wait_for_runs("mixed")[0].state == "success"
    assert with_celery.notes("mixed") == [f"w1 {kubelet.pods_of('mixed')[0]['metadata']['name']}"]


def test_a_task_runs_in_a_pod_between_two_local_ones_and_its_pod_is_removed(windward, admin, cluster, kubelet):
    trigger(admin, "일별_매출")

    assert windward.wait_for_runs("일별_매출")[0].state == "success"
    assert windward.notes("back") == ["서울"]
    assert "hello from a pod" in windward.log("일별_매출", "집계")
    [pod] = kubelet.pods_of("일별_매출")
    given = [each["name"] for each in pod["spec"]["containers"][0]["env"]]
    assert given == ["WINDWARD__API__BASE_URL", "SIGNALS", "REGION", "API_KEY", "WINDWARD_LAUNCH_TOKEN"]
    assert "WINDWARD_LAUNCH_TOKEN" not in windward.notes("environment")[0]
    assert "volumes" not in pod["spec"]  # The cluster would have added one for a service account's token.
    wait_for_no_pods(windward, cluster, pod["metadata"]["labels"]["dag_id"])

    [shown] = admin.get("dags/일별_매출/dagRuns/one/taskInstances?executor=KubernetesExecutor")["task_instances"]
    variables = json.loads(shown["executor_config"])["pod_override"]["spec"]["containers"][0]["env"]
    assert (shown["task_id"], [each["value"] for each in variables[1:]]) == ("집계", ["서울", "***"])


def test_a_pending_pod_says_why_and_is_replaced_at_no_cost_when_it_is_evicted(windward, admin, cluster, kubelet):
    trigger(admin, "unschedulable")
    first = reason(windward, "unschedulable", "Unschedulable: 0/1 nodes are available")
    assert not first.needs_attention

    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first.subject}}
    cluster.call("POST", f"{PODS}/{first.subject}/eviction", eviction)

    assert reason(windward, "unschedulable", "its last pod ended with").subject != first.subject
    work = windward.tasks("unschedulable")["work"]
    assert (work.try_number, work.relaunches) == (1, 0)
    admin.patch("dags/unschedulable/dagRuns/one/taskInstances/work", {"new_state": "failed"})
    wait_for_no_pods(windward, cluster, "unschedulable")


POD_POLICY = """
from kubernetes.client import models as k8s

def pod_mutation_hook(pod):
    dag_id, base = pod.metadata.annotations["dag_id"], pod.spec.containers[0]
    if dag_id == "refused":
        raise ValueError("no pods today")
    if dag_id == "moved":
        pod.metadata.namespace = "elsewhere"
    pod.metadata.labels = {"dag_id": dag_id, "team": "data"}
    base.env = [each for each in base.env if each.name == "SIGNALS"] + [k8s.V1EnvVar(name="REGION", value="서울")]
"""


def test_the_pod_mutation_hook_changes_each_pod_and_cannot_remove_what_its_launch_needs(cluster, kubelet, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/airflow_local_settings.py").write_text(POD_POLICY)
    settings = cluster.settings(tmp_path) | {"WINDWARD__CORE__EXECUTOR": "KubernetesExecutor"}
    names = ("mutated", "refused", "moved")
    with started(tmp_path, f"for name in {names}: one(name)", **settings) as windward:
        for name in names:
            windward.run("dags", "trigger", name)

        assert outcome(windward, "mutated") == [("success", None)]
        assert "in the cluster policy pod_mutation_hook: no pods today" in outcome(windward, "refused")[0][1]
        assert "pod_mutation_hook asks for namespace elsewhere" in outcome(windward, "moved")[0][1]
        [pod] = kubelet.pods_of("mutated")
        assert pod["metadata"]["labels"]["team"] == "data"
        assert {"name": "REGION", "value": "서울"} in pod["spec"]["containers"][0]["env"]
        wait_for_no_pods(windward, cluster, "mutated")


def test_an_image_that_cannot_be_pulled_needs_attention(windward, admin):
    trigger(admin, "no_image")

    assert reason(windward, "no_image", "ImagePullBackOff").needs_attention
    assert 'cannot start: ImagePullBackOff: Back-off pulling image "absent"' in windward.run("why", "no_image").stdout


def test_a_manifest_that_the_cluster_rejects_fails_its_task_with_the_clusters_message(windward, admin):
    trigger(admin, "invalid")

    [(state, failure)] = outcome(windward, "invalid")
    assert state == "failed"
    assert 'unknown field "spec.nodeSelectr"' in failure


def test_a_running_pod_that_is_deleted_or_evicted_uses_a_retry(windward, admin, cluster, kubelet):
    trigger(admin, "evicted")
    cluster.call("DELETE", f"{PODS}/{(first := pod_at_gate(windward, 'evicted'))}")
    kubelet.evict(second := pod_at_gate(windward, "evicted", 2))
    pod_at_gate(windward, "evicted", 3)

    fix = "Its code had begun, so this counts as a try. If the task is safe to repeat, give it retries."
    evicted = "Evicted: The node was low on resource: ephemeral-storage."
    assert outcome(windward, "evicted") == [
        ("failed", f"Interrupted: its pod {first} was evicted, deleted or past its deadline. {fix}"),
        ("failed", f"Interrupted: its pod {second} was removed ({evicted}). {fix}"),
        ("success", None),
    ]


def test_running_out_of_memory_uses_a_retry_and_the_failed_pod_is_kept(windward, admin, cluster, kubelet):
    trigger(admin, "greedy")
    kubelet.kill_for_memory(first := pod_at_gate(windward, "greedy"))

    (state, failure), second = outcome(windward, "greedy")
    assert (state, second) == ("failed", ("success", None))
    assert failure.startswith(f"OutOfMemory: its pod {first} was killed: its limit is 1Gi.")
    windward.wait(lambda: [pod["metadata"]["name"] for pod in cluster.pods(dag_id="greedy")] == [first])


def test_clearing_a_running_task_stops_it_and_removes_its_pod(windward, admin, cluster):
    trigger(admin, "cleared")
    first = pod_at_gate(windward, "cleared")
    windward.wait(lambda: "at the gate" in windward.log("cleared", "work"), "for the log of a running task")

    admin.post("dags/cleared/clearTaskInstances", {"dry_run": False, "only_failed": False, "dag_run_id": "one"})

    second = pod_at_gate(windward, "cleared", 2)
    windward.wait(lambda: [pod["metadata"]["name"] for pod in cluster.pods(dag_id="cleared")] == [second])
    assert first != second
    assert outcome(windward, "cleared")[-1] == ("success", None)


def test_a_quota_and_a_refused_admission_hold_a_task_up_until_they_are_lifted(windward, admin, cluster):
    hard = {"hard": {"pods": "0"}}
    about = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none", "namespace": NAMESPACE}}
    quota = cluster.apply(about | {"spec": hard})
    cluster.call("PATCH", f"{quota}/status", {"status": hard | {"used": {"pods": "0"}}})
    windward.wait(lambda: cluster.request("POST", PODS, bare_pod("probe"), dryRun="All").status_code == 403)
    trigger(admin, "quota")
    assert not reason(windward, "quota", "exceeded quota: none, requested: pods=1").needs_attention

    account = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"
    cluster.call("DELETE", f"{account}/default")
    assert reason(windward, "quota", 'serviceaccount "default" not found').needs_attention

    cluster.call("DELETE", quota)
    cluster.call("POST", account, {"metadata": {"name": "default"}})
    assert outcome(windward, "quota") == [("success", None)]


def test_an_api_server_that_is_unreachable_or_forgets_a_running_pod_loses_no_task(
    windward, admin, cluster, kubelet, proxy
):
    trigger(admin, "forgotten")
    kubelet.lose_node(pod_at_gate(windward, "forgotten"), dies=False)

    with proxy.cut():
        trigger(admin, "outage")
        assert reason(windward, "outage", "the Kubernetes API cannot be used").code is ReasonCode.NO_CLUSTER
        assert outcome(windward, "forgotten") == [("success", None)]

    assert outcome(windward, "outage") == [("success", None)]
    assert [len(kubelet.pods_of(each)) for each in ("forgotten", "outage")] == [1, 1]


def test_a_restarted_server_adopts_its_pods_and_removes_only_its_own_orphans(cluster, kubelet, tmp_path):
    dags = """one("adopted"); one("pending", {"nodeSelector": {"disk": "tape"}})"""
    with started(tmp_path, dags, port := servers.free_port(), **cluster.settings(tmp_path)) as windward:
        admin = WebClient(windward, create_user(windward, "root", "Admin"))
        trigger(admin, "adopted"), trigger(admin, "pending")
        pod_at_gate(windward, "adopted"), reason(windward, "pending", "Unschedulable")
        ours = kubelet.pods_of("adopted")[0]["metadata"]["labels"]["windward/installation"]
        windward.stop(signal.SIGKILL)
        for name, installation, epoch in (("orphan", ours, 1), ("foreign", "other", 1), ("newer", ours, 99)):
            cluster.call("POST", PODS, bare_pod(name, installation, epoch))
            done = {"name": "base", "state": {"terminated": {"exitCode": 0}}}
            cluster.call(
                "PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Succeeded", "containerStatuses": [done]}}
            )
        windward.environment[f"{OPTION}WORKER_PODS_PENDING_TIMEOUT"] = "1"
        windward.start(port)

        assert outcome(windward, "adopted") == [("success", None)]
        [(state, failure)] = outcome(windward, "pending")
        assert state == "failed"
        assert "did not start within 1 s" in failure
        assert "Unschedulable" in failure
        for dag_id in ("adopted", "pending", "orphan"):
            wait_for_no_pods(windward, cluster, dag_id)
        assert [len(kubelet.pods_of(each)) for each in ("adopted", "pending")] == [1, 1]
        assert [len(cluster.pods(dag_id=each)) for each in ("foreign", "newer")] == [1, 1]


def test_a_copy_of_the_database_leaves_the_originals_pods_alone(windward, admin, cluster, kubelet, tmp_path):
    trigger(admin, "copied")
    pod_at_gate(windward, "copied")
    labels = kubelet.pods_of("copied")[0]["metadata"]["labels"]
    with WindwardInstance(tmp_path, **cluster.settings(tmp_path), WINDWARD__DATABASE__SQL_ALCHEMY_CONN="") as copy:
        with copy.store.write() as tx:
            tx.execute(schema.owner.update().values(installation=labels["windward/installation"], epoch=99))
        copy.start()
        # Only the copy's epoch is high enough to remove this. By then it would have removed the older pod too.
        cluster.call("POST", PODS, bare_pod("later", labels["windward/installation"], epoch=50))
        wait_for_no_pods(copy, cluster, "later")

    assert [pod["metadata"].get("deletionTimestamp") for pod in cluster.pods(dag_id="copied")] == [None]
    assert outcome(windward, "copied") == [("success", None)]
    assert len(kubelet.pods_of("copied")) == 1


def test_a_success_stands_and_frees_its_slot_though_its_node_never_reports_the_pods_end(windward, admin, kubelet):
    trigger(admin, "silent")
    kubelet.stop_reporting(pod := pod_at_gate(windward, "silent"))

    assert outcome(windward, "silent") == [("success", None)]
    windward.wait(lambda: not windward.query(runs.launches, windward.runs("silent")[0].id), "for its slot")
    kubelet.lose_node(pod, dies=True)

    assert (outcome(windward, "silent"), len(kubelet.pods_of("silent"))) == ([("success", None)], 1)


def test_the_task_of_a_node_that_vanished_runs_again_when_its_lease_is_over(with_celery):
    (state, failure), second = outcome(with_celery, "vanished")

    assert (state, second) == ("failed", ("success", None))
    assert "was lost: no heartbeat for" in failure


def test_a_pod_that_never_claims_its_task_eventually_fails_it_with_its_last_output(windward):
    [(state, failure)] = outcome(windward, "no_windward")
    assert state == "failed"
    assert "ended without claiming its task (exit status 127: " in failure
    assert "No such file or directory). Its image needs windward[kubernetes]" in failure


def test_pods_are_listed_again_when_their_watch_expires_or_stalls(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "SILENCE_SECONDS", 0.5)

    async def follow(proxy):
        client = calls.Cluster(load_settings(environ=environment).kubernetes_executor)
        assert list(client.watch_pods("dag_id=nothing", "1")) == []
        cluster.call("POST", PODS, bare_pod("before", installation := uuid.uuid4().hex))
        seen = asyncio.Queue()
        view = PodInformer(client, installation, lambda pod: seen.put_nowait(pod.name))
        view.open()
        with contextlib.closing(view):
            assert await seen.get() == "before"
            await asyncio.sleep(0.1)  # For the watch to open. If it has not, the listing still finds the pod.
            proxy.silence()
            cluster.call("DELETE", f"{PODS}/before")
            cluster.call("POST", PODS, bare_pod("after", installation))
            while await seen.get() != "after":
                pass
            return list(view.pods)

    with TcpProxy(cluster.port) as proxy:
        environment = cluster.settings(tmp_path, port=proxy.port) | {"WINDWARD_HOME": str(tmp_path)}
        assert asyncio.run(asyncio.wait_for(follow(proxy), WAIT_TIMEOUT)) == ["after"]


def test_the_shipped_role_has_just_the_rights_that_a_server_asks_for(cluster):
    def rights(token, namespace):
        path, review = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", {"spec": {"namespace": namespace}}
        rules = cluster.call("POST", path, review, token=token)["status"]["resourceRules"]
        return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}

    ours, anyones = cluster.token_of(), rights(cluster.token_of("default", NAMESPACE), NAMESPACE)

    assert rights(ours, NAMESPACE) - anyones == {("pods", verb) for verb in calls.VERBS}
    assert rights(ours, "windward") - anyones == set()


def test_a_servers_own_pod_is_admitted_and_its_probes_need_no_login(cluster, windward):
    template = shipped_manifest("Deployment")["spec"]["template"]
    metadata = template["metadata"] | {"name": "server", "namespace": "windward"}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}, dryRun="All")

    paths = {probe["httpGet"]["path"] for key, probe in template["spec"]["containers"][0].items() if "Probe" in key}
    assert [WebClient(windward).send("GET", path).status_code for path in paths] == [200]


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ("token", "cannot be used: Unauthorized. Check its credentials."),
        ("port", "cannot be used: Connection refused."),
        ("namespace", "may not create or delete or list or watch pods in namespace default."),
        ("template", 'refuses a task\'s pod: .*unknown field "spec.tolerate"'),
    ],
)
def test_a_cluster_that_cannot_be_used_stops_the_start(cluster, tmp_path, wrong, said):
    given = {"token": {"token": "stale"}, "port": {"port": servers.free_port()}}.get(wrong, {})
    environment = cluster.settings(tmp_path, **given) | {"WINDWARD_HOME": str(tmp_path)}
    if wrong == "namespace":
        environment[f"{OPTION}NAMESPACE"] = "default"
    if wrong == "template":
        (tmp_path / "pod.yaml").write_text("spec: {tolerate: all, containers: [{image: windward}]}")

    with pytest.raises(WindwardError, match=said):
        load_executors(load_settings(environ=environment))


def bare_pod(name, installation="none", epoch=1):
    """One that no node takes."""
    labels, annotations = {"dag_id": name, "windward/installation": installation}, {"windward/epoch": str(epoch)}
    return {
        "metadata": {"name": name, "labels": labels, "annotations": annotations | {"dag_id": name}},
        "spec": {"nodeSelector": {"disk": "tape"}, "containers": [{"name": "base", "image": "absent"}]},
    }
