"""Every setting, with its type and default. Sections and keys keep Airflow's names."""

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

#: The kind of import error of a DAG that names an executor which is not configured.
UNKNOWN_EXECUTOR = "UnknownExecutorException"

_LOCAL, _CELERY, _KUBERNETES = ExecutorName
#: Airflow 2's pairs send the tasks of this queue to Kubernetes.
_QUEUE_FOR_PODS = "kubernetes"
_MEANINGS = {
    **{str(name): [name] for name in ExecutorName},
    "SequentialExecutor": [_LOCAL],
    "CeleryKubernetesExecutor": [_CELERY, _KUBERNETES],
    "LocalKubernetesExecutor": [_LOCAL, _KUBERNETES],
}


class ConfiguredExecutors:
    def __init__(self, setting: str) -> None:
        self.names: list[ExecutorName] = []
        self._spellings: dict[str, ExecutorName] = {}
        self._by_queue = False
        for entry in setting.split(","):
            alias, _, path = entry.strip().rpartition(":")
            if not (meant := _MEANINGS.get(_last_part(path))):
                fix = suggestion(path, list(_MEANINGS), f"Use {', '.join(ExecutorName)}, or several with commas.")
                raise WindwardError(f"[core] executor has {entry.strip()!r}, which is not an executor. {fix}")
            self.names += [name for name in meant if name not in self.names]
            self._spellings |= {str(name): name for name in meant} | ({alias: meant[0]} if alias else {})
            self._by_queue |= len(meant) > 1

    def named(self, given: str) -> ExecutorName | None:
        return self._spellings.get(_last_part(given))

    def of_task(self, executor: str | None, queue: str) -> ExecutorName:
        """Return a task's executor. Only a test meets one that is not configured, and counts it as not given."""
        default = _KUBERNETES if self._by_queue and queue == _QUEUE_FOR_PODS else self.names[0]
        return (self.named(executor) if executor else None) or default


parse_executors = cache(ConfiguredExecutors)


def _last_part(path: str) -> str:
    return path.rpartition(".")[2]


Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]

#: The module that holds an installation's cluster policies.
LOCAL_SETTINGS = "airflow_local_settings"


class Core(Struct, frozen=True):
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
    # macOS system libraries crash in a process that was forked without an exec.
    execute_tasks_new_python_interpreter: bool = sys.platform == "darwin"
    sensitive_var_conn_names: str = ""
    #: `Enabled` lets an Op make the server try a connection.
    test_connection: str = "Disabled"
    fernet_key: str | None = None


class Scheduler(Struct, frozen=True):
    #: None leaves it to each DAG's dialect.
    catchup_by_default: bool | None = None
    create_cron_data_intervals: bool | None = None
    #: A file is loaded again before a run is made from it, if its last load is older than this.
    min_file_process_interval: Annotated[float, Meta(ge=0)] = 30
    dag_dir_list_interval: Seconds = 300
    parsing_processes: Positive = min(os.cpu_count() or 1, 4)
    #: For an asset's `changed()` and `checked()` together, and for one look of `watched()` or `from_instance()`.
    asset_check_timeout: Seconds = 600
    partition_mapper_max_downstream_keys: Positive = 1000
    #: How long the server that schedules may be silent before another takes over.
    lease_timeout: Annotated[float, Meta(ge=1, le=600)] = 5
    #: How long a worker may be silent before its tasks are given to another. It stops them itself 10 s sooner.
    launch_lease_timeout: Annotated[float, Meta(ge=20, le=86_400)] = 90


class Database(Struct, frozen=True):
    sql_alchemy_conn: str | None = None


class Celery(Struct, frozen=True):
    broker_url: str | None = None
    worker_concurrency: Positive = 16
    #: Use TLS even if the URL's scheme does not ask for it.
    ssl_active: bool = False
    #: Paths of PEM files: a private CA's certificate, and the client's certificate and key.
    ssl_cacert: str | None = None
    ssl_cert: str | None = None
    ssl_key: str | None = None


class KubernetesExecutor(Struct, frozen=True):
    namespace: str = "default"
    pod_template_file: str | None = None
    worker_container_repository: str | None = None
    worker_container_tag: str | None = None
    #: None means yes, unless a kubeconfig or a context is named.
    in_cluster: bool | None = None
    config_file: str | None = None
    cluster_context: str | None = None
    delete_worker_pods: bool = True
    #: This is about a pod that failed, and not about one that reported its task's failure.
    delete_worker_pods_on_failure: bool = False
    worker_pods_pending_timeout: Seconds = 600


class Operators(Struct, frozen=True):
    default_owner: str = "airflow"
    default_queue: str = "default"
    default_deferrable: bool = False


