"""The names that fewer files import, and the provider that spans Airflow's versions. Rows read as in `names`."""

#: It only hands on what lives elsewhere, so a name is never its own, even where it is installed.
BRIDGE = "providers.common.compat"
_SDK = f"{BRIDGE}.sdk"
_MASKER = "utils.log.secrets_masker sdk.execution_time.secrets_masker"
_LOADING = f"utils.module_loading sdk.module_loading sdk._shared.module_loading {BRIDGE}.module_loading"

ROWS = [
    ("compat.versions", "__version__=SDK_VERSION", "sdk"),
    (
        "compat.versions",
        "AIRFLOW_V_3_0_PLUS AIRFLOW_V_3_1_PLUS AIRFLOW_V_3_2_PLUS AIRFLOW_V_3_3_PLUS AIRFLOW_V_3_4_PLUS "
        "get_base_airflow_version_tuple",
        f"providers.standard.version_compat {BRIDGE}.version_compat",
    ),
    # Operators
    ("sdk.operator", "BaseOperator", f"providers.standard.version_compat {BRIDGE}.standard.operators"),
    ("sdk.operator", "BaseAsyncOperator", f"sdk sdk.bases.operator {BRIDGE}.standard.operators"),
    ("sdk.skipping", "BaseBranchOperator BranchMixIn", f"sdk.bases.branch {BRIDGE}.standard.operators"),
    ("sdk.skipping", "SkipMixin", f"sdk.bases.skipmixin {BRIDGE}.standard.utils"),
    (
        "sdk.skipping",
        "XCOM_SKIPMIXIN_KEY=SKIP_KEY XCOM_SKIPMIXIN_SKIPPED=SKIPPED XCOM_SKIPMIXIN_FOLLOWED=FOLLOWED",
        f"models.skipmixin providers.standard.utils.skipmixin {BRIDGE}.standard.utils",
    ),
    ("operators.python", "PythonOperator ShortCircuitOperator", f"{BRIDGE}.standard.operators"),
    ("sdk.context", "get_current_context", f"{BRIDGE}.standard.operators"),
    ("operators.isolated.indexes", "PackageIndexHook", "std.hooks.package_index"),
    ("operators.trigger_dagrun", "DagIsPaused", "providers.standard.operators.trigger_dagrun"),
    ("sdk.notifiers", "BaseNotifier", f"{BRIDGE}.notifier"),
    ("sdk.assets", "Asset AssetAlias AssetAll AssetAny", f"{BRIDGE}.assets"),
    ("sdk.assets", "BaseAsset", "sdk.definitions.asset"),
    ("sdk.retrying", "ChainRetryPolicy", f"sdk.definitions.retry_policy {_SDK}"),
    ("sdk.timetables", "NullTimetable OnceTimetable ContinuousTimetable", "sdk.definitions.timetables.simple"),
    ("operators.approval", "request_input", "providers.standard.operators.hitl"),
    ("sdk.xcom_access", "BaseXCom=XCom", "sdk sdk.bases.xcom"),
    ("sdk.priorities", "PriorityWeightStrategy", "task.priority_strategy"),
    ("sdk.deadlines", "BaseDeadlineReference deadline_reference", "sdk sdk.definitions.deadline"),
    ("sdk.deadlines", "VariableInterval", "sdk.definitions.deadline"),
    # Decorators
    ("sdk.task_decorator", "result", "sdk sdk.definitions.decorators"),
    *(
        ("operators.decorators", name, f"decorators std.decorators.{module}")
        for module, name in {
            "bash": "bash_task",
            "branch_external_python": "branch_external_python_task",
            "branch_python": "branch_task",
            "branch_virtualenv": "branch_virtualenv_task",
            "external_python": "external_python_task",
            "python": "python_task",
            "python_virtualenv": "virtualenv_task",
            "sensor": "sensor_task",
            "short_circuit": "short_circuit_task",
        }.items()
    ),
    ("operators.decorators", "run_if skip_if", "decorators.condition sdk.definitions.decorators.condition"),
    (
        "operators.decorators",
        "setup_task=setup teardown_task=teardown",
        "decorators.setup_teardown sdk.definitions.decorators.setup_teardown",
    ),
    ("sdk.decorators", "task_group", "sdk.definitions.decorators.task_group"),
    ("sdk.task_decorator", "TaskDecorator", "sdk.definitions.decorators"),
    ("sdk.task_decorator", "DecoratedOperator TaskDecorator task_decorator_factory", _SDK),
    ("sdk.mapping", "DecoratedMappedOperator=MappedOperator", f"decorators.base sdk.bases.decorator {_SDK}"),
    # Triggers
    ("sdk.triggers", "BaseTaskEndEvent", "triggers.base"),
    ("sdk.triggers", "BaseEventTrigger", f"{BRIDGE}.triggers"),
    ("operators.triggers", "TimeDeltaTrigger", f"{BRIDGE}.standard.triggers"),
    ("operators.dag_triggers", "WorkflowTrigger DagStateTrigger", "std.triggers.external_task"),
    # Lineage
    ("sdk.lineage", "AUTO", "lineage"),
    ("sdk.lineage", "File Table Column Tag User", f"lineage.entities {BRIDGE}.lineage.entities"),
    ("sdk.lineage", "get_hook_lineage_collector", f"{BRIDGE}.lineage.hook"),
    (
        "sdk.lineage",
        "get_hook_lineage_collector HookLineage HookLineageCollector NoOpCollector=HookLineageCollector",
        f"lineage.hook sdk.lineage {_SDK}",
    ),
    # For those who write operators
    ("sdk.timeouts", "timeout", f"utils.timeout sdk.execution_time.timeout {_SDK}"),
    ("sdk.authoring", "ArgNotSet", "providers.standard.version_compat"),
    ("sdk.authoring", "get_parsing_context AirflowParsingContext=ParsingContext", "sdk.definitions.context"),
    ("compat.plumbing", "is_arg_set", "providers.standard.version_compat sdk.definitions._internal.types"),
    ("compat.plumbing", "context_merge", f"utils.context sdk.definitions.context {_SDK}"),
    ("compat.plumbing", "KeywordParameters", f"utils.operator_helpers sdk.bases.decorator {_SDK}"),
    ("compat.plumbing", "get_unique_task_id", f"decorators.base sdk.bases.decorator {_SDK}"),
    ("compat.plumbing", "is_async_callable", f"sdk.bases.decorator {BRIDGE}.standard.operators"),
    ("sdk.importing", "import_string", _LOADING),
    ("compat.plumbing", "qualname", _LOADING),
    ("compat.plumbing", "redact", f"{_MASKER} sdk.log {_SDK}"),
    ("compat.plumbing", "SecretsMasker Redactable Redacted", _MASKER),
    ("sdk.logs", "should_hide_value_for_key=is_sensitive", _MASKER),
    ("compat.plumbing", "get_async_connection", f"{BRIDGE}.connection"),
    ("compat.plumbing", "get_async_hook", f"{BRIDGE}.hook"),
    ("sdk.calling", "determine_kwargs", _SDK),
    ("sdk.context", "context_to_airflow_vars=environment_of", _SDK),
    ("sdk.xcom_access", "XCom", _SDK),
    ("sdk.instances", "TaskInstanceKey", _SDK),
    ("sdk.logs", "mask_secret", _SDK),
    ("sdk.mapping", "MappedOperator", _SDK),
    ("sdk.plugins", "AirflowPlugin", _SDK),
    ("sdk.xcom_arg", "XCOM_RETURN_KEY=RETURN_KEY", _SDK),
    # For an installation's own code
    ("sdk.backends", "BaseSecretsBackend", "secrets secrets.base_secrets sdk.bases.secrets_backend"),
    ("sdk.backends", "LocalFilesystemBackend", "secrets.local_filesystem"),
    ("sdk.policies", "hookimpl", "policies"),
    ("sdk.policies", "pod_mutation_hook", "settings"),
    ("compat.stats", "Stats", f"stats observability.stats sdk.observability.stats {_SDK}"),
    # For providers
    ("compat.manager", "ProvidersManager HookInfo DialectInfo", "providers_manager"),
    ("compat.manager", "ProvidersManagerTaskRuntime=ProvidersManager", "sdk.providers_manager_runtime"),
    ("compat.plumbing", "SET_DURING_EXECUTION", f"sdk.definitions._internal.types {_SDK}"),
    ("compat.borrowed", "is_valid_dotpath iter_namespace", _LOADING),
    ("compat.borrowed", "add_deprecated_classes", "utils.deprecation_tools"),
    ("compat.borrowed", "md5", "utils.hashlib_wrapper"),
    ("compat.borrowed", "convert_camel_to_snake validate_key", "utils.helpers"),
    ("compat.borrowed", "getuser", "utils.platform"),
    ("compat.borrowed", "patch_environ", "utils.process_utils"),
    ("compat.borrowed", "to_boolean get_random_string", "utils.strings"),
    ("compat.yaml", "*", "utils.yaml"),
    ("operators.isolated.lent", "_SERIALIZERS=SERIALIZERS", "std.operators.python"),
    ("operators.isolated.lent", "prepare_virtualenv write_python_script", "std.utils.python_virtualenv"),
    ("compat.refused", "SerializedDAG", "serialization.serialized_objects serialization.definitions.dag"),
    ("compat.refused", "SerializedBaseOperator", "serialization.serialized_objects"),
    ("compat.refused", "SerializedMappedOperator", "serialization.definitions.mappedoperator"),
    ("compat.refused", "expand_alias_to_assets", "models.asset"),
    ("compat.refused", "AssetDetails AssetAliasDetails", "api_fastapi.auth.managers.models.resource_details"),
]

#: Modules that also have every public name of some others.
MIRRORS = {_SDK: "sdk sdk.exceptions", f"{_SDK}.timezone": "sdk.timezone", f"{_SDK}.io": "sdk.io"}
