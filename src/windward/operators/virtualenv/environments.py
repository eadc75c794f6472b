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
from windward.sdk.configuration import conf
from windward.sdk.exceptions import AirflowConfigException, AirflowException
from windward.sdk.execution.variables_and_connections import BaseHook, Connection

#: Between SIGTERM and SIGKILL. The supervisor gives the task itself 5 s.
GRACE_SECONDS = 2.0


def run_command(command: Sequence[str], env: Mapping[str, str]) -> SubprocessResult:
    """If interrupted, end it before going on. `on_kill` would come after its folder is deleted and its lock freed."""
    hook = SubprocessHook()
    try:
        return hook.run_command(command, env, cwd=os.getcwd())
    except BaseException:
        if process := hook.sub_process:
            hook.send_sigterm()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        raise


_LOGIN = r"(?<=://)([^/\s]+)@"


class PackageIndexHook(BaseHook):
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
    """The connection's host is the index's URL. A bare host is completed from the other fields."""
    connection = Connection.get(conn_id)
    if not (url := connection.host):
        raise AirflowException(f"Connection {conn_id!r} has no host. Set that to the URL of the package index.")
    parts = urlsplit(url if "://" in url else f"{'http' if connection.conn_type == 'http' else 'https'}://{url}")
    address = parts.netloc + (f":{connection.port}" if connection.port and not parts.port else "")
    if connection.login or connection.password:
        login = [connection.login or "", *filter(None, [connection.password])]
        address = f"{':'.join(quote(each, safe='') for each in login)}@{address.rpartition('@')[2]}"
    return parts._replace(netloc=address, path=parts.path or connection.schema or "").geturl()


def passwords_in(texts: Iterable[str]) -> Iterator[str]:
    """A login with no password is a token."""
    for login in re.findall(_LOGIN, "\n".join(texts)):
        user, _, password = login.partition(":")
        yield from (password or user, unquote(password or user))


def without_logins(text: str) -> str:
    return re.sub(_LOGIN, "", text)


_UV_INDEXES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


class VenvSpec(NamedTuple):
    requirements: list[str]
    python_version: str | None
    system_site_packages: bool
    options: list[str]
    #: None leaves the choice to the installer's own settings, and an empty list means no index.
    index_urls: list[str] | None


def is_venv_installed() -> bool:
    """Whether this machine can build a virtual environment."""
    return bool(find_uv()) or any(map(importlib.util.find_spec, ("pip", "ensurepip")))


def python_in(folder: Path) -> Path:
    return folder / "bin" / "python"


def build_venv(recipe: VenvSpec, folder: Path, scratch: Path) -> None:
    uv, python = _chosen_uv(), str(python_in(folder))
    base = _base_python(recipe.python_version, can_search=bool(uv))
    if uv:
        create = [uv, "venv", "--quiet", "--no-project", "--python", base]
        install = [uv, "pip", "install", "--python", python]
    else:
        # Giving the environment a pip of its own takes seconds, so ours is used if it suits.
        ours = base == sys.executable and importlib.util.find_spec("pip")
        create = [base, "-m", "venv", *(["--without-pip"] if ours or not recipe.requirements else [])]
        pip = [base, "-m", "pip", "--python", python] if ours else [python, "-m", "pip"]
        install = [*pip, "install", "--disable-pip-version-check", "--no-input"]
    create += ["--system-site-packages"] if recipe.system_site_packages else []
    fix = "Check python_version." if uv else "Check python_version, or run `pip install uv`, which needs no ensurepip."
    _step("Creating the virtual environment", [*create, str(folder)], os.environ, fix)
    if recipe.system_site_packages:
        _share_our_packages(folder)
    if recipe.requirements:
        # Not in `folder`, which may be kept, since a requirement can hold a password.
        (listing := scratch / "requirements.txt").write_text("\n".join(recipe.requirements), "utf-8")
        install += [*recipe.options, *(["--no-index"] if recipe.index_urls == [] else []), "-r", str(listing)]
        environment = index_environment(recipe.index_urls, for_uv=bool(uv))
        _step("Installing the requirements", install, environment, f"{'uv' if uv else 'pip'} says why in the log.")


