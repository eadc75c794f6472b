"""Hints for failed imports and missing attributes: what to install, or what to write instead."""

import importlib.util
import linecache
import re
import shlex
import sys
import traceback
from types import ModuleType

from windward.compat.member_hints import alternative_to_member
from windward.compat.names import PACKAGE_PREFIX, airflow_modules, is_shared_folder, provider_of, short_name
from windward.model.errors import suggestion
from windward.sdk.plugins import NO_UI_PLUGINS

_USE_READS = "Read with DagRun.find, dag_run.get_task_instances, XCom.get_many, Variable and Connection"
_NO_OPENLINEAGE = "Run `windward install apache-airflow-providers-openlineage`, which sends lineage"
_WRITE_A_LINK = "Write a BaseOperatorLink of your own"

#: What to use instead of a module, by prefixes of its path under `airflow`.
MODULES = {
    "www api_fastapi api_connexion": NO_UI_PLUGINS,
    "api": "Start another DAG with TriggerDagRunOperator, or with the `windward` command",
    "metrics": "Use Stats, from airflow.stats",
    "secrets.environment_variables secrets.metastore": "Variable and Connection read both already",
    "lineage.backend providers.common.compat.openlineage": _NO_OPENLINEAGE,
    "jobs serialization utils.sqlalchemy models.serialized_dag models.dagcode models.trigger": _USE_READS,
    "models.taskreschedule models.taskfail models.backfill": _USE_READS,
    "datasets.manager assets.manager": "Give a task the asset as its outlet, or use `windward assets`",
    "kubernetes contrib.kubernetes": "Use kubernetes.client.models, or airflow.providers.cncf.kubernetes",
    "contrib": "It has no successor of the same kind. Look for one in its provider package, under airflow.providers",
    "providers.snowflake.transfers.s3_to_snowflake": "Use CopyFromExternalStageToSnowflakeOperator",
    "providers.amazon.aws.transfers.mysql_to_s3": "Use SqlToS3Operator",
    "providers.snowflake.transfers.snowflake_to_slack": "Use SqlToSlackWebhookOperator, of the slack provider",
    "operators.smooth providers.standard.operators.smooth": "Use EmptyOperator",
    "providers.standard.decorators.stub sdk.coordinators sdk.execution_time.coordinator": (
        "Tasks are written in Python. Start another program with BashOperator"
    ),
    "providers.standard.triggers.hitl providers.standard.utils.hitl": "Subclass HITLOperator, or call request_input()",
    "triggers.testing triggers.callback": "Subclass BaseTrigger, and yield a TriggerEvent from its run()",
    "sdk.importers": "YAML DAG files load without an importer. Build the DAGs of any other format in a Python file",
    "sdk.bases.timetable": "Subclass Timetable, from airflow.timetables.base",
    "utils.operator_resources sdk.definitions.operator_resources": "resources= has no effect. Limit tasks with a pool",
    "ti_deps": "A task has no dependency classes. Use a trigger rule, a sensor or a ShortCircuitOperator",
    "config_templates utils.log.colored_log utils.log.timezone_aware": "Set the logging options in [logging]",
    "utils.log.log_reader utils.log.task_context_logger": "Read a task's log with `windward tasks logs`",
    "utils.db_cleanup": "Use `windward db clean`",
    "utils.dot_renderer utils.dag_edges": "Use `windward dags show`, or a task's downstream_task_ids",
    "utils.retries": "Use tenacity, or a task's retries",
    "models.crypto sdk.crypto": "Stored values are decrypted as they are read. Use the cryptography library",
    "secrets.cache sdk.execution_time.cache": "Keep the value in a variable of your own",
    "sdk.execution_time.comms sdk.execution_time.supervisor sdk.api": _USE_READS,
    "sentry traces": "Call the library's own SDK from a listener or a callback",
    "providers.fab": "Windward has its own login. Use `windward users` and `windward roles`",
    "providers.google.cloud.operators.automl providers.google.cloud.hooks.automl "
    "providers.google.cloud.operators.mlengine providers.google.cloud.hooks.mlengine": (
        "Use the classes in the google provider's vertex_ai modules"
    ),
    "providers.google.cloud.operators.datacatalog providers.google.cloud.hooks.datacatalog": (
        "Use DataplexHook and the DataplexCatalog operators"
    ),
    "providers.google.cloud.operators.life_sciences providers.google.cloud.hooks.life_sciences": (
        "Use CloudBatchHook and the CloudBatch operators"
    ),
    "providers.google.marketing_platform.operators.analytics providers.google.marketing_platform.hooks.analytics": (
        "Use the GoogleAnalyticsAdmin classes, in the analytics_admin module"
    ),
    "example_dags": "This path stands for the DAG folder. Copy that module there from Airflow's examples",
}

