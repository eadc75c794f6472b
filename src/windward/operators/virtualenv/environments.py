"""Build virtual environments with uv or pip, and cache them."""

import contextlib
import fcntl
import importlib.util
import logging
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from windward.model.ids import digest
from windward.operators.standard.bash import SubprocessHook, SubprocessResult, describe_exit
from windward.packages.uv import find_uv, index_environment
from windward.sdk.configuration import conf
from windward.sdk.exceptions import AirflowConfigException, AirflowException
from windward.sdk.execution.variables_and_connections import BaseHook, Connection

#: The time between SIGTERM and SIGKILL for a command. The supervisor gives the task itself 5 s.
GRACE_SECONDS = 2.0
_LOGIN = r"(?<=://)([^/\s]+)@"
log = logging.getLogger("airflow.task")


def run_command(command: Sequence[str], env: Mapping[str, str]) -> SubprocessResult:
    """Run a command, and kill it if the task is interrupted."""
    hook = SubprocessHook()
    try:
        return hook.run_command(command, env, cwd=os.getcwd())
    except BaseException:
        # `on_kill` would be too late: by then the command's folder is deleted and its lock released.
        if process := hook.sub_process:
            hook.send_sigterm()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        raise


class PackageIndexHook(BaseHook):
    """Provides the URL of the package index that a connection describes."""

    conn_name_attr = "pi_conn_id"
    default_conn_name = "package_index_default"
    conn_type = "package_index"

    def __init__(self, pi_conn_id: str = default_conn_name, logger_name: str | None = None) -> None:
        super().__init__(logger_name)
        self.pi_conn_id = pi_conn_id

    def get_connection_url(self) -> str:
        return index_url(self.pi_conn_id)

    get_conn = get_connection_url


def index_url(conn_id: str) -> str:
    """Return a package index's URL, with its login, from a connection whose host is a URL or a bare host name."""
    connection = Connection.get(conn_id)
    url = connection.host
    if not url:
        raise AirflowException(f"Connection {conn_id!r} has no host. Set that to the URL of the package index.")
    scheme = "http" if connection.conn_type == "http" else "https"
    parts = urlsplit(url if "://" in url else f"{scheme}://{url}")
    address = parts.netloc + (f":{connection.port}" if connection.port and not parts.port else "")
    if connection.login or connection.password:
        login = [connection.login or "", *filter(None, [connection.password])]
        address = f"{':'.join(quote(part, safe='') for part in login)}@{address.rpartition('@')[2]}"
    return parts._replace(netloc=address, path=parts.path or connection.schema or "").geturl()


def passwords_in(texts: Iterable[str]) -> Iterator[str]:
    """Yield the passwords of the URLs in some strings. A login without a password counts, as it is a token."""
    for login in re.findall(_LOGIN, "\n".join(texts)):
        user, _, password = login.partition(":")
        yield from (password or user, unquote(password or user))


class VenvSpec(NamedTuple):
    """Everything that determines the content of a virtual environment."""

    requirements: list[str]
    python_version: str | None
    system_site_packages: bool
    options: list[str]
    #: None leaves the choice to the installer's own settings, and an empty list means no index.
    index_urls: list[str] | None


def is_venv_installed() -> bool:
    """Return whether this machine can build a virtual environment."""
    return bool(find_uv()) or any(map(importlib.util.find_spec, ("pip", "ensurepip")))


def python_in(folder: Path) -> Path:
    """Return the interpreter of the virtual environment in a folder."""
    return folder / "bin" / "python"


