"""A password is put into every text that a user or a DAG can set. No page or route shows it."""

import json
import re

import pytest

from windward.model.ids import numeric_id

from support.crawler import containing, crawl
from support.html_pages import submit

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("secret_sweep")]

#: With what HTML, JSON and URLs each escape.
SECRET = 'zzopen<&"비밀 sesame'
FILES = {
    "told.py": f"""
from airflow.providers.standard.operators.hitl import request_input
from airflow.sdk import TaskGroup, get_current_context

told = {SECRET!r}
params = {{
    "text": Param(told, title=told, description=told, section=told, examples=[told]),
    "choice": Param(told, enum=["plain", told, told + "2"], description_md=told),
    "several": Param([], type="array", items={{"enum": ["plain", told]}}),
}}
asset = Asset("s3://shop/told", extra={{"said": told}})

with DAG("told", dag_display_name=told, description=told, doc_md=told, params=params, default_args={{"doc_md": told}}):
    with TaskGroup("group", tooltip=told, prefix_group_id=False):
        BashOperator(task_id="work", task_display_name=told, bash_command=f"echo '{{told}}'; exit 1")

    @task(outlets=[asset])
    def give(outlet_events, params):
        note("params", json.dumps([params["choice"], params["several"]]))
        outlet_events[asset].extra = {{"said": told}}
        return {{told: told}}

    @task
    def ask():
        request_input(subject=told, body=told, options=["Yes", told], params={{"why": Param(told, description=told)}})

    import json
    give() >> ask()

with DAG("nightly", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=False, is_paused_upon_creation=True):
    EmptyOperator(task_id="work")
""",
    "broken.py": f"dag = DAG('broken')\nraise ValueError({SECRET!r})",
}


@pytest.fixture(scope="module")
def run(windward, admin):
    run = "dags/told/dagRuns/one"
    admin.post("variables", {"key": "before", "value": "plain", "description": SECRET})
    admin.post("pools", {"name": "before", "slots": 1, "description": SECRET})
    fields = dict.fromkeys(("password", "description", "login", "host", "schema"), SECRET)
    admin.post("connections", {"connection_id": "db", "conn_type": "generic", **fields})
    admin.post("variables", {"key": "after", "value": SECRET, "description": SECRET})
    admin.post("pools", {"name": "after", "slots": 1, "description": SECRET})
    admin.post("dags/told/dagRuns", {"dag_run_id": "one", "conf": {"said": SECRET}, "note": SECRET})
    dates = {"from_date": "2024-01-01", "to_date": "2024-01-01"}
    admin.post("backfills", {"dag_id": "nightly", **dates, "dag_run_conf": {"said": SECRET}})
    windward.wait(lambda: admin.get(f"{run}/taskInstances/ask")["state"] == "awaiting_input")
    windward.wait(lambda: admin.get(f"{run}/taskInstances/work")["state"] == "failed")
    admin.patch(f"{run}/taskInstances/work", {"note": SECRET})
    return run


def test_no_page_or_route_has_a_secret(admin, run):
    names, asset = ["before", "after"], [numeric_id("s3://shop/told")]
    backfill = [admin.get("backfills")["backfills"][0]["id"]]
    ids = {"variable_key": names, "pool_name": names, "connection_id": ["db"], "xcom_key": ["return_value"]}
    ids |= {"asset_id": asset, "number": asset, "backfill_id": backfill, "key": backfill, "map_index": [-1]}

    answers = crawl(admin, [("told", "one", task_id) for task_id in ("work", "give", "ask")], ids, ["/search?q=told"])

    assert sum("***" in text for text in answers.values()) > 100
    leaks = containing(answers, "(zzopen|sesame)")
    assert not leaks, "\n".join(f"{address}: {text}" for address, text in leaks.items())


def test_a_choice_that_is_shown_masked_can_be_chosen(windward, admin, run):
    page = admin.send("GET", "/dags/told/trigger")
    chosen = {"param:choice": "***1", "param:several": "***0"}

    assert re.findall(r'value="(\*\*\*\d)"', page.text) == ["***0", "***1", "***0"]
    assert submit(admin, page, **chosen).status_code == 303
    windward.wait(lambda: len(windward.notes("params")) == 2)
    assert [json.loads(line) for line in windward.notes("params")] == [[SECRET, []], [SECRET + "2", [SECRET]]]


def test_an_option_that_is_shown_masked_can_be_chosen(windward, admin, run):
    admin.patch(f"{run}/taskInstances/ask/-1/hitlDetails", {"chosen_options": ["***"]})

    windward.wait(lambda: admin.get(f"{run}/taskInstances/ask")["state"] == "success")