#: What to use instead of a name.
NAMES = {
    "BigQueryCreateEmptyTableOperator BigQueryCreateExternalTableOperator": "Use BigQueryCreateTableOperator",
    "BigQueryPatchDatasetOperator": "Use BigQueryUpdateDatasetOperator",
    "DataflowCreatePythonJobOperator DataflowCreateJavaJobOperator": "Use the operators of the apache-beam provider",
    "DataprocSubmitPigJobOperator DataprocSubmitHiveJobOperator DataprocSubmitSparkSqlJobOperator "
    "DataprocSubmitSparkJobOperator DataprocSubmitHadoopJobOperator DataprocSubmitPySparkJobOperator": (
        "Use DataprocSubmitJobOperator"
    ),
    "DataprocScaleClusterOperator": "Use DataprocUpdateClusterOperator",
    "DataflowStartSqlJobOperator": "Use DataflowStartYamlJobOperator",
    "PromptLanguageModelOperator PromptMultimodalModelOperator PromptMultimodalModelWithMediaOperator "
    "TextGenerationModelPredictOperator GenerativeModelGenerateContentOperator": "Use GenAIGenerateContentOperator",
    "GenerateTextEmbeddingsOperator TextEmbeddingModelGetEmbeddingsOperator": "Use GenAIGenerateEmbeddingsOperator",
    "SecretsManagerHook": "Use GoogleCloudSecretManagerHook, or the amazon provider's SecretsManagerHook",
    "DbtCloudJobRunAsyncSensor": "Use DbtCloudJobRunSensor with deferrable=True",
    "WasbBlobAsyncSensor": "Use WasbBlobSensor with deferrable=True",
    "AwsBaseAsyncHook RedshiftAsyncHook": "Use the service's own hook, and its get_async_conn()",
    "S3KeySizeSensor": "Use S3KeySensor with a check_fn",
    "DownstreamTasksSkipped": "Call skip() or skip_all_except(), of SkipMixin",
    "DagRunTriggerException": "Use TriggerDagRunOperator, or subclass it",
    "SharedStreamManager AckTimeout": "Each trigger has a stream to itself, so nothing manages its subscribers",
    "apply_lineage prepare_lineage get_backend": _NO_OPENLINEAGE,
    "AssetModel AssetEvent Base DagPickle DagWarning Trigger XComModel import_all_models": _USE_READS,
    "TriggerDagRunLink ExternalDagLink ExternalTaskSensorLink": _WRITE_A_LINK,
    "DecoratedSensorOperator": "Use @task.sensor, or subclass PythonSensor",
    "TaskStateTrigger": "Use WorkflowTrigger",
    "SqlSensorTrigger": "Use SqlSensor with deferrable=True",
    "MappedTaskGroup": "A mapped group is a TaskGroup too. Make one with @task_group and its expand()",
    "MapXComArg ZipXComArg ConcatXComArg": "Call map(), zip() or concat() on a task's result, which is an XComArg",
    "BaseOperatorMeta ExecutorSafeguard": "Subclass BaseOperator, which has no metaclass",
    "working_directory": "Use tempfile.TemporaryDirectory",
    "render_template render_template_as_native render_template_to_string": "Use a task's render_template()",
}

