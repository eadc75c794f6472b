"""Defaults and fields of the API that scripts written for Airflow rely on."""

import pytest

FILES = {
    "more.py": """
from datetime import UTC
from airflow.sdk import CronPartitionTimetable

model = Asset("churn", "s3://models/churn", group="model")

with DAG("named", dag_display_name="판매 집계"):
    EmptyOperator(task_id="train", task_display_name="학습", outlets=[model, *(Asset(f"s3://a/{n}") for n in range(5))])

dates = {"start_date": datetime(2024, 1, 1, tzinfo=UTC), "end_date": datetime(2024, 1, 5, tzinfo=UTC)}
with DAG("parted", schedule=CronPartitionTimetable("@daily", timezone="Asia/Seoul"), catchup=True, **dates):
    EmptyOperator(task_id="load")
"""
}


@pytest.fixture(scope="module")
def partitions(windward, admin):
    """The ids of the runs of January 2 to 5 in Seoul, by their day."""
    windward.wait_for_runs("parted", 4)
    runs = admin.get("dags/parted/dagRuns", order_by="partition_date")["dag_runs"]
    return {int(run["partition_key"][8:10]): run["dag_run_id"] for run in runs}


@pytest.mark.parametrize(
    ("selector", "days"),
    [
        ({"partition_key": "2024-01-03T00:00:00"}, [3]),
        ({"partition_key": "other"}, []),
        ({"partition_date_start": "2024-01-03T00:00:00Z", "partition_date_end": "2024-01-04T00:00:00"}, [3, 4]),
        ({"partition_date_end": "2024-01-02T23:00:00Z"}, [2]),
    ],
)
def test_runs_are_cleared_by_partition(windward, admin, partitions, selector, days):
    wanted = [partitions[day] for day in days]

    preview = admin.post("dags/parted/clearDagRuns", selector)
    cleared = admin.post("dags/parted/clearDagRuns", selector | {"dry_run": False})

    assert [task["dag_run_id"] for task in preview["task_instances"]] == wanted
    assert [run["dag_run_id"] for run in cleared["dag_runs"]] == wanted


def test_clearing_runs_takes_exactly_one_selector(admin, partitions):
    named = {"dag_runs": [{"dag_run_id": partitions[2], "state": None}] * 2}
    reversed_dates = {"partition_date_start": "2024-01-02T00:00:00Z", "partition_date_end": "2024-01-01T00:00:00"}

    assert admin.post("dags/parted/clearDagRuns", named)["total_entries"] == 1
    assert admin.post("dags/parted/clearDagRuns", named | {"only_new": True})["total_entries"] == 0
    for body in ({}, named | {"partition_key": "a"}, reversed_dates):
        admin.post("dags/parted/clearDagRuns", body, status=422)
    admin.post("dags/~/clearDagRuns", {"partition_key": "a"}, status=400)


def test_assets_come_by_id_unless_another_order_is_asked_for(admin):
    def listed(field, **query):
        return [asset[field] for asset in admin.get("assets", **query)["assets"]]

    assert listed("id") == sorted(listed("id"))
    assert listed("uri") != listed("uri", order_by="uri") == sorted(listed("uri"))
    assert listed("created_at", order_by="-created_at") == sorted(listed("created_at"), reverse=True)


def test_events_have_their_group_and_event_logs_their_display_names(windward, admin):
    admin.post("dags/named/dagRuns", {"dag_run_id": "one", "logical_date": "2024-05-06T00:00:00Z"})
    windward.wait_for_runs("named")
    [event] = admin.get("assets/events", name_pattern="churn")["asset_events"]
    admin.patch("dags/named/dagRuns/one/taskInstances/train", {"note": "checked"})
    [entry] = admin.get("eventLogs", task_id="train", order_by="-logical_date")["event_logs"]

    assert event["group"] == "model"
    assert (entry["dag_display_name"], entry["task_display_name"]) == ("판매 집계", "학습")
    assert entry["logical_date"] == "2024-05-06T00:00:00Z"


def test_a_list_filter_takes_several_values_and_is_bounded(admin, partitions):
    assert admin.get("dags/parted/dagRuns", run_type=["scheduled", "manual"])["total_entries"] == 4
    assert admin.post("dags/~/dagRuns/list", {"states": [None]})["total_entries"] == 0
    admin.get("dags", tags=["a"] * 1001, status=422)
    admin.post("dags/~/dagRuns/list", {"dag_ids": ["a"] * 1001}, status=422)
