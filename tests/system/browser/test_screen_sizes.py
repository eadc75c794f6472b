"""Every page and form on a phone, a tablet and a laptop: nothing runs off the edge, and no key column is lost."""

import re
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from windward.auth import UserManager
from windward.model.access import TokenKind
from windward.model.ids import digest
from windward.web.ui import ROUTERS

from support.web_client import create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("screen_sizes")]

WIDTHS = (390, 800, 1280)
DAG = "customer_lifetime_value_daily_rollup_emea"
TASK = "load_partitions_into_the_warehouse"
NAME = "analytics_warehouse_production_read_replica"
USER = "warehouse.reporting.oncall1@example.com"
SETTINGS = {f"AIRFLOW_VAR_{NAME.upper()}": "outside", f"AIRFLOW_CONN_{NAME.upper()}": "sqlite://"}
FILES = {
    "finance/customer_lifetime_value.py": f"""
from datetime import UTC
from airflow.providers.standard.operators.hitl import HITLOperator

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
orders = Asset("s3://analytics-production-eu-west-1/curated/orders_by_customer/daily")
params = {{
    "rows_per_batch": Param(500, type="integer", minimum=1, description="How many rows each insert statement holds."),
    "region": Param("eu", enum=["eu", "Asia and the Pacific, without the subsidiaries that report on their own"]),
    "columns": ["customer_id", "주문_금액"],
    "dry_run": False,
}}

with DAG(
    "{DAG}", schedule="30 2 * * *", start_date=TODAY - timedelta(4), catchup=True, params=params,
    tags=["finance", "매출 보고"], default_args={{"owner": "data-platform"}}, doc_md="# Lifetime value",
):
    @task
    def {TASK}():
        raise KeyError("column 'total_amount_eur' is missing from staging.orders_by_customer")
    EmptyOperator(task_id="extract_orders_from_the_shop", outlets=[orders]) >> {TASK}()

with DAG("monthly_settlement", dag_display_name="월간 정산 보고서 (해외 법인 포함)", schedule=[orders]):
    HITLOperator(
        task_id="ask_the_finance_team", options=["Publish the report to all subsidiaries", "보류"],
        subject="해외 법인의 월간 정산 결과를 게시할까요? The totals differ from last month's by 12%.",
        body="| Region | Total |\\n|---|---|\\n| EMEA | 1,204,332 |", response_timeout=timedelta(days=1),
    )

with DAG("inventory_snapshots_for_all_warehouses", schedule="@once", start_date=TODAY - timedelta(1)):
    BashOperator(task_id="hold_the_only_slot", bash_command="sleep 3600", pool="{NAME}")
    BashOperator(task_id="wait_for_a_free_slot", bash_command="sleep 3600", pool="{NAME}")
    BashOperator(task_id="query", bash_command="true", pool="{NAME}s")

with DAG("behind", schedule="@hourly", start_date=TODAY - timedelta(400), catchup=True, is_paused_upon_creation=True):
    EmptyOperator(task_id="nothing")
""",
    "marketing/attribution/multi_touch_attribution_model.py": "import a_library_that_nobody_installed  # dag",
}

