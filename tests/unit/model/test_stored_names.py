"""The names in stored JSON and in messages between processes, which must survive the renaming of classes and fields.

Classes are found by walking the packages, so this file names none of them.
"""

import enum
import importlib
import pkgutil
import typing

import msgspec
import pytest

#: For each tag, the encoded field names. Their order matters too, since a graph's digest covers its JSON.
TAGGED = {
    "all": "parts",
    "any": "parts",
    "files": "every conn_id",
    "peer": "every conn_id after_run",
    "rows": "every conn_id sql",
    "updated": "key",
    "continuous": "",
    "cron_intervals": "cron zone rewinds",
    "cron_triggers": "crons zone covers run_immediately key_format partition_offset",
    "custom": "summary description fingerprint",
    "delta_intervals": "delta months_from_start",
    "delta_triggers": "delta covers",
    "events": "dates restrict_to_events description",
    "never": "",
    "once": "",
    "asking": "subject body options defaults multiple params users",
    "covering": "dag_id start end task_ids group allowed missing_ok",
    "triggered": "classpath about",
    "until": "moment",
    "watching": "dag_id run_ids logical_dates task_ids allowed failed skipped",
    "Clear": "selection expected launch note",
    "CreateBackfill": "order expected",
    "DeleteDag": "dag_id",
    "DeleteRun": "dag_id run_id",
    "DropEvents": "dag_id uri before",
    "DropExpiredState": "",
    "EmitEvent": "uri name extra partition_key",
    "Mark": "selection state expected launch note",
    "MarkRuns": "selection state expected launch",
    "Observe": "key old new events problem secrets",
    "Prune": "before dag_ids",
    "RepairRows": "places",
    "Respond": "dag_id run_id task_id map_index question_id options params user",
    "RotateKey": "",
    "SetConnection": "conn_id connection expect etag",
    "SetMany": "changes",
    "SetNote": "dag_id run_id note task_id map_index etag launch",
    "SetPaused": "dag_ids paused catch_up latest_due",
    "SetPool": "name slots description expect include_deferred etag",
    "SetXCom": "dag_id run_id task_id map_index key value expect secrets offloaded",
    "SteerBackfill": "id action",
    "Together": "commands",
    "Trigger": (
        "dag_id run_id logical_date conf keep_microseconds backdated covers_its_date interval run_after "
        "partition_key note as_subdag launch secrets"
    ),
    "Consult": "code dag_id dialect last parse_delay manual ahead due span keys events mappers",
    "Consulted": "question following manual ahead due span dates placed needs error",
    "Deadline": "timeout policy",
    "Examine": "code dag_id dialect gate baseline events watched_at task_started_at secrets",
    "Examined": "question verdicts baseline error",
    "HostTriggers": "code dialect dag_id watchers",
    "Load": "path likely_dialect libraries is_observed",
    "Loaded": (
        "path marks dags error snapshot libraries data_files secrets_read inputs reads_dialect_default "
        "output skipped_policies findings"
    ),
    "Preview": "launch",
    "RunCallback": "id code log run task previous_success event of_dag failure reason late",
    "RunTask": "id code log run task previous_success resume cleared_xcoms",
    "RunTrigger": "id code log run task notes secrets",
    "RunWatcher": "id host log watcher",
    "Stop": "launch why for_good",
    "Survey": "paths",
    "Surveyed": "marks",
    "TryConnection": "connection",
    "Vet": "",
    "Vetted": "error",
    "Exited": "pid status",
    "NotSpawned": "why",
    "Outdated": "",
    "Present": "",
    "Ready": "",
    "Spawned": "pid",
    "Unfit": "volatile instead inputs",
    "Closed": "launch failure deadlines",
    "ConnectionTried": "works message",
    "Delayed": "launch reason",
    "Dozing": "launch interval",
    "Finished": (
        "launch outcome failure excuse xcoms events skip result_length label retry_delay loop_decision lingers "
        "ended_early at secrets"
    ),
    "Fired": "wait news",
    "Interrupted": "launch why planned",
    "NotStarted": "launch failure",
    "Previewed": "rendering error",
    "Recalled": "launch report",
    "Rendered": "launch content",
    "Said": "wait text",
    "Started": "launch hostname at code_version snapshot",
    "Suspended": "launch awaited state notes timeout_at keeps_place secrets",
    "ClaimScratch": "dag_id run_id",
    "CountCovering": "wanted",
    "CountXComs": "matching",
    "FindAssets": "key",
    "FindRuns": "dag_ids run_ids logical_dates states run_types start end before last",
    "FindTasks": "runs task_ids with_details",
    "GetAssetEvents": "key",
    "GetConnection": "conn_id",
    "GetObservation": "key",
    "GetOutline": "dag_id asking_dag_id",
    "GetState": "scope key",
    "GetTriggeringEvents": "dag_id run_id",
    "GetVariable": "key",
    "GetXComs": "dag_id run_id task_ids key up_to only_one every_run map_indexes position item iteration",
    "ListNames": "of_connections",
    "ListXComs": "runs task_ids key map_indexes limit",
    "Look": "at",
    "Mask": "secrets everywhere",
    "OfAsset": "uri",
    "OfTask": "dag_id run_id task_id map_index",
    "PushXCom": "launch key value secrets offloaded",
    "Redact": "text",
    "Reply": "value refusal kind phrase",
    "SetState": "launch scope key value retention secrets",
    "SetVariable": "key value description launch while_loading expect secrets etag",
    "Claim": "launch holder token",
    "Post": "launch serial log told asked holder",
}
UNTAGGED = [
    "id username kind name created_at expires_at",
    "username roles email first_name last_name provisional created_at last_login",
    "uri name",
    "uri after_run changed checked conn_id",
    "conn_id conn_type description host login password schema port extra",
    "dialect what path line from_airflow",
    "decisive hint",
    "kind message frames fix missing",
    "path line function source",
    "path line mistake message is_error",
    "id kind name started_at url dags_folder queues slots busy draining",
    "how parts",
    "has_default default description schema",
    "message keyword limit value",
    "id assets key date",
    "keys count problem",
    "partition asset date carried",
    "event places refusal",
    "runs consumers left_alone conf_replaced conf_kept gone truncated overturned",
    "dag_id run_id logical_date partition_key partition_date state tasks unblocked",
    "task_id map_index state",
    (
        "dag_id run_ids start end past future tasks upstream downstream only_failed only_running latest_graph "
        "exclude_subdags exclude_parentdag reached_from"
    ),
    "why subject detail limit until since free",
    "waiting running success failed left_alone",
    (
        "years months days leapdays hours minutes seconds microseconds year month day weekday hour minute second "
        "microsecond"
    ),
    "start end run_after run_id partition_key partition_date dated",
    ("schedule assets gates start end catchup partitioned mappers waits_for_assets batches_events"),
    "name since after moment runs task_ids",
    "asset role task_id group extra",
    (
        "dag_id dialect timing line display_name description doc owners tags params max_active_runs "
        "max_active_tasks max_consecutive_failed_runs allowed_run_types paused_at_creation assets watchers mentions "
        "owner_links default_args operator_classes zone renders_objects template_folders grants policies warnings "
        "findings parent"
    ),
    "upstream downstream label",
    "tasks groups labels callbacks alerts run_timeout fail_fast",
    "group_id label parent tooltip length loop",
    "kind name task_id targets delta path line",
    (
        "task_id operator display_name owner doc group upstream trigger_rule trivial sleeps patience length "
        "gives_result marks subdag is_setup is_teardown fails_run start end depends_on_past "
        "ignore_first_depends_on_past wait_for_past_before_skipping wait_for_downstream retries retry_delay "
        "retry_factor max_retry_delay timeout pool pool_slots priority_weight weight_rule weights "
        "max_active_per_dag max_active_per_run queue executor executor_config template_fields links inlets outlets "
        "callbacks"
    ),
    "asset name version source",
    "done total subject date problem",
    "dag_id start end intervals task_ids reprocess max_active_runs backwards conf replaces_conf",
    "path version sources libraries task_libraries plugins fatal_plugins",
    "until seconds listed",
    "spec graph",
    "backlog listed latest upcoming",
    "dag_id borrowed readings task_libraries",
    "notes secrets news timed_out",
    (
        "dag_id run_id run_type dialect state logical_date interval_start interval_end run_after partition_key "
        "partition_date conf secrets note triggered_by clear_number id queued_at started_at ended_at"
    ),
    "version sources",
    ("task_id map_index try_number max_tries state started_at ended_at waiting_since suspensions details mutation"),
    "event fate detail",
    "data_files package_files",
    "leader job output",
    "asset extra aliases partition_key",
    "template rendered",
    "fields links unrendered",
    "id uri name aliases extra secrets created_at partition_key task_id map_index run",
    "value secrets",
    "dag_id run_id logical_date key created_at row",
    "blob size secrets",
    "dag_id run_id key size",
    "paused task_ids groups hidden",
    "text secrets",
    "task_id map_index value secrets one_of omitted",
    "job lease_seconds dags_folder plugins_folder config_folder files environment servers",
    "files folders",
    ("id executor token taken queue dag_id run_id task_id map_index try_number config mutates_pod"),
    "node idle gone",
    "leases servers leader_epoch",
    "digest files",
    "digest executable content",
    "launch have",
]
#: The values of each enum and each Literal.
VALUES = [
    "as_specified latest none",
    "connection Variable pool watches triggers alias",
    "new existing",
    "pause unpause cancel retry",
    "product sum min max",
    "queued_at logical_date interval_end average_end moment told",
    "schedule inlet outlet",
    "api login link",
    "2 3",
    (
        "does-not-load missing-import slow-import never-called not-templated bad-template moving-start-date "
        "skipped-join outside-scope missing-pool missing-connection missing-variable sensor-never-met unknown-dag "
        "no-producer unclear-dialect no-effect"
    ),
    "LocalExecutor CeleryExecutor KubernetesExecutor",
    "server worker pod",
    (
        "run_queued upstream upstream_absent previous_run retry last_process starting offered no_worker no_broker "
        "pod pod_stuck no_cluster paused in_airflow no_code stopping low_disk parallelism pool_full pool_reserved "
        "pool_missing pool_too_small max_active_tasks max_active_tis_per_dag max_active_tis_per_dagrun "
        "max_active_runs backfill_full run_type_not_allowed not_due timetable partition_date bad_partition_key "
        "sleepers asleep next_poke until watching covering trigger person trigger_rule skipped_by skipped_itself "
        "setup no_map_input empty_map map_too_long map_shrank not_in_dag not_in_backfill marked run_marked "
        "backfill_cancelled task_failed fail_fast run_timeout deadlock no_tasks before_start_date after_end_date "
        "unreadable backlog"
    ),
    (
        "pending triggered consumer_paused consumer_removed dropped no_longer_wanted in_partition key_refused "
        "key_missing key_unwanted awaits_run run_failed unexamined unchanged same_write check_failed not_watched"
    ),
    "missing failed all",
    "success failure retry skipped sla_miss deadline",
    "queued running success failed",
    "scheduled manual backfill operator_triggered asset_triggered",
    (
        "none scheduled queued running restarting up_for_retry up_for_reschedule deferred awaiting_input success "
        "failed upstream_failed skipped removed"
    ),
    (
        "all_success all_failed all_done all_done_min_one_success all_done_setup_success all_skipped one_success "
        "one_failed one_done none_failed none_failed_min_one_success none_skipped always"
    ),
    "downstream upstream absolute",
    "allowed failed skipped",
    "success skipped failed failed_for_good",
]


