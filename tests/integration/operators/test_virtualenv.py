import base64
import dataclasses
import functools
import http.server
import importlib
import os
import signal
import subprocess
import sys
import threading
import venv
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import psutil
import pytest
from airflow.providers.standard.utils.python_virtualenv import prepare_virtualenv

from windward import DAG, PythonOperator
from windward.operators.standard import decorators
from windward.operators.virtualenv.operators import ExternalPythonOperator, PythonVirtualenvOperator
from windward.sdk.definitions.decorators import task_decorator_factory
from windward.sdk.exceptions import InvalidArgumentError

DATE = datetime(2024, 3, 1)
WHEEL = "tiny-1.0-py3-none-any.whl"

virtualenv = functools.partial(
    task_decorator_factory, decorated_operator_class=decorators.PythonVirtualenvDecoratedOperator
)
external = functools.partial(
    task_decorator_factory, decorated_operator_class=decorators.ExternalPythonDecoratedOperator
)


@pytest.fixture(autouse=True)
def no_outside_index(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An interpreter with only the standard library."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return str(folder / "bin" / "python")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index") / "tiny"
    folder.mkdir()
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42\nclass Thing: pass\n")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "tiny.py,,\n")
    return folder


@pytest.fixture
def tiny(wheels):
    return {"requirements": ["tiny"], "pip_install_options": ["--no-index", "--find-links", str(wheels)]}


