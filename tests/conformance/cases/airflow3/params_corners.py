"""Params that are nullable, required, nested or formatted, and conf that replaces rather than merges."""

# trigger: a3_params_corners --run-id no_required
# trigger: a3_params_corners --run-id minimal --logical-date 2024-02-01 --conf '{"name": "a"}'
# trigger: a3_params_corners --run-id nested --logical-date 2024-02-02 --conf '{"name": "b", "db": {"port": 2}, "x": 1}'
# trigger: a3_params_corners --run-id null_name --conf '{"name": null}'
# trigger: a3_params_corners --run-id bad_enum --conf '{"name": "c", "mode": "other"}'
# trigger: a3_params_corners --run-id bad_date --conf '{"name": "c", "day": "tomorrow"}'
# trigger: a3_params_corners --run-id bad_item --conf '{"name": "c", "ids": ["1"]}'
from datetime import datetime

import probe
from airflow.sdk import DAG, Param, task

PARAMS = {
    "name": Param(type="string"),
    "limit": Param(None, type=["null", "integer"]),
    "nothing": None,
    "db": {"host": "h", "port": 1},
    "mode": Param("fast", enum=["fast", "full"]),
    "day": Param("2024-01-01", type="string", format="date"),
    "ids": Param([1], type="array", items={"type": "integer"}),
}

with DAG("a3_params_corners", start_date=datetime(2024, 1, 1), schedule=None, params=PARAMS):

    @task(params={"x": Param(0, type="integer"), "name": "task"})
    def show(rendered, params=None, run_id=None):
        probe.record(run_id, [dict(params), rendered])

    show("{{ params.limit }} {{ params.db.port }} {{ params['ids'] }}")
