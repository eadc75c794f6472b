import inspect

import pytest
from kubernetes.client import ApiClient, models as k8s

from windward import DAG, task
from windward.sdk.parse_context import InvalidDagError
from windward.sdk.serialization import serialize_dag

POD = k8s.V1Pod(
    metadata=k8s.V1ObjectMeta(labels={"cost_centre": "a"}),
    spec=k8s.V1PodSpec(
        host_pid=False,
        node_selector={"node_pool": "big"},
        volumes=[k8s.V1Volume(name="cache", empty_dir=k8s.V1EmptyDirVolumeSource())],
        containers=[
            k8s.V1Container(
                name="base",
                env=[k8s.V1EnvVar(name="A", value="1")],
                liveness_probe=k8s.V1Probe(_exec=k8s.V1ExecAction(command=["true"])),
                resources=k8s.V1ResourceRequirements(limits={"memory": "2Gi"}),
            )
        ],
    ),
)
MANIFEST = ApiClient().sanitize_for_serialization(POD)


@pytest.fixture
def on_kubernetes(empty_home, monkeypatch, airflow3):
    monkeypatch.setenv("WINDWARD__CORE__EXECUTOR", "KubernetesExecutor")


def described(config):
    with DAG("d") as dag:
        task(lambda: None, task_id="t", executor_config=config)()
    return serialize_dag(dag)


@pytest.mark.parametrize("override", [POD, POD.to_dict(), MANIFEST], ids=["object", "to_dict", "manifest"])
def test_an_override_becomes_what_the_client_itself_would_send(on_kubernetes, override):
    found = described({"pod_override": override})

    assert (found.graph.tasks[0].executor_config, found.spec.warnings) == ({"pod_override": MANIFEST}, ())


def test_a_mapped_task_takes_it_from_default_args(on_kubernetes):
    with DAG("d", default_args={"executor_config": {"pod_override": POD}}) as dag:
        task(lambda n: n, task_id="t").expand(n=[1, 2])

    assert serialize_dag(dag).graph.tasks[0].executor_config == {"pod_override": MANIFEST}


def test_the_old_form_becomes_an_override(on_kubernetes):
    old = {
        "image": "etl:2",
        "request_memory": "1Gi",
        "limit_gpu": 1,
        "resources": {"limits": {"cpu": "2"}},
        "envs": {"MY_NAME": "x"},
        "node_selectors": {"node_pool": "big"},
        "volume_mounts": [{"name": "data", "mountPath": "/data"}],
        "annotations": {"cost_centre": "a"},
    }

    assert described({"KubernetesExecutor": old}).graph.tasks[0].executor_config["pod_override"] == {
        "metadata": {"annotations": {"cost_centre": "a"}},
        "spec": {
            "nodeSelector": {"node_pool": "big"},
            "containers": [
                {
                    "name": "base",
                    "image": "etl:2",
                    "resources": {"requests": {"memory": "1Gi"}, "limits": {"cpu": "2", "nvidia.com/gpu": 1}},
                    "env": [{"name": "MY_NAME", "value": "x"}],
                    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
                }
            ],
        },
    }
    assert old["resources"] == {"limits": {"cpu": "2"}}


BAD = [
    ("big", "it is a str"),
    ({"pod_override": POD.spec}, "unknown field `containers`"),
    ({"pod_override": {"spec": {"containers": {"name": "base"}}}}, "Expected `array`, got `object`"),
    ({"pod_override": {"metadata": {"labels": {"n": 1}}}}, "Expected `str`, got `int`"),
    ({"pod_override": {"spec": {"priority": object()}}}, "a pod cannot hold a value of type object"),
    ({"pod_override": POD, "KubernetesExecutor": {"image": "x"}}, "has both"),
    ({"KubernetesExecutor": {"limit_memroy": "1Gi"}}, "Did you mean 'limit_memory'"),
    ({"pod_template_file": "absent.yaml"}, "there is no file /.*/absent.yaml"),
]


@pytest.mark.parametrize(("config", "said"), BAD)
def test_a_bad_executor_config_is_an_error_at_its_tasks_line(on_kubernetes, config, said):
    with pytest.raises(InvalidDagError, match=f"its executor_config cannot be used: .*{said}") as error:
        described(config)

    assert error.value.place.line == inspect.getsourcelines(described)[1] + 2


@pytest.mark.parametrize(("config", "_"), BAD)
def test_a_bad_executor_config_is_ignored_where_no_pod_is_created(airflow3, config, _):
    assert "executor_config has no effect" in described(config).spec.warnings[0]


def test_a_key_that_nothing_reads_is_reported(on_kubernetes):
    [warning] = described({"pod_overide": POD}).spec.warnings

    assert warning.endswith("'pod_overide' of executor_config has no effect. Did you mean 'pod_override'?")
