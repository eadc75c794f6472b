"""Editing the DAG folder under a running server."""

import contextlib
import os
import re

import pytest

from support.instance import WindwardInstance


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    # Below a folder named "cache", which must not be taken for the home's own.
    root = tmp_path_factory.mktemp("folder") / "cache"
    # No periodic load may cover up for a change that goes unnoticed.
    with WindwardInstance(root, WINDWARD__SCHEDULER__DAG_DIR_LIST_INTERVAL="86400") as instance:
        yield instance.start()


def dag(dag_id, description="'first'"):
    return f"with DAG({dag_id!r}, description={description}): BashOperator(task_id='work', bash_command='true')\n"


def loaded(windward, dag_id, description="first"):
    def current():
        found = windward.dag(dag_id)
        return found if found and not found.problem and found.spec.description == description else None

    return windward.wait(current, f"for {dag_id} to be {description}")


def broken(windward, name):
    return windward.wait(lambda: windward.import_errors().get(name), f"for {name} to fail")


def test_a_file_is_followed_as_it_is_saved_changed_and_deleted(windward):
    file = windward.write_dag("team/daily/saved.py", dag("saved"))
    windward.wait_for_output("found +saved")

    windward.write_dag("team/daily/saved.py", dag("saved", "'second'"))
    loaded(windward, "saved", "second")

    file.unlink()
    windward.wait_for_output("removed +saved")
    assert "saved" not in [row["dag_id"] for row in windward.rows("dags", "list")]


def test_a_file_that_was_just_saved_can_be_triggered(windward):
    windward.write_dag("at_once.py", dag("at_once"))
    windward.run("dags", "trigger", "at_once")
    assert windward.wait_for_runs("at_once")[0].state == "success"


@pytest.mark.parametrize(("module", "place"), [("lib.shared", "lib/shared.py"), ("plugged", "../plugins/plugged.py")])
def test_a_file_is_parsed_again_when_its_import_arrives_or_changes(windward, module, place):
    name = f"uses_{module.replace('.', '_')}"
    windward.write_dag(f"{name}.py", f"from {module} import WORD\n" + dag(name, "WORD"))
    assert broken(windward, f"{name}.py").kind == "ModuleNotFoundError"

    windward.write(place, "WORD = 'first'")
    loaded(windward, name)
    windward.write(place, "WORD = 'other'")
    loaded(windward, name, "other")


def test_a_file_is_parsed_again_when_data_that_it_reads_changes(windward):
    windward.write("word.txt", "first")
    windward.write_dag("generated.py", dag("generated", "Path(__file__).with_name('word.txt').read_text()"))
    loaded(windward, "generated")

    windward.write("word.txt", "second")
    loaded(windward, "generated", "second")


def test_a_file_is_parsed_again_when_a_variable_changes(windward):
    windward.write_dag("varies.py", dag("varies", "Variable.get('word', default='first')"))
    loaded(windward, "varies")

    windward.run("variables", "set", "word", "second")
    loaded(windward, "varies", "second")


def test_a_linked_folder_is_followed(windward):
    file = windward.write_dag("../checkout/linked.py", dag("linked"))
    (windward.folder / "link").symlink_to(file.parent)
    loaded(windward, "linked")

    windward.write_dag("../checkout/linked.py", dag("linked", "'second'"))
    assert loaded(windward, "linked", "second").path == str(windward.folder / "link/linked.py")


def test_an_ignored_file_is_removed_and_returns_when_no_longer_ignored(windward):
    windward.write_dag("drafts/draft.py", dag("draft"))
    loaded(windward, "draft")

    windward.write("drafts/.airflowignore", "\ufeff# Not ready\r\n[z-a]*\r\ndraft.py\r\n")
    windward.wait(lambda: windward.dag("draft").removed_at)
    windward.write("drafts/.airflowignore", "")
    loaded(windward, "draft")


def test_a_renamed_file_keeps_its_dag_and_its_state(windward):
    file = windward.write_dag("old_name.py", dag("renamed"))
    windward.run("dags", "pause", "renamed")

    file.rename(file.with_name("new_name.py"))

    windward.wait(lambda: windward.dag("renamed").path.endswith("new_name.py"))
    assert loaded(windward, "renamed").paused
    assert "new_name.py" not in windward.import_errors()


def test_the_first_file_keeps_a_dag_id_until_it_goes(windward):
    original = windward.write_dag("original.py", dag("contested"))
    loaded(windward, "contested")

    windward.write_dag("copy.py", dag("contested", "'copied'"))
    assert re.search(r"copy\.py.*original\.py", broken(windward, "copy.py").message)
    assert windward.dag("contested").path == str(original)

    original.unlink()
    loaded(windward, "contested", "copied")
    assert "copy.py" not in windward.import_errors()


@pytest.mark.parametrize("rest", ["", "from airflow.sdk impo"], ids=["empty", "half"])
def test_a_run_waits_out_a_file_that_is_being_written(windward, rest):
    name = f"deployed_{len(rest)}"
    windward.write_dag(f"{name}.py", dag(name))
    loaded(windward, name)

    windward.write(f"{name}.py", rest)
    broken(windward, f"{name}.py")
    assert not windward.dag(name).removed_at
    assert "its file does not load" in windward.run("dags", "trigger", name).stderr

    windward.write_dag(f"{name}.py", dag(name))
    assert windward.wait_for_runs(name)[0].state == "success"


def test_a_file_that_hangs_delays_no_other_and_recovers_when_saved(windward):
    windward.write_dag("hangs.py", "note('hanging'); pass_gate('never')")
    windward.wait(lambda: windward.notes("hanging"))

    windward.write_dag("meanwhile.py", dag("meanwhile"))
    loaded(windward, "meanwhile")
    windward.write_dag("hangs.py", dag("healed"))
    loaded(windward, "healed")


def test_odd_entries_in_the_folder_stop_nothing(windward):
    os.mkfifo(windward.folder / "pipe.py")
    (windward.folder / "dangling.py").symlink_to("nowhere")
    (windward.folder / "circle").symlink_to(".")
    with contextlib.suppress(OSError):  # Some file systems allow no such name.
        windward.write_dag(os.fsdecode(b"caf\xe9.py"), dag("latin"))

    for word in ("first", "second"):
        windward.write_dag("afterwards.py", dag("afterwards", repr(word)))
        loaded(windward, "afterwards", word)


@pytest.mark.parametrize(("encoding", "head"), [("utf-8-sig", ""), ("cp949", "# coding: cp949\r\n")])
def test_a_file_saved_on_windows_loads(windward, encoding, head):
    text = f"{head}from airflow.sdk import DAG\r\ndag = DAG({encoding!r}, description='매출')\r\n"
    windward.write(f"{encoding}.py", text.encode(encoding))
    loaded(windward, encoding, "매출")


def test_a_deploy_may_swap_the_link_to_the_whole_folder(tmp_path):
    def release(word):
        windward.write(f"../{word}/signals.py", "note = pass_gate = None")
        windward.write_dag(f"../{word}/released.py", dag("released", repr(word)))
        (tmp_path / "next").symlink_to(tmp_path / word)
        (tmp_path / "next").replace(windward.folder)

    (tmp_path / "empty").mkdir()
    (tmp_path / "current").symlink_to(tmp_path / "empty")
    with WindwardInstance(tmp_path, folder=tmp_path / "current") as windward:
        windward.start()
        for word in ("first", "second"):
            release(word)
            loaded(windward, "released", word)
        windward.run("dags", "trigger", "released")
        assert windward.wait_for_runs("released")[0].state == "success"
