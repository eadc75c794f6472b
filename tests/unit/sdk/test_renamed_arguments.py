import pytest

from windward import DAG, BaseHook, BaseOperator, BashOperator, TriggerDagRunOperator
from windward.operators.sql.operators import SQLExecuteQueryOperator
from windward.runner.failures import failure_from_exception
from windward.sdk.serialization import ignored_argument_warnings


class Copy(BaseOperator):
    def __init__(self, *, gcs_bucket, match_glob=None, container_resources=None, **kwargs):
        super().__init__(**kwargs)


class StorageHook(BaseHook):
    def __init__(self, gcp_conn_id="google"):
        super().__init__()


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: BashOperator(task_id="a", bash_command="", xcom_push=True), "Write do_xcom_push= instead."),
        (lambda: BashOperator.partial(task_id="a", xcom_push=True), "Write do_xcom_push= instead."),
        (lambda: SQLExecuteQueryOperator(task_id="a", sql="", snowflake_conn_id="s"), "Write conn_id= instead."),
        (
            lambda: TriggerDagRunOperator(task_id="a", trigger_dag_id="b", python_callable=print),
            "Write conf= instead, and give it the values",
        ),
        (lambda: Copy(task_id="a", bucket="b"), "Copy 'a' has no argument 'bucket'. Write gcs_bucket= instead."),
        (lambda: Copy(task_id="a", gcs_bucket="b", delimiter=".csv"), "Write match_glob= instead, and give it a pat"),
        (lambda: BashOperator(task_id="a", bash_command="", delimiter=","), "'delimiter'. Remove it."),
        (lambda: StorageHook(bigquery_conn_id="b"), "Write gcp_conn_id= instead."),
    ],
)
def test_the_error_for_an_old_argument_names_a_successor_that_the_class_takes(airflow3, build, advice):
    with DAG("d", schedule=None), pytest.raises(TypeError) as error:
        build()

    assert advice in str(failure_from_exception(error.value))


def test_the_warning_for_an_old_argument_that_is_ignored_names_its_successor(airflow3):
    with DAG("d", schedule=None, default_args={"xcom_push": False}) as dag:
        Copy(task_id="a", gcs_bucket="b", resources={"cpus": 2})

    resources, default = ignored_argument_warnings(dag)

    assert "Write container_resources= instead" in resources
    assert default.endswith("'xcom_push' of default_args. Write do_xcom_push= instead.")
