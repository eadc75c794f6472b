"""Large XComs, `Secret` and `scratch`, through a real server."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support import servers
from support.databases import sqlite_only
from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("values")]

LARGE = """
import pandas
BYTES = bytes(range(256)) * 1000

def frame():
    return pandas.DataFrame({"n": range(30_000), "at": pandas.Timestamp("2024-05-06", tz="UTC")})

with DAG("large"):
    @task
    def make(ti):
        ti.xcom_push("bytes", b"to be replaced" * 10_000)
        ti.xcom_push("bytes", BYTES)
        ti.xcom_push("frame", frame())
        ti.xcom_push("held", {"filler": "x" * 70_000, "password": "SWORDFISH-9".lower()})
        ti.xcom_push("small", "y" * 65_000)
        return ["row"] * 20_000

    @task
    def use(rows, ti):
        assert rows == ["row"] * 20_000
        assert ti.xcom_pull("make", key="bytes") == BYTES
        assert ti.xcom_pull("make", key="frame").equals(frame())
        held = ti.xcom_pull("make", key="held")["password"]
        assert held.upper() == "SWORDFISH-9"
        print("got", held)

    use(make())
"""

SCRATCH = """
with DAG("files", on_success_callback=lambda context: note("callback", context["scratch"])):
    @task(retries=1, retry_delay=timedelta())
    def write(scratch, ti):
        if ti.try_number == 1:
            (scratch / "first").write_text("kept")
            raise OSError("try again")
        (scratch / "second").write_text((scratch / "first").read_text())
        return scratch / "second"

    @task
    def read(path, rendered, **context):
        assert path.read_text() == "kept"
        assert sorted(each.name for each in context["scratch"].iterdir()) == ["first", "second"]
        assert rendered == os.fspath(context["scratch"])
        note("scratch", rendered)

    read(write(), "{{ scratch }}")

with DAG("unused"):
    @task
    def ignore(scratch, **context):
        print(scratch is None, context)

    ignore()
