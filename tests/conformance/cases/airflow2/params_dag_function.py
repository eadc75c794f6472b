"""Arguments of a @dag function and dag.param() become params that resolve when the task runs."""

# trigger: a2_dag_function --run-id defaults --exec-date 2024-02-01
# trigger: a2_dag_function --run-id given --exec-date 2024-02-02 --conf '{"size": 0, "city": "Oslo", "more": [2]}'
from datetime import datetime

import probe
from airflow.decorators import dag, task


@dag(start_date=datetime(2024, 1, 1), schedule=None)
def a2_dag_function(size: int = 3, city: str = "Lima"):
    """Shows its arguments."""

    @task
    def show(values, params=None, run_id=None):
        probe.record(run_id, [values, dict(params)])

    first = show({"size": size, "city": city, "rendered": "{{ params.city }}"})
    show.override(task_id="more")(first.operator.dag.param("more", [1])) << first


graph = a2_dag_function(city="Seoul")
probe.parsed("dag", [graph.dag_id, graph.doc_md, sorted(graph.params)])
