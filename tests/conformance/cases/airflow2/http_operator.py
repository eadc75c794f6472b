"""HttpOperator's result, filter, check and pagination, and error statuses through the operator and the hook."""

# env: AIRFLOW_CONN_A2_HTTP_OPERATOR=http://<http>
from datetime import datetime
from pathlib import Path

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.providers.http.hooks.http import HttpHook
from airflow.providers.http.operators.http import HttpOperator


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


def page(name):
    return f"airflow2/http_operator/{name}.json"


def turn(response):
    following = response.json()["next"]
    return following and {"endpoint": page(following)}


CALLS = {
    "text": {"endpoint": page("{{ ds }}")},
    "filtered": {
        "endpoint": "/" + page("two"),
        "data": {"day": "{{ ds }}"},
        "headers": {"X-Day": "{{ ds }}"},
        "response_filter": lambda r: [r.json(), r.request.path_url, r.request.headers["X-Day"]],
    },
    "pages": {"endpoint": page("{{ ds }}"), "pagination_function": turn},
    "check_fails": {"endpoint": page("two"), "response_check": lambda response: False},
    "not_found": {"endpoint": page("nope")},
}

with DAG("a2_http_operator", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def publish():
        Path(probe.path("2024-01-01.json")).write_text('{"next": "two"}')
        Path(probe.path("two.json")).write_text('{"next": null}')

    @task(trigger_rule="all_done")
    def report(ti=None):
        for name in CALLS:
            probe.record(name, ti.xcom_pull(task_ids=name))
        hook = HttpHook(method="GET", http_conn_id="a2_http_operator")
        probe.record("hook", seen(lambda: hook.run(page("nope"))))
        probe.record("hook unchecked", hook.run(page("nope"), extra_options={"check_response": False}).status_code)

    calls = [
        HttpOperator(task_id=name, http_conn_id="a2_http_operator", method="GET", **call)
        for name, call in CALLS.items()
    ]
    publish() >> calls >> report()
