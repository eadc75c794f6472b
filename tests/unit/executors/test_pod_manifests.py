import re

import pytest
from hypothesis import example, given, strategies as st
from msgspec.structs import replace

from windward.executors.kubernetes.cluster import Cluster
from windward.executors.kubernetes.executor import check_server_url
from windward.executors.kubernetes.pods import label_for, pod_for, pod_name
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.protocol.worker_api import Offer
from windward.settings import ignored_airflow_settings, load_settings

OFFER = Offer(
    id="f00d",
    executor=ExecutorName.KUBERNETES,
    token="the-token",
    claimed=False,
    queue="default",
    dag_id="일별_매출",
    run_id="manual__2024-05-06T00:00:00+00:00",
    task_id="load",
    map_index=3,
    try_number=2,
    config={},
)

TEMPLATE = """
metadata:
  name: placeholder
  namespace: elsewhere
  creationTimestamp: null
  labels: {team: data, tier: batch}
spec:
  restartPolicy: Always
  nodeSelector: {pool: general}
  volumes: [{name: cache, emptyDir: {}}, {name: data, emptyDir: {}}]
  containers:
    - {name: proxy, image: proxy}
    - name: base
      image: from-template
      env: [{name: A, value: "1"}, {name: B, valueFrom: {secretKeyRef: {name: s, key: k}}}]
      volumeMounts: [{name: cache, mountPath: /cache}]
      resources: {requests: {memory: 4Gi}}
"""


@pytest.fixture
def settings_with(tmp_path):
    def make(template=TEMPLATE, **options):
        (tmp_path / "pod.yaml").write_text(template)
        options = {"pod_template_file": str(tmp_path / "pod.yaml")} | options
        given = {f"WINDWARD__KUBERNETES_EXECUTOR__{key.upper()}": text for key, text in options.items()}
        return load_settings(environ=given | {"WINDWARD_HOME": str(tmp_path)})

    return make


def made(settings, **config):
    return pod_for(replace(OFFER, config=config), settings, "ours", 7)


def test_with_only_an_image_a_pod_gets_its_launch_its_token_and_the_servers_url(settings_with):
    pod = made(settings_with(pod_template_file="", worker_container_repository="windward", worker_container_tag="1"))

    assert pod["spec"] == {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "containers": [
            {
                "name": "base",
                "image": "windward:1",
                "args": ["windward", "kubernetes", "run-task", "f00d"],
                "env": [
                    {"name": "WINDWARD__API__BASE_URL", "value": "http://127.0.0.1:8080"},
                    {"name": "WINDWARD_LAUNCH_TOKEN", "value": "the-token"},
                ],
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }
        ],
    }
    ids = {"dag_id": "일별_매출", "task_id": "load", "run_id": OFFER.run_id, "try_number": "2", "map_index": "3"}
    assert pod["metadata"]["annotations"] == ids | {"windward/epoch": "7", "windward/base-url": "http://127.0.0.1:8080"}


