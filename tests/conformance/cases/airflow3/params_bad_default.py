"""An unscheduled DAG imports although a Param's default breaks its schema, and runs only when conf replaces it."""

# trigger: a3_params_bad_default --run-id as_is --logical-date 2024-02-01
# trigger: a3_params_bad_default --run-id replaced --logical-date 2024-02-02 --conf '{"size": 1}'
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Param

with DAG("a3_params_bad_default", schedule=None, params={"size": Param("big", type="integer")}):
    EmptyOperator(task_id="a")