"""


class Place:
    """Where an instance keeps files."""

    def __init__(self, windward, bucket):
        self.windward, self.bucket = windward, bucket

    def files(self, kind):
        if self.bucket:
            return set(self.bucket.files.find(f"{self.bucket.url}/{self.windward.root.name}/{kind}"))
        return {str(path) for path in self.windward.home.glob(f"{kind}/**/*") if path.is_file()}

    def content(self, name):
        return self.bucket.files.cat_file(name) if self.bucket else Path(name).read_bytes()


@pytest.fixture(scope="module")
def bucket():
    with servers.s3() as made:
        yield made


@pytest.fixture
def own(tmp_path):
    with WindwardInstance(tmp_path) as instance:
        yield instance


@pytest.fixture(params=["home", "s3"])
def place(request, own):
    bucket = request.getfixturevalue("bucket") if request.param == "s3" else None
    if bucket:
        own.environment |= bucket.environment | {
            "WINDWARD__STORAGE__XCOM_PATH": f"{bucket.url}/{own.root.name}/xcoms",
            "WINDWARD__STORAGE__SCRATCH_PATH": f"{bucket.url}/{own.root.name}/scratch/",
        }
    return Place(own, bucket)


def started(windward):
    windward.start()
    return WebClient(windward, create_user(windward, "ada", "Admin"))


def ran(windward, dag_id, run_id, state="success"):
    before = len(windward.runs(dag_id))
    windward.run("dags", "trigger", dag_id, "--run-id", run_id)
    assert windward.wait_for_runs(dag_id, before + 1)[-1].state == state, windward.output


def cleared(windward, caller, dag_id, run_id, task_id):
    tries = len(windward.attempts(dag_id, task_id, run_id))
    body = {"dry_run": False, "only_failed": False, "dag_run_id": run_id, "task_ids": [task_id]}
    caller.post(f"dags/{dag_id}/clearTaskInstances", body)
    windward.wait(lambda: any(each.ended_at for each in windward.attempts(dag_id, task_id, run_id)[tries:]))
    assert windward.tasks(dag_id, run_id)[task_id].state == "success"


def xcom_tab(caller, dag_id, run_id, task_id):
    page = caller.send("GET", f"/dags/{dag_id}/grid", params={"run": run_id, "task": task_id, "tab": "xcom"})
    assert page.status_code == 200
    return page.text


def at_rest(windward):
    return b"".join(path.read_bytes() for path in windward.home.glob("windward.db*"))


def test_large_values_pass_through_files_which_go_with_their_owners(own, place):
    own.write_dag("large.py", LARGE)
    caller, entries = started(own), "dags/large/dagRuns/one/taskInstances/make/xcomEntries"
    ran(own, "large", "one")

    first = own.wait(lambda: len(found := place.files("xcoms")) == 4 and found, "for the replaced value to go")
    assert not any(b"swordfish" in each for each in (at_rest(own), *map(place.content, first)))
    assert "got ***" in own.log("large", "use")
    assert caller.get(f"{entries}/return_value")["value"] == ["row"] * 20_000
    assert caller.get(f"{entries}/held")["value"] == {"filler": "x" * 70_000, "password": "***"}
    tab = xcom_tab(caller, "large", "one", "make")
    assert [word for word in ("dataframe", "120.0 kB", "row", "contains a secret") if word not in tab] == []
    assert "4 large XComs" in own.run("db", "backup", own.root / "copy.db").stdout

    own.run("db", "rotate-key", "--yes")
    cleared(own, caller, "large", "one", "use")
    assert place.files("xcoms") == first

    cleared(own, caller, "large", "one", "make")
    second = own.wait(lambda: len(found := place.files("xcoms")) == 4 and not found & first and found)

    assert caller.post(entries, {"key": "by hand", "value": "z" * 100_000})["value"] == "z" * 100_000
    assert len(place.files("xcoms")) == 5
    caller.post(entries, {"key": "by hand", "value": "refused" * 100_000}, status=409)
    caller.patch(f"{entries}/by hand", {"value": "small"})
    own.wait(lambda: place.files("xcoms") == second)

    ran(own, "large", "two")
    own.stop()
    own.run("db", "clean", "--before", "2999-01-01", "--yes")
    assert len(left := place.files("xcoms")) == 4
    assert not left & second
    own.run("dags", "delete", "large", "--yes")
    assert place.files("xcoms") == set()


@sqlite_only
def test_a_store_that_hangs_holds_up_one_task_and_a_crash_then_leaves_nothing_behind(own):
    own.write(
        "plugged/sitecustomize.py",
        """
        import fsspec
        from fsspec.implementations.local import LocalFileSystem
        from signals import note, pass_gate

        class Slow(LocalFileSystem):
            @classmethod
            def _strip_protocol(cls, path):
                return super()._strip_protocol(path.removeprefix("slow://"))

            def pipe_file(self, path, value):
                super().pipe_file(path, value[:100])
                note("writing", path)
                pass_gate("store")
                super().pipe_file(path, value)

        fsspec.register_implementation("slow", Slow)
        """,
    )
    own.write_dag(
        "both.py",
        """
        with DAG("heavy"):
            task(lambda value: note("length", len(value)), task_id="use")(task(lambda: "x" * 99_999, task_id="make")())
        with DAG("light"):
            task(lambda value: value, task_id="use")(task(lambda: "x", task_id="make")())
        """,
    )
    own.environment |= {
        "PYTHONPATH": f"{own.folder / 'plugged'}:{own.folder}",
        "WINDWARD__STORAGE__XCOM_PATH": f"slow://{own.root}/slow",
    }
    own.start().run("dags", "trigger", "heavy")
    [fragment] = own.wait(lambda: own.notes("writing"))

    ran(own, "light", "meanwhile")

    own.stop(signal.SIGKILL)
    with closing(sqlite3.connect(own.home / "windward.db")) as db:
        assert db.execute("SELECT count(*) FROM xcom WHERE size > 100").fetchone() == (0,)
    own.open_gate("store")
    assert own.start().wait_for_runs("heavy")[0].state == "success"
    assert own.notes("length") == ["99999"]
    own.wait(lambda: not Path(fragment).exists())


def test_a_value_that_cannot_be_stored_fails_its_task_with_the_cause(own):
    own.write_dag(
        "bad.py",
        """
        with DAG("bad"):
            task(lambda: "x" * 99_999, task_id="large")()
            task(lambda: {"in": object()}, task_id="odd")()
        """,
    )
    (own.root / "file").touch()
    own.environment["WINDWARD__STORAGE__XCOM_PATH"] = str(own.root / "file/xcoms")
    ran(own.start(), "bad", "one", "failed")

    assert "Not a directory. Check [storage] xcom_path" in str(own.attempts("bad", "large")[0].failure)
    assert "of task 'odd': a value of type object" in str(own.attempts("bad", "odd")[0].failure)


def test_a_secret_reaches_its_readers_and_nobody_else(own):
    own.write(
        "hush.py",
        """
        import os
        from airflow import DAG
        from airflow.decorators import task
        from airflow.operators.bash import BashOperator
        from signals import note
        from windward import Secret

        with DAG("hush", schedule_interval=None):
            @task
            def make(ti=None):
                ti.xcom_push("short", Secret(os.environ["SHORT"]))
                ti.xcom_push("large", ["x" * 70_000, Secret(os.environ["SHORT"])])
                made = {"user": "etl", "deep": [Secret(os.environ["LONG"])]}
                print("made", os.environ["LONG"])
                return made

            @task
            def use(given, ti=None):
                both = f"{given['deep'][0].reveal()} {ti.xcom_pull('make', key='short').reveal()}"
                note("revealed", both)
                print("read", given, both)
                return given["deep"][0].reveal()

            command = "echo shell {{ ti.xcom_pull('make', key='short').reveal() }} {{ ti.xcom_pull('make').deep[0] }}"
            use(make()) >> BashOperator(task_id="shell", bash_command=command, do_xcom_push=False)
        """,
    )
    own.environment |= {"LONG": "plum-tree-77", "SHORT": "q~z"}
    caller, tasks = started(own), "dags/hush/dagRuns/one/taskInstances"
    ran(own, "hush", "one")
    own.run("db", "rotate-key", "--yes")
    cleared(own, caller, "hush", "one", "use")

    assert own.dag("hush").spec.dialect == 2
    assert own.notes("revealed") == ["plum-tree-77 q~z"] * 2
    assert "read {'user': 'etl', 'deep': [Secret(***)]} *** ***" in own.log("hush", "use")
    assert caller.get(f"{tasks}/make/xcomEntries/return_value")["value"] == {"user": "etl", "deep": ["***"]}
    assert caller.get(f"{tasks}/make/xcomEntries/short")["value"] == "***"
    assert caller.get(f"{tasks}/make/xcomEntries/large")["value"][1] == "***"
    assert caller.get(f"{tasks}/use/xcomEntries/return_value")["value"] == "***"
    assert caller.get(f"{tasks}/shell")["rendered_fields"]["bash_command"] == "echo shell *** ***"
    seen = [own.output, own.run("dags", "test", "hush").stdout, str(caller.get(tasks))]
    for task_id in ("make", "use", "shell"):
        seen += [own.log("hush", task_id), xcom_tab(caller, "hush", "one", task_id)]
    for secret in ("plum-tree-77", "q~z"):
        assert [text for text in seen if secret in text] == []
    assert b"plum-tree-77" not in at_rest(own)
    assert b'q~z"' not in at_rest(own)


def test_a_scratch_folder_lasts_from_its_first_use_until_the_run_is_deleted(own, place):
    own.write_dag("files.py", SCRATCH)
    caller = started(own)

    ran(own, "unused", "one")
    assert not (own.home / "scratch").exists()
    assert "scratch folder" not in own.run("db", "backup", own.root / "copy.db").stdout

    ran(own, "files", "one")
    first = place.files("scratch")
    ran(own, "files", "two")
    cleared(own, caller, "files", "two", "read")
    one, two, two_again = own.notes("scratch")
    assert one != two == two_again
    assert own.wait(lambda: own.notes("callback"))[0] == one
    second = place.files("scratch") - first
    assert len(first) == len(second) == 2

    caller.call("DELETE", "dags/files/dagRuns/one")
    own.wait(lambda: place.files("scratch") == second and not Path(one).exists())

    own.run("dags", "test", "files")
    assert own.notes("scratch")[-1] not in (one, two)
    assert not Path(own.notes("scratch")[-1]).exists()
    assert place.files("scratch") == second


def test_a_dag_keeps_its_own_use_of_the_name_scratch(own):
    own.write_dag(
        "mine.py",
        """
        with DAG("mine"):
            @task
            def given(scratch, **context):
                note("mine", scratch)

            @task
            def default(scratch="default"):
                note("mine", scratch)

            given("position") >> given(scratch="name") >> given.expand(scratch=["mapped"]) >> default()

        with DAG("macro", user_defined_macros={"scratch": "macro"}):
            given("{{ scratch }}")
        """,
    )
    own.run("dags", "test", "mine")
    own.run("dags", "test", "macro")

    assert own.notes("mine") == ["position", "name", "mapped", "default", "macro"]


def test_scratch_and_a_secret_reach_another_interpreter(own):
    own.write_dag(
        "apart.py",
        """
        from windward import Secret

        with DAG("apart"):
            @task.external_python(python=sys.executable)
            def there(word, scratch):
                (scratch / "word").write_text(word.reveal())
                return word

            @task
            def here(word, scratch):
                note("word", (scratch / "word").read_text() == word.reveal() == "plum-tree")

            here(there(task(lambda: Secret("plum-tree"), task_id="make")()))
        """,
    )
    own.run("dags", "test", "apart")

    assert own.notes("word") == ["True"]
