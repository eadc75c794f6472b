"""Airflow's own client, which checks each answer against Airflow's schemas."""

import inspect
import re
import typing
from datetime import UTC, datetime

import airflow_client.client as airflow
import pytest

from support.web_client import PASSWORD, WebClient

FILES = {"broken.py": "raise ValueError('no dag today')"}
SETTINGS = {"WINDWARD__API__EXPOSE_CONFIG": "True"}


@pytest.fixture(scope="module")
def client(windward, admin):
    token = WebClient(windward).post("/auth/token", {"username": "root", "password": PASSWORD}, status=201)
    with airflow.ApiClient(airflow.Configuration(host=admin.base, access_token=token["access_token"])) as client:
        yield client


def test_it_triggers_watches_clears_and_reads_a_run(windward, client):
    runs, tasks = airflow.DagRunApi(client), airflow.TaskInstanceApi(client)

    made = runs.trigger_dag_run("etl", airflow.TriggerDAGRunPostBody(logical_date=None, conf={"fail": True}))
    where = ("etl", made.dag_run_id)
    assert made.triggering_user_name == "root"
    windward.wait(lambda: runs.get_dag_run(*where).state == "failed")
    states = {(each.task_id, each.map_index): each.state for each in tasks.get_task_instances(*where).task_instances}
    assert states == {
        ("extract", -1): "success",
        ("clean", -1): "failed",
        ("load", 0): "upstream_failed",
        ("load", 1): "upstream_failed",
    }

    preview = tasks.post_clear_task_instances("etl", airflow.ClearTaskInstancesBody(dag_run_id=made.dag_run_id))
    assert (preview.total_entries, runs.get_dag_run(*where).state) == (3, "failed")
    tasks.post_clear_task_instances("etl", airflow.ClearTaskInstancesBody(dag_run_id=made.dag_run_id, dry_run=False))
    windward.wait(lambda: runs.get_dag_run(*where).state == "success")

    assert [each.state for each in tasks.get_task_instance_tries(*where, "clean").task_instances] == [
        "failed",
        "success",
    ]
    assert "KeyError: 'total'" in tasks.get_log(*where, "clean", 1).to_json()
    assert tasks.get_mapped_task_instances(*where, "load").total_entries == 2
    assert airflow.XComApi(client).get_xcom_entries(*where, "extract").total_entries == 3
    value = airflow.XComApi(client).get_xcom_entry_without_preload_content("etl", "load", where[1], "return_value", 1)
    assert value.json()["value"] == 4


def test_it_marks_tasks_and_runs(client, finish):
    finish("etl", "to_mark", fail=True)
    runs, tasks = airflow.DagRunApi(client), airflow.TaskInstanceApi(client)

    body = airflow.PatchTaskInstanceBody(new_state="skipped", note="by hand")
    [marked] = tasks.patch_task_instance("etl", "to_mark", "clean", body).task_instances
    run = runs.patch_dag_run("etl", "to_mark", airflow.DAGRunPatchBody(state="success", note="fine"))

    assert (marked.state, marked.note, run.state, run.note) == ("skipped", "by hand", "success", "fine")


def test_it_reads_dags_and_their_files(client):
    dags = airflow.DAGApi(client)

    assert [dag.dag_id for dag in dags.get_dags(tags=["판매"]).dags] == ["etl"]
    assert dags.get_dag_details("daily").timetable_summary == "0 0 * * *"
    assert dags.patch_dag("stuck", airflow.DAGPatchBody(is_paused=True)).is_paused
    assert airflow.TaskApi(client).get_task("etl", "clean").downstream_task_ids == ["load"]
    assert len(airflow.TaskApi(client).get_tasks("etl").tasks) == 3
    assert 'DAG("etl"' in airflow.DagSourceApi(client).get_dag_source("etl").content
    assert airflow.DagVersionApi(client).get_dag_versions("etl").total_entries == 1
    assert airflow.DagStatsApi(client).get_dag_stats(dag_ids=["stuck"]).total_entries == 1
    assert "warehose" in airflow.DagWarningApi(client).list_dag_warnings().dag_warnings[0].message
    [error] = airflow.ImportErrorApi(client).get_import_errors().import_errors
    assert (error.filename, "no dag today" in error.stack_trace) == ("broken.py", True)


def test_it_backfills(windward, client):
    backfills = airflow.BackfillApi(client)
    start, end = datetime(2023, 3, 1, tzinfo=UTC), datetime(2023, 3, 3, tzinfo=UTC)
    body = airflow.BackfillPostBody(dag_id="daily", from_date=start, to_date=end)

    assert backfills.create_backfill_dry_run(body).total_entries == 3
    made = backfills.create_backfill(body)
    windward.wait(lambda: backfills.get_backfill(made.id).completed_at)

    assert backfills.list_backfills("daily").total_entries == 1
    assert airflow.DagRunApi(client).get_dag_runs("daily", run_type=["backfill"], state=["success"]).total_entries == 3


def test_it_starts_a_consumer_with_asset_events(windward, client):
    assets = airflow.AssetApi(client)
    found = assets.get_assets(dag_ids=["report"], order_by=["uri"]).assets

    events = [assets.create_asset_event(airflow.CreateAssetEventsBody(asset_id=each.id)) for each in found]
    run = windward.wait_for_runs("report")[-1]

    behind = airflow.DagRunApi(client).get_upstream_asset_events("report", run.run_id).asset_events
    assert events[-1].id in [each.id for each in behind]
    [latest] = assets.get_asset_events(asset_id=found[-1].id).asset_events
    assert [each.run_id for each in latest.created_dagruns] == [run.run_id]


