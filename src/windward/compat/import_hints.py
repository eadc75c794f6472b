"""What to write instead of the parts of Airflow's interface that we do not have."""

from windward.sdk.plugins import NO_LISTENERS, NO_PAGES

_READS = "Read with DagRun.find, dag_run.get_task_instances, XCom.get_many, Variable and Connection"
_NO_OPENLINEAGE = "No lineage is sent anywhere. Give each task assets as its inlets and outlets"
_OWN_LINK = "Write a BaseOperatorLink of your own"

#: By the start of a module's path under `airflow`.
MODULES = {
    "www api_fastapi api_connexion auth": NO_PAGES,
    "listeners sdk.listener": NO_LISTENERS,
    "api": "Start another DAG with TriggerDagRunOperator, or with the `windward` command",
    "cli": "Run the `windward` command",
    "metrics": "Use Stats, from airflow.stats",
    "secrets.environment_variables secrets.metastore": "Variable and Connection read both already",
    "lineage.backend providers.common.compat.openlineage": _NO_OPENLINEAGE,
    "jobs serialization utils.sqlalchemy models.base models.serialized_dag models.dagcode models.trigger": _READS,
    "models.renderedtifields models.taskreschedule models.taskfail models.backfill": _READS,
    "datasets.manager assets.manager": "Give a task the asset as its outlet, or use `windward assets`",
    "executors": "An executor is chosen in the settings. Remove the import",
    "kubernetes contrib.kubernetes": "Use kubernetes.client.models, or airflow.providers.cncf.kubernetes",
    "contrib": "It has no successor of the same kind. Look for one in its provider package, under airflow.providers",
    "providers.snowflake.transfers.s3_to_snowflake": "Use CopyFromExternalStageToSnowflakeOperator",
    "providers.amazon.aws.transfers.mysql_to_s3": "Use SqlToS3Operator",
    "providers.snowflake.transfers.snowflake_to_slack": "Use SqlToSlackWebhookOperator, of the slack provider",
    "operators.smooth providers.standard.operators.smooth": "Use EmptyOperator",
    "providers.standard.decorators.stub": "Tasks are written in Python. Start another program with BashOperator",
    "providers.standard.sensors.asset": "It needs Airflow 3.4. Schedule the DAG on the asset",
    "providers.standard.triggers.hitl providers.standard.utils.hitl": "Subclass HITLOperator, or call request_input()",
    "triggers.testing triggers.callback": "Subclass BaseTrigger, and yield a TriggerEvent from its run()",
    "triggers.shared_stream": "Each trigger runs by itself, so yield its events from run()",
    "sdk.bases.timetable": "Subclass Timetable, from airflow.timetables.base",
    "utils.operator_resources sdk.definitions.operator_resources": "resources= has no effect. Limit tasks with a pool",
    "example_dags": "This path stands for the DAG folder. Copy that module there from Airflow's examples",
}

NAMES = {
    "BigQueryCreateEmptyTableOperator BigQueryCreateExternalTableOperator": "Use BigQueryCreateTableOperator",
    "BigQueryPatchDatasetOperator": "Use BigQueryUpdateDatasetOperator",
    "DataflowCreatePythonJobOperator DataflowCreateJavaJobOperator": "Use the operators of the apache-beam provider",
    "DataprocSubmitPigJobOperator DataprocSubmitHiveJobOperator DataprocSubmitSparkSqlJobOperator "
    "DataprocSubmitSparkJobOperator DataprocSubmitHadoopJobOperator DataprocSubmitPySparkJobOperator": (
        "Use DataprocSubmitJobOperator"
    ),
    "DataprocScaleClusterOperator": "Use DataprocUpdateClusterOperator",
    "S3KeySizeSensor": "Use S3KeySensor with a check_fn",
    "DownstreamTasksSkipped": "Call skip() or skip_all_except(), of SkipMixin",
    "DagRunTriggerException": "Use TriggerDagRunOperator, or subclass it",
    "AIRFLOW_VAR_NAME_FORMAT_MAPPING": "Use context_to_airflow_vars(context)",
    "AssetLineageInfo ExtraLineageInfo": _NO_OPENLINEAGE,
    "get_listener_manager HookLineageReader": NO_LISTENERS,
    "apply_lineage prepare_lineage get_backend": _NO_OPENLINEAGE,
    "AssetModel AssetEvent Base DagPickle DagWarning Trigger XComModel import_all_models": _READS,
    "TriggerDagRunLink ExternalDagLink ExternalTaskSensorLink": _OWN_LINK,
    "TaskStateTrigger": "Use WorkflowTrigger",
    "SqlSensorTrigger": "Use SqlSensor with deferrable=True",
    "AssetTriggeredTimetable DatasetTriggeredTimetable": "Give the assets themselves as the schedule",
    "MappedTaskGroup": "A mapped group is a TaskGroup too. Make one with @task_group and its expand()",
    "MapXComArg ZipXComArg ConcatXComArg": "Call map(), zip() or concat() on a task's result, which is an XComArg",
    "BaseOperatorMeta ExecutorSafeguard": "Subclass BaseOperator, which has no metaclass",
    "working_directory": "Use tempfile.TemporaryDirectory",
    "render_template render_template_as_native render_template_to_string": "Use a task's render_template()",
}

