"""uv and pip install made-up wheels, without an index, into an environment with a made-up Windward."""

import hashlib
import os
import re
import signal
import subprocess
import sys
import venv
import zipfile

import pytest

from windward.model.errors import WindwardError
from windward.model.version import AIRFLOW_VERSION
from windward.packages import airflow_extras, backup, distributions
from windward.packages.installation import install
from windward.packages.requirements import Requirements
from windward.packages.target import Target
from windward.packages.uv import find_uv

WINDWARD_MODULES = ("cli/commands/server", "runner/main", "web/app", "sdk/storage")
SSH = "apache-airflow-providers-ssh"


def write_wheel(folder, name, version, *requires, files=None):
    stem = f"{re.sub('[-.]', '_', name)}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        **(files or {f"{stem.partition('-')[0]}/__init__.py": f"VERSION = {version!r}"}),
        f"{stem}.dist-info/METADATA": "\n".join([*lines, *(f"Requires-Dist: {needed}" for needed in requires), ""]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in (*files, record))
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    own = distributions.windward_requirements()
    for needed in own:
        write_wheel(folder, needed.name, next(bound.version for bound in needed.specifier if bound.operator == ">="))
    for name in f"{airflow_extras.IMPLIED_LIBRARIES} {airflow_extras.WITH_AIRFLOW_2}".split():
        write_wheel(folder, name, "1")
    imports = {f"windward/{module}.py": "import sqlalchemy" for module in WINDWARD_MODULES}
    write_wheel(folder, "windward", "1", *map(str, own), files=imports)
    write_wheel(folder, "sqlalchemy", "1.4.54")
    write_wheel(folder, "apache-airflow", "2.10.5", "sqlalchemy<2", files={"airflow/__init__.py": ""})
    write_wheel(folder, "apache-airflow", "3.1.0", files={"airflow/__init__.py": ""})
    write_wheel(folder, SSH, "3", "apache-airflow>=2.8", "dialect")
    write_wheel(
        folder, SSH, "7", "apache-airflow>=2.11", "apache-airflow-task-sdk", "apache-airflow-providers-standard"
    )
    write_wheel(folder, "dialect", "1", "sqlalchemy<2")
    write_wheel(folder, "dialect", "2", "sqlalchemy>=2")
    write_wheel(folder, "in-house", "1", "apache-airflow[ssh]==2.10.*")
    write_wheel(folder, "needs-old", "1", "lib<2")
    write_wheel(folder, "needs-new", "1", "lib>=2")
    write_wheel(folder, SSH, "3.1", "paramiko")
    write_wheel(folder, "paramiko", "3")
    write_wheel(folder, "paramiko", "4")
    write_wheel(folder, "tunnel", "1", "paramiko>=4")
    write_wheel(folder, "lib", "1")
    write_wheel(folder, "lib", "2")
    write_wheel(folder, "overwrites", "1", "lib==2", files={"sqlalchemy/__init__.py": "raise ImportError('replaced')"})
    return folder


class Environment:
    def __init__(self, root, wheels, installer):
        venv.create(root / "venv", symlinks=True)
        self.root, self.wheels, self.installer = root, wheels, installer
        self.python = root / "venv/bin/python"
        self.plain_install("windward", "lib==1", installer="uv")
        self.target = Target.of(self.python)

    def plain_install(self, *packages, installer=None):
        uv = [find_uv(), "pip", "install", "--python", self.python]
        pip = [sys.executable, "-m", "pip", "--python", self.python, "install"]
        command = uv if (installer or self.installer) == "uv" else pip
        subprocess.run([*command, "--quiet", "--no-index", "--find-links", self.wheels, *packages], check=True)

    def install(self, text, **options):
        (self.root / "r.txt").write_text(f"{text}\n--no-index\n--find-links {self.wheels}")
        requirements = Requirements()
        requirements.add_file("r.txt")
        return install(requirements, python=self.python, installer=self.installer, **options)

    def error_of(self, text):
        """Return the error of an installation, which must leave every file as it was."""
        before = self.files()
        with pytest.raises(WindwardError, match="Nothing was changed") as error:
            self.install(text)
        assert self.files() == before
        return str(error.value)

    def files(self):
        paths = [path for path in (self.root / "venv").rglob("*") if "__pycache__" not in path.parts]
        return {path: path.is_file() and not path.is_symlink() and path.read_bytes() for path in paths}

    def version(self, name):
        return self.target.installed()[name].version

    @property
    def has_airflow(self):
        return (self.target.site_packages / "airflow/__init__.py").exists()