def build_venv(spec: VenvSpec, folder: Path, scratch: Path) -> None:
    """Create a virtual environment in `folder` and install its requirements. `scratch` takes temporary files."""
    uv, python = _configured_uv(), str(python_in(folder))
    base = _base_python(spec.python_version, can_search=bool(uv))
    if uv:
        create = [uv, "venv", "--quiet", "--no-project", "--allow-existing", "--python", base]
        install = [uv, "pip", "install", "--python", python]
    else:
        # Installing pip into the environment takes seconds, so use our own pip if the interpreter is ours.
        use_our_pip = base == sys.executable and importlib.util.find_spec("pip")
        create = [base, "-m", "venv", *(["--without-pip"] if use_our_pip or not spec.requirements else [])]
        pip = [base, "-m", "pip", "--python", python] if use_our_pip else [python, "-m", "pip"]
        install = [*pip, "install", "--disable-pip-version-check", "--no-input"]
    if spec.system_site_packages:
        create.append("--system-site-packages")
    fix = "Check python_version." if uv else "Check python_version, or run `pip install uv`, which needs no ensurepip."
    _run_step("Creating the virtual environment", [*create, str(folder)], os.environ, fix)
    if spec.system_site_packages:
        _share_our_packages(folder)
    if spec.requirements:
        # Not in `folder`, which may be kept, since a requirement can hold a password.
        requirements_file = scratch / "requirements.txt"
        requirements_file.write_text("\n".join(spec.requirements), "utf-8")
        install += [*spec.options, *(["--no-index"] if spec.index_urls == [] else []), "-r", str(requirements_file)]
        environment = index_environment(spec.index_urls, for_uv=bool(uv))
        _run_step("Installing the requirements", install, environment, f"{'uv' if uv else 'pip'} says why in the log.")


def cached_venv(spec: VenvSpec, cache: Path, scratch: Path) -> Path:
    """Return the cached environment for a spec. If several tasks need it at once, one builds it and the others wait."""
    link = cache / f"venv-{_cache_key(spec)}"
    if not python_in(link).exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            lock = link.with_suffix(".lock").open("a")
        except OSError as error:
            raise AirflowException(
                f"venv_cache_path {str(cache)!r} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another task, which is building %s", link)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not python_in(link).exists():
                _build_and_link(link, spec, scratch)
    log.info("Using the cached environment %s", link)
    return link.resolve()


def _configured_uv() -> str | None:
    method = conf.get("standard", "venv_install_method", fallback="auto")
    if method not in ("auto", "pip", "uv"):
        raise AirflowConfigException(f"[standard] venv_install_method is {method!r}. Use auto, pip or uv.")
    uv = None if method == "pip" else find_uv()
    if method == "uv" and not uv:
        raise AirflowConfigException("[standard] venv_install_method is uv, which is missing. Run `pip install uv`.")
    return uv


def _base_python(version: str | None, *, can_search: bool) -> str:
    """Return the interpreter to base an environment on. With `can_search`, uv finds it from the version alone."""
    if not version or "{}.{}.{}.".format(*sys.version_info).startswith(f"{version}."):
        return sys.executable
    if can_search:
        return version
    if found := shutil.which(f"python{version}") or shutil.which(version):
        return found
    raise AirflowException(
        f"python_version is {version!r}, but python{version} is not on PATH. Install it, or run `pip install uv`, "
        "which can fetch it."
    )


def _share_our_packages(folder: Path) -> None:
    """Expose the packages of Windward's own virtual environment, which --system-site-packages would miss."""
    # This folder exists only if the Python version is the same as ours, which our packages need.
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if site_packages.is_dir() and sys.prefix != sys.base_prefix:
        lines = (f"import site; site.addsitedir({path!a})\n" for path in site.getsitepackages([sys.prefix]))
        # .pth files are read in name order, and those of the requirements must come first.
        (site_packages / "zz_windward.pth").write_text("".join(lines))


def _run_step(what: str, command: Sequence[str], environment: Mapping[str, str], fix: str) -> None:
    if status := run_command(command, environment).exit_code:
        raise AirflowException(f"{what} failed: {Path(command[0]).name} {describe_exit(status)}. {fix}")


def _cache_key(spec: VenvSpec) -> str:
    """Return the cache key of a spec. It leaves out index passwords, which do not affect what is installed."""
    text = " ".join(map(repr, (*spec, sys.prefix, sys.version)))
    return digest(re.sub(_LOGIN, "", text))[:16]


def _build_and_link(link: Path, spec: VenvSpec, scratch: Path) -> None:
    """Build an environment in a new folder and then link to it, since an environment cannot be moved."""
    link.unlink(missing_ok=True)
    for abandoned in link.parent.glob(f"{link.name}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = link.with_name(f"{link.name}-{uuid.uuid4().hex[:8]}")
    try:
        build_venv(spec, folder, scratch)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    os.symlink(folder.name, link)
