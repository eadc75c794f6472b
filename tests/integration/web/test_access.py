import re

import pytest

from windward.web.app import ROUTERS

from support.web_client import WebClient, create_user

FILES = {
    "payroll.py": """
with DAG("payroll", tags=["hush"], access_control={"finance": {"can_read", "can_edit"}, "auditor": {"can_read"}}):
    EmptyOperator(task_id="pay_salaries", outlets=[Asset("s3://hush/salaries")])
""",
    "bonus.py": """
with DAG("bonus", access_control={"finance": {"can_read"}}):
    share = 5_000_000 / 0
""",
    "open.py": 'dag = DAG("open", access_control={})',
}
EVERY_ROUTE = {(method, route.path) for router in ROUTERS for route in router.routes for method in route.methods}
#: One would end the walker's login, and the other never ends. Each has a test of its own.
ROUTES = sorted(EVERY_ROUTE - {("POST", "/logout"), ("GET", "/events")})
ROLES = [None, "Viewer", "User", "Op", "Admin"]
#: Written apart from the routes' own declarations. The first pattern that fits a route gives the least role for it.
LEAST = [
    (r"GET /(health|docs|openapi.json|static/.*|api/v2/(version|monitor/health))$|POST /auth/token", None),
    (r"\w+ /api/v1/", None),
    (r"\w+ /(login|preferences)$", None),
    (r"\w+ /admin/(users|tokens|audit|config)|GET /dags/.*/audit", "Admin"),
    (r"\w+ /admin/(connections|variables|pools/)", "Op"),
    (r"GET /(rerun|mark|pause|backfill)$|GET /(backfills|datasets)/.*/", "User"),
    (r"GET /dags/.*/(trigger|unpause|delete|delete-run|note|answer)$", "User"),
    (r"\w+ /api/v2/(config|eventLogs)", "Admin"),
    (r"\w+ /api/v2/(variables|connections)|(POST|PATCH|DELETE) /api/v2/pools", "Op"),
    (r"GET |POST .*/list$|POST /account$", "Viewer"),
    (r"", "User"),
]


def filled(path, dag_id="no_such_dag"):
    words = {"dag_id": dag_id, "dag_run_id": "paid", "task_id": "pay_salaries", "action": "pause"}
    return re.sub(r"{(\w+)(:path)?}", lambda found: words.get(found[1], "1"), path)


def is_refused(caller, method, path):
    answer = caller.send(method, path, {})
    return answer.status_code in (401, 403) or answer.headers.get("Location", "").startswith("/login")


@pytest.fixture(scope="module")
def callers(windward, finish):
    finish("payroll", "paid")
    names = [*filter(None, ROLES), "finance", "auditor"]
    return {None: WebClient(windward)} | {
        role: WebClient(windward, create_user(windward, f"the {role}", role)) for role in names
    }


@pytest.mark.parametrize("role", ROLES)
def test_every_route_is_open_to_just_the_roles_that_it_should_be(windward, callers, role):
    wrong = []
    for method, path in ROUTES:
        least = next(least for pattern, least in LEAST if re.match(pattern, f"{method} {path}"))
        allowed = ROLES.index(role) >= ROLES.index(least) and "/api/v2/config" not in path  # It is not exposed.
        # An Admin would really delete what the path names, and an unknown DAG is a 403 only without the right.
        dag_id = "no_such_dag" if allowed else "report"
        # The login page refuses an empty password, from anyone.
        if is_refused(callers[role], method, filled(path, dag_id)) == allowed and path != "/login":
            wrong.append((method, path))

    assert len(ROUTES) > 100
    assert wrong == []


@pytest.mark.parametrize("role", ["Viewer", "User", "Op", "finance"])
def test_every_route_answers_for_a_hidden_dag_as_for_an_unknown_one(callers, role):
    def answer(method, path, dag_id):
        response = callers[role].send(method, filled(path, dag_id), {})
        return response.status_code, re.sub(r"\d+", "0", response.text.replace(dag_id, "ID"))  # Pages have a clock.

    hidden = "etl" if role == "finance" else "payroll"
    for method, path in ((method, path) for method, path in ROUTES if "{dag_id}" in path):
        status, text = answer(method, path, hidden)
        assert status in ((403,) if role == "finance" else (403, 404)), (method, path)
        assert (status, text) == answer(method, path, "unheard_of"), (method, path)


def test_no_list_reveals_a_hidden_dag(callers):
    def telling(role):
        paths = [filled(path.replace("{dag_run_id}", "~").replace("{task_id}", "~"), "~") for _, path in ROUTES]
        paths += ["/search?q=a", "/runs?state=success", "/?show=paused", "/rerun?matching=all&everything"]
        answers = {path: callers[role].send("GET", path).text for path in paths}
        answers |= {path: callers[role].send("POST", path, {}).text for path in paths if path.endswith("/list")}
        return [path for path, text in answers.items() if re.search("payroll|salaries|hush", text)]

    assert len(telling("Admin")) > 8
    assert telling("Op") == []


def test_a_hidden_dag_cannot_be_reached_through_a_body(callers, admin):
    [asset] = admin.get("assets", uri_pattern="hush")["assets"]
    op, run = callers["Op"], {"dag_id": "payroll", "dag_run_id": "paid"}

    op.post("backfills", {"dag_id": "payroll", "from_date": "2024-01-01", "to_date": "2024-01-02"}, status=404)
    op.post("dags/~/clearDagRuns", {"dag_runs": [run], "dry_run": False}, status=404)
    op.post("assets/events", {"asset_id": asset["id"]}, status=404)
    op.post(f"assets/{asset['id']}/materialize", {}, status=404)
    for page in ("/rerun", "/mark", "/pause", "/backfill", "/events"):
        hidden, unknown = (op.send("GET", f"{page}?dag={dag_id}&run=paid") for dag_id in ("payroll", "unheard_of"))
        assert "There is no DAG" in hidden.text
        assert (hidden.status_code, hidden.text.count("<")) == (unknown.status_code, unknown.text.count("<"))
    assert callers[None].send("GET", "/events").status_code == 401
    deleted = op.patch("dags/~/dagRuns", {"actions": [{"action": "delete", "entities": [run]}]})["delete"]
    paused = op.patch("dags", {"is_paused": False}, dag_id_pattern="payroll")

    assert ([each["status_code"] for each in deleted["errors"]], paused["total_entries"]) == ([404], 0)


def test_a_custom_role_has_only_what_dags_grant_it(callers):
    finance, auditor = callers["finance"], callers["auditor"]

    assert [dag["dag_id"] for dag in auditor.get("dags")["dags"]] == ["payroll"]
    assert "access_control" in auditor.post("dags/payroll/dagRuns", {}, status=403)["detail"]
    finance.post("dags/payroll/dagRuns", {})
    finance.call("DELETE", "dags/payroll", status=403)
    finance.get("dags/etl", status=403)
    assert "Op" in finance.get("variables", status=403)["detail"]


def test_only_an_admin_sees_a_file_with_access_control_that_never_loaded(callers):
    [error] = callers["Admin"].get("importErrors")["import_errors"]

    assert (error["filename"], "5_000_000" in error["stack_trace"]) == ("bonus.py", True)
    assert callers["Op"].get("importErrors") == {"import_errors": [], "total_entries": 0}
    callers["Op"].get(f"importErrors/{error['import_error_id']}", status=404)


def test_an_empty_access_control_leaves_a_dag_to_the_usual_roles(callers):
    assert callers["Viewer"].get("dags/open")["dag_id"] == "open"
