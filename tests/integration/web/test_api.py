import pytest

BACKFILL = {"dag_id": "daily", "from_date": "2023-01-05", "to_date": "2023-01-06"}
FILES = {
    "nightly.py": """
from airflow.timetables.interval import CronDataIntervalTimetable

with DAG("nightly", schedule=CronDataIntervalTimetable("0 0 * * *", "UTC"), is_paused_upon_creation=True):
    EmptyOperator(task_id="only")
"""
}


@pytest.fixture(scope="module")
def march(windward, admin):
    made = admin.post("backfills", {"dag_id": "daily", "from_date": "2022-03-01", "to_date": "2022-03-07"})
    windward.wait(lambda: admin.get(f"backfills/{made['id']}")["completed_at"])
    return [f"2022-03-0{day}T00:00:00Z" for day in range(1, 8)]


def dates(page):
    return [run["logical_date"] for run in page["dag_runs"]]


def test_connections_are_paged_by_id_or_by_an_encrypted_field(admin):
    for conn_id, host in (("paged_a", "m"), ("paged_b", "z"), ("paged_c", "a")):
        admin.post("connections", {"connection_id": conn_id, "conn_type": "http", "host": host})

    def hosts(order):
        page = admin.get("connections", connection_id_pattern="paged", order_by=order, limit=2, offset=1)
        assert page["total_entries"] == 3
        return [connection["host"] for connection in page["connections"]]

    assert [hosts("id"), hosts("-connection_id"), hosts("-host")] == [["z", "a"], ["z", "m"], ["m", "a"]]


def test_a_list_is_filtered_ordered_and_paged(admin, march):
    wanted = {"logical_date_gt": march[0], "logical_date_lte": march[-1], "order_by": "-logical_date"}

    page = admin.get("dags/~/dagRuns", limit=2, offset=1, **wanted)

    assert (dates(page), page["total_entries"]) == ([march[5], march[4]], 6)


def test_cursors_walk_a_list_both_ways(admin, march):
    def page(cursor):
        return admin.get("dags/daily/dagRuns", limit=3, order_by="logical_date", run_type="backfill", cursor=cursor)

    first = page("")
    second = page(first["next_cursor"])
    third = page(second["next_cursor"])

    assert dates(first) + dates(second) + dates(third) == march
    assert third["next_cursor"] is None
    assert dates(page(third["previous_cursor"])) == dates(second)


def test_tasks_are_found_by_what_their_graph_says(windward, admin):
    admin.post("dags/stuck/dagRuns", {"dag_run_id": "held"})

    def held():
        return admin.get("dags/~/dagRuns/~/taskInstances", pool="warehose", state="scheduled")["task_instances"]

    assert [task["task_id"] for task in windward.wait(held)] == ["query"]
    causes = admin.get("dags/stuck/why", task_id="after")["causes"]
    assert [each["task_id"] for each in causes] == ["after", "query"]
    assert "pool warehose does not exist" in causes[-1]["reason"]
    assert (
        'windward_tasks{dag_id="stuck",reason="pool_missing",state="scheduled"} 1' in admin.send("GET", "/metrics").text
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("dags/etl/dagRuns", {"logical_date": "yesterday"}, 422, "logical_date"),
        ("dags/etl/dagRuns", {"logical_date": "0001-01-01T00:00:00+09:00"}, 422, "logical_date"),
        ("dags/etl/dagRuns", {"cnof": {}}, 422, "cnof"),
        ("dags/etl/dagRuns", {"conf": [1]}, 422, "conf"),
        ("dags/etl/dagRuns", {"conf": {"fail": "maybe"}}, 400, "fail"),
        ("dags/etl/dagRuns", {"conf": {"big": "x" * (1 << 20)}}, 400, "conf"),
        ("dags/etl/dagRuns", {"note": "\ud800"}, 422, "note"),
        ("dags/etl/dagRuns", {"dag_run_id": "../../x"}, 400, "Run id"),
        *(("dags/etl/dagRuns", {"dag_run_id": run_id}, 400, "URL") for run_id in ("~", ".", "..")),
        ("variables", {"key": "a\nb", "value": "x"}, 400, "control character"),
        ("pools", {"name": "..", "slots": 1}, 400, "'..'"),
        ("/api/v1/dags/etl/dagRuns", {}, 404, "/api/v2"),
        ("dags/elt/dagRuns", {}, 404, "Did you mean 'etl'"),
        ("dags/etl/clearTaskInstances", {"start_date": "2024-02-01", "end_date": "2024-01-01"}, 422, "start_date"),
        ("backfills", BACKFILL | {"to_date": "2023-01-01"}, 400, "reversed"),
        ("backfills", BACKFILL | {"task_ids": ["frist"]}, 404, "Did you mean 'first'"),
        ("pools", {"name": "p", "slots": -2}, 422, "slots"),
        ("pools", {"name": "default_pool", "slots": 1}, 409, "default_pool"),
        ("connections", {"connection_id": "c", "conn_type": "x", "extra": "{"}, 422, "extra"),
        ("variables", {"key": "k", "value": "x" * (21 << 20)}, 413, "20 MiB"),
    ],
    ids=range(22),
)
def test_a_bad_request_is_told_what_is_wrong_and_changes_nothing(admin, path, body, status, named):
    before = admin.get("eventLogs")["total_entries"]

    assert named in str(admin.post(path, body, status=status)["detail"])
    assert admin.get("eventLogs")["total_entries"] == before


