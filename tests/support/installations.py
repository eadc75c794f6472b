"""Scratch environments in which pip installs this source tree, or a changed copy of it that plays the next release."""

import atexit
import functools
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from windward.store.db import schema

from support.instance import ROOT, clean_environment

NEXT_VERSION = "99.0.0"
NEXT_REVISION = f"{int(schema.REVISION) + 1:04}"
#: The next release has this in the title of every page.
NEXT_TITLE = "Next release"

#: Ends each module of the next release, so that no process can mix the two.
_GUARD = f"""
__import__("sys").modules["windward.model.version"].VERSION == "{NEXT_VERSION}" or exit(f"{{__name__}} is too new")
"""
#: It locks the table of leases on PostgreSQL, and then waits for as long as $SIGNALS has the file `migration.closed`.
_MIGRATION = f"""
import os, time
from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision, down_revision = "{NEXT_REVISION}", "{schema.REVISION}"

def upgrade():
    if "colour" not in [column["name"] for column in sa.inspect(op.get_bind()).get_columns("lease")]:
        op.add_column("lease", sa.Column("colour", sa.String(9)))
    with open(Path(os.environ["SIGNALS"], "migration.notes"), "a") as notes:
        notes.write("began\\n")
    while Path(os.environ["SIGNALS"], "migration.closed").exists():
        time.sleep(0.05)
"""


class Installation:
    """A virtual environment that has a Windward of its own, and this environment's libraries."""

    def __init__(self, folder, wheel):
        venv.create(folder, symlinks=True)
        self.python, self.command = folder / "bin/python", [folder / "bin/windward"]
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (self.packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
        self._pip_install("--ignore-installed", wheel)

    def upgrade(self, wheel):
        self._pip_install("--upgrade", wheel)

    def _pip_install(self, *words):
        _call(self.python, "-m", "pip", "install", "--no-deps", "--no-index", "--disable-pip-version-check", *words)


@functools.cache
def this_wheel():
    """Return a wheel of this source tree."""
    return _build(ROOT)


@functools.cache
def next_wheel(*, has_migration=True):
    """Return a wheel with a higher version and protocol, changed modules and templates, and one more migration."""
    project = _scratch_folder()
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(ROOT / name, project)
    package = project / "src/windward"
    for module in package.rglob("*.py"):
        if "virtualenv" not in module.parts and module != package / "model/__init__.py":
            module.write_text(module.read_text("utf-8") + _GUARD, "utf-8")
    _replace(package / "model/version.py", r'^VERSION = ".*"', f'VERSION = "{NEXT_VERSION}"')
    _replace(package / "protocol/worker_api.py", r"^PROTOCOL = \d+", r"\g<0> + 1")
    _replace(package / "protocol/wire.py", r"^PROTOCOL_VERSION = \d+", r"\g<0> + 1")
    _replace(package / "web/templates/base.html", "<title>", f"<title>{NEXT_TITLE}")
    if has_migration:
        _replace(package / "store/db/schema.py", r'^REVISION = ".*"', f'REVISION = "{NEXT_REVISION}"')
        (package / f"store/migrations/versions/{NEXT_REVISION}_colour.py").write_text(_MIGRATION)
    return _build(project)


@functools.cache
def next_release(*, has_migration=True):
    """Return the command of an installed `next_wheel`, which tests share."""
    return Installation(_scratch_folder(), next_wheel(has_migration=has_migration)).command


def _build(project):
    folder = _scratch_folder()
    _call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=project)
    return next(folder.glob("*.whl"))


def _replace(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text("utf-8"), flags=re.MULTILINE)
    assert count == 1, f"{path} has {pattern!r} {count} times"
    path.write_text(text, "utf-8")


def _scratch_folder():
    folder = tempfile.mkdtemp(prefix="windward-release-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _call(*words, cwd=None):
    done = subprocess.run(words, cwd=cwd, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