class Sensors(Struct, frozen=True):
    default_timeout: Seconds = 7 * 24 * 3600


class StateStore(Struct, frozen=True):
    #: 0 is for ever.
    default_retention_days: Annotated[int, Meta(ge=0, le=1_000_000)] = 30
    clear_on_success: bool = False


class Storage(Struct, frozen=True):
    #: Each is a folder or an fsspec URL.
    xcom_path: str | None = None
    scratch_path: str | None = None
    timeout: Seconds = 300
    #: With less on a disk that the server writes to, no task starts.
    min_free_mib: Count = 256


class Email(Struct, frozen=True):
    default_email_on_failure: bool = True
    default_email_on_retry: bool = True


class Logging(Struct, frozen=True):
    #: A folder or an fsspec URL.
    base_log_folder: str | None = None
    remote_logging: bool = False
    remote_base_log_folder: str | None = None
    logging_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"


class Api(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    base_url: str | None = None
    expose_config: bool = False
    maximum_page_limit: Positive = 100
    #: The addresses and networks, with commas between them, whose X-Forwarded-* headers are believed.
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
    #: Seconds for which a login lasts.
    jwt_expiration_time: Annotated[int, Meta(ge=1, le=10**9)] = 24 * 3600


class Settings(Struct, frozen=True):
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
        return _absolute(self.core.dags_folder or self.home / "dags")

    @property
    def plugins_folder(self) -> Path:
        if self.core.plugins_folder:
            return _absolute(self.core.plugins_folder)
        nearby = (self.dags_folder / "plugins", self.dags_folder.parent / "plugins")
        return next(filter(Path.is_dir, nearby), self.home / "plugins")

    @property
    def config_folder(self) -> Path:
        if self.core.config_folder:
            return _absolute(self.core.config_folder)
        nearby = (self.dags_folder / "config", self.dags_folder.parent / "config")
        return next((each for each in nearby if (each / f"{LOCAL_SETTINGS}.py").is_file()), self.home / "config")

    @property
    def executors(self) -> ConfiguredExecutors:
        return parse_executors(self.core.executor)

    @property
    def log_folder(self) -> Path:
        given = _root(self.logging.base_log_folder, "")
        return _absolute(given) if given and "://" not in given else self.home / "logs"

    @property
    def log_folders(self) -> list[Path]:
        """Where this home's log files can be."""
        return list(dict.fromkeys([self.log_folder, self.home / "logs"]))

    @property
    def log_url(self) -> str | None:
        """Where finished logs go."""
        remote = self.logging.remote_logging
        root = _root(self.logging.remote_base_log_folder if remote else self.logging.base_log_folder, "")
        if remote and "://" not in root:
            raise WindwardError("[logging] remote_logging needs a URL in remote_base_log_folder, as in s3://bucket.")
        return root if "://" in root else None

    def stores_logs_in_chunks(self, database_is_shared: bool) -> bool:
        """Otherwise they are files in `log_folder`."""
        return bool(self.log_url) or (database_is_shared and not self.logging.base_log_folder)

    def with_local_storage(self) -> "Settings":
        """For a server that is the only one, even if its database could be shared."""
        return replace(
            self,
            logging=replace(self.logging, base_log_folder=self.logging.base_log_folder or str(self.log_folder)),
            storage=replace(self.storage, xcom_path=self.storage.xcom_path or self.xcom_root),
        )

    @property
    def xcom_root(self) -> str:
        return _root(self.storage.xcom_path, "xcoms")

    @property
    def scratch_root(self) -> str:
        return _root(self.storage.scratch_path, "scratch")

    @property
    def base_url(self) -> str:
        return (self.api.base_url or f"http://{self.api.host}:{self.api.port}").rstrip("/")

    @property
    def zone(self) -> tzinfo:
        from pendulum import tz  # Most commands never need it.

        name = self.core.default_timezone
        try:
            return tz.get_local_timezone() if name == "system" else tz.Timezone(name)
        except ValueError:
            raise WindwardError(f"[core] default_timezone is {name!r}. Use an IANA name, such as Asia/Seoul.") from None

    @property
    def dags_folder_pointer(self) -> Path:
        """Where `standalone FOLDER` leaves its folder for later commands."""
        return self.home / "dags_folder"

    def make_home(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)


def _root(given: str | None, in_the_home: str) -> str:
    """A URL, an absolute path, or one that is relative to the home."""
    if not given:
        return in_the_home
    path = given.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.normpath(os.path.expanduser(path))


def _absolute(path: str | Path) -> Path:
    # Not `resolve()`: a deploy may point a symlink elsewhere, and the path must follow it.
    return Path(os.path.abspath(os.path.expanduser(path)))
