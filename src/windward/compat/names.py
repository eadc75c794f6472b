"""Where Airflow keeps each name that we serve.

A row is: the module of ours, the names in it (`Old=Ours` renames one; `*` is all that it defines), and the modules
under `airflow` that have them. `std.` stands for both the Airflow 2 path and the one in `providers.standard`.
"""

ROWS = [
    ("sdk.dag", "DAG", "airflow models models.dag sdk sdk.definitions.dag"),
    ("sdk.decorators", "dag", "decorators models.dag sdk sdk.definitions.dag sdk.definitions.decorators"),
    ("sdk.decorators", "task_group", "decorators decorators.task_group sdk sdk.definitions.decorators"),
    (
        "sdk.task_decorator",
        "DecoratedOperator TaskDecorator task_decorator_factory _TaskDecorator=TaskFactory",
        "decorators.base sdk.bases.decorator",
    ),
    ("sdk.task_decorator", "TaskDecorator", "decorators"),
    ("operators.decorators", "task", "decorators sdk sdk.definitions.decorators operators.python"),
    ("operators.decorators", "TaskDecoratorCollection", "decorators sdk.definitions.decorators"),
    (
        "sdk.operator",
        "BaseOperator",
        "models models.baseoperator operators sdk sdk.bases.operator sdk.definitions.baseoperator",
    ),
    ("sdk.operator", "Operator=BaseOperator", "models models.operator sdk.types"),
    ("sdk.operator", "AbstractOperator=BaseOperator", "models.abstractoperator"),
    ("sdk.groups", "TaskGroup", "utils.task_group sdk sdk.definitions.taskgroup"),
    ("sdk.wiring", "chain chain_linear cross_downstream", "models.baseoperator sdk sdk.bases.operator"),
    ("sdk.wiring", "chain cross_downstream", "utils.helpers"),
    ("sdk.wiring", "Label EdgeModifier", "utils.edgemodifier sdk sdk.definitions.edges"),
    ("sdk.wiring", "DependencyMixin=Wired TaskMixin=Wired", "models.taskmixin"),
    ("sdk.xcom_arg", "XComArg", "airflow sdk"),
    ("sdk.xcom_arg", "XComArg PlainXComArg", "models.xcom_arg sdk.definitions.xcom_arg"),
    ("sdk.xcom_arg", "XCOM_RETURN_KEY=RETURN_KEY", "models.xcom utils.xcom"),
    ("sdk.params", "Param", "models"),
    ("sdk.params", "Param ParamsDict DagParam", "models.param sdk sdk.definitions.param"),
    ("sdk.templates", "literal", "sdk sdk.definitions.template utils.template"),
    ("sdk.context", "Context", "utils.context models.taskinstance sdk sdk.definitions.context"),
    ("sdk.context", "get_current_context", "sdk sdk.definitions.context std.operators.python"),
    ("sdk.context", "context_to_airflow_vars=environment_of", "utils.operator_helpers sdk.execution_time.context"),
    ("sdk.calling", "determine_kwargs", "utils.operator_helpers sdk.bases.decorator"),
    ("sdk.authoring", "get_parsing_context", "utils.dag_parsing_context sdk"),
    ("sdk.authoring", "NOTSET ArgNotSet", "utils.types sdk.definitions._internal.types"),
    ("sdk.authoring", "NOTSET", "utils.helpers"),
    ("sdk.instances", "DagRun", "models models.dagrun"),
    ("sdk.instances", "TaskInstance", "models models.taskinstance sdk"),
    ("sdk.instances", "TaskInstanceKey", "models.taskinstance models.taskinstancekey"),
    ("sdk.instances", "RuntimeTaskInstance=TaskInstance", "sdk.execution_time.task_runner"),
    ("sdk.instances", "RuntimeTaskInstanceProtocol=TaskInstance DagRunProtocol=DagRun", "sdk.types"),
    ("sdk.instances", "DagRunType", "utils.types"),
    ("sdk.variables", "Variable", "models models.variable sdk sdk.definitions.variable"),
    ("sdk.connections", "Connection", "models models.connection sdk sdk.definitions.connection"),
    ("sdk.connections", "BaseHook", "hooks.base hooks.base_hook sdk sdk.bases.hook"),
    ("sdk.configuration", "conf", "configuration sdk sdk.configuration"),
    ("sdk.logs", "LoggingMixin", "utils.log.logging_mixin"),
    ("sdk.logs", "mask_secret", "utils.log.secrets_masker sdk.log sdk.execution_time.secrets_masker"),
    ("sdk.skipping", "SkipMixin", "models models.skipmixin sdk providers.standard.utils.skipmixin"),
    ("sdk.skipping", "BaseBranchOperator BranchMixIn", "std.operators.branch operators.branch_operator sdk"),
    ("sdk.exceptions", "*", "exceptions sdk.exceptions"),
    ("sdk.exceptions", "AirflowException", "airflow"),
    ("sdk.exceptions", "AirflowFailException AirflowSkipException", "exceptions"),
    ("sdk.dates", "*", "utils.timezone sdk.timezone"),
    ("sdk.macros", "*", "macros sdk.macros sdk.execution_time.macros"),
    ("operators.decorators", "setup teardown", "decorators sdk sdk.definitions.decorators"),
    (
        "sdk.scopes",
        "ContextWrapper context_wrapper",
        "decorators.setup_teardown sdk.definitions.decorators.setup_teardown",
    ),
    ("sdk.mapping", "MappedOperator OperatorPartial", "models.mappedoperator sdk.definitions.mappedoperator"),
    ("sdk.mapping", "MappedOperator", "models"),
    ("sdk.xcom_access", "XCom BaseXCom=XCom", "models models.xcom sdk.execution_time.xcom"),
    ("sdk.xcom_arg", "LazyXComAccess=LazyItems LazyXComSelectSequence=LazyItems", "models.xcom"),
    ("sdk.notifiers", "BaseNotifier", "notifications.basenotifier sdk sdk.bases.notifier"),
    ("sdk.links", "BaseOperatorLink", "models models.baseoperator models.baseoperatorlink sdk sdk.bases.operatorlink"),
    ("sdk.deadlines", "DeadlineAlert DeadlineReference SyncCallback AsyncCallback", "sdk sdk.definitions.deadline"),
    ("sdk.deadlines", "SyncCallback AsyncCallback", "sdk.definitions.callback"),
    (
        "sdk.retrying",
        "RetryPolicy ExceptionRetryPolicy RetryRule RetryAction RetryDecision",
        "sdk sdk.definitions.retry_policy",
    ),
    (
        "sdk.access",
        "ACTION_CAN_CREATE ACTION_CAN_READ ACTION_CAN_EDIT ACTION_CAN_DELETE ACTION_CAN_ACCESS_MENU DAG_ACTIONS "
        "DEPRECATED_ACTION_CAN_DAG_READ DEPRECATED_ACTION_CAN_DAG_EDIT RESOURCE_DAG RESOURCE_DAG_RUN",
        "security.permissions",
    ),
    ("sdk.plugins", "AirflowPlugin", "plugins_manager sdk.plugins_manager"),
    ("runner.dagbag", "DagBag", "models models.dagbag dag_processing.dagbag"),
    # Assets
    ("sdk.assets", "AssetAlias", "sdk sdk.definitions.asset"),
    ("sdk.assets", "DatasetAlias=AssetAlias", "datasets"),
    ("sdk.watchers", "AssetWatcher", "sdk sdk.definitions.asset"),
    ("sdk.asset_decorator", "asset", "sdk sdk.definitions.asset.decorators"),
    ("sdk.scheduled", "AssetOrTimeSchedule", "timetables.assets sdk sdk.definitions.timetables.assets"),
    ("sdk.scheduled", "DatasetOrTimeSchedule=AssetOrTimeSchedule", "timetables.datasets"),
    ("sdk.assets", "Dataset", "airflow datasets models.dataset sdk.definitions.asset"),
    ("sdk.assets", "DatasetAll=AssetAll DatasetAny=AssetAny BaseDataset=BaseAsset", "datasets"),
    ("sdk.assets", "Asset", "airflow"),
    ("sdk.assets", "Asset AssetAll AssetAny", "sdk sdk.definitions.asset"),
    ("sdk.assets", "Metadata", "datasets.metadata sdk sdk.definitions.asset.metadata"),
    ("sdk.assets", "AssetAccessControl", "sdk sdk.definitions.asset sdk.definitions.asset.access_control"),
    # Partitions
    *(
        (
            ours,
            names,
            f"sdk partition_mappers partition_mappers.{theirs} sdk.definitions.partition_mappers.{theirs}",
        )
        for ours, names, theirs in (
            ("sdk.partitions.mappers", "PartitionMapper RollupMapper", "base"),
            ("sdk.partitions.mappers", "IdentityMapper", "identity"),
            ("sdk.partitions.mappers", "AllowedKeyMapper", "allowed_key"),
            ("sdk.partitions.mappers", "FixedKeyMapper", "fixed_key"),
            ("sdk.partitions.mappers", "ChainMapper", "chain"),
            ("sdk.partitions.mappers", "ProductMapper", "product"),
            (
                "sdk.partitions.temporal",
                "StartOfHourMapper StartOfDayMapper StartOfWeekMapper StartOfMonthMapper",
                "temporal",
            ),
            ("sdk.partitions.temporal", "StartOfQuarterMapper StartOfYearMapper FanOutMapper", "temporal"),
            ("sdk.partitions.windows", "Window SegmentWindow HourWindow DayWindow WeekWindow MonthWindow", "window"),
            ("sdk.partitions.windows", "QuarterWindow YearWindow", "window"),
            ("sdk.partitions.windows", "WaitForAll MinimumCount", "wait_policy"),
        )
    ),
    (
        "sdk.partitions.timetables",
        "CronPartitionTimetable",
        "timetables.trigger sdk sdk.definitions.timetables.trigger",
    ),
    (
        "sdk.partitions.timetables",
        "PartitionedAssetTimetable PartitionedAtRuntime",
        "timetables.simple sdk sdk.definitions.timetables.assets",
    ),
    # State stores
    ("sdk.state_stores", "NEVER_EXPIRE", "sdk"),
    (
        "sdk.state_stores",
        "NEVER_EXPIRE TaskStateStoreAccessor=TaskStateStore AssetStateStoreAccessor=AssetStateStore "
        "AssetStateStoreAccessors=AssetStateStores",
        "sdk.execution_time.context",
    ),
    ("sdk.resumable", "ResumableJobMixin", "sdk sdk.bases.resumablejobmixin"),
    # States and rules
    ("model.states", "TriggerRule", "utils.trigger_rule task.trigger_rule sdk"),
    ("model.states", "WeightRule", "utils.weight_rule task.weight_rule sdk"),
    ("model.states", "TaskInstanceState=TaskState DagRunState=RunState", "utils.state sdk"),
    ("compat.legacy", "State", "utils.state"),
    # Timetables
    ("sdk.timetables", "Timetable DataInterval DagRunInfo TimeRestriction", "timetables.base"),
    ("sdk.timetables", "NullTimetable OnceTimetable ContinuousTimetable", "timetables.simple"),
    (
        "sdk.timetables",
        "CronDataIntervalTimetable DeltaDataIntervalTimetable",
        "timetables.interval sdk sdk.definitions.timetables.interval",
    ),
    (
        "sdk.timetables",
        "CronTriggerTimetable MultipleCronTriggerTimetable DeltaTriggerTimetable",
        "timetables.trigger sdk sdk.definitions.timetables.trigger",
    ),
    ("sdk.timetables", "EventsTimetable", "timetables.events sdk sdk.definitions.timetables.events"),
    ("sdk.timetables", "cron_presets", "utils.dates"),
    # Operators
    ("operators.empty", "EmptyOperator", "std.operators.empty operators.dummy operators.dummy_operator"),
    ("operators.empty", "DummyOperator=EmptyOperator", "operators.dummy operators.dummy_operator"),
    ("operators.bash", "BashOperator", "std.operators.bash operators.bash_operator"),
    (
        "operators.python",
        "PythonOperator BranchPythonOperator ShortCircuitOperator",
        "std.operators.python operators.python_operator",
    ),
    ("operators.latest_only", "LatestOnlyOperator", "std.operators.latest_only operators.latest_only_operator"),
    ("operators.subprocess", "SubprocessHook SubprocessResult", "std.hooks.subprocess"),
    ("operators.trigger_dagrun", "TriggerDagRunOperator", "std.operators.trigger_dagrun operators.dagrun_operator"),
    ("operators.calendar", "BranchDateTimeOperator", "std.operators.datetime"),
    ("operators.calendar", "BranchDayOfWeekOperator", "std.operators.weekday"),
    ("operators.calendar", "WeekDay", "std.utils.weekday"),
    (
        "operators.approval",
        "HITLOperator ApprovalOperator HITLBranchOperator HITLEntryOperator",
        "providers.standard.operators.hitl",
    ),
    (
        "operators.approval",
        "HITLTriggerEventError HITLTimeoutError HITLRejectException",
        "providers.standard.exceptions",
    ),
    ("operators.isolated.external", "ExternalPythonOperator BranchExternalPythonOperator", "std.operators.python"),
    ("operators.isolated.virtualenv", "BranchPythonVirtualenvOperator", "std.operators.python"),
    ("operators.isolated.virtualenv", "PythonVirtualenvOperator", "std.operators.python operators.python_operator"),
    ("operators.isolated.installers", "is_venv_installed", "operators.python"),
    # Object storage
    ("sdk.storage", "ObjectStoragePath", "sdk sdk.io sdk.io.path io.path"),
    ("sdk.storage", "attach ObjectStore", "io.store sdk.io sdk.io.store"),
    ("sdk.storage", "get_fs has_fs", "io sdk.io sdk.io.fs"),
    ("sdk.storage", "stat_result=StatResult", "io.utils.stat sdk.io.stat"),
    # Sensors and triggers
    (
        "sdk.sensors",
        "BaseSensorOperator PokeReturnValue poke_mode_only",
        "sensors.base sensors.base_sensor_operator sdk sdk.bases.sensor",
    ),
    ("sdk.sensors", "BaseSensorOperator", "sensors operators.sensors"),
    ("operators.sensors.code", "PythonSensor", "std.sensors.python contrib.sensors.python_sensor"),
    ("operators.sensors.code", "BashSensor", "std.sensors.bash contrib.sensors.bash_sensor"),
    ("operators.sensors.files", "FileSensor", "std.sensors.filesystem contrib.sensors.file_sensor"),
    ("operators.sensors.files", "FSHook", "std.hooks.filesystem contrib.hooks.fs_hook"),
    (
        "operators.sensors.clock",
        "TimeSensor TimeSensorAsync",
        "sensors.time_sensor providers.standard.sensors.time operators.sensors",
    ),
    (
        "operators.sensors.clock",
        "TimeDeltaSensor TimeDeltaSensorAsync WaitSensor",
        "std.sensors.time_delta sensors.time_delta_sensor operators.sensors",
    ),
    ("operators.sensors.clock", "DateTimeSensor DateTimeSensorAsync", "std.sensors.date_time sensors.date_time_sensor"),
    ("operators.sensors.clock", "DayOfWeekSensor", "std.sensors.weekday contrib.sensors.weekday_sensor"),
    (
        "operators.sensors.external",
        "ExternalTaskSensor ExternalTaskMarker",
        "std.sensors.external_task sensors.external_task_sensor operators.sensors",
    ),
    (
        "operators.sensors.external",
        "AirflowExternalTaskSensorException DuplicateStateError ExternalDagNotFoundError ExternalTaskNotFoundError "
        "ExternalTaskGroupNotFoundError ExternalDagFailedError ExternalTaskFailedError ExternalTaskGroupFailedError",
        "providers.standard.exceptions",
    ),
    (
        "sdk.triggers",
        "BaseTrigger BaseEventTrigger TriggerEvent StartTriggerArgs TaskSuccessEvent TaskFailedEvent TaskSkippedEvent",
        "triggers.base",
    ),
    ("operators.triggers", "DateTimeTrigger TimeDeltaTrigger", "std.triggers.temporal"),
    ("operators.triggers", "FileTrigger FileDeleteTrigger DirectoryFileDeleteTrigger", "std.triggers.file"),
    # What is refused, with what to write instead
    ("compat.refused", "SubDagOperator", "operators.subdag operators.subdag_operator"),
    ("compat.refused", "Session SASession=Session engine", "settings"),
    ("compat.refused", "clear_task_instances", "models models.taskinstance"),
    ("compat.refused", "create_session provide_session NEW_SESSION", "utils.session utils.db"),
    (
        "compat.refused",
        "DagModel DagTag ImportError=ImportError_ Log Pool RenderedTaskInstanceFields SlaMiss TaskFail TaskReschedule",
        "models",
    ),
    ("compat.refused", "DagModel DagTag", "models.dag"),
    ("compat.refused", "Log", "models.log"),
    ("compat.refused", "Pool", "models.pool"),
    ("compat.refused", "SlaMiss", "models.slamiss"),
    # What exists only for older files
    ("compat.legacy", "days_ago", "utils.dates"),
    ("compat.legacy", "apply_defaults", "utils.decorators"),
    ("compat.legacy", "version", "version"),
    ("compat.legacy", "__version__=version", "airflow"),
    ("compat.legacy", "TIMEZONE AIRFLOW_HOME DAGS_FOLDER PLUGINS_FOLDER", "settings"),
    ("compat.legacy", "AIRFLOW_HOME", "configuration"),
    ("compat.legacy", "TaskStateChangeCallback=StateChangeCallback", "models.baseoperator models.abstractoperator"),
    ("compat.legacy", "DagStateChangeCallback=StateChangeCallback", "models.dag"),
    (
        "compat.tools",
        "chunks as_flattened_list is_container exactly_one at_most_one merge_dicts prune_dict",
        "utils.helpers",
    ),
    ("sdk.describing", "check_cycle=in_order", "utils.dag_cycle_tester"),
]