def find_uv() -> str | None:
    return shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))


def _chosen_uv() -> str | None:
    method = conf.get("standard", "venv_install_method", fallback="auto")
    if method not in ("auto", "pip", "uv"):
        raise AirflowConfigException(f"[standard] venv_install_method is {method!r}. Use auto, pip or uv.")
    uv = None if method == "pip" else find_uv()
    if method == "uv" and not uv:
        raise AirflowConfigException("[standard] venv_install_method is uv, which is missing. Run `pip install uv`.")
    return uv


def _base_python(version: str | None, *, can_search: bool) -> str:
    if not version or "{}.{}.{}.".format(*sys.version_info).startswith(f"{version}."):
        return sys.executable
    if found := version if can_search else shutil.which(f"python{version}") or shutil.which(version):
        return found
    raise AirflowException(
        f"python_version is {version!r}, but python{version} is not on PATH. Install it, or run `pip install uv`, "
        "which can fetch it."
    )


def _share_our_packages(folder: Path) -> None:
    """Windward is usually in a virtual environment itself, whose packages --system-site-packages would miss."""
    # A folder of this name exists only if the version is ours, and only then would our packages load.
    theirs = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if theirs.is_dir() and sys.prefix != sys.base_prefix:
        lines = (f"import site; site.addsitedir({each!a})\n" for each in site.getsitepackages([sys.prefix]))
        # Such files are read in order of name, and what the requirements add must come first.
        (theirs / "zz_windward.pth").write_text("".join(lines))


def index_environment(urls: list[str] | None, *, for_uv: bool) -> dict[str, str]:
    """Not options, since anyone on the machine can read a command line."""
    environment = dict(os.environ)
    if urls:
        names = ("UV_DEFAULT_INDEX", "UV_INDEX") if for_uv else ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
        environment = {name: value for name, value in environment.items() if name not in (*_UV_INDEXES, *names)}
        environment |= {name: url for name, url in zip(names, (urls[0], " ".join(urls[1:])), strict=True) if url}
    elif for_uv and environment.keys().isdisjoint(_UV_INDEXES):
        # Otherwise a private package's name would be looked up on the public index.
        for name in ("INDEX_URL", "EXTRA_INDEX_URL"):
            if url := environment.get(f"PIP_{name}"):
                environment[f"UV_{name}"] = url
    return environment


def _step(what: str, command: Sequence[str], environment: Mapping[str, str], fix: str) -> None:
    if status := run_command(command, environment).exit_code:
        raise AirflowException(f"{what} failed: {Path(command[0]).name} {describe_exit(status)}. {fix}")


# Keeps virtual environments for later tasks.
#
# An environment cannot be moved, so each attempt builds in a folder of its own, and a link to it marks it as finished.


log = logging.getLogger("airflow.task")


def cached_venv(recipe: VenvSpec, cache: Path, scratch: Path) -> Path:
    """The environment for `recipe`. Of the tasks that want it at once, one builds it and the others wait."""
    link = cache / f"venv-{_key(recipe)}"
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
                _build_behind(link, recipe, scratch)
    log.info("Using the cached environment %s", link)
    return link.resolve()


def _key(recipe: VenvSpec) -> str:
    """A new password for an index changes nothing that is installed."""
    return digest(without_logins(" ".join(map(repr, (*recipe, sys.prefix, sys.version)))))[:16]


def _build_behind(link: Path, recipe: VenvSpec, scratch: Path) -> None:
    link.unlink(missing_ok=True)
    for abandoned in link.parent.glob(f"{link.name}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = link.with_name(f"{link.name}-{uuid.uuid4().hex[:8]}")
    try:
        build_venv(recipe, folder, scratch)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    os.symlink(folder.name, link)