#: Each page, and for each of its key columns a text that must be there to read.
PAGES = {
    "dags": ("/", DAG, "total_amount_eur", "월간 정산 보고서", "multi_touch_attribution_model.py"),
    "runs": ("/runs", DAG, "total_amount_eur", "failed"),
    "failed-runs": ("/runs?state=failed", DAG, "total_amount_eur"),
    "import-errors": ("/import-errors", "a_library_that_nobody_installed"),
    "datasets": ("/datasets", "orders_by_customer/daily", "extract_orders_from_the_shop", "monthly_settlement"),
    "dataset": ("/datasets/{asset}", "orders_by_customer/daily", "extract_orders_from_the_shop"),
    "backfills": ("/backfills", DAG, "failed"),
    "backfill": ("/backfills/{backfill}", DAG, "total_amount_eur"),
    "approvals": ("/approvals", "The totals differ", "ask_the_finance_team", "{asking_id}", "Answer"),
    "connections": ("/admin/connections", NAME, "rds.example.com", "Overridden by the environment"),
    "variables": ("/admin/variables", NAME, "서울", "Overridden by the environment"),
    "pools": ("/admin/pools", NAME, "1 / 1", "hold_the_only_slot", "wait_for_a_free_slot"),
    "workers": ("/admin/workers", "inventory_snapshots_for_all_warehouses"),
    "users": ("/admin/users", USER, "Viewer", "Nightly deploys"),
    "audit": ("/admin/audit", "create_token", "set_connection", NAME),
    "config": ("/admin/config", "dags_are_paused_at_creation"),
    "login": ("/login",),
    "not-found": (f"/dags/{DAG}s/grid", DAG),
    "api-reference": ("/docs",),
    "dag-runs": (f"/dags/{DAG}/runs", DAG, "total_amount_eur"),
    **{
        f"dag-{tab}": (f"/dags/{DAG}/{tab}", DAG)
        for tab in ("grid", "graph", "tree", "gantt", "calendar", "code", "docs", "audit")
    },
    "dag-task": (f"/dags/{DAG}/grid?task={TASK}", DAG, "total_amount_eur"),
}
FORMS = {
    "search": "/search?q=a",
    "preferences": "/preferences",
    "keys": "/keys",
    "account": "/account",
    "trigger": f"/dags/{DAG}/trigger",
    "rerun": f"/rerun?dag={DAG}",
    "mark": f"/mark?dag={DAG}&run={{run}}&task={TASK}",
    "note": f"/dags/{DAG}/note?run={{run}}",
    "pause": f"/pause?dag={DAG}",
    "unpause": "/dags/behind/unpause",
    "delete-dag": f"/dags/{DAG}/delete",
    "delete-run": f"/dags/{DAG}/delete-run?run={{run}}",
    "event": "/datasets/{asset}/event",
    "new-backfill": f"/backfill?dag={DAG}&from=2024-02-01&to=2024-02-09",
    "retry-backfill": "/backfills/{backfill}/retry",
    "answer": "/dags/monthly_settlement/answer?run={asking}&task=ask_the_finance_team",
    **{
        f"{action}-{kind}": f"/admin/{kind}/{path}"
        for kind in ("connections", "variables")
        for action, path in {"import": "import", "export": "export/preview"}.items()
    },
    "revoke": "/admin/tokens/revoke?id={token}",
    **{
        f"{action}-{kind}": f"/admin/{kind}s/{path}".replace("NAME", USER if kind == "user" else NAME)
        for kind in ("connection", "variable", "pool", "user")
        for action, path in {"new": "edit", "edit": "edit?id=NAME", "delete": "delete?id=NAME"}.items()
    },
}
#: Downloads, streams and redirects.
NOT_PAGES = r"/events|/admin|.*/(export|log|xcom)|/{path:path}"

FIND_FAULTS = Path(__file__).with_name("layout_faults.js").read_text("utf-8")


@pytest.fixture(scope="module")
def ids(windward, admin):
    """Fill the admin pages, and give what the addresses leave open."""
    description = "The read replica in Frankfurt. Ask the data platform team first.\n읽기 전용 복제본입니다."
    admin.post("pools", {"name": NAME, "slots": 1, "description": description})
    value = {"city": "서울", "buckets": ["s3://analytics-production-eu-west-1/curated"], "api_key": "s3cret-key"}
    admin.post("variables", {"key": NAME, "value": value, "description": description})
    admin.post("variables", {"key": "batch_size", "value": "500"})
    address = {"host": "analytics-replica.c9akciq32.eu-west-1.rds.example.com", "port": 5432, "schema": "warehouse"}
    login = {"login": "reader", "password": "s3cret-word", "description": description}
    admin.post("connections", {"connection_id": NAME, "conn_type": "postgres", **address, **login})
    admin.post("connections", {"connection_id": "files", "conn_type": "fs"})
    create_user(windward, USER, "Viewer", "finance_reporting_emea")
    run = windward.wait_for_runs(DAG, 3)[0]
    with windward.store.write() as tx:
        token = UserManager(tx, USER, run.ended_at).create_token(
            USER, TokenKind.API, None, "Nightly deploys from the build server"
        )
    start = run.logical_date - timedelta(days=30)  # Recent, so that the range is shown in its short form.
    dates = {"from_date": start.isoformat(), "to_date": (start + timedelta(days=1)).isoformat()}
    backfill = admin.post("backfills", {"dag_id": DAG, **dates})["id"]
    windward.wait(lambda: admin.get(f"backfills/{backfill}")["completed_at"])
    asking = windward.wait(
        lambda: admin.get("dags/~/dagRuns/~/taskInstances", state="awaiting_input")["task_instances"]
    )
    return {
        "run": quote(run.run_id),
        "asking": quote(asking[0]["dag_run_id"]),
        "asking_id": asking[0]["dag_run_id"],
        "asset": admin.get("assets")["assets"][0]["id"],
        "backfill": backfill,
        "token": digest(token)[:12],
    }