def test_it_manages_variables_connections_and_pools(client):
    variables, connections, pools = airflow.VariableApi(client), airflow.ConnectionApi(client), airflow.PoolApi(client)

    variables.post_variable(airflow.VariableBody(key="a/도시", value="서울"))
    connections.post_connection(airflow.ConnectionBody(connection_id="db", conn_type="postgres", password="s3cret!"))
    pools.post_pool(airflow.PoolBody(name="db", slots=2))

    assert variables.get_variable("a/도시").value == "서울"
    assert [each.password for each in connections.get_connections().connections] == ["***"]
    assert pools.patch_pool("db", airflow.PoolPatchBody(slots=5)).open_slots == 5
    variables.delete_variable("a/도시")
    with pytest.raises(airflow.exceptions.NotFoundException):
        variables.get_variable("a/도시")
    logged = airflow.EventLogApi(client).get_event_logs(owner="root", event_pattern="variable").event_logs
    assert [each.event for each in logged] == ["set_variable", "delete_variable"]


def test_it_reads_health_version_and_config(client):
    assert airflow.MonitorApi(client).get_health().scheduler.status == "healthy"
    assert airflow.VersionApi(client).get_version().version.startswith("3.")
    assert airflow.ConfigApi(client).get_config_value("core", "parallelism").sections[0].options[0].key == "parallelism"


def test_it_waits_for_a_run(client, finish):
    finish("etl", "awaited")

    last = airflow.DagRunApi(client).wait_dag_run_until_finished("etl", "awaited", interval=1, result=["load"])

    assert last == {"state": "success", "results": {"load": [2, 4]}}


def test_none_of_its_parameters_is_unknown_to_a_path_that_is_served(admin):
    def shape(path):
        return re.sub(r"{\w+}", "{}", path)

    ours = {
        (method.upper(), shape(path)): {each["name"] for each in operation.get("parameters", ())}
        for path, operations in admin.get("/openapi.json")["paths"].items()
        for method, operation in operations.items()
    }
    theirs = {}
    for api in (each for name, each in vars(airflow).items() if name.endswith("Api")):
        for source in (inspect.getsource(each) for name, each in vars(api).items() if name.endswith("_serialize")):
            route = re.search(r"method='(\w+)'", source)[1], shape(re.search(r"resource_path='(.+)'", source)[1])
            theirs[route] = set(re.findall(r"_query_params.append\(\s*\(\s*'(\w+)'", source))
    served = theirs.keys() & ours.keys()

    assert sum(len(theirs[route]) for route in served) > 300
    unknown = {name for route in served for name in theirs[route] - ours[route]}
    assert set(unknown) == set()


def client_fields(kind):
    """Return the dotted path of every field of one of the client's types, and whether it is required."""
    if not hasattr(kind, "model_fields"):
        return {path: required for part in typing.get_args(kind) for path, required in client_fields(part).items()}
    if "actual_instance" in kind.model_fields:  # A union.
        members = [field.annotation for name, field in kind.model_fields.items() if name.endswith("_validator")]
        return {path: True for member in members for path in client_fields(member)}
    found = {}
    for name, field in kind.model_fields.items():
        if name != "additional_properties":
            name = field.alias or name
            found[name] = field.is_required()
            found |= {f"{name}.{path}": required for path, required in client_fields(field.annotation).items()}
    return found


def our_fields(schema, document):
    """Return the same for a schema of our OpenAPI document."""
    if "$ref" in schema:
        return our_fields(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document)
    found = {}
    for part in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])]:
        found |= our_fields(part, document)
    for name, part in schema.get("properties", {}).items():
        found[name] = name in schema.get("required", ())
        found |= {f"{name}.{path}": required for path, required in our_fields(part, document).items()}
    return found


def json_schema(part):
    return part.get("content", {}).get("application/json", {}).get("schema", {})


def test_every_field_of_its_bodies_and_answers_is_served_and_no_more_are_required(admin):
    document = admin.get("/openapi.json")
    operations = {
        (method.upper(), re.sub(r"{\w+}", "{}", path)): operation
        for path, by_method in document["paths"].items()
        for method, operation in by_method.items()
    }
    differences, compared = set(), 0
    for api in (api for name, api in vars(airflow).items() if name.endswith("Api")):
        for name in (name for name in vars(api) if name.endswith("_serialize")):
            source, method = inspect.getsource(getattr(api, name)), getattr(api, name[1:].removesuffix("_serialize"))
            path = re.sub(r"{\w+}", "{}", re.search(r"resource_path='(.+)'", source)[1])
            operation = operations.get((re.search(r"method='(\w+)'", source)[1], path))
            if not operation:
                continue
            types, body = inspect.get_annotations(method), re.search(r"_body_params = (\w+)$", source, re.M)
            answer = next(answer for status, answer in operation["responses"].items() if status.startswith("2"))
            pairs = [(types["return"], json_schema(answer), False)]
            if body and body[1] != "None":
                pairs.append((types[body[1]], json_schema(operation["requestBody"]), True))
            for kind, schema, is_body in pairs:
                theirs, ours = client_fields(kind), our_fields(schema, document)
                compared += len(theirs)
                # What we always give as null has no fields of its own.
                null = tuple(f"{field}." for field in ours if not any(other.startswith(f"{field}.") for other in ours))
                differences |= {f"{path} lacks {field}" for field in theirs.keys() - ours if not field.startswith(null)}
                if is_body:
                    differences |= {
                        f"{path} requires {field}" for field in ours if ours[field] and theirs.get(field) is False
                    }

    assert compared > 1000
    assert sorted(differences) == []
