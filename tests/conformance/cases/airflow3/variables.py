"""Variables at import, in tasks and in templates: defaults, JSON, set, delete, and the environment winning."""

# env: AIRFLOW_VAR_A3_VARIABLES_JSON={"rows": [1, 2], "deep": {"on": true}}
# env: AIRFLOW_VAR_A3_VARIABLES_TEXT=from env
from datetime import datetime

import probe
from airflow.sdk import DAG, Variable, task


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


probe.parsed(
    "at import",
    [
        Variable.get("a3_variables_text"),
        Variable.get("a3_variables_json", deserialize_json=True),
        Variable.get("a3_variables_nope", None),
    ],
)

with DAG("a3_variables", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def write():
        Variable.set("a3_variables_text", "from task")
        Variable.set("a3_variables_dict", {"b": 1, "a": [None]}, serialize_json=True)
        Variable.set("a3_variables_empty", "")
        Variable.set("a3_variables_twice", "one")
        Variable.set("a3_variables_twice", "two")
        Variable.set("a3_variables_gone", "soon")
        Variable.delete("a3_variables_gone")
        probe.record("delete unknown", seen(lambda: Variable.delete("a3_variables_nope") or "fine"))

    @task
    def read(rendered, var=None):
        for name in ("text", "dict", "empty", "twice", "gone", "TWICE"):
            probe.record(name, Variable.get(f"a3_variables_{name}", "default"))
        probe.record("default is not parsed", Variable.get("a3_variables_nope", "[1]", deserialize_json=True))
        probe.record("not JSON", seen(lambda: Variable.get("a3_variables_text", deserialize_json=True)))
        probe.record("accessor", [var["value"].a3_variables_twice, var["json"].get("a3_variables_dict")])
        probe.record("rendered", rendered)

    write() >> read(
        [
            "{{ var.json.a3_variables_json.deep.on }}",
            "{{ var.value.get('a3_variables_nope', 'default') }}",
            "{{ var.json.get('a3_variables_nope', {'a': 1}).a }}",
            "{{ var.value.a3_variables_twice }}",
        ]
    )
