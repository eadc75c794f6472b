"""Every setting, with its type and default. Sections and keys keep Airflow's names.

docs/settings.md describes each of them.
"""

import ipaddress
import os
import sys
from datetime import tzinfo
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError, suggestion
from windward.model.nodes import ExecutorName

#: The type of the import error for a DAG that names an executor that is not configured.
UNKNOWN_EXECUTOR = "UnknownExecutorException"

_LOCAL, _CELERY, _KUBERNETES = ExecutorName
#: Airflow 2's hybrid executors send the tasks of this queue to Kubernetes.
_KUBERNETES_QUEUE = "kubernetes"
_EXECUTORS_BY_NAME = {
    **{str(name): [name] for name in ExecutorName},
    "SequentialExecutor": [_LOCAL],
    "CeleryKubernetesExecutor": [_CELERY, _KUBERNETES],
    "LocalKubernetesExecutor": [_LOCAL, _KUBERNETES],
}

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]

#: The module that holds an installation's cluster policies.
LOCAL_SETTINGS = "airflow_local_settings"


class ConfiguredExecutors:
    """The executors that `[core] executor` lists, with their aliases. The first of `names` is the default."""

    def __init__(self, setting: str) -> None:
        self.names: list[ExecutorName] = []
        self._by_name: dict[str, ExecutorName] = {}
        self._routes_by_queue = False
        for entry in setting.split(","):
            alias, _, path = entry.strip().rpartition(":")
            executors = _EXECUTORS_BY_NAME.get(_class_name(path))
            if not executors:
                hint = f"Use {', '.join(ExecutorName)}, or several with commas."
                fix = suggestion(path, list(_EXECUTORS_BY_NAME), hint)
                raise WindwardError(f"[core] executor has {entry.strip()!r}, which is not an executor. {fix}")
            self.names += [name for name in executors if name not in self.names]
            self._by_name |= {str(name): name for name in executors}
            if alias:
                self._by_name[alias] = executors[0]
            self._routes_by_queue |= len(executors) > 1

    def named(self, given: str) -> ExecutorName | None:
        """Return the configured executor with this name, class path or alias, or None."""
        return self._by_name.get(_class_name(given))

    def of_task(self, executor: str | None, queue: str) -> ExecutorName:
        """Return the executor for a task. One that is not configured, which only a test allows, counts as unset."""
        default = _KUBERNETES if self._routes_by_queue and queue == _KUBERNETES_QUEUE else self.names[0]
        return (self.named(executor) if executor else None) or default


parse_executors = cache(ConfiguredExecutors)


class Core(Struct, frozen=True):
    """The `[core]` section: folders, executors, limits and task defaults."""

    dags_folder: str | None = None
    plugins_folder: str | None = None
    config_folder: str | None = None
    executor: str = "LocalExecutor"
    dialect: Dialect | None = None
    default_timezone: str = "UTC"
    dags_are_paused_at_creation: bool = True
    dag_discovery_safe_mode: bool = True
    dag_ignore_file_syntax: Literal["regexp", "glob"] | None = None
    dagbag_import_timeout: Seconds = 30
    parallelism: Positive = 32
    default_pool_task_slot_count: Annotated[int, Meta(ge=-1)] = 128
    max_sleeping_sensors: Positive = 512
    max_map_length: Positive = 1024
    max_active_runs_per_dag: Positive = 16
    max_active_tasks_per_dag: Positive = 16
    max_consecutive_failed_dag_runs_per_dag: Count = 0
    default_task_retries: Count = 0
    default_task_retry_delay: Annotated[float, Meta(ge=0)] = 300
    default_task_execution_timeout: Seconds | None = None
    default_task_weight_rule: Literal["downstream", "upstream", "absolute"] = "downstream"
    killed_task_cleanup_time: Seconds = 10
    listener_timeout: Seconds = 60
    # macOS system libraries crash in a process that was forked without an exec.
    execute_tasks_new_python_interpreter: bool = sys.platform == "darwin"
    sensitive_var_conn_names: str = ""
    #: `Enabled` lets users with the Op role test a connection from the server.
    test_connection: str = "Disabled"
    fernet_key: str | None = None
    #: The import path of a `BaseXCom` subclass, which only runners import.
    xcom_backend: str | None = None

    @property
    def has_xcom_backend(self) -> bool:
        """Whether `xcom_backend` names a class other than Airflow's default."""
        path = self.xcom_backend or ""
        return bool(path) and not (path.startswith("airflow.") and path.endswith(".BaseXCom"))


