import re

import pytest
from callers import Caller, enrol

from windward.web.app import ROUTERS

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
    return {None: Caller(windward)} | {role: Caller(windward, enrol(windward, f"the {role}", role)) for role in names}


@pytest.mark.parametrize("role", ROLES)
def test_every_route_is_open_to_just_the_roles_that_it_should_be(windward, callers, role):
    wrong = []
    for method, path in ROUTES:
        least = next(least for pattern, least in LEAST if re.match(pattern, f"{method} {path}"))
        allowed = ROLES.index(role) >= ROLES.index(least) and "/api/v2/config" not in path  # It is not exposed.
        # An Admin would really delete what the path names, and a DAG that is not there gets nobody a 403.
        dag_id = "no_such_dag" if allowed else "report"
        # The login page refuses an empty password, from anyone.
        if is_refused(callers[role], method, filled(path, dag_id)) == allowed and path != "/login":
            wrong.append((method, path))

    assert len(ROUTES) > 100
    assert wrong == []


@pytest.mark.parametrize("role", ["Viewer", "User", "Op"])
def test_every_route_of_a_dag_is_closed_to_the_roles_that_it_does_not_name(callers, role):
    of_a_dag = [(method, path) for method, path in ROUTES if "{dag_id}" in path]

    assert [each for each in of_a_dag if not is_refused(callers[role], each[0], filled(each[1], "payroll"))] == []


def test_no_list_tells_of_a_closed_dag(callers):
    def telling(role):
        paths = [filled(path.replace("{dag_run_id}", "~").replace("{task_id}", "~"), "~") for _, path in ROUTES]
        paths += ["/search?q=a", "/runs?state=success", "/?show=paused", "/rerun?matching=all&everything"]
        answers = {path: callers[role].send("GET", path).text for path in paths}
        answers |= {path: callers[role].send("POST", path, {}).text for path in paths if path.endswith("/list")}
        return [path for path, text in answers.items() if re.search("payroll|salaries|hush", text)]

    assert len(telling("Admin")) > 8
    assert telling("Op") == []


def test_a_closed_dag_cannot_be_reached_through_a_body(callers, admin):
    [asset] = admin.get("assets", uri_pattern="hush")["assets"]
    op, run = callers["Op"], {"dag_id": "payroll", "dag_run_id": "paid"}

    op.post("backfills", {"dag_id": "payroll", "from_date": "2024-01-01", "to_date": "2024-01-02"}, status=403)
    op.post("dags/~/clearDagRuns", {"dag_runs": [run], "dry_run": False}, status=403)
    op.post("assets/events", {"asset_id": asset["id"]}, status=404)
    op.post(f"assets/{asset['id']}/materialize", {}, status=404)
    for page in ("/rerun", "/mark", "/pause", "/backfill", "/events"):
        assert op.send("GET", f"{page}?dag=payroll&run=paid").status_code == 403
    assert callers[None].send("GET", "/events").status_code == 401
    deleted = op.patch("dags/~/dagRuns", {"actions": [{"action": "delete", "entities": [run]}]})["delete"]
    paused = op.patch("dags", {"is_paused": False}, dag_id_pattern="payroll")

    assert ([each["status_code"] for each in deleted["errors"]], paused["total_entries"]) == ([403], 0)


def test_a_role_of_ones_own_has_only_what_dags_grant_it(callers):
    finance, auditor = callers["finance"], callers["auditor"]

    assert [dag["dag_id"] for dag in auditor.get("dags")["dags"]] == ["payroll"]
    assert "access_control" in auditor.post("dags/payroll/dagRuns", {}, status=403)["detail"]
    finance.post("dags/payroll/dagRuns", {})
    finance.call("DELETE", "dags/payroll", status=403)
    finance.get("dags/etl", status=403)
    assert "Op" in finance.get("variables", status=403)["detail"]


def test_the_error_of_a_closed_file_that_never_loaded_shows_no_code(callers):
    def trace(role):
        return callers[role].get("importErrors", filename="bonus.py")["import_errors"][0]["stack_trace"]

    assert "5_000_000" in trace("Admin")
    assert trace("Viewer") == "ZeroDivisionError: the file has access_control, so only an Admin may see more"


def test_an_empty_access_control_leaves_a_dag_to_the_usual_roles(callers):
    assert callers["Viewer"].get("dags/open")["dag_id"] == "open"
