"""Each way of writing a bad file gives its place and its fix, and harms no other file."""

import re

import pytest

from support.instance import WindwardInstance

#: A file's body, which starts on line 2; the line to blame; and what the error must say.
MISTAKES = {
    "syntax": ('with DAG("syntax")\n    pass', 2, r"SyntaxError: expected ':'"),
    "cycle": (
        'with DAG("cycle"):\n    a, b = EmptyOperator(task_id="a"), EmptyOperator(task_id="b")\n    a >> b\n    b >> a',
        5,
        r"a >> b >> a\. Remove one",
    ),
    "same_task_id": (
        'with DAG("same_task_id"):\n    EmptyOperator(task_id="a")\n    EmptyOperator(task_id="a")',
        4,
        r"'a' is already used on line 3\. Rename",
    ),
    "same_dag_id": (
        'with DAG("twice"): EmptyOperator(task_id="a")\nwith DAG("twice"): EmptyOperator(task_id="b")',
        3,
        r"'twice' is already used on line 2\. Rename",
    ),
    "task_argument": ('with DAG("task_argument"):\n    EmptyOperator(task_id="a", retrys=3)', 3, "mean 'retries'"),
    "dag_argument": ('DAG("dag_argument", shedule=None)', 2, "mean 'schedule'"),
    "trigger_rule": (
        'with DAG("trigger_rule"):\n    EmptyOperator(task_id="a", trigger_rule="all_sucess")',
        3,
        r"Did you mean 'all_success'\?",
    ),
    "cron": (
        'dag = DAG("cron", schedule="61 * * * *", start_date=datetime(2024, 1, 1))',
        2,
        "'61' as its minute.*0-59",
    ),
    "long_id": ('with DAG("long_id"):\n    EmptyOperator(task_id="x" * 251)', 3, "250"),
    "exits": ("sys.exit(3)", 2, r"sys\.exit\(3\).*Raise an exception"),
    "segfault": ("import ctypes\nctypes.string_at(0)", 3, "Segmentation fault"),
    "no_module": ("import not_installed", 2, "not_installed.*pip install not-installed"),
    "relative": ("from . import signals", 2, "no leading dot"),
    "evaluates": ('eval("1 +")', 2, "SyntaxError"),
    "no_variable": ('Variable.get("absent")', 2, "windward variables set"),
    "tests_itself": ('dag = DAG("tests_itself")\ndag.test()', 3, "__main__"),
}


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("errors")) as instance:
        for name, (body, _, _) in MISTAKES.items():
            instance.write_dag(f"{name}.py", body)
        instance.write_dag("good.py", 'with DAG("good"): EmptyOperator(task_id="a")')
        instance.write_dag("imports_broken.py", "import lib.broken")
        instance.write("lib/broken.py", "import os\n\ndef unfinished(:")
        instance.write_dag("recurses.py", "def again():\n    again()\nagain()")
        instance.write("utf16.py", 'from airflow import DAG\nDAG("utf16")'.encode("utf-16"))
        yield instance


@pytest.fixture(scope="module")
def errors(windward):
    return {row["filepath"].rpartition("/")[2]: row for row in windward.rows("dags", "list-import-errors", status=1)}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_with_its_line_and_fix(errors, name):
    _, line, says = MISTAKES[name]
    assert f"{name}.py, line {line}: " in errors[f"{name}.py"]["error"]
    assert re.search(says, errors[f"{name}.py"]["error"])


def test_a_broken_local_import_is_blamed_rather_than_its_importer(errors):
    assert "lib/broken.py, line 3: SyntaxError" in errors["imports_broken.py"]["error"]


def test_a_file_in_another_encoding_is_told_so(errors):
    assert "UTF-8" in errors["utf16.py"]["error"]


def test_a_recursion_does_not_hide_its_caller(windward, errors):
    assert [frame.line for frame in windward.import_errors()["recurses.py"].frames] == [3, 4]


def test_other_files_load_and_the_list_says_that_some_did_not(windward, errors):
    done = windward.run("dags", "list")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["dag_id", "good"]
    assert f"{len(errors)} files failed to import" in done.stderr


def test_naming_a_dag_of_a_broken_file_gives_that_files_error(windward):
    assert "cron.py, line 2" in windward.error_of("dags", "trigger", "cron")


def test_an_id_that_is_only_part_of_a_word_blames_no_file(windward):
    assert "There is no DAG 'yc'" in windward.error_of("dags", "trigger", "yc")


def test_an_endless_loop_is_stopped_and_located(tmp_path):
    with WindwardInstance(tmp_path, WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT="6") as windward:
        windward.write_dag("endless.py", "while True: time.sleep(0.1)")
        shown = windward.run("dags", "list-import-errors", "-S", windward.folder, status=1).stdout
    assert "endless.py, line 2: while True" in shown
    assert "dagbag_import_timeout" in shown