class Scheduler(Struct, frozen=True):
    """The `[scheduler]` section: run creation, parsing and failover."""

    #: For these two, None means the default of each DAG's dialect.
    catchup_by_default: bool | None = None
    create_cron_data_intervals: bool | None = None
    #: Whether one run takes all the asset events that are pending, unless the DAG's schedule says otherwise.
    batch_asset_events: bool = True
    #: A file is parsed again before a run is created from it, if its last parse is older than this.
    min_file_process_interval: Annotated[float, Meta(ge=0)] = 30
    dag_dir_list_interval: Seconds = 300
    parsing_processes: Positive = min(os.cpu_count() or 1, 4)
    #: The timeout for an asset's `changed()` and `checked()` together, or one poll of `watched()` or `from_instance()`.
    asset_check_timeout: Seconds = 600
    partition_mapper_max_downstream_keys: Positive = 1000
    #: Seconds without a heartbeat from the leader, after which a standby takes over.
    lease_timeout: Annotated[float, Meta(ge=1, le=600)] = 5
    #: Seconds without a heartbeat from a worker, after which its tasks count as lost. It stops them 10 s sooner.
    launch_lease_timeout: Annotated[float, Meta(ge=20, le=86_400)] = 90


class Database(Struct, frozen=True):
    """The `[database]` section."""

    sql_alchemy_conn: str | None = None


class Celery(Struct, frozen=True):
    """The `[celery]` section: the broker and its workers."""

    broker_url: str | None = None
    worker_concurrency: Positive = 16
    #: Use TLS even if the URL's scheme does not ask for it.
    ssl_active: bool = False
    #: Paths of PEM files: a private CA's certificate, and the client's certificate and key.
    ssl_cacert: str | None = None
    ssl_cert: str | None = None
    ssl_key: str | None = None


class KubernetesExecutor(Struct, frozen=True):
    """The `[kubernetes_executor]` section: the cluster and the task pods."""

    namespace: str = "default"
    pod_template_file: str | None = None
    worker_container_repository: str | None = None
    worker_container_tag: str | None = None
    #: None means True, unless a kubeconfig or a context is named.
    in_cluster: bool | None = None
    config_file: str | None = None
    cluster_context: str | None = None
    delete_worker_pods: bool = True
    #: Applies to pods that failed themselves, and not to those that reported their task's failure.
    delete_worker_pods_on_failure: bool = False
    worker_pods_pending_timeout: Seconds = 600


class Operators(Struct, frozen=True):
    """The `[operators]` section: defaults for operator arguments."""

    default_owner: str = "airflow"
    default_queue: str = "default"
    default_deferrable: bool = False


class Sensors(Struct, frozen=True):
    """The `[sensors]` section."""

    default_timeout: Seconds = 7 * 24 * 3600


class StateStore(Struct, frozen=True):
    """The `[state_store]` section: how long task state is kept."""

    #: 0 keeps values for ever.
    default_retention_days: Annotated[int, Meta(ge=0, le=1_000_000)] = 30
    clear_on_success: bool = False


class Storage(Struct, frozen=True):
    """The `[storage]` section: where large XComs and scratch folders go."""

    #: Each is a folder or an fsspec URL.
    xcom_path: str | None = None
    scratch_path: str | None = None
    timeout: Seconds = 300
    #: No task starts while a disk that the server writes to has less free space than this.
    min_free_mib: Count = 256


class Email(Struct, frozen=True):
    """The `[email]` section."""

    default_email_on_failure: bool = True
    default_email_on_retry: bool = True


class Logging(Struct, frozen=True):
    """The `[logging]` section: task logs."""

    #: A folder or an fsspec URL.
    base_log_folder: str | None = None
    remote_logging: bool = False
    remote_base_log_folder: str | None = None
    logging_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"


class Api(Struct, frozen=True):
    """The `[api]` section: the HTTP server for the API and the web UI."""

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    base_url: str | None = None
    expose_config: bool = False
    maximum_page_limit: Positive = 100
    #: The addresses and networks, with commas between them, whose X-Forwarded-* headers are trusted.
    trusted_proxies: str = "127.0.0.1,::1"

    def __post_init__(self) -> None:
        for entry in self.trusted_proxies.split(","):
            try:
                ipaddress.ip_network(entry.strip())
            except ValueError as error:
                raise WindwardError(
                    f"[api] trusted_proxies: {error}. Give addresses or networks, such as 10.0.0.5, 10.42.0.0/16."
                ) from None


