"""Airflow's modules, names and provider packages, and what each is here. The build imports this without dependencies.

A row of a table is: our module, the names in it (`Airflows=Ours` renames one; `*` is all that it defines), and the
modules under `airflow` that have them, which may start with one of `ABBREVIATIONS`.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from windward.compat.provider_names import INAPPLICABLE_PATHS, LIBRARY_ALIASES, ROWS_FOR_PROVIDERS

PACKAGE_PREFIX = "apache-airflow-providers-"
#: Namespaces under `airflow.providers` that several packages share.
_SHARED = frozenset({"apache", "atlassian", "cncf", "common", "dbt", "ibm", "microsoft"})
#: This provider only re-exports names from elsewhere, so an installed copy never replaces one of ours.
COMMON_COMPAT = "providers.common.compat"

#: The first part of a path in a row, and the paths that it stands for. `{}` is the rest of the path.
ABBREVIATIONS = {
    "std": ["{}", "providers.standard.{}"],
    "common": [COMMON_COMPAT + ".{}"],
    "mappers": ["partition_mappers", "partition_mappers.{}", "sdk.definitions.partition_mappers.{}"],
}

_MASKERS = "utils.log.secrets_masker sdk.execution_time.secrets_masker sdk._shared.secrets_masker"

ROWS = [
    ("sdk.definitions.dag", "DAG", "airflow models models.dag sdk sdk.definitions.dag"),
    ("sdk.definitions.decorators", "dag", "decorators models.dag sdk sdk.definitions.dag sdk.definitions.decorators"),
    ("sdk.definitions.decorators", "task_group", "decorators decorators.task_group sdk sdk.definitions.decorators"),
    ("sdk.definitions.decorators", "DecoratedOperator TaskDecorator", "decorators.base sdk.bases.decorator"),
    ("sdk.definitions.decorators", "task_decorator_factory", "decorators.base sdk.bases.decorator"),
    ("sdk.definitions.decorators", "_TaskDecorator=TaskFactory", "decorators.base sdk.bases.decorator"),
    ("sdk.definitions.decorators", "TaskDecorator", "decorators sdk.definitions.decorators"),
    ("operators.standard.decorators", "task", "decorators sdk sdk.definitions.decorators operators.python"),
    ("operators.standard.decorators", "TaskDecoratorCollection", "decorators sdk.definitions.decorators"),
    ("sdk.definitions.operator", "BaseOperator", "models models.baseoperator operators sdk sdk.bases.operator"),
    ("sdk.definitions.operator", "BaseOperator", "sdk.definitions.baseoperator"),
    ("sdk.definitions.operator", "Operator=BaseOperator", "models models.operator sdk.types"),
    ("sdk.definitions.operator", "AbstractOperator=BaseOperator", "models.abstractoperator"),
    ("sdk.definitions.task_group", "TaskGroup", "utils.task_group sdk sdk.definitions.taskgroup"),
    ("sdk.definitions.edges", "chain chain_linear cross_downstream", "models.baseoperator sdk sdk.bases.operator"),
    ("sdk.execution.loops", "LoopDecision", "sdk sdk.definitions.loop"),
    ("sdk.execution.loops", "LoopContextAccessor=LoopContext", "sdk.execution_time.loop"),
    ("sdk.definitions.loops", "LoopMaxIterationsExceeded", "sdk.execution_time.loop"),
    ("sdk.definitions.loops", "LoopTaskGroup LoopGateOperator", "sdk.definitions._internal.loop"),
    ("sdk.definitions.edges", "chain cross_downstream", "utils.helpers"),
    ("sdk.definitions.edges", "Label EdgeModifier", "utils.edgemodifier sdk sdk.definitions.edges"),
    ("sdk.definitions.edges", "DependencyMixin TaskMixin=DependencyMixin", "models.taskmixin"),
    ("sdk.definitions.xcom_arg", "XComArg", "airflow sdk"),
    ("sdk.definitions.xcom_arg", "XComArg PlainXComArg", "models.xcom_arg sdk.definitions.xcom_arg"),
    ("sdk.execution.xcoms", "XCOM_RETURN_KEY=RETURN_KEY", "models.xcom utils.xcom"),
    ("sdk.definitions.params", "Param", "models"),
    ("sdk.definitions.params", "Param ParamsDict DagParam", "models.param sdk sdk.definitions.param"),
    ("sdk.execution.templates", "literal", "sdk sdk.definitions.template utils.template"),
    ("sdk.execution.context", "Context", "utils.context models.taskinstance sdk sdk.definitions.context"),
    ("sdk.execution.context", "get_current_context", "sdk sdk.definitions.context std.operators.python"),
    ("sdk.execution.context", "context_to_airflow_vars", "utils.operator_helpers sdk.execution_time.context"),
    ("sdk.execution.callables", "determine_kwargs", "utils.operator_helpers sdk.bases.decorator"),
    ("sdk.parse_context", "get_parsing_context", "utils.dag_parsing_context sdk"),
    ("sdk.parse_context", "NOTSET ArgNotSet", "utils.types sdk.definitions._internal.types"),
    ("sdk.parse_context", "NOTSET", "utils.helpers"),
    ("sdk.execution.dag_run", "DagRun", "models models.dagrun"),
    ("sdk.execution.task_instance", "TaskInstance", "models models.taskinstance sdk"),
    ("sdk.execution.task_instance", "TaskInstanceKey", "models.taskinstance models.taskinstancekey"),
    ("sdk.execution.task_instance", "RuntimeTaskInstance", "sdk.execution_time.task_runner"),
    ("sdk.execution.task_instance", "RuntimeTaskInstanceProtocol=RuntimeTaskInstance", "sdk.types"),
    ("sdk.execution.dag_run", "DagRunProtocol=DagRun", "sdk.types"),
    ("sdk.execution.dag_run", "DagRunType DagRunTriggeredByType", "utils.types"),
    ("sdk.execution.variables_and_connections", "Variable", "models models.variable sdk sdk.definitions.variable"),
    ("sdk.execution.variables_and_connections", "Connection", "models models.connection sdk"),
    ("sdk.execution.variables_and_connections", "Connection", "sdk.definitions.connection"),
    ("sdk.execution.variables_and_connections", "BaseHook", "hooks.base hooks.base_hook sdk sdk.bases.hook"),
    ("sdk.configuration", "conf", "configuration sdk sdk.configuration"),
    ("sdk.configuration", "AirflowConfigParser=Configuration expand_env_var get_airflow_home", "configuration"),
    ("sdk.configuration", "get getboolean getfloat getint getsection has_option as_dict", "configuration"),
    ("sdk.exceptions", "AirflowConfigException", "configuration"),
    ("sdk.logs", "LoggingMixin", "utils.log.logging_mixin"),
    ("sdk.logs", "mask_secret", "utils.log.secrets_masker sdk.log sdk.execution_time.secrets_masker"),
    ("sdk.definitions.branching", "SkipMixin", "models models.skipmixin sdk providers.standard.utils.skipmixin"),
    ("sdk.definitions.branching", "BaseBranchOperator", "std.operators.branch operators.branch_operator sdk"),
    ("sdk.definitions.branching", "BranchMixIn", "std.operators.branch operators.branch_operator sdk"),
    ("sdk.exceptions", "*", "exceptions sdk.exceptions"),
    ("sdk.exceptions", "AirflowException", "airflow"),
    ("sdk.exceptions", "AirflowFailException AirflowSkipException", "exceptions"),
    ("sdk.dates", "*", "utils.timezone sdk.timezone"),
    ("sdk.execution.macros", "*", "macros sdk.macros sdk.execution_time.macros"),
    ("operators.standard.decorators", "setup teardown", "decorators sdk sdk.definitions.decorators"),
    ("sdk.definitions.edges", "ContextWrapper", "decorators.setup_teardown sdk.definitions.decorators.setup_teardown"),
    ("sdk.definitions.edges", "context_wrapper", "decorators.setup_teardown sdk.definitions.decorators.setup_teardown"),
    ("sdk.definitions.mapping", "MappedOperator", "models.mappedoperator sdk.definitions.mappedoperator models"),
    ("sdk.definitions.mapping", "OperatorPartial", "models.mappedoperator sdk.definitions.mappedoperator"),
    ("sdk.execution.xcoms", "XCom BaseXCom resolve_xcom_backend", "models models.xcom"),
    ("sdk.execution.xcoms", "XCom BaseXCom=Airflow3BaseXCom resolve_xcom_backend", "sdk.execution_time.xcom"),
    ("sdk.definitions.xcom_arg", "LazyXComAccess=LazyItems LazyXComSelectSequence=LazyItems", "models.xcom"),
    ("sdk.definitions.callbacks", "BaseNotifier", "notifications.basenotifier sdk sdk.bases.notifier"),
    ("sdk.definitions.operator", "BaseOperatorLink", "models models.baseoperator models.baseoperatorlink sdk"),
    ("sdk.definitions.operator", "BaseOperatorLink", "sdk.bases.operatorlink"),
    ("sdk.definitions.callbacks", "DeadlineAlert DeadlineReference SyncCallback", "sdk sdk.definitions.deadline"),
    ("sdk.definitions.callbacks", "AsyncCallback", "sdk sdk.definitions.deadline"),
    ("sdk.definitions.callbacks", "SyncCallback AsyncCallback", "sdk.definitions.callback"),
    ("sdk.definitions.strategies", "RetryPolicy ExceptionRetryPolicy RetryRule", "sdk sdk.definitions.retry_policy"),
    ("sdk.definitions.strategies", "RetryAction RetryDecision", "sdk sdk.definitions.retry_policy"),
    (
        "sdk.serialization",
        "ACTION_CAN_CREATE ACTION_CAN_READ ACTION_CAN_EDIT ACTION_CAN_DELETE ACTION_CAN_ACCESS_MENU DAG_ACTIONS "
        "DEPRECATED_ACTION_CAN_DAG_READ DEPRECATED_ACTION_CAN_DAG_EDIT RESOURCE_DAG RESOURCE_DAG_RUN",
        "security.permissions",
    ),
    ("sdk.plugins", "AirflowPlugin AirflowPluginException", "plugins_manager sdk.plugins_manager"),
    ("sdk.plugins", "ensure_plugins_loaded", "plugins_manager"),
    ("sdk.listeners", "hookimpl", "listeners common.sdk"),
    ("sdk.listeners", "get_listener_manager ListenerManager", "listeners.listener sdk.listener common.sdk"),
    ("runner.dagbag", "DagBag", "models models.dagbag dag_processing.dagbag"),
    # Assets
    ("sdk.assets", "AssetAlias AssetWatcher Asset AssetAll AssetAny", "sdk sdk.definitions.asset"),
    ("sdk.assets", "DatasetAlias=AssetAlias DatasetAll=AssetAll DatasetAny=AssetAny BaseDataset=BaseAsset", "datasets"),
    ("sdk.definitions.decorators", "asset", "sdk sdk.definitions.asset.decorators"),
    ("sdk.timetables", "AssetOrTimeSchedule", "timetables.assets sdk sdk.definitions.timetables.assets"),
    ("sdk.timetables", "AssetAndTimeSchedule", "timetables.assets sdk sdk.definitions.timetables.assets"),
    ("sdk.timetables", "AssetTriggeredTimetable", "timetables.simple sdk sdk.definitions.timetables.assets"),
    ("sdk.timetables", "DatasetTriggeredTimetable=AssetTriggeredTimetable", "timetables.simple"),
    ("sdk.timetables", "DatasetOrTimeSchedule=AssetOrTimeSchedule", "timetables.datasets"),
    ("sdk.assets", "Dataset", "airflow datasets models.dataset sdk.definitions.asset"),
    ("sdk.assets", "Asset", "airflow"),
    ("sdk.assets", "Metadata", "datasets.metadata sdk sdk.definitions.asset.metadata"),
    ("sdk.assets", "AssetAccessControl", "sdk sdk.definitions.asset sdk.definitions.asset.access_control"),
    # Partitions
    ("sdk.partition_mappers", "PartitionMapper RollupMapper", "sdk mappers.base"),
    ("sdk.partition_mappers", "IdentityMapper", "sdk mappers.identity"),
    ("sdk.partition_mappers", "AllowedKeyMapper", "sdk mappers.allowed_key"),
    ("sdk.partition_mappers", "FixedKeyMapper", "sdk mappers.fixed_key"),
    ("sdk.partition_mappers", "ChainMapper", "sdk mappers.chain"),
    ("sdk.partition_mappers", "ProductMapper", "sdk mappers.product"),
    ("sdk.partition_mappers", "StartOfHourMapper StartOfDayMapper StartOfWeekMapper", "sdk mappers.temporal"),
    ("sdk.partition_mappers", "StartOfMonthMapper", "sdk mappers.temporal"),
    ("sdk.partition_mappers", "StartOfQuarterMapper StartOfYearMapper FanOutMapper", "sdk mappers.temporal"),
    ("sdk.partition_mappers", "Window SegmentWindow HourWindow DayWindow WeekWindow MonthWindow", "sdk mappers.window"),
    ("sdk.partition_mappers", "QuarterWindow YearWindow", "sdk mappers.window"),
    ("sdk.partition_mappers", "WaitForAll MinimumCount", "sdk mappers.wait_policy"),
    ("sdk.timetables", "CronPartitionTimetable", "timetables.trigger sdk sdk.definitions.timetables.trigger"),
    ("sdk.timetables", "PartitionedAssetTimetable", "timetables.simple sdk sdk.definitions.timetables.assets"),
    ("sdk.timetables", "PartitionedAtRuntime", "timetables.simple sdk sdk.definitions.timetables.assets"),
    # State stores
    ("sdk.execution.state_stores", "NEVER_EXPIRE", "sdk"),
    ("sdk.execution.state_stores", "NEVER_EXPIRE TaskStateStoreAccessor=TaskStateStore", "sdk.execution_time.context"),
    ("sdk.execution.state_stores", "AssetStateStoreAccessor=AssetStateStore", "sdk.execution_time.context"),
    ("sdk.execution.state_stores", "AssetStateStoreAccessors=AssetStateStores", "sdk.execution_time.context"),
    ("sdk.execution.state_stores", "ResumeDecision", "common.sdk"),
    ("sdk.execution.state_stores", "ResumableJobMixin", "sdk sdk.bases.resumablejobmixin"),
    # States and rules
    ("model.states", "TriggerRule", "utils.trigger_rule task.trigger_rule sdk"),
    ("model.states", "WeightRule", "utils.weight_rule task.weight_rule sdk"),
    ("model.states", "TaskInstanceState=TaskState DagRunState=RunState", "utils.state sdk"),
    ("compat.shims", "State", "utils.state"),
    # Timetables
    ("sdk.timetables", "Timetable DataInterval DagRunInfo TimeRestriction", "timetables.base"),
    ("sdk.timetables", "NullTimetable OnceTimetable ContinuousTimetable", "timetables.simple"),
    ("sdk.timetables", "CronDataIntervalTimetable", "timetables.interval sdk sdk.definitions.timetables.interval"),
    ("sdk.timetables", "DeltaDataIntervalTimetable", "timetables.interval sdk sdk.definitions.timetables.interval"),
    ("sdk.timetables", "CronTriggerTimetable", "timetables.trigger sdk sdk.definitions.timetables.trigger"),
    ("sdk.timetables", "MultipleCronTriggerTimetable", "timetables.trigger sdk sdk.definitions.timetables.trigger"),
    ("sdk.timetables", "DeltaTriggerTimetable", "timetables.trigger sdk sdk.definitions.timetables.trigger"),
    ("sdk.timetables", "EventsTimetable", "timetables.events sdk sdk.definitions.timetables.events"),
    ("sdk.timetables", "cron_presets", "utils.dates"),
    # Operators
    ("operators.standard.control_flow", "EmptyOperator", "std.operators.empty operators.dummy"),
    ("operators.standard.control_flow", "EmptyOperator", "operators.dummy_operator"),
    ("operators.standard.control_flow", "DummyOperator=EmptyOperator", "operators.dummy operators.dummy_operator"),
    ("operators.standard.bash", "BashOperator", "std.operators.bash operators.bash_operator"),
    ("operators.standard.python", "PythonOperator", "std.operators.python operators.python_operator"),
    ("operators.standard.python", "BranchPythonOperator", "std.operators.python operators.python_operator"),
    ("operators.standard.python", "ShortCircuitOperator", "std.operators.python operators.python_operator"),
    ("operators.standard.control_flow", "LatestOnlyOperator", "std.operators.latest_only"),
    ("operators.standard.control_flow", "LatestOnlyOperator", "operators.latest_only_operator"),
    ("operators.standard.bash", "SubprocessHook SubprocessResult", "std.hooks.subprocess"),
    ("operators.standard.trigger_dagrun", "TriggerDagRunOperator", "std.operators.trigger_dagrun"),
    ("operators.standard.trigger_dagrun", "TriggerDagRunOperator", "operators.dagrun_operator"),
    ("operators.standard.subdag", "SubDagOperator", "operators.subdag operators.subdag_operator"),
    ("operators.standard.subdag", "SkippedStatePropagationOptions", "operators.subdag operators.subdag_operator"),
    ("operators.standard.control_flow", "BranchDateTimeOperator", "std.operators.datetime"),
    ("operators.standard.control_flow", "BranchDayOfWeekOperator", "std.operators.weekday"),
    ("operators.standard.control_flow", "WeekDay", "std.utils.weekday"),
    ("operators.standard.hitl", "HITLOperator ApprovalOperator request_input", "providers.standard.operators.hitl"),
    ("operators.standard.hitl", "HITLBranchOperator HITLEntryOperator", "providers.standard.operators.hitl"),
    ("operators.standard.hitl", "HITLTriggerEventError HITLTimeoutError", "providers.standard.exceptions"),
    ("operators.standard.hitl", "HITLRejectException", "providers.standard.exceptions"),
    ("operators.virtualenv.operators", "ExternalPythonOperator BranchExternalPythonOperator", "std.operators.python"),
    ("operators.virtualenv.operators", "BranchPythonVirtualenvOperator", "std.operators.python"),
    ("operators.virtualenv.operators", "PythonVirtualenvOperator", "std.operators.python operators.python_operator"),
    ("operators.virtualenv.environments", "is_venv_installed", "operators.python"),
    # Object storage
    ("sdk.storage", "ObjectStoragePath", "sdk sdk.io sdk.io.path io.path"),
    ("sdk.storage", "attach ObjectStore", "io.store sdk.io sdk.io.store"),
    ("sdk.storage", "get_fs", "io sdk.io sdk.io.fs"),
    ("sdk.storage_options", "has_fs", "io sdk.io sdk.io.fs"),
    ("sdk.storage", "stat_result=StatResult", "io.utils.stat sdk.io.stat"),
    # Sensors and triggers
    ("sdk.definitions.sensors", "BaseSensorOperator", "sensors.base sensors.base_sensor_operator sdk sdk.bases.sensor"),
    ("sdk.definitions.sensors", "PokeReturnValue", "sensors.base sensors.base_sensor_operator sdk sdk.bases.sensor"),
    ("sdk.definitions.sensors", "poke_mode_only", "sensors.base sensors.base_sensor_operator sdk sdk.bases.sensor"),
    ("sdk.definitions.sensors", "BaseSensorOperator", "sensors operators.sensors"),
    ("operators.standard.sensors", "PythonSensor", "std.sensors.python contrib.sensors.python_sensor"),
    ("operators.standard.asset_sensor", "AssetEventSensor AssetEventTimeBound", "providers.standard.sensors.asset"),
    ("operators.standard.asset_sensor", "RunStart RunAfter LogicalDate", "providers.standard.sensors.asset"),
    ("operators.standard.asset_sensor", "DataIntervalStart DataIntervalEnd", "providers.standard.sensors.asset"),
    ("operators.standard.sensors", "BashSensor", "std.sensors.bash contrib.sensors.bash_sensor"),
    ("operators.standard.sensors", "FileSensor", "std.sensors.filesystem contrib.sensors.file_sensor"),
    ("operators.standard.sensors", "FSHook", "std.hooks.filesystem contrib.hooks.fs_hook"),
    ("operators.standard.sensors", "TimeSensor TimeSensorAsync", "sensors.time_sensor providers.standard.sensors.time"),
    ("operators.standard.sensors", "TimeSensor TimeSensorAsync", "operators.sensors"),
    ("operators.standard.sensors", "TimeDeltaSensor TimeDeltaSensorAsync WaitSensor", "std.sensors.time_delta"),
    ("operators.standard.sensors", "TimeDeltaSensor TimeDeltaSensorAsync WaitSensor", "sensors.time_delta_sensor"),
    ("operators.standard.sensors", "TimeDeltaSensor TimeDeltaSensorAsync WaitSensor", "operators.sensors"),
    ("operators.standard.sensors", "DateTimeSensor", "std.sensors.date_time sensors.date_time_sensor"),
    ("operators.standard.sensors", "DateTimeSensorAsync", "std.sensors.date_time sensors.date_time_sensor"),
    ("operators.standard.sensors", "DayOfWeekSensor", "std.sensors.weekday contrib.sensors.weekday_sensor"),
    ("operators.standard.external_task", "ExternalTaskSensor ExternalTaskMarker", "std.sensors.external_task"),
    ("operators.standard.external_task", "ExternalTaskSensor ExternalTaskMarker", "sensors.external_task_sensor"),
    ("operators.standard.external_task", "ExternalTaskSensor ExternalTaskMarker", "operators.sensors"),
    (
        "operators.standard.external_task",
        "AirflowExternalTaskSensorException DuplicateStateError ExternalDagNotFoundError ExternalTaskNotFoundError "
        "ExternalTaskGroupNotFoundError ExternalDagFailedError ExternalTaskFailedError ExternalTaskGroupFailedError "
        "ExternalDagDeletedError=ExternalDagNotFoundError",
        "providers.standard.exceptions",
    ),
    ("sdk.triggers", "BaseTrigger BaseEventTrigger TriggerEvent StartTriggerArgs TaskSuccessEvent", "triggers.base"),
    ("sdk.triggers", "TaskFailedEvent TaskSkippedEvent BaseTaskEndEvent", "triggers.base"),
    ("operators.standard.sensors", "DateTimeTrigger TimeDeltaTrigger", "std.triggers.temporal"),
    ("operators.standard.sensors", "FileTrigger FileDeleteTrigger DirectoryFileDeleteTrigger", "std.triggers.file"),
    # Unsupported: each raises an error that says what to write instead
    ("compat.unsupported", "Session SASession=Session engine", "settings"),
    ("compat.unsupported", "clear_task_instances", "models models.taskinstance"),
    ("compat.unsupported", "create_session provide_session NEW_SESSION", "utils.session utils.db"),
    ("compat.unsupported", "DagModel DagTag ImportError=ImportError_ Log Pool", "models"),
    ("compat.unsupported", "SlaMiss TaskFail TaskReschedule", "models"),
    ("compat.unsupported", "DagModel DagTag", "models.dag"),
    ("compat.unsupported", "Log", "models.log"),
    ("compat.unsupported", "Pool", "models.pool"),
    ("compat.unsupported", "SlaMiss", "models.slamiss"),
    # For older DAG files
    ("compat.shims", "days_ago", "utils.dates"),
    ("compat.shims", "apply_defaults", "utils.decorators"),
    ("compat.shims", "version", "version"),
    ("compat.shims", "__version__=version", "airflow"),
    ("compat.shims", "TIMEZONE AIRFLOW_HOME DAGS_FOLDER PLUGINS_FOLDER", "settings"),
    ("compat.shims", "AIRFLOW_HOME", "configuration"),
    ("compat.shims", "TaskStateChangeCallback=StateChangeCallback", "models.baseoperator models.abstractoperator"),
    ("compat.shims", "DagStateChangeCallback=StateChangeCallback", "models.dag"),
    ("compat.shims", "chunks as_flattened_list is_container exactly_one at_most_one merge_dicts", "utils.helpers"),
    ("compat.shims", "prune_dict convert_camel_to_snake validate_key", "utils.helpers"),
    ("sdk.definitions.dag", "check_cycle", "utils.dag_cycle_tester"),
]

#: Names from the providers that are built in. A name's first path, if it is under `providers`, is its primary path.
#: Its other paths lead to whatever is found there, which is an installed provider's class if there is one.
PROVIDER_ROWS = [
    # SQL
    ("operators.sql.hook", "DbApiHook", "providers.common.sql.hooks.sql hooks.dbapi hooks.dbapi_hook"),
    (
        "operators.sql.hook",
        "fetch_all_handler fetch_one_handler get_row_count return_single_query_results",
        "providers.common.sql.hooks.handlers providers.common.sql.hooks.sql",
    ),
    ("operators.sql.databases", "SqliteHook", "providers.sqlite.hooks.sqlite hooks.sqlite_hook"),
    ("operators.sql.databases", "PostgresHook", "providers.postgres.hooks.postgres hooks.postgres_hook"),
    ("operators.sql.databases", "MySqlHook", "providers.mysql.hooks.mysql hooks.mysql_hook"),
    ("operators.sql.operators", "SQLExecuteQueryOperator", "providers.common.sql.operators.sql"),
    ("operators.sql.operators", "default_output_processor", "providers.common.sql.operators.sql"),
    ("operators.sql.operators", "BaseSQLOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.operators", "BranchSQLOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.operators", "BranchSqlOperator=BranchSQLOperator", "operators.sql_branch_operator"),
    ("operators.sql.checks", "SQLCheckOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.checks", "SQLValueCheckOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.checks", "SQLIntervalCheckOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.checks", "SQLThresholdCheckOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.checks", "CheckOperator=SQLCheckOperator", "operators.check_operator"),
    ("operators.sql.checks", "ValueCheckOperator=SQLValueCheckOperator", "operators.check_operator"),
    ("operators.sql.checks", "IntervalCheckOperator=SQLIntervalCheckOperator", "operators.check_operator"),
    ("operators.sql.checks", "ThresholdCheckOperator=SQLThresholdCheckOperator", "operators.check_operator"),
    ("operators.sql.checks", "SQLColumnCheckOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.checks", "SQLTableCheckOperator", "providers.common.sql.operators.sql operators.sql"),
    ("operators.sql.operators", "SQLInsertRowsOperator SQLBulkLoadOperator", "providers.common.sql.operators.sql"),
    ("operators.sql.operators", "GenericTransfer", "providers.common.sql.operators.generic_transfer"),
    ("operators.sql.operators", "GenericTransfer", "operators.generic_transfer"),
    ("operators.sql.operators", "SQLExecuteQueryTrigger", "providers.common.sql.triggers.sql"),
    ("operators.sql.operators", "SqlSensor", "providers.common.sql.sensors.sql sensors.sql sensors.sql_sensor"),
    ("operators.sql.operators", "SqlSensor", "operators.sensors"),
    ("operators.sql.removed", "PostgresOperator", "providers.postgres.operators.postgres operators.postgres_operator"),
    ("operators.sql.removed", "MySqlOperator", "providers.mysql.operators.mysql operators.mysql_operator"),
    ("operators.sql.removed", "SqliteOperator", "providers.sqlite.operators.sqlite operators.sqlite_operator"),
    # HTTP
    ("operators.http.hooks", "HttpHook", "providers.http.hooks.http hooks.http_hook"),
    ("operators.http.hooks", "HttpAsyncHook", "providers.http.hooks.http"),
    ("operators.http.hooks", "HttpErrorException", "providers.http.exceptions providers.http.hooks.http"),
    ("operators.http.hooks", "HttpMethodException", "providers.http.exceptions providers.http.hooks.http"),
    ("operators.http.hooks", "HttpSrvLookupException", "providers.http.exceptions providers.http.hooks.http"),
    ("operators.http.operators", "HttpOperator", "providers.http.operators.http"),
    ("operators.http.removed", "SimpleHttpOperator", "providers.http.operators.http operators.http_operator"),
    ("operators.http.operators", "HttpSensor", "providers.http.sensors.http sensors.http_sensor operators.sensors"),
    ("operators.http.operators", "HttpTrigger HttpSensorTrigger HttpEventTrigger", "providers.http.triggers.http"),
    # Email
    ("operators.smtp.hooks", "send_email send_email_smtp send_mime_email", "utils.email"),
    ("operators.smtp.hooks", "build_mime_message get_email_address_list", "utils.email"),
    ("operators.smtp.hooks", "SmtpHook", "providers.smtp.hooks.smtp"),
    ("operators.smtp.operators", "EmailOperator", "providers.smtp.operators.smtp operators.email"),
    ("operators.smtp.operators", "EmailOperator", "operators.email_operator"),
    ("operators.smtp.operators", "SmtpNotifier", "providers.smtp.notifications.smtp"),
    ("operators.smtp.operators", "send_smtp_notification=SmtpNotifier", "providers.smtp.notifications.smtp"),
]

#: Names that fewer files import.
EXTRA_ROWS = [
    ("compat.shims", "__version__=SDK_VERSION", "sdk"),
    (
        "compat.shims",
        "AIRFLOW_V_3_0_PLUS AIRFLOW_V_3_1_PLUS AIRFLOW_V_3_2_PLUS AIRFLOW_V_3_3_PLUS AIRFLOW_V_3_4_PLUS "
        "get_base_airflow_version_tuple",
        "providers.standard.version_compat common.version_compat",
    ),
    # Operators
    ("sdk.definitions.operator", "BaseOperator", "providers.standard.version_compat common.standard.operators"),
    ("sdk.definitions.operator", "BaseAsyncOperator", "sdk sdk.bases.operator common.standard.operators"),
    ("sdk.definitions.branching", "BaseBranchOperator BranchMixIn", "sdk.bases.branch common.standard.operators"),
    ("sdk.definitions.branching", "SkipMixin", "sdk.bases.skipmixin common.standard.utils"),
    (
        "sdk.definitions.branching",
        "XCOM_SKIPMIXIN_KEY=SKIP_KEY XCOM_SKIPMIXIN_SKIPPED=SKIPPED XCOM_SKIPMIXIN_FOLLOWED=FOLLOWED",
        "models.skipmixin providers.standard.utils.skipmixin common.standard.utils",
    ),
    ("operators.standard.python", "PythonOperator ShortCircuitOperator", "common.standard.operators"),
    ("sdk.execution.context", "get_current_context", "common.standard.operators"),
    ("operators.virtualenv.environments", "PackageIndexHook", "std.hooks.package_index"),
    ("operators.standard.trigger_dagrun", "DagIsPaused", "providers.standard.operators.trigger_dagrun"),
    ("sdk.definitions.callbacks", "BaseNotifier", "common.notifier"),
    ("sdk.assets", "Asset AssetAlias AssetAll AssetAny", "common.assets"),
    ("sdk.assets", "BaseAsset", "sdk.definitions.asset"),
    ("sdk.definitions.strategies", "ChainRetryPolicy", "sdk sdk.definitions.retry_policy common.sdk"),
    ("sdk.timetables", "NullTimetable OnceTimetable ContinuousTimetable", "sdk.definitions.timetables.simple"),
    ("sdk.execution.xcoms", "BaseXCom=Airflow3BaseXCom", "sdk sdk.bases.xcom"),
    ("sdk.execution.xcom_backends", "XComCoordinate", "sdk.bases.xcom"),
    ("sdk.serde", "XComEncoder XComDecoder", "utils.json"),
    ("sdk.definitions.strategies", "PriorityWeightStrategy", "task.priority_strategy"),
    ("sdk.definitions.callbacks", "BaseDeadlineReference deadline_reference", "sdk sdk.definitions.deadline"),
    ("sdk.definitions.callbacks", "VariableInterval", "sdk.definitions.deadline"),
    # Decorators
    ("sdk.definitions.decorators", "result", "sdk sdk.definitions.decorators"),
    ("operators.standard.decorators", "bash_task", "decorators std.decorators.bash"),
    ("operators.standard.decorators", "branch_external_python_task", "decorators"),
    ("operators.standard.decorators", "branch_external_python_task", "std.decorators.branch_external_python"),
    ("operators.standard.decorators", "branch_task", "decorators std.decorators.branch_python"),
    ("operators.standard.decorators", "branch_virtualenv_task", "decorators std.decorators.branch_virtualenv"),
    ("operators.standard.decorators", "external_python_task", "decorators std.decorators.external_python"),
    ("operators.standard.decorators", "python_task", "decorators std.decorators.python"),
    ("operators.standard.decorators", "virtualenv_task", "decorators std.decorators.python_virtualenv"),
    ("operators.standard.decorators", "sensor_task", "decorators std.decorators.sensor"),
    ("operators.standard.decorators", "short_circuit_task", "decorators std.decorators.short_circuit"),
    ("operators.standard.decorators", "run_if skip_if", "decorators.condition sdk.definitions.decorators.condition"),
    (
        "operators.standard.decorators",
        "setup_task=setup teardown_task=teardown",
        "decorators.setup_teardown sdk.definitions.decorators.setup_teardown",
    ),
    ("sdk.definitions.decorators", "task_group", "sdk.definitions.decorators.task_group"),
    ("sdk.definitions.decorators", "DecoratedOperator TaskDecorator task_decorator_factory", "common.sdk"),
    ("sdk.definitions.mapping", "DecoratedMappedOperator=MappedOperator", "decorators.base sdk.bases.decorator"),
    ("sdk.definitions.mapping", "DecoratedMappedOperator=MappedOperator MappedOperator", "common.sdk"),
    # Triggers
    ("sdk.triggers", "BaseEventTrigger", "common.triggers"),
    ("operators.standard.sensors", "TimeDeltaTrigger", "common.standard.triggers"),
    ("operators.standard.external_task", "WorkflowTrigger DagStateTrigger", "std.triggers.external_task"),
    # Lineage
    ("sdk.assets", "AUTO", "lineage"),
    ("sdk.assets", "File Table Column Tag User", "lineage.entities common.lineage.entities"),
    ("sdk.assets", "HookLineage", "lineage.hook sdk.lineage common.sdk"),
    ("sdk.hook_lineage", "get_hook_lineage_collector", "common.lineage.hook"),
    ("sdk.hook_lineage", "*", "lineage.hook sdk.lineage"),
    ("sdk.hook_lineage", "get_hook_lineage_collector HookLineageCollector", "common.sdk"),
    ("sdk.hook_lineage", "HookLineageReader NoOpCollector", "common.sdk"),
    # For those who write operators
    ("sdk.execution.callables", "timeout", "utils.timeout sdk.execution_time.timeout common.sdk"),
    ("sdk.parse_context", "ArgNotSet", "providers.standard.version_compat"),
    ("sdk.parse_context", "get_parsing_context AirflowParsingContext=ParsingContext", "sdk.definitions.context"),
    ("compat.shims", "is_arg_set", "providers.standard.version_compat sdk.definitions._internal.types"),
    ("compat.shims", "context_merge", "utils.context sdk.definitions.context common.sdk"),
    ("compat.shims", "KeywordParameters", "utils.operator_helpers sdk.bases.decorator common.sdk"),
    ("sdk.definitions.task_group", "get_unique_task_id", "decorators.base sdk.bases.decorator common.sdk"),
    ("compat.shims", "is_async_callable", "sdk.bases.decorator common.standard.operators"),
    ("sdk.extensions", "import_string", "utils.module_loading sdk.module_loading sdk._shared.module_loading"),
    ("sdk.extensions", "import_string", "common.module_loading"),
    ("compat.shims", "qualname", "utils.module_loading sdk.module_loading sdk._shared.module_loading"),
    ("compat.shims", "qualname", "common.module_loading"),
    ("compat.secrets_masker", "redact", "sdk.log common.sdk"),
    ("compat.secrets_masker", "redact SecretsMasker Redactable Redacted _secrets_masker=shared_masker", _MASKERS),
    ("sdk.logs", "should_hide_value_for_key=is_sensitive", _MASKERS),
    ("sdk.logs", "mask_secret", "sdk._shared.secrets_masker"),
    ("sdk.assets", "_get_normalized_scheme=uri_scheme", "sdk.definitions.asset datasets"),
    ("compat.providers_manager", "ProvidersManagerTaskRuntime=ProvidersManager", "sdk.plugins_manager"),
    ("compat.shims", "configure_orm", "settings"),
    ("compat.logging_config", "DEFAULT_LOGGING_CONFIG", "config_templates.airflow_local_settings"),
    ("compat.shims", "get_stats_factory", "observability.metrics.stats_utils"),
    ("compat.shims", "get_async_connection", "common.connection"),
    ("compat.shims", "get_async_hook", "common.hook"),
    ("sdk.execution.callables", "determine_kwargs", "common.sdk"),
    ("sdk.execution.context", "context_to_airflow_vars", "common.sdk"),
    ("sdk.execution.xcoms", "XCom XCOM_RETURN_KEY=RETURN_KEY", "common.sdk"),
    ("sdk.execution.task_instance", "TaskInstanceKey", "common.sdk"),
    ("sdk.logs", "mask_secret", "common.sdk"),
    ("sdk.plugins", "AirflowPlugin", "common.sdk"),
    ("compat.rendered_fields", "RenderedTaskInstanceFields", "models models.renderedtifields"),
    ("model.ids", "ID_LEN=MAX_ID_LENGTH", "models models.base"),
    ("compat.shims", "DEFAULT_QUEUE", "models.abstractoperator sdk.definitions._internal.abstractoperator"),
    ("sdk.exceptions", "AirflowConfigException", "sdk._shared.configuration.exceptions"),
    # For an installation's own code
    ("sdk.execution.variables_and_connections", "BaseSecretsBackend", "secrets secrets.base_secrets"),
    ("sdk.execution.variables_and_connections", "BaseSecretsBackend", "sdk.bases.secrets_backend"),
    ("sdk.execution.variables_and_connections", "LocalFilesystemBackend", "secrets.local_filesystem"),
    ("sdk.policies", "hookimpl", "policies"),
    ("sdk.policies", "pod_mutation_hook task_instance_mutation_hook", "settings"),
    ("compat.shims", "Stats", "stats observability.stats sdk.observability.stats common.sdk"),
    # For providers
    ("compat.shims", "SET_DURING_EXECUTION", "sdk.definitions._internal.types common.sdk"),
    ("compat.shims", "is_valid_dotpath iter_namespace", "utils.module_loading sdk.module_loading"),
    ("compat.shims", "is_valid_dotpath iter_namespace", "sdk._shared.module_loading common.module_loading"),
    ("compat.shims", "add_deprecated_classes", "utils.deprecation_tools"),
    ("compat.shims", "md5", "utils.hashlib_wrapper"),
    ("compat.shims", "getuser", "utils.platform"),
    ("compat.shims", "patch_environ", "utils.process_utils"),
    ("compat.shims", "to_boolean get_random_string", "utils.strings"),
    ("compat.shims", "_SERIALIZERS=SERIALIZERS", "std.operators.python"),
    ("compat.shims", "prepare_virtualenv write_python_script", "std.utils.python_virtualenv"),
    ("compat.unsupported", "SerializedDAG", "serialization.serialized_objects serialization.definitions.dag"),
    ("compat.unsupported", "SerializedBaseOperator", "serialization.serialized_objects"),
    ("compat.unsupported", "SerializedMappedOperator", "serialization.definitions.mappedoperator"),
    ("compat.unsupported", "expand_alias_to_assets", "models.asset"),
]

#: Modules that also have every public name of some other Airflow modules.
MIRRORS = [("common.sdk", "sdk sdk.exceptions"), ("common.sdk.timezone", "sdk.timezone"), ("common.sdk.io", "sdk.io")]

#: Modules and names that Airflow 3 no longer has, so that a file which imports one was written for Airflow 2.
AIRFLOW2_ONLY = frozenset(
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

#: The names that Windward adds to Airflow's, each with its module.
ADDITIONS = {"Secret": "sdk.logs", "WaitFor": "operators.standard.external_task"}

#: The names that `from windward import ...` provides.
EXPORTS = """
    DAG dag task task_group TaskGroup BaseOperator BaseHook XComArg Param Variable Connection Context TriggerRule
    get_current_context literal Label chain chain_linear cross_downstream Asset Dataset Metadata
    AirflowException AirflowFailException AirflowSkipException Secret
    setup teardown asset AssetAlias BaseSensorOperator PokeReturnValue BaseTrigger TriggerEvent BaseNotifier
    ObjectStoragePath TriggerDagRunOperator ExternalTaskSensor FileSensor PythonSensor WaitFor
    BashOperator BranchPythonOperator EmptyOperator LatestOnlyOperator PythonOperator ShortCircuitOperator
    """.split()  # noqa: SIM905


class Target(NamedTuple):
    """The module and name that one of Airflow's names resolves to."""

    module: str
    name: str