#: What to use instead of anything else below these paths. The first row that matches applies.
AREAS = {
    "models callbacks migrations assets datasets": _USE_READS,
    "utils.log logging": "Use the logging module, or self.log in an operator or a hook",
    "utils.dates utils.timezone": "Use pendulum, croniter or the datetime module",
    "utils.file": "Use pathlib or tempfile",
    "utils": "It is a helper for Airflow's own use. Use the standard library, or define it in your project",
    "template templates": "Use a task's render_template(), or jinja2 itself",
    "timetables sdk.definitions.timetables": "Subclass Timetable, or a timetable such as CronTriggerTimetable",
    "dag_processing": "Load DAG files with DagBag, or check them with `windward check`",
    "observability sdk.observability": "Use Stats, from airflow.stats",
    "operators sensors providers.standard": "Subclass BaseOperator or BaseSensorOperator, or use @task",
}

#: The package to install for a module, where their names differ.
_PACKAGES = {
    "MySQLdb": "mysqlclient",
    "PIL": "pillow",
    "attr": "attrs",
    "azure.identity": "azure-identity",
    "azure.storage.blob": "azure-storage-blob",
    "bs4": "beautifulsoup4",
    "bson": "pymongo",
    "cosmos": "astronomer-cosmos",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python",
    "dagfactory": "dag-factory",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "git": "GitPython",
    "github": "PyGithub",
    "gitlab": "python-gitlab",
    "google.api_core": "google-api-core",
    "google.auth": "google-auth",
    "google.oauth2": "google-auth",
    "google.protobuf": "protobuf",
    "googleapiclient": "google-api-python-client",
    "grpc": "grpcio",
    "jwt": "PyJWT",
    "kafka": "kafka-python",
    "mysql": "mysql-connector-python",
    "OpenSSL": "pyOpenSSL",
    "pkg_resources": "setuptools<81",
    "psycopg": "psycopg[binary]",
    "psycopg2": "psycopg2-binary",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "slack": "slackclient",
    "slugify": "python-slugify",
    "snowflake.connector": "snowflake-connector-python",
    "snowflake.snowpark": "snowflake-snowpark-python",
    "snowflake.sqlalchemy": "snowflake-sqlalchemy",
    "telegram": "python-telegram-bot",
}
_USE_THE_SDK = "Use the public names of airflow.sdk. The page on compatibility lists what is supported"
_WANTED_NAME = re.compile(r"cannot import name '(\w+)'")


def hint_for_provider(module: str) -> str:
    """Return the hint for a module under `airflow.providers` that cannot be found."""
    provider = provider_of(module) or module
    if is_shared_folder(provider):
        return "Its provider is not installed. Run `windward providers add NAME`."
    name = short_name(provider)
    if is_provider_installed(provider):
        return (
            f"The installed {PACKAGE_PREFIX}{name} does not have it. See its changelog, or add another version of it."
        )
    return f"Its provider is not installed. Run `windward providers add {name}`."


def hint_for_library(module: str) -> str:
    """Return the hint for a missing module that is not Airflow's: the pip command that probably installs it."""
    parts = module.split(".")
    known = next((name for start, name in _PACKAGES.items() if f"{module}.".startswith(f"{start}.")), None)
    if parts[:2] == ["google", "cloud"] and parts[2:]:
        known = f"google-cloud-{parts[2].partition('_v1')[0].replace('_', '-')}"
    if known:
        return f"Run `pip install {shlex.quote(known)}` beside Windward."
    return (
        f"If it is a library, run `pip install {shlex.quote(parts[0].replace('_', '-'))}` beside Windward; "
        "if it is your own, put it in the DAG folder or in plugins/."
    )


def is_provider_installed(provider: str) -> bool:
    """Return whether a provider's real package is installed, given its module path."""
    try:
        spec = importlib.util.find_spec(provider)
    except ImportError:
        return False
    return bool(spec and spec.has_location)