_TEST = "Use dag.test(), or `windward tasks test`"
_ON_OWN_TASK = "Call render_template_fields(context) on its task"

#: By class, then by attribute.
ATTRIBUTES = {
    "DAG": {
        "run": "Use dag.test(), or `windward backfill create`",
        "is_paused": "Use dag.get_is_paused()",
        "filepath full_filepath": "Use fileloc or relative_fileloc",
        "get_dagruns_between get_num_active_runs has_dag_runs": "Use DagRun.find",
        "get_latest_execution_date latest_execution_date": "Use dag.get_last_dagrun()",
        "get_run_dates date_range iter_dagrun_infos_between": "Step with dag.next_dagrun_info()",
        "set_task_instance_state set_task_group_state set_dag_runs_state": "Use set_state() on each task instance",
        "partial_subset sub_dag": "Walk the graph with a task's get_flat_relatives()",
        "tree_view get_tree_view": "Use `windward dags show`",
        "is_subdag parent_dag subdags": "There are no SubDAGs. Use a task group",
        "set_edge_info edge_info": "Write a >> Label(text) >> b, and read it with get_edge_info()",
        "resolve_template_files": "Template files are read as a task is rendered. Remove the call",
    },
    "BaseOperator": {
        "run dry_run": _TEST,
        "clear": "Use `windward tasks clear`, or set_state(None) on a task instance",
        "get_extra_links extra_links": "Use operator_extra_links",
        "deps": "Use a sensor or a trigger rule",
    },
    "TaskGroup": {
        "upstream_list upstream_group_ids": "Edges join tasks. Look at those of the group's roots",
        "downstream_list downstream_group_ids": "Edges join tasks. Look at those of its leaves",
        "topological_sort": "Use dag.topological_sort()",
        "get_task_group_dict": "Use dag.task_group_dict",
    },
    "TaskInstance": {
        "run dry_run": _TEST,
        "render_templates get_rendered_template_fields": _ON_OWN_TASK,
        "error handle_failure": "Raise an exception in the task, or call set_state('failed')",
        "next_try_number prev_attempted_tries": "Use try_number",
        "previous_ti_success": "Use get_previous_ti(state='success')",
        "previous_start_date_success": "Use get_previous_start_date(state='success')",
        "get_first_reschedule_date": "Use waiting_since",
        "test_mode": "Read it from the context",
        "log": "Use the logging module, or its task's log",
        "is_mapped": "Test for map_index >= 0",
        "clear_xcom_data": "A task's XComs are cleared when it runs again",
    },
    "XCom": {
        "delete clear purge": "A task's XComs are cleared when it runs again, and deleted with its run",
        "serialize_value": "There are no XCom backends. Store the data yourself, and return its path",
    },
    "Entries": {
        "filter filter_by order_by limit with_entities": "It is a list. Narrow it with the arguments of get_many()",
        "delete": "A task's XComs are cleared when it runs again, and deleted with its run",
    },
    "DagRun": {
        "task_instances": "Use get_task_instances()",
        "consumed_asset_events consumed_dataset_events": "Use the context's triggering events",
        "is_backfill": "Test for run_type == 'backfill'",
        "external_trigger": "Airflow 3 has only run_type",
        "execution_date": "Airflow 3 calls it logical_date",
        "id": "Use dag_id and run_id",
        "get_previous_scheduled_dagrun get_latest_runs": "Use DagRun.find",
    },
}


def of_module(module: str) -> str:
    return next(
        (
            text
            for paths, text in MODULES.items()
            for path in paths.split()
            if f"{module}.".startswith(f"airflow.{path}.")
        ),
        "",
    )


def of_name(name: str) -> str:
    return _among(NAMES, name)


def of_attribute(holder: object, name: str) -> str:
    kinds = (holder if isinstance(holder, type) else type(holder)).__mro__
    ours = (kind.__name__ for kind in kinds if kind.__module__.startswith("windward."))
    return next(filter(None, (_among(ATTRIBUTES.get(kind, {}), name) for kind in ours)), "")


def _among(table: dict[str, str], name: str) -> str:
    return next((text for names, text in table.items() if name in names.split()), "")