@dataclass
class AirflowModule:
    """The names that we serve under one of Airflow's module paths."""

    names: dict[str, Target] = field(default_factory=dict)
    #: The modules whose public names it also has, from `*` rows.
    whole: list[str] = field(default_factory=list)

    def add(self, module: str, listed: list[str]) -> None:
        """Add the names that a table row lists for one of our modules."""
        for entry in listed:
            airflow_name, _, name = entry.partition("=")
            if airflow_name == "*":
                self.whole.append(module)
            else:
                self.names[airflow_name] = Target(module, name or airflow_name)


@functools.cache
def airflow_modules() -> dict[str, AirflowModule]:
    """Return every module that we serve under `airflow`, by its path."""
    table = {f"airflow.{path}": AirflowModule(whole=[library]) for path, library in LIBRARY_ALIASES.items()}
    for our_module, listed, places in (*ROWS, *PROVIDER_ROWS, *EXTRA_ROWS, *ROWS_FOR_PROVIDERS):
        for path in (path for place in places.split() for path in _expand_path(place)):
            table.setdefault(path, AirflowModule()).add(f"windward.{our_module}", listed.split())
    for path in (*table, *INAPPLICABLE_PATHS):
        while path := path.rpartition(".")[0]:
            table.setdefault(path, AirflowModule())
    for place, sources in MIRRORS:
        served = table.setdefault(_expand_path(place)[0], AirflowModule())
        for source_path in sources.split():
            source = table[f"airflow.{source_path}"]
            served.names |= {name: target for name, target in source.names.items() if not name.startswith("_")}
            served.whole += source.whole
    return table


