"""Variables at import, in tasks and in templates: defaults, JSON, set, delete, and the environment winning."""

# env: AIRFLOW_VAR_A2_VARIABLES_JSON={"rows": [1, 2], "deep": {"on": true}}
# env: AIRFLOW_VAR_A2_VARIABLES_TEXT=from env
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.models import Variable


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


probe.parsed(
    "at import",
    [
        Variable.get("a2_variables_text"),
        Variable.get("a2_variables_json", deserialize_json=True),
        Variable.get("a2_variables_nope", None),
    ],
)

with DAG("a2_variables", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def write():
        Variable.set("a2_variables_text", "from task")
        Variable.set("a2_variables_dict", {"b": 1, "a": [None]}, serialize_json=True)
        Variable.set("a2_variables_empty", "")
        Variable.set("a2_variables_twice", "one")
        Variable.set("a2_variables_twice", "two")
        Variable.set("a2_variables_gone", "soon")
        Variable.delete("a2_variables_gone")
        probe.record("delete unknown", seen(lambda: Variable.delete("a2_variables_nope") or "fine"))

    @task
    def read(rendered, var=None):
        for name in ("text", "dict", "empty", "twice", "gone", "TWICE"):
            probe.record(name, Variable.get(f"a2_variables_{name}", "default"))
        probe.record("default is not parsed", Variable.get("a2_variables_nope", "[1]", deserialize_json=True))
        probe.record("not JSON", seen(lambda: Variable.get("a2_variables_text", deserialize_json=True)))
        probe.record("accessor", [var["value"].a2_variables_twice, var["json"].get("a2_variables_dict")])
        probe.record("rendered", rendered)

    write() >> read(
        [
            "{{ var.json.a2_variables_json.deep.on }}",
            "{{ var.value.get('a2_variables_nope', 'default') }}",
            "{{ var.json.get('a2_variables_nope', {'a': 1}).a }}",
            "{{ var.value.a2_variables_twice }}",
        ]
    )