@pytest.fixture
def private_index(wheels):
    """The address of a local index that wants the login me:s3/cret."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3/cret').decode()}":
                return super().do_GET()
            return self.send_error(401)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=wheels.parent)) as it:
        threading.Thread(target=it.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{it.server_port}"
        it.shutdown()


def outcome(function, **options):
    """What the function returned, or else the state of its task."""
    seen = []
    kind = ExternalPythonOperator if "python" in options else PythonVirtualenvOperator
    with DAG("d", schedule=None, params={"n": 3}) as dag:
        kind(
            task_id="a",
            python_callable=function,
            do_xcom_push=False,
            post_execute=lambda _, result: seen.append(result),
            on_failure_callback=lambda _: seen.append("failed"),
            on_skipped_callback=lambda _: seen.append("skipped"),
            **options,
        )
    dag.test(DATE)
    return seen[0]


def answer():
    import tiny

    return tiny.ANSWER


def prefix():
    return sys.prefix


def counting():
    yield 1


@dataclasses.dataclass
class Point:
    x: int


def test_a_decorated_function_takes_and_gives_xcoms(both_dialects, bare):
    seen = []

    @external(
        python=bare,
        multiple_outputs=True,
    )
    def describe(day: Path, *, shout) -> dict:
        text = """one
        two"""
        return {"day": day, "text": text.upper() if shout else text}

    @virtualenv
    def repeat(text):
        return text * 2

    with DAG("d", schedule=None) as dag:
        found = describe("{{ ds }}", shout=True)
        PythonOperator(task_id="b", python_callable=seen.extend, op_args=[[found["text"], repeat(found["day"])]])

    assert dag.test(DATE).state == "success"
    assert seen == ["ONE\n        TWO", "2024-03-012024-03-01"]


def test_the_context_reaches_an_interpreter_that_has_nothing_installed(both_dialects, bare):
    def look(ds, logical_date, params, dag_run, templates_dict, ti=None, **rest):
        return ds, repr(logical_date), params, dag_run.run_type, templates_dict, ti, rest["task"].task_id, set(rest)

    *values, names = outcome(look, python=bare, templates_dict={"day": "{{ ds_nodash }}"})

    moment = "datetime.datetime(2024, 3, 1, 0, 0, tzinfo=datetime.timezone.utc)"
    assert values == ["2024-03-01", moment, {"n": 3}, "manual", {"day": "20240301"}, None, "a"]
    assert {"run_id", "dag", "data_interval_end"} <= names
    assert not {"var", "conn", "macros"} & names


def test_system_site_packages_are_windwards_own(airflow3):
    def look(logical_date, macros):
        from airflow.sdk import Asset

        return logical_date.add(days=1).to_date_string(), macros.ds_add("2024-03-01", -1), Asset("x").uri

    assert outcome(look) == ("2024-03-02", "2024-02-29", "x")


def test_without_system_site_packages_only_the_requirements_are_there(airflow3, tiny):
    def look():
        from importlib.util import find_spec

        return [name for name in ("tiny", "pendulum", "airflow") if find_spec(name)]

    assert outcome(look, system_site_packages=False, **tiny) == ["tiny"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "takes 'macros', which the other interpreter cannot rebuild"), ({"expect_airflow": False}, "Set expect_a")],
)
def test_a_context_value_that_needs_windward_is_named(airflow3, bare, capsys, options, message):
    def look(macros):
        pass

    assert outcome(look, python=bare, **options) == "failed"
    assert message in capsys.readouterr().out


def test_asking_for_the_task_instance_says_what_to_do_instead(airflow3, bare, capsys):
    def look(ti):
        pass

    assert outcome(look, python=bare) == "failed"
    assert "look() takes 'ti', which cannot go to another interpreter" in capsys.readouterr().out


def test_a_missing_pendulum_is_reported_when_expected(airflow3, bare, capsys):
    assert outcome(prefix, python=bare, expect_pendulum=True) == str(Path(bare).parents[1])
    assert "has no pendulum" in capsys.readouterr().out


def test_string_args_are_a_global_and_a_coroutine_is_awaited(airflow3, bare):
    async def look():
        return virtualenv_string_args  # noqa: F821

    assert outcome(look, python=bare, string_args=["안녕", 1, "a\nb"]) == ["안녕", "1", "a", "b"]


@pytest.mark.parametrize(("inherit", "outer"), [(True, "1"), (False, None)])
def test_env_vars_add_to_the_environment_or_replace_it(airflow3, bare, monkeypatch, inherit, outer):
    monkeypatch.setenv("OUTER", "1")

    def look():
        import os

        return os.environ.get("OUTER"), os.environ["INNER"]

    assert outcome(look, python=bare, env_vars={"INNER": "2"}, inherit_env=inherit) == (outer, "2")


def test_the_dags_folder_can_be_imported_from(airflow3, bare, empty_home):
    (empty_home / "dags").mkdir(parents=True)
    (empty_home / "dags" / "source.py").write_text("NAME = 'mine'")

    def look():
        import source

        return source.NAME

    assert outcome(look, python=bare) == "mine"


@pytest.mark.parametrize(("status", "expected"), [(0, None), (7, "skipped"), (8, "failed")])
def test_the_exit_status_decides_the_state(airflow3, bare, status, expected):
    def leave(status):
        sys.exit(status)

    assert outcome(leave, python=bare, op_args=[status], skip_on_exit_code=7) == expected


def test_a_failure_shows_the_real_file_line_and_message(airflow3, bare, capsys):
    def broken():
        print("so far so good")
        raise ValueError("no such order")

    assert outcome(broken, python=bare) == "failed"
    before, _, after = capsys.readouterr().out.partition("Failed: AirflowException: ValueError: no such order\n")
    assert "so far so good\n" in before
    assert [line.strip() for line in after.splitlines()[:2]] == [
        f'File "{__file__}", line {broken.__code__.co_firstlineno + 2}, in broken',
        'raise ValueError("no such order")',
    ]


def test_a_name_from_outside_the_function_is_explained(airflow3, bare, capsys):
    def look():
        return DATE

    assert outcome(look, python=bare) == "failed"
    assert "Import or define DATE inside it" in capsys.readouterr().out


def test_dropping_a_wrapping_decorator_is_reported(airflow3, bare, capsys):
    @functools.cache
    def look():
        return 1

    assert outcome(look, python=bare) == 1
    assert "look() runs without its decorators" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argument", "message"),
    [(threading.Lock(), "Argument 'it' of use() is a lock"), (Point(1), "cannot rebuild the arguments of use()")],
)
def test_an_argument_that_cannot_be_serialized_is_named(airflow3, bare, capsys, argument, message):
    def use(it):
        pass

    assert outcome(use, python=bare, op_kwargs={"it": argument}) == "failed"
    assert message in capsys.readouterr().out


def test_a_result_that_cannot_be_serialized_is_reported(airflow3, tiny, capsys):
    def unpicklable():
        return lambda: 1

    def foreign():
        import tiny

        return tiny.Thing()

    assert [outcome(unpicklable), outcome(foreign, **tiny)] == ["failed", "failed"]
    log = capsys.readouterr().out
    assert "What unpicklable() returned cannot be sent back" in log
    assert "cannot be rebuilt outside its interpreter: ModuleNotFoundError: No module named 'tiny'" in log


@pytest.mark.filterwarnings("ignore:Cannot (locate|pickle)")
@pytest.mark.parametrize("serializer", ["cloudpickle", "dill"])
def test_other_serializers_carry_what_the_dag_file_defines(airflow3, bare, tmp_path, monkeypatch, serializer):
    (tmp_path / f"{serializer}_dag.py").write_text(
        "import threading\nLOCK, TWO = threading.Lock(), 2\n"
        "class Point:\n    x = 4\n"
        "def double(x):\n    return x * TWO\n"
        "def use(point, double):\n    return double(point.x)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    file = importlib.import_module(f"{serializer}_dag")

    assert outcome(file.use, python=bare, op_args=[file.Point(), file.double], serializer=serializer) == 8


def test_use_dill_belongs_to_airflow_2(airflow2):
    task = PythonVirtualenvOperator(task_id="a", python_callable=answer, use_dill=True)

    assert (task.serializer, airflow2.dialect_sign.what) == ("dill", "use_dill=")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"python_callable": lambda: 1}, "cannot run a lambda"),
        ({"python_callable": functools.partial(answer)}, "cannot run a partial"),
        ({"python_callable": counting}, "cannot run a generator"),
        ({"serializer": "cloudpikle"}, "Did you mean 'cloudpickle'"),
        ({"serializer": "pickle", "use_dill": True}, "Remove use_dill"),
        ({"python_version": 3.10}, "in quotes"),
        ({"python_version": "2.7"}, "3.7 or later"),
        ({"requirments": []}, "Did you mean 'requirements'"),
    ],
)
def test_a_bad_argument_is_rejected_when_the_file_is_parsed(airflow2, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        PythonVirtualenvOperator(task_id="a", **{"python_callable": answer, **options})


@pytest.mark.parametrize(
    ("python", "message"), [("python3", "not a full path"), ("/no/python", "does not exist"), ("/", "is a folder")]
)
def test_a_bad_interpreter_is_named(airflow3, capsys, python, message):
    assert outcome(prefix, python=python) == "failed"
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    "kind", [decorators.BranchExternalPythonDecoratedOperator, decorators.BranchPythonVirtualenvDecoratedOperator]
)
def test_a_branch_follows_what_the_function_returns(airflow3, bare, kind):
    ran = []

    def choose():
        return "left"

    with DAG("d", schedule=None, default_args={"python": bare}) as dag:
        sides = [PythonOperator(task_id=x, python_callable=ran.append, op_args=[x]) for x in ("left", "right")]
        task_decorator_factory(choose, decorated_operator_class=kind)() >> sides

    assert (dag.test(DATE).state, ran) == ("success", ["left"])


def test_a_timeout_ends_an_interpreter_that_ignores_sigterm(airflow3, bare, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("windward.operators.virtualenv.environments.GRACE_SECONDS", 0.1)

    def stubborn(file):
        import os
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open(file, "w") as out:
            out.write(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGALRM)  # The timeout, now.
        signal.pause()

    options = {"op_args": [str(tmp_path / "pid")], "execution_timeout": timedelta(minutes=1)}

    assert outcome(stubborn, python=bare, **options) == "failed"
    assert "AirflowTaskTimeout" in capsys.readouterr().out
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_requirements_can_be_a_templated_file(airflow3, tiny, tmp_path):
    (tmp_path / "needs.txt").write_text("# ours\ntiny<{{ params.n }}\n")

    assert outcome(answer, **tiny | {"requirements": "needs.txt"}) == 42


def test_pip_installs_when_there_is_no_uv(airflow3, tiny, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW__STANDARD__VENV_INSTALL_METHOD", "pip")

    assert outcome(answer, python_version="{}.{}".format(*sys.version_info), **tiny) == 42
    assert "Successfully installed tiny-1.0" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["uv", "pip"])
def test_prepare_virtualenv_updates_a_folder_that_is_in_use(airflow3, tiny, tmp_path, monkeypatch, method):
    monkeypatch.setenv("AIRFLOW__STANDARD__VENV_INSTALL_METHOD", method)
    folder = tmp_path / "kept"
    folder.mkdir()
    (folder / "owner.lock").write_text("1234")

    prepare_virtualenv(str(folder), "python3", False, **tiny)
    python = prepare_virtualenv(str(folder), "python3", False)

    assert subprocess.check_output([python, "-c", "import tiny; print(tiny.ANSWER)"], text=True) == "42\n"
    assert (folder / "owner.lock").read_text() == "1234"


def test_a_missing_python_version_is_named(airflow3, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW__STANDARD__VENV_INSTALL_METHOD", "pip")

    assert outcome(answer, python_version="3.99") == "failed"
    assert "python3.99 is not on PATH" in capsys.readouterr().out


def test_a_failed_install_is_no_skip_and_is_not_cached(airflow3, tmp_path, capsys):
    options = {"index_urls": [], "venv_cache_path": tmp_path / "cache", "skip_on_exit_code": [1, 2]}

    assert outcome(answer, requirements="tiny", **options) == "failed"
    assert "Installing the requirements failed" in capsys.readouterr().out
    assert [each.suffix for each in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_password_in_an_index_url_is_used_and_masked(airflow3, private_index, capsys):
    def leak():
        import tiny

        print("it is s3/cret, or s3%2Fcret")
        return tiny.ANSWER

    assert outcome(leak, requirements="tiny", index_urls=f"http://me:s3%2Fcret@{private_index}") == 42
    assert "it is ***, or ***" in capsys.readouterr().out


def test_an_index_can_come_from_a_connection(airflow3, private_index, monkeypatch):
    connection = f'{{"host": "http://{private_index}", "login": "me", "password": "s3/cret"}}'
    monkeypatch.setenv("AIRFLOW_CONN_OURS", connection)

    assert outcome(answer, requirements="tiny", index_urls_from_connection_ids="ours") == 42


def test_a_cached_environment_is_shared_by_equal_requirements_only(airflow3, tiny, tmp_path):
    cache = {"venv_cache_path": str(tmp_path / "{{ ds }}")}

    first, again, other = outcome(prefix, **tiny, **cache), outcome(prefix, **tiny, **cache), outcome(prefix, **cache)

    assert first == again != other
    assert Path(first).parent == tmp_path / "2024-03-01"


BUILDER = """
import logging, pathlib, sys
from windward.operators.virtualenv import environments

build_venv = environments.build_venv

def build(*args):
    build_venv(*args)
    print("building", flush=True)
    input()

logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
environments.build_venv = build
print(environments.cached_venv(environments.VenvSpec([], None, False, [], None), pathlib.Path(sys.argv[1]), None))
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_task_waits_for_another_builder_and_takes_over_if_that_dies(empty_home, tmp_path, killed):
    def builder():
        command = [sys.executable, "-u", "-c", BUILDER, tmp_path / "cache"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with builder() as first:
        assert first.stdout.readline() == "building\n"
        with builder() as second:
            waiting = second.stdout.readline()
            if killed:
                first.send_signal(signal.SIGKILL)
            first.communicate("\n")
            lines = second.communicate("\n")[0].splitlines()

    assert waiting.startswith("Waiting for another task")
    assert ("building" in lines) == killed
    assert [str(each) for each in (tmp_path / "cache").glob("venv-*-*")] == [lines[-1]]