@pytest.fixture(params=["uv", pytest.param("pip", marks=pytest.mark.drill)])
def environment(request, tmp_path, wheels, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return Environment(tmp_path, wheels, request.param)


def test_airflows_extras_are_installed_without_airflow_and_a_plain_install_then_leaves_it_out(environment):
    outcome = environment.install("apache-airflow[ssh]==2.10.5")

    assert (outcome.installed[SSH], outcome.installed["tabulate"], outcome.removed) == ("7", "1", {})
    assert environment.version("apache-airflow") == AIRFLOW_VERSION
    environment.plain_install(f"{SSH}==3")
    assert not environment.has_airflow
    subprocess.run([find_uv(), "pip", "check", "--python", environment.python], check=True)


def test_a_packages_own_requirement_on_airflow_gives_its_extras_whatever_its_bounds(environment):
    assert environment.install("in-house").installed.keys() >= {"in-house", SSH}
    assert (environment.version("apache-airflow"), environment.has_airflow) == (AIRFLOW_VERSION, False)


def test_airflows_constraints_apply_except_where_windward_needs_otherwise(environment):
    pins = f"apache-airflow==2.10.5\nSQLAlchemy==1.4.54\n{SSH}==3\ndialect==1"
    (environment.root / "c.txt").write_text(pins)

    outcome = environment.install("apache-airflow[ssh]==2.10.5\n-c c.txt")

    assert [environment.version(name) for name in (SSH, "dialect", "sqlalchemy")] == ["3", "2", "2.0.30"]
    assert outcome.notes[-2:] == [
        "Ignored the versions in c.txt of Windward's own libraries (1).",
        "To suit Windward, these differ from the versions in c.txt: dialect 2.",
    ]


def test_an_old_provider_gets_a_library_that_it_works_with_unless_another_is_asked_for(environment):
    assert environment.install(f"{SSH}==3.1").installed["paramiko"] == "3"
    assert environment.install(f"{SSH}==3.1\nparamiko==4").installed == {"paramiko": "4"}
    assert environment.install(f"{SSH}==3.1\ntunnel").notes == [
        f"{SSH} 3.1 needs paramiko<4, which another package rules out."
    ]


def test_a_conflict_names_both_sides_and_changes_nothing(environment):
    message = environment.error_of(f"{SSH}\nneeds-old\nneeds-new")
    assert "\n  needs-old (r.txt, line 2)\n  needs-new (r.txt, line 3)\n" in message

    message = environment.error_of("dialect==1")
    assert "\n  dialect==1 (r.txt, line 1)\n  sqlalchemy>=2.0.30 (Windward)\n" in message


def test_packages_with_which_windward_does_not_start_are_undone(environment):
    assert "ImportError: replaced" in environment.error_of("overwrites")


def test_hashes_are_verified(environment):
    digest = hashlib.sha256((environment.wheels / "needs_old-1-py3-none-any.whl").read_bytes()).hexdigest()

    environment.error_of(f"needs-old==1 --hash=sha256:{'0' * 64}")
    outcome = environment.install(f"--require-hashes\napache-airflow==3.1.0\nneeds-old==1 --hash=sha256:{digest}")

    assert outcome.installed["needs-old"] == "1"


def test_an_environment_that_airflow_2_has_broken_is_repaired(environment):
    environment.plain_install("apache-airflow==2.10.5")

    outcome = environment.install("")

    assert (outcome.removed, outcome.installed["sqlalchemy"]) == ({"apache-airflow": "2.10.5"}, "2.0.30")
    assert (environment.version("apache-airflow"), environment.has_airflow) == (AIRFLOW_VERSION, False)


def test_airflow_3_can_be_kept(environment):
    environment.plain_install("apache-airflow==3.1.0")

    environment.install(f"{SSH}==3", keep_airflow=True)

    assert (environment.version("apache-airflow"), environment.has_airflow) == ("3.1.0", True)


def test_an_interrupt_undoes_what_was_installed(environment):
    def interrupt_at_the_end(line):
        if re.match(r" \+ |Successfully installed", line):
            signal.raise_signal(signal.SIGINT)

    before = environment.files()
    with pytest.raises(KeyboardInterrupt):
        environment.install("needs-new", show=interrupt_at_the_end)
    assert environment.files() == before


def test_what_a_killed_installation_left_incomplete_is_installed_again(environment):
    site_packages = environment.target.site_packages
    (site_packages / backup.FOLDER).mkdir()
    (site_packages / "sqlalchemy/__init__.py").unlink()

    assert "sqlalchemy" in environment.install("").installed
    assert (site_packages / "sqlalchemy/__init__.py").exists()
    assert not (site_packages / backup.FOLDER).exists()
