"""The public members of Airflow's classes that Windward leaves out, each with what to write instead."""

_USE_TEST = "Use dag.test(), or `windward tasks test`"
_USE_CLEAR = "Use `windward tasks clear`, or set_state(None) on a task instance"
_SCHEDULER = "Only Airflow's scheduler uses it, and Windward's does that work by itself. Remove it"
_SERIALIZATION = "Only Airflow's serialization uses it. Read the attributes that you need"
_DATABASE = "It belongs to a table of Airflow's database. Read the object's other attributes"
_ENCRYPTION = "Stored values are always encrypted. To change the key, run `windward db rotate-key`"
_COUNT_INSTANCES = "Count what dag_run.get_task_instances() returns, or read ti.expanded_ti_count"
_XCOMS_ARE_CLEARED = "A task's XComs are cleared when it runs again, and deleted with its run"
_PYDANTIC = "It is not a pydantic model here. Read its attributes, or call model_dump()"

#: By the name of Windward's class, which also covers its subclasses, and then by the members' names.
MEMBERS = {
    "DAG": {
        "run": "Use dag.test(), or `windward backfill create`",
        "partial_subset sub_dag": "Walk the graph with a task's get_flat_relatives()",
        "clear_dags": _USE_CLEAR,
        "set_dag_runs_state": "Call set_state() on each run of get_dagruns_between()",
        "get_next_data_interval": "Use dag.next_dagrun_info()",
        "get_doc_md": "Set doc_md to the Markdown, or to the name of its file",
        "execute_callback fetch_callback handle_callback": "Call dag.on_success_callback or dag.on_failure_callback",
        "bulk_sync_to_db bulk_write_to_db sync_to_db deactivate_stale_dags deactivate_unknown_dags": _SCHEDULER,
        "get_serialized_fields pickle pickle_id pickle_info": _SERIALIZATION,
    },
    "BaseOperator": {
        "run dry_run": _USE_TEST,
        "clear": _USE_CLEAR,
        "deps deps_for": "Use a sensor or a trigger rule",
        "get_mapped_ti_count": _COUNT_INSTANCES,
        "expand_mapped_task": _SCHEDULER,
        "expand_start_from_trigger expand_start_trigger_args": "Read start_from_trigger and start_trigger_args",
        "HIDE_ATTRS_FROM_UI": "The web UI shows only the templated fields and the common arguments. Remove it",
        "get_serialized_fields serialize_for_task_group deserialization_allowed_class_fields": _SERIALIZATION,
    },
    "BashOperator": {"refresh_bash_command": "Read the task's rendered bash_command"},
    "PythonOperator": {
        "aexecute aexecute_callable": "execute() awaits an async function. Override execute or execute_callable",
        "resume_with_input": "request_input() resumes the task by itself",
    },
    "IsolatedOperator": {
        "AIRFLOW_SERIALIZABLE_CONTEXT_KEYS BASE_SERIALIZABLE_CONTEXT_KEYS PENDULUM_SERIALIZABLE_CONTEXT_KEYS": (
            "The function gets every context value that it names and that can be copied. Pass others in op_kwargs"
        ),
    },
    "TriggerDagRunOperator": {
        "attributes_not_supported_in_airflow_2": "Every argument works in both dialects",
        "execute_resumable get_job_result get_job_status get_resume_decision is_job_active is_job_succeeded "
        "persist_job_id poll_until_complete submit_job": (
            "It waits for the run without polling. Override execute or execute_complete"
        ),
    },
    "ExternalTaskMarker": {
        "external_clear_target get_external_clear_target": "Read external_dag_id, external_task_id and logical_date",
    },
    "TaskGroup": {"get_mapped_ti_count": _COUNT_INSTANCES, "serialize_for_task_group": _SERIALIZATION},
    "XComArg": {"get_task_map_length": "Take len() of the value in a task that receives it"},
    "Param": {"CLASS_IDENTIFIER": _SERIALIZATION},
    "Variable": {
        "id metadata registry on_db_load": _DATABASE,
        "is_encrypted rotate_fernet_key": _ENCRYPTION,
        "check_for_write_conflict": "Compare Variable.get() with the value that you have set",
    },
    "Connection": {
        "id metadata registry on_db_load": _DATABASE,
        "is_encrypted is_extra_encrypted rotate_fernet_key": _ENCRYPTION,
    },
    "DagBag": {
        "dagbag_report": "Read dagbag_stats",
        "dagbag_import_error_tracebacks dagbag_import_error_traceback_depth": (
            "Each of import_errors names its file and line. Remove it"
        ),
        "dag_source_codes": "Read the file at each DAG's fileloc",
        "task_group_cycle_warnings": "Call topological_sort() on a task group, which raises for such a cycle",
        "sync_to_db dags_hash dags_last_fetched has_logged parse_lang_sdk_files parsed_definitions": _SCHEDULER,
    },
    "Model": {
        "construct copy dict from_orm json parse_file parse_obj parse_raw schema schema_json update_forward_refs "
        "validate model_computed_fields model_config model_construct model_copy model_extra model_fields "
        "model_fields_set model_json_schema model_parametrized_name model_post_init model_rebuild model_validate "
        "model_validate_json model_validate_strings": _PYDANTIC,
        "metadata registry": _DATABASE,
        "dag_model": "Use the context's dag, which has is_paused and tags",
        "updated_at": "Use start_date or end_date",
        "execution_date": "Airflow 3 calls it logical_date",
    },
    "RuntimeTaskInstance": {
        "run dry_run command_as_list generate_command": _USE_TEST,
        "handle_failure fetch_handle_failure_context": "Raise an exception in the task, or call set_state('failed')",
        "clear_xcom_data": _XCOMS_ARE_CLEARED,
        "are_dependencies_met get_failed_dep_statuses": "Run `windward why`, or read the upstream instances' states",
        "email_alert get_email_subject_content": "Give the task an email, or call send_email() in a callback",
        "get_rendered_k8s_spec render_k8s_pod_yaml": "Read the task's executor_config",
        "get_truncated_error_traceback": "Use the traceback module on the context's exception",
        "get_task_breadcrumbs": "Use dag_run.get_task_instances()",
        "overwrite_params_with_dag_run_conf": "The context's params already include the run's conf",
        "rendered_task_instance_fields": "Call render_templates(), and read the fields of its task",
        "task_instance_note": "Use note",
        "defer_task": "Call defer() on its task",
        "trigger trigger_timeout triggerer_job": "Use next_method, which is set once a deferred task has resumed",
        "region_id region_index": "In a loop, use ti.loop",
        "dag_version_id": "The web UI and the REST API give the code version of each attempt",
        "queued_by_job sentry_integration raw is_trigger_log_context check_and_change_state_before_execution "
        "clear_db_references clear_next_method_args emit_state_change_metric ensure_dag filter_for_tis init_on_load "
        "init_run_context insert_mapping refresh_from_task save_to_db schedule_downstream_tasks "
        "ti_selector_condition": _SCHEDULER,
    },
    "DagRun": {
        "external_trigger": "Airflow 3 has only run_type",
        "get_latest_runs": "Use DagRun.find, or dag.get_last_dagrun()",
        "dag_run_note": "Use note",
        "serialized_dag": "Use dag_run.dag",
        "get_db_log_template get_log_filename_template get_log_template log_template_id": (
            "Use ti.log_url, or read a log with `windward tasks logs`"
        ),
        "DEFAULT_DAGRUNS_TO_EXAMINE creating_job creating_job_id dag_hash last_scheduling_decision "
        "next_dagruns_to_examine notify_dagrun_state_changed schedule_tis task_instance_scheduling_decisions "
        "update_state validate_run_id verify_integrity": _SCHEDULER,
    },
    "XCom": {"delete clear": _XCOMS_ARE_CLEARED},
    "Entries": {
        "filter filter_by order_by limit with_entities": "It is a list. Narrow it with the arguments of get_many()",
        "delete": _XCOMS_ARE_CLEARED,
    },
}


def alternative_to_member(holder: object, name: str) -> str:
    """Return what to write instead of a member that an object or a class lacks, or an empty string."""
    holder_class = holder if isinstance(holder, type) else type(holder)
    for cls in holder_class.__mro__:
        if cls.__module__.startswith("windward."):
            for names, instead in MEMBERS.get(cls.__name__, {}).items():
                if name in names.split():
                    return instead
    return ""