def hint_for_import_error(error: ImportError) -> str:
    """Return a sentence that says how to fix a failed import, or an empty string."""
    module = _failed_module(error)
    wanted = _WANTED_NAME.search(str(error))
    if wanted and module.startswith("airflow.") and (instead := alternative_to_name(wanted[1])):
        return f"{instead}."
    submodule = f"{error.name}.{wanted[1]}" if wanted else ""  # In `from a import b`, b may be a module.
    if instead := _alternative_to_module(module) or _alternative_to_module(submodule):
        return f"{instead}."
    if module.partition(".")[0] != "airflow":
        return hint_for_library(module) if isinstance(error, ModuleNotFoundError) and module else ""
    is_ours = getattr(getattr(sys.modules.get(module), "__spec__", None), "origin", None) == "windward"
    if wanted and module in airflow_modules() and (is_ours or not provider_of(module)):
        return _hint_for_name(module, wanted[1])
    if wanted and (near := suggestion(wanted[1], dir(sys.modules.get(module)))):
        return near
    if provider_of(module) not in (None, "airflow.providers.standard"):
        return hint_for_provider(module)
    siblings = [path for path in airflow_modules() if path.rpartition(".")[0] == module.rpartition(".")[0]]
    near = suggestion(module.rpartition(".")[2], [path.rpartition(".")[2] for path in siblings])
    return _hint_for_area(module, near)


def hint_for_attribute(holder: object, name: str) -> str:
    """Return a sentence that says what to use instead of a missing attribute, or an empty string."""
    if isinstance(holder, ModuleType) and holder.__name__ in airflow_modules():
        instead = _alternative_to_module(f"{holder.__name__}.{name}")
        return f"{instead}." if instead else _hint_for_name(holder.__name__, name)
    instead = alternative_to_member(holder, name)
    return f"{instead}." if instead else suggestion(name, dir(holder))


def _hint_for_area(module: str, near: str) -> str:
    """Return what to use instead of anything in a module. A near name comes first, though it may be unrelated."""
    opening = f"{near} If not, Windward" if near else "Windward"
    return f"{opening} does not have this part of Airflow. {_alternative_to_module(module, AREAS) or _USE_THE_SDK}."


def _alternative_to_module(module: str, table: dict[str, str] = MODULES) -> str:
    for paths, text in table.items():
        if any(f"{module}.".startswith(f"airflow.{path}.") for path in paths.split()):
            return text
    return ""


def alternative_to_name(name: str) -> str:
    """Return what to use instead of one of Airflow's names, or an empty string."""
    return _look_up(NAMES, name)


def _look_up(table: dict[str, str], name: str) -> str:
    return next((text for names, text in table.items() if name in names.split()), "")


def _hint_for_name(module: str, name: str) -> str:
    if instead := alternative_to_name(name):
        return f"{instead}."
    if paths := [path for path, served in airflow_modules().items() if name in served.names]:
        return f"Import it from {paths[0]}."
    if module.endswith(".exceptions"):
        near = suggestion(name, dir(sys.modules[module]))
        return f"Nothing raises it here. Use AirflowException. {near}".strip()
    return _hint_for_area(module, suggestion(name, airflow_modules()[module].names))


def _failed_module(error: ImportError) -> str:
    """Return the whole path of the module that failed to import. The error names only its first missing part."""
    name = error.name or ""
    if not isinstance(error, ModuleNotFoundError):
        return name
    if whole := getattr(error, "windward_wanted", None):
        return str(whole)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        statement = linecache.getline(frame.f_code.co_filename, line)
        if found := re.match(rf"\s*(?:from|import) ({re.escape(name)}\b[\w.]*)(?: import \(?(\w+))?", statement):
            return f"{found[1]}.{found[2]}" if found[1] == "google.cloud" and found[2] else found[1]
    return name
