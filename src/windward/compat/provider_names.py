"""The names that provider packages import and DAG files rarely do, in the form of the rows in `names.py`.

`tests/system/providers/imported_names.py` finds those that are missing.
"""

_CONTEXT_MODULES = "utils.operator_helpers sdk.execution_time.context"

ROWS_FOR_PROVIDERS = [
    ("compat.providers_manager", "ProvidersManager HookInfo DialectInfo", "providers_manager"),
    ("compat.providers_manager", "ProvidersManagerTaskRuntime=ProvidersManager", "sdk.providers_manager_runtime"),
    ("compat.kerberos", "renew_from_kt get_kerberos_principal", "security.kerberos"),
    ("compat.kerberos", "get_kerberos_principle=get_kerberos_principal", "security.kerberos"),
    ("compat.kerberos", "get_components get_fqdn principal_from_username replace_hostname_pattern", "security.utils"),
    ("compat.provider_utils", "get_hostname getfqdn", "utils.net"),
    ("compat.provider_utils", "uncompress_file", "utils.compression"),
    ("compat.provider_utils", "WebEncoder AirflowJsonEncoder=WebEncoder", "utils.json"),
    ("sdk.serde", "serialize deserialize", "sdk.serde serialization.serde"),
    ("compat.provider_utils", "execute_in_subprocess execute_in_subprocess_with_kwargs", "utils.process_utils"),
    ("compat.provider_utils", "remove_task_decorator", "utils.decorators utils.python_virtualenv"),
    ("compat.provider_utils", "remove_escape_codes", "utils.log.logging_mixin"),
    ("compat.provider_utils", "Singleton", "utils.singleton"),
    ("compat.provider_utils", "WEB_COLORS", "settings"),
    ("compat.provider_utils", "MAX_XCOM_SIZE", "models.xcom utils.xcom"),
    ("compat.provider_utils", "PY36 PY37 PY38 PY39 PY310 PY311 PY312 PY313", "airflow"),
    ("compat.provider_utils", "LOCAL_EXECUTOR CELERY_EXECUTOR KUBERNETES_EXECUTOR", "executors.executor_constants"),
    (
        "compat.provider_utils",
        "RESOURCE_ASSET RESOURCE_ASSET_ALIAS RESOURCE_BACKFILL RESOURCE_DAG_VERSION RESOURCE_DATASET RESOURCE_WEBSITE",
        "security.permissions",
    ),
    ("compat.provider_utils", "AIRFLOW_VAR_NAME_FORMAT_MAPPING", f"{_CONTEXT_MODULES} common.sdk"),
    ("compat.provider_utils", "DEFAULT_FORMAT_PREFIX ENV_VAR_FORMAT_PREFIX", _CONTEXT_MODULES),
    ("compat.shims", "prepare_virtualenv write_python_script", "utils.python_virtualenv"),
    ("sdk.execution.context", "Context", "sdk.types"),
    ("sdk.execution.task_instance", "TaskInstanceKey", "sdk.types"),
    ("sdk.logs", "Logger=FieldLogger", "sdk.types"),
    ("sdk.extensions", "import_string", "_shared.module_loading"),
    ("sdk.definitions.callbacks", "BaseNotifier", "sdk.definitions.notifier"),
    ("sdk.exceptions", "AirflowContextDeprecationWarning=RemovedInAirflow3Warning", "utils.context"),
    ("compat.unsupported", "clear_task_instances", "models.dag"),
    ("sdk.shared_stream", "SharedStreamProducer AdvanceItem AdvanceOutcome", "triggers.shared_stream"),
    ("sdk.shared_stream", "reject_shared_stream_event", "triggers.shared_stream"),
    ("sdk.listeners", "hookimpl", "sdk._shared.listeners"),
]

#: Modules that only pass on the names of a library.
LIBRARY_ALIASES = {"utils.yaml": "yaml", "sdk.yaml": "yaml", "typing_compat": "typing", "compat.functools": "functools"}

#: The parts of Airflow that cannot apply here, with what to use instead. Any name below one of these paths that no
#: row has is a placeholder.
_INAPPLICABLE = {
    "executors api_internal utils.event_scheduler models.callback models.connection_test utils.state.CallbackState "
    "exceptions.UnknownExecutorException": "Choose one of Windward's own executors with [core] executor",
    "auth api_fastapi.auth": "There are no auth managers. Use `windward users` and `windward roles`",
    "cli utils.cli utils.providers_configuration_loader "
    "utils.dag_parsing_context._airflow_parsing_context_manager": "Run the `windward` command",
    "utils.airflow_flask_app": "Serve the page from an app of your own",
    "logging_config utils.log.file_task_handler utils.log.json_formatter utils.log.trigger_handler utils.serve_logs "
    "utils.log.logging_mixin.ExternalLoggingMixin": "Keep logs elsewhere with [logging] remote_base_log_folder",
    "dag_processing.bundles": "Put the files in the DAG folder",
    "sdk.state": "Use task_state_store and asset_state_store, which keep their values in Windward's database",
}
INAPPLICABLE_PATHS = {f"airflow.{path}": text for paths, text in _INAPPLICABLE.items() for path in paths.split()}