def test_a_run_for_a_past_date_covers_that_date_unless_the_command_line_made_it(windward, admin):
    made = admin.post("dags/nightly/dagRuns", {"logical_date": "2024-02-05T03:00:00Z"})
    windward.run("dags", "trigger", "nightly", "-r", "typed", "-l", "2024-03-05T03:00:00Z")
    typed = admin.get("dags/nightly/dagRuns/typed")

    assert (made["data_interval_start"], made["data_interval_end"]) == ("2024-02-04T00:00:00Z", "2024-02-05T00:00:00Z")
    assert made["run_after"] == made["queued_at"]
    assert typed["data_interval_end"] == typed["run_after"][:10] + "T00:00:00Z"
    assert (made["triggered_by"], typed["triggered_by"]) == ("rest_api", "cli")
    assert [each["extra"] for each in admin.get("eventLogs", run_id=made["dag_run_id"])["event_logs"]] == [
        '{"logical_date":"2024-02-05T03:00:00Z"}'
    ]


def test_dags_are_paused_in_bulk_only_by_a_pattern(admin):
    def paused(**filters):
        return [dag["dag_id"] for dag in admin.patch("dags", {"is_paused": True}, **filters)["dags"]]

    assert paused() == paused(paused=False) == []
    assert not admin.get("dags/etl")["is_paused"]
    assert paused(dag_id_prefix_pattern="night") == paused(dag_id_pattern="~", paused=True) == ["nightly"]


def test_a_filter_is_honoured_or_refused(admin, finish):
    task = finish("etl", "filtered") + "/taskInstances/extract"

    assert admin.get("dags/etl/dagRuns", bundle_version="v1")["total_entries"] == 0
    assert admin.get(f"{task}/xcomEntries", dag_display_name_pattern="et")["total_entries"] == 3
    assert admin.get(f"{task}/xcomEntries", dag_display_name_prefix_pattern="rep")["total_entries"] == 0
    assert admin.get("assets", only_active=False)["total_entries"] == 2
    assert admin.get("dags/~/dagRuns/~/hitlDetails", state="awaiting_input")["total_entries"] == 0
    admin.get(f"{task}/links", try_number=1)
    admin.get(f"{task}/links", try_number=2, status=400)
    admin.get("dags", timetable_type="NullTimetable", status=400)
    admin.get("eventLogs", map_index=0, status=400)
    admin.get("dags/etl/dagRuns", order_by="-conf", cursor="", status=400)


def test_a_bulk_action_is_all_or_nothing(admin):
    admin.post("variables", {"key": "there", "value": "old"})
    entities = [{"key": "fresh", "value": "new"}, {"key": "there", "value": "new"}]

    def values(**policy):
        admin.patch("variables", {"actions": [{"action": "create", "entities": entities, **policy}]})
        return {each["key"]: each["value"] for each in admin.get("variables")["variables"]}

    assert values() == {"there": "old"}
    assert values(action_on_existence="skip") == {"there": "old", "fresh": "new"}


def test_tasks_are_marked_and_runs_cleared_in_bulk(windward, admin, finish):
    run = finish("etl", "bulk", fail=True)

    def mark(*task_ids):
        entities = [{"task_id": task_id, "new_state": "FAILED"} for task_id in task_ids]
        return admin.patch(f"{run}/taskInstances", {"actions": [{"action": "update", "entities": entities}]})["update"]

    assert mark("extract", "nope")["errors"][0]["status_code"] == 404
    assert windward.tasks("etl", "bulk")["extract"].state == "success"
    assert mark("extract")["success"] == ["etl.bulk.extract[-1]"]
    admin.post("dags/etl/clearDagRuns", {"dag_runs": [{"dag_run_id": "bulk"}], "dry_run": False})
    windward.wait(lambda: admin.get(run)["state"] == "success")


def test_runs_are_deleted_in_bulk_all_or_not_at_all(windward, admin):
    for run_id in ("over", "going"):
        admin.post("dags/stuck/dagRuns", {"dag_run_id": run_id})
    admin.patch("dags/stuck/dagRuns/over", {"state": "failed", "note": "by hand"})
    windward.wait(lambda: admin.get("dags/stuck/dagRuns/going")["state"] == "running")

    def delete(*run_ids):
        return admin.patch("dags/stuck/dagRuns", {"actions": [{"action": "delete", "entities": run_ids}]})["delete"]

    assert delete("over", "going")["errors"][0]["status_code"] == 409
    assert admin.get("dags/stuck/dagRuns/over")["note"] == "by hand"
    assert admin.get("eventLogs", event="delete_run")["total_entries"] == 0
    assert delete("over", "over") == {"success": ["stuck.over"], "errors": []}
    admin.patch("dags/stuck/dagRuns/going", {"state": "failed"})


def test_a_run_is_waited_for_with_its_results(admin):
    admin.post("dags/etl/dagRuns", {"dag_run_id": "awaited"})

    answer = admin.send("GET", "dags/etl/dagRuns/awaited/wait", params={"interval": 0.1, "result": "load"})

    assert answer.text.splitlines()[-1] == '{"state": "success", "results": {"load": [2, 4]}}'


def test_an_xcom_cannot_name_a_class_for_a_task_to_import(admin, finish):
    entries = finish("etl", "xcoms") + "/taskInstances/extract/xcomEntries"
    value = {"__type__": "serialized", "value": ["os.system", "true"]}

    assert admin.post(entries, {"key": "a/b", "value": value})["value"] == value
    assert admin.get(f"{entries}/when")["value"].startswith("2024-05-06T00:00")


def test_the_reference_needs_no_other_host(admin):
    page = admin.send("GET", "/docs").text

    assert "/api/v2/dags/{dag_id}/dagRuns" in page
    assert "//" not in page