#: Modules and names that Airflow 3 no longer has, so that a file which imports one was written for Airflow 2.
ONLY_IN_TWO = frozenset(
    f"airflow.{name}"
    for name in """
    contrib datasets models.dataset timetables.datasets utils.weekday
    hooks.base_hook hooks.dbapi_hook hooks.http_hook hooks.mysql_hook hooks.postgres_hook hooks.sqlite_hook
    operators.bash_operator operators.branch_operator operators.dagrun_operator operators.dummy operators.dummy_operator
    operators.email_operator operators.http_operator operators.latest_only_operator operators.mysql_operator
    operators.postgres_operator operators.python_operator operators.sensors operators.sqlite_operator operators.subdag
    operators.subdag_operator operators.python.task operators.python.is_venv_installed
    sensors.base_sensor_operator sensors.date_time_sensor sensors.external_task_sensor sensors.http_sensor
    sensors.sql_sensor sensors.time_delta_sensor
    utils.dates.days_ago utils.decorators.apply_defaults utils.helpers.chain utils.helpers.cross_downstream
    models.baseoperator.BaseOperatorLink
    """.split()  # noqa: SIM905
)

#: What Airflow does not have, each with its module.
ADDITIONS = {"Secret": "sdk.secret", "WaitFor": "operators.sensors.wait_for"}

#: What `from windward import ...` gives.
EXPORTS = """
    DAG dag task task_group TaskGroup BaseOperator BaseHook XComArg Param Variable Connection Context TriggerRule
    get_current_context literal Label chain chain_linear cross_downstream Asset Dataset Metadata
    AirflowException AirflowFailException AirflowSkipException Secret
    setup teardown asset AssetAlias BaseSensorOperator PokeReturnValue BaseTrigger TriggerEvent BaseNotifier
    ObjectStoragePath TriggerDagRunOperator ExternalTaskSensor FileSensor PythonSensor WaitFor
    BashOperator BranchPythonOperator EmptyOperator LatestOnlyOperator PythonOperator ShortCircuitOperator
    """.split()  # noqa: SIM905
