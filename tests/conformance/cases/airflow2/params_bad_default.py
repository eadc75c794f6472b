"""An unscheduled DAG imports although a Param's default breaks its schema, and runs only when conf replaces it."""

# trigger: a2_params_bad_default --run-id as_is --exec-date 2024-02-01
# trigger: a2_params_bad_default --run-id replaced --exec-date 2024-02-02 --conf '{"size": 1}'
from airflow import DAG
from airflow.models.param import Param
from airflow.operators.empty import EmptyOperator

with DAG("a2_params_bad_default", schedule=None, params={"size": Param("big", type="integer")}):
    EmptyOperator(task_id="a")