def test_an_override_adds_to_lists_and_labels_and_replaces_the_rest(settings_with):
    base = {
        "name": "base",
        "env": [{"name": "B", "value": "2"}, {"name": "C", "value": "3"}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "resources": {"limits": {"memory": "1Gi"}},
    }
    spec = {
        "containers": [{"name": "proxy", "args": ["-v"]}, base, {"name": "tail", "image": "tail"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "nodeSelector": {"gpu": "yes"},
    }

    pod = made(settings_with(), pod_override={"metadata": {"labels": {"tier": "urgent"}}, "spec": spec})

    merged, *others = pod["spec"]["containers"]
    assert (merged["image"], merged["resources"]) == ("from-template", base["resources"])
    assert merged["env"][1:4] == [{"name": "A", "value": "1"}, *base["env"]]
    assert [each["mountPath"] for each in merged["volumeMounts"]] == ["/cache", "/data"]
    assert others == [{"name": "proxy", "image": "proxy", "args": ["-v"]}, {"name": "tail", "image": "tail"}]
    assert pod["spec"]["volumes"] == [{"name": "cache", "emptyDir": {}}, *spec["volumes"]]
    assert pod["spec"]["nodeSelector"] == {"gpu": "yes"}
    assert pod["metadata"]["labels"].items() >= {("team", "data"), ("tier", "urgent")}


def test_nothing_overrides_what_ties_a_pod_to_its_launch(settings_with):
    metadata = {"name": "mine", "labels": {"windward/installation": "other"}}
    spec = {"restartPolicy": "OnFailure", "containers": [{"name": "base", "args": ["sleep"]}]}

    pod = made(settings_with(), pod_override={"metadata": metadata, "spec": spec})

    assert (pod["metadata"]["name"], pod["metadata"]["namespace"]) == (pod_name(OFFER), "default")
    assert pod["metadata"]["labels"]["windward/installation"] == "ours"
    assert (pod["spec"]["restartPolicy"], pod["spec"]["containers"][0]["args"][-1]) == ("Never", "f00d")


@pytest.mark.parametrize("name", [{"name": "base"}, {"name": "main"}, {}])
def test_the_image_is_the_tasks_then_that_of_the_settings_whatever_the_first_container_is_called(settings_with, name):
    settings = settings_with(worker_container_repository="from-settings")

    own = made(settings, pod_override={"spec": {"containers": [name | {"image": "own"}]}})

    assert [each["image"] for each in own["spec"]["containers"]] == ["own", "proxy"]
    assert made(settings)["spec"]["containers"][0]["image"] == "from-settings"


def test_a_tasks_own_template_takes_the_place_of_the_usual_one(settings_with, tmp_path):
    (tmp_path / "own.yaml").write_text("spec: {serviceAccountName: etl, containers: [{name: base, image: own}]}")

    spec = made(settings_with(), pod_template_file=str(tmp_path / "own.yaml"))["spec"]

    assert spec.keys() == {"containers", "serviceAccountName", "restartPolicy"}


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("spec: [", "It is not one YAML document: see line 1"),
        ("", "Expected `object`, got `null`"),
        ("kind: Job", "It is a Job, and must be a Pod"),
        ("spec: {containers: [{env: [{name: N, value: 1}]}]}", r"got `int` - at `spec.containers\[0\].env\[0\].value`"),
        ("spec: {containers: [{name: base}]}", "No image is set"),
    ],
)
def test_a_bad_template_is_rejected(settings_with, template, said):
    with pytest.raises(WindwardError, match=said):
        made(settings_with(template))


def test_another_namespace_is_rejected(settings_with):
    with pytest.raises(WindwardError, match="asks for namespace gpu, but every pod goes to default"):
        made(settings_with(), pod_override={"metadata": {"namespace": "gpu"}})


@given(st.text(min_size=1, max_size=250), st.text(min_size=1, max_size=250))
@example("일별_매출", "집계")
@example("a" * 250, "_" * 250)
@example("a" * 250, "b" * 250)
def test_any_ids_give_a_valid_name_and_valid_labels_that_differ(dag_id, task_id):
    offer = replace(OFFER, dag_id=dag_id, task_id=task_id)

    assert re.fullmatch("[a-z0-9][a-z0-9-]{0,61}[a-z0-9]", pod_name(offer))
    assert pod_name(offer) != pod_name(replace(offer, id="beef"))
    assert re.fullmatch("[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", label_for(dag_id))
    assert (label_for(dag_id) == label_for(task_id)) == (dag_id == task_id)


def test_a_loopback_base_url_will_do_only_for_a_cluster_on_this_machine_or_with_another_in_the_template(settings_with):
    own_way = "spec: {containers: [{image: w, env: [{name: WINDWARD__API__BASE_URL, value: 'http://windward:8080'}]}]}"
    check_server_url(made(settings_with(own_way)), "https://cluster.invalid")
    check_server_url(made(settings_with()), "https://127.0.0.1:6443")

    with pytest.raises(WindwardError, match=r"A pod cannot reach this server at http://127\.0\.0\.1:8080"):
        check_server_url(made(settings_with()), "https://cluster.invalid")


@pytest.mark.parametrize(
    ("content", "context", "said"),
    [
        (None, "", "No such file or directory"),
        ("token: [hunter2", "", "It is not a kubeconfig"),
        ("- a list", "", "It is not a kubeconfig"),
        ("{current-context: a, contexts: [], clusters: [], users: []}", "prod", "Expected object with name prod"),
    ],
)
def test_a_wrong_kubeconfig_is_rejected_in_one_line(settings_with, tmp_path, content, context, said):
    if content:
        (tmp_path / "config").write_text(content)
    settings = settings_with(in_cluster="False", config_file=str(tmp_path / "config"), cluster_context=context)

    with pytest.raises(WindwardError, match=rf"\AThe kubeconfig .* cannot be used\. .*{said}.*\Z") as refusal:
        Cluster(settings.kubernetes_executor)
    assert "hunter2" not in str(refusal.value)


def test_airflows_variables_select_no_cluster_namespace_or_image(tmp_path):
    keys = ("NAMESPACE", "IN_CLUSTER", "CONFIG_FILE", "CLUSTER_CONTEXT", "POD_TEMPLATE_FILE", "WORKER_CONTAINER_TAG")
    theirs, home = {f"AIRFLOW__KUBERNETES_EXECUTOR__{key}": "true" for key in keys}, {"WINDWARD_HOME": str(tmp_path)}

    assert load_settings(environ=theirs | home) == load_settings(environ=home)
    assert ignored_airflow_settings(theirs) == sorted(theirs)