@pytest.fixture(scope="module")
def types():
    """Every type that `windward.model` and `windward.protocol` define or refer to."""
    pending = []
    for package in map(importlib.import_module, ("windward.model", "windward.protocol")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            names = vars(importlib.import_module(module.name))
            pending += [value for name, value in names.items() if isinstance(value, type) and not name.startswith("_")]
    found = []
    while pending:
        kind = pending.pop()
        if kind in found:
            continue
        found.append(kind)
        if is_subclass(kind, msgspec.Struct):
            pending += [field.type for field in msgspec.structs.fields(kind)]
        elif typing.get_origin(kind) is not typing.Literal:
            pending += typing.get_args(kind)
    return found


def is_subclass(kind, base):
    return isinstance(kind, type) and issubclass(kind, base)


def words(texts):
    return {tuple(text.split()) for text in texts}


def test_tagged_structs_keep_their_tags_and_fields(types):
    structs = [kind for kind in types if is_subclass(kind, msgspec.Struct)]
    found = {(kind.__struct_config__.tag, *kind.__struct_encode_fields__) for kind in structs}

    assert words(f"{tag} {fields}" for tag, fields in TAGGED.items()) - found == set()


def test_untagged_structs_keep_their_fields(types):
    structs = [kind for kind in types if is_subclass(kind, msgspec.Struct)]
    found = {kind.__struct_encode_fields__ for kind in structs if kind.__struct_config__.tag is None}

    assert words(UNTAGGED) - found == set()


def test_enums_and_literals_keep_their_values(types):
    found = [{str(member.value) for member in kind} for kind in types if is_subclass(kind, enum.Enum)]
    found += [set(typing.get_args(kind)) for kind in types if typing.get_origin(kind) is typing.Literal]

    assert [values for values in words(VALUES) if not any(known.issuperset(values) for known in found)] == []