class ApiAuth(Struct, frozen=True):
    """The `[api_auth]` section."""

    #: Seconds for which a login lasts.
    jwt_expiration_time: Annotated[int, Meta(ge=1, le=10**9)] = 24 * 3600


class Settings(Struct, frozen=True):
    """All sections of the configuration, and the paths and URLs that follow from them."""

    home: Path
    core: Core = Core()
    scheduler: Scheduler = Scheduler()
    database: Database = Database()
    celery: Celery = Celery()
    kubernetes_executor: KubernetesExecutor = KubernetesExecutor()
    operators: Operators = Operators()
    sensors: Sensors = Sensors()
    state_store: StateStore = StateStore()
    storage: Storage = Storage()
    email: Email = Email()
    logging: Logging = Logging()
    api: Api = Api()
    api_auth: ApiAuth = ApiAuth()

    @property
    def dags_folder(self) -> Path:
        return absolute_path(self.core.dags_folder or self.home / "dags")

    @property
    def plugins_folder(self) -> Path:
        if self.core.plugins_folder:
            return absolute_path(self.core.plugins_folder)
        nearby = (self.dags_folder / "plugins", self.dags_folder.parent / "plugins")
        return next(filter(Path.is_dir, nearby), self.home / "plugins")

    @property
    def config_folder(self) -> Path:
        if self.core.config_folder:
            return absolute_path(self.core.config_folder)
        nearby = (self.dags_folder / "config", self.dags_folder.parent / "config")
        return next((folder for folder in nearby if (folder / f"{LOCAL_SETTINGS}.py").is_file()), self.home / "config")

    @property
    def executors(self) -> ConfiguredExecutors:
        return parse_executors(self.core.executor)

    @property
    def log_folder(self) -> Path:
        given = _storage_root(self.logging.base_log_folder, "")
        return absolute_path(given) if given and "://" not in given else self.home / "logs"

    @property
    def log_folders(self) -> list[Path]:
        """The folders in which this home's log files can be."""
        return list(dict.fromkeys([self.log_folder, self.home / "logs"]))

    @property
    def log_url(self) -> str | None:
        """The URL of the object storage that finished logs are archived to, or None."""
        remote = self.logging.remote_logging
        root = _storage_root(self.logging.remote_base_log_folder if remote else self.logging.base_log_folder, "")
        if remote and "://" not in root:
            raise WindwardError("[logging] remote_logging needs a URL in remote_base_log_folder, as in s3://bucket.")
        return root if "://" in root else None

    def stores_logs_in_chunks(self, database_is_shared: bool) -> bool:
        """Return whether running tasks' logs go to the database. Otherwise they are files in `log_folder`."""
        return bool(self.log_url) or (database_is_shared and not self.logging.base_log_folder)

    def with_local_storage(self) -> "Settings":
        """Return settings that keep logs and large XComs in the home by default, for a standalone server."""
        return replace(
            self,
            logging=replace(self.logging, base_log_folder=self.logging.base_log_folder or str(self.log_folder)),
            storage=replace(self.storage, xcom_path=self.storage.xcom_path or self.xcom_root),
        )

    @property
    def xcom_root(self) -> str:
        """Where large XComs go: a URL, an absolute path, or a path relative to the home."""
        return _storage_root(self.storage.xcom_path, "xcoms")

    @property
    def scratch_root(self) -> str:
        return _storage_root(self.storage.scratch_path, "scratch")

    @property
    def base_url(self) -> str:
        return (self.api.base_url or f"http://{self.api.host}:{self.api.port}").rstrip("/")

    @property
    def zone(self) -> tzinfo:
        """The default time zone."""
        from pendulum import tz  # Most commands never need it.

        name = self.core.default_timezone
        try:
            return tz.get_local_timezone() if name == "system" else tz.Timezone(name)
        except ValueError:
            raise WindwardError(f"[core] default_timezone is {name!r}. Use an IANA name, such as Asia/Seoul.") from None

    @property
    def dags_folder_pointer(self) -> Path:
        """The file in which `standalone FOLDER` records its folder for later commands."""
        return self.home / "dags_folder"

    def make_home(self) -> None:
        """Create the home, readable only by its owner."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)


def absolute_path(path: str | Path) -> Path:
    """Return an absolute path with `~` expanded. Symlinks are not resolved, since a deploy may repoint them."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def _class_name(path: str) -> str:
    return path.rpartition(".")[2]


def _storage_root(given: str | None, default: str) -> str:
    """Return a setting as a URL, an absolute path, or a path relative to the home."""
    if not given:
        return default
    path = given.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.normpath(os.path.expanduser(path))
