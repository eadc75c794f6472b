"""The small functions and constants of `airflow.utils` and its neighbours that providers' hooks and operators use."""

import ast
import functools
import importlib
import json
import logging
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, ClassVar

from windward.sdk import dates
from windward.sdk.configuration import conf
from windward.sdk.serde import serialize

log = logging.getLogger("airflow.utils")

PY36, PY37, PY38, PY39, PY310, PY311, PY312, PY313 = (sys.version_info >= (3, minor) for minor in range(6, 14))
WEB_COLORS = {"LIGHTBLUE": "#4d9de0", "LIGHTORANGE": "#FF9933"}
#: The size in bytes above which some transfer operators refuse to put a file in an XCom.
MAX_XCOM_SIZE = 49344

LOCAL_EXECUTOR = "LocalExecutor"
CELERY_EXECUTOR = "CeleryExecutor"
KUBERNETES_EXECUTOR = "KubernetesExecutor"

RESOURCE_ASSET = "Assets"
RESOURCE_ASSET_ALIAS = "Asset Aliases"
RESOURCE_BACKFILL = "Backfills"
RESOURCE_DAG_VERSION = "DAG Versions"
RESOURCE_DATASET = "Datasets"
RESOURCE_WEBSITE = "Website"

DEFAULT_FORMAT_PREFIX = "airflow.ctx."
ENV_VAR_FORMAT_PREFIX = "AIRFLOW_CTX_"
_CONTEXT_VARIABLES = (
    *("dag_id", "task_id", "logical_date", "execution_date", "try_number", "dag_run_id", "dag_owner", "dag_email"),
)
#: The two spellings of each variable that `context_to_airflow_vars` gives. Hive and Trino pass them on with a query.
AIRFLOW_VAR_NAME_FORMAT_MAPPING = {
    f"AIRFLOW_CONTEXT_{name.upper()}": {
        "default": DEFAULT_FORMAT_PREFIX + name,
        "env_var_format": ENV_VAR_FORMAT_PREFIX + name.upper(),
    }
    for name in _CONTEXT_VARIABLES
}

_DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2"}


@functools.cache
def getfqdn(name: str = "") -> str:
    """Return the full name of a host, or of this machine."""
    return socket.getfqdn(name)


def get_hostname() -> str:
    """Return this machine's name, from the function in `[core] hostname_callable`."""
    return str((conf.getimport("core", "hostname_callable", None) or getfqdn)())


def uncompress_file(input_file_name: str, file_extension: str, dest_dir: str) -> str:
    """Decompress a file into a new one in `dest_dir`, and return the new file's path."""
    if file_extension.lower() not in _DECOMPRESSORS:
        raise NotImplementedError(f"{input_file_name} is a {file_extension} file. Use .gz or .bz2.")
    decompressor = importlib.import_module(_DECOMPRESSORS[file_extension.lower()])
    with decompressor.open(input_file_name) as source, tempfile.NamedTemporaryFile(dir=dest_dir, delete=False) as copy:
        shutil.copyfileobj(source, copy)
    return copy.name


class WebEncoder(json.JSONEncoder):
    """Writes any value as JSON for people to read, such as an API's response that has dates."""

    def default(self, o: Any) -> Any:
        match o:
            case datetime():
                return (o if o.tzinfo else dates.convert_to_utc(o)).isoformat()
            case date():
                return o.isoformat()
            case Decimal():
                return int(o) if o.is_finite() and int(o.as_tuple().exponent) >= 0 else float(o)
            case bytes():
                return o.decode("latin-1")
        try:
            return serialize(o)
        except TypeError:
            return repr(o)


def execute_in_subprocess(cmd: Sequence[str], cwd: str | None = None, env: Mapping[str, str] | None = None) -> None:
    """Run a command and log its output. Raise CalledProcessError if it fails."""
    execute_in_subprocess_with_kwargs(cmd, cwd=cwd, env=env)


def execute_in_subprocess_with_kwargs(cmd: Sequence[str], **kwargs: Any) -> None:
    """Do as `execute_in_subprocess` does, with any arguments of `Popen`."""
    log.info("Running %s", shlex.join(cmd))
    with subprocess.Popen(cmd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **kwargs) as process:
        for line in process.stdout or ():
            log.info("%s", line.decode(errors="replace").rstrip())
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, cmd)


def remove_task_decorator(python_source: str, task_decorator_name: str) -> str:
    """Return a function's source without the decorators that make it a task."""
    unwanted = {task_decorator_name.removeprefix("@"), "setup", "teardown", "task.run_if", "task.skip_if"}
    lines = python_source.splitlines(keepends=True)
    for decorator in reversed(getattr(ast.parse(python_source).body[0], "decorator_list", [])):
        if ast.unparse(getattr(decorator, "func", decorator)) in unwanted:
            del lines[decorator.lineno - 1 : decorator.end_lineno]
    return "".join(lines)


def remove_escape_codes(text: str) -> str:
    """Return text without a terminal's colour and cursor codes."""
    return re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", text)


class Singleton(type):
    """The metaclass of a class that has only one instance."""

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in cls._instances:
            cls._instances[cls] = super().__call__(*args, **kwargs)
        return cls._instances[cls]