def open_dialog(page, address):
    """Open a form as a link to it would, with all of its sections unfolded."""
    page.evaluate(
        """(href) => {
          document.getElementById("dialog").close();
          const link = document.body.appendChild(Object.assign(document.createElement("a"), { href }));
          link.dataset.dialog = "";
          link.click();
          link.remove();
        }""",
        address,
    )
    expect(page.locator("dialog[open] #dialog-form")).to_be_visible()
    page.evaluate("document.querySelectorAll('dialog details').forEach((details) => details.open = true)")


def faults_at_each_width(page, name, texts=()):
    faults = []
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        faults += [f"{name} at {width} px: {fault}" for fault in page.evaluate(FIND_FAULTS, texts)]
    return faults


def test_every_page_and_form_is_listed():
    listed = [address.partition("?")[0] for address in [*(page[0] for page in PAGES.values()), *FORMS.values()]]
    paths = [route.path for router in ROUTERS for route in router.api_router.routes if "GET" in route.methods]

    def is_listed(path):
        return any(re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), address) for address in listed)

    assert [path for path in paths if not (re.fullmatch(NOT_PAGES, path) or is_listed(path))] == []


def test_every_page_fits_and_shows_its_key_columns(page, ids):
    faults = []
    for name, (address, *texts) in PAGES.items():
        assert page.goto(address.format(**ids)).status == (404 if name == "not-found" else 200)
        faults += faults_at_each_width(page, name, [text.format(**ids) for text in texts])

    assert "404" in page.errors.pop()
    assert not faults, "\n".join(faults)


def test_every_form_fits(page, ids):
    faults = []
    page.goto("/keys")
    for name, address in FORMS.items():
        open_dialog(page, address.format(**ids))
        faults += faults_at_each_width(page, name)

    assert not faults, "\n".join(faults)


def test_every_page_fits_in_korean(new_page, ids):
    page, faults = new_page(locale="ko-KR"), []
    for name, (address, *_) in PAGES.items():
        page.goto(address.format(**ids))
        faults += faults_at_each_width(page, name)

    assert "404" in page.errors.pop()
    assert not faults, "\n".join(faults)


def test_the_status_is_the_widest_column_of_the_list(page, ids):
    page.goto("/")
    for width in (800, 1024, 1280, 1440):
        page.set_viewport_size({"width": width, "height": 800})
        widths = page.locator("#list thead th").evaluate_all("(all) => all.map((th) => [th.offsetWidth, th.innerText])")
        assert max(widths)[1] == "Status", widths


@pytest.mark.parametrize("address", ["/", f"/dags/{DAG}/grid"])
def test_an_ellipsis_stands_for_the_tags_that_do_not_fit(page, ids, address):
    page.goto(address)
    tags = page.locator(".tags")

    expect(tags).to_have_attribute("title", "finance, 매출 보고")
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 700})
        expect(tags).to_have_css("text-overflow", "ellipsis")
        assert tags.bounding_box()["width"] >= 16, width
        # A tag that wrapped would be out of sight, with no ellipsis for it.
        assert len({chip.bounding_box()["y"] for chip in tags.locator(".chip").all()}) == 1, width