@functools.cache
def exported_by_windward() -> dict[str, Target]:
    """Return the names that `from windward import ...` provides."""
    targets = {name: target for served in airflow_modules().values() for name, target in served.names.items()}
    additions = {name: Target(f"windward.{module}", name) for name, module in ADDITIONS.items()}
    return {name: target for name, target in targets.items() if name in EXPORTS} | additions


def stub_files() -> Iterator[tuple[str, str]]:
    """Yield the path and text of each type stub for `airflow`, since a type checker cannot see the import hook."""
    for path, served in airflow_modules().items():
        lines = [f"from {module} import *" for module in served.whole]
        for name, target in served.names.items():
            lines.append(f"from {target.module} import {target.name} as {target.name}")
            if name != target.name:
                lines.append(f"{name} = {target.name}")
        yield f"{path.replace('.', '/')}/__init__.pyi", "".join(f"{line}\n" for line in lines)


def provider_of(module: str) -> str | None:
    """Return the top module of the provider that `module` belongs to, or None if it is not in a provider.

    For a shared namespace such as `airflow.providers.common`, return the namespace itself.
    """
    parts = module.split(".")
    if parts[:2] != ["airflow", "providers"] or len(parts) < 3:
        return None
    return ".".join(parts[: 4 if parts[2] in _SHARED else 3])


def is_shared_folder(module: str) -> bool:
    """Return whether the module is a namespace that several providers share."""
    return module.removeprefix("airflow.providers.") in _SHARED


def short_name(given: str) -> str:
    """Return a provider's short name, such as `cncf-kubernetes`, from its package or module name."""
    return re.sub(r"[-_.]+", "-", given.lower()).removeprefix(PACKAGE_PREFIX).removeprefix("airflow-providers-")


def _expand_path(place: str) -> list[str]:
    first, _, rest = place.partition(".")
    if first in ABBREVIATIONS:
        return [f"airflow.{pattern.format(rest)}" for pattern in ABBREVIATIONS[first]]
    return [place if place == "airflow" else f"airflow.{place}"]
