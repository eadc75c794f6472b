"""Builds a virtual environment, with uv or with venv and pip."""

import importlib.util
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from windward.operators.isolated import commands
from windward.operators.subprocess import ending
from windward.sdk.configuration import conf
from windward.sdk.exceptions import AirflowConfigException, AirflowException

_UV_INDEXES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")


class Recipe(NamedTuple):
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


def build(recipe: Recipe, folder: Path, scratch: Path) -> None:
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
    if status := commands.run(command, environment).exit_code:
        raise AirflowException(f"{what} failed: {Path(command[0]).name} {ending(status)}. {fix}")
