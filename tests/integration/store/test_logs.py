"""Logs as pieces and objects, at each point where two writers can meet, a process can die or a store can fail."""

import asyncio
import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import fsspec
import pytest
from msgspec.structs import replace

from windward.logs import reader as pages
from windward.logs.reader import read_log
from windward.logs.writer import LogFile
from windward.model.errors import WindwardError
from windward.queries.log_reader import LogReader, UnreadableLogError
from windward.secrets.masking import Masker
from windward.server import log_storage
from windward.server.garbage_collection import delete_orphans
from windward.server.log_storage import LogWriter
from windward.settings import load_settings
from windward.settings.schema import Logging
from windward.store import cluster, logs
from windward.store.objects import object_storage
from windward.store.objects.object_storage import BoundedCaller
from windward.worker.log_forwarding import ForwardedLogs

NAME = "2024-01-01/a.log"

#: What these test does not depend on the database.
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


@pytest.fixture
def root():
    return f"memory://{uuid.uuid4().hex}"


def write(store, *lines, name=NAME):
    for line in lines:
        logs.append(store, name, f"{line}\n".encode(), uuid.uuid4().hex)


def text(store, name=NAME):
    return "".join(read_log(LogReader(store, load_settings(), name)))


def objects(root):
    files = fsspec.filesystem("memory")
    return [files.cat_file(each).decode() for each in files.find(root)]


def with_pieces(store):
    with store.read() as tx:
        return logs.finished_logs(tx)


def archive(store, root):
    return asyncio.run(log_storage.archive_finished_logs(store, root))


def clean(store):
    logs.mark_non_task_logs(store, datetime.now(UTC) + timedelta(days=1))


def with_logs(**given):
    return replace(load_settings(), logging=Logging(**given))


def test_writers_of_one_log_lose_nothing_and_repeat_nothing(store):
    def say(writer):
        for number in range(15):
            logs.append(store, NAME, f"{writer % 3} says {number}\n".encode(), f"{writer % 3}:{number}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(say, range(6)))

    lines = text(store).splitlines()
    assert sorted(lines, key=lambda line: line[0]) == [f"{who} says {n}" for who in range(3) for n in range(15)]


def test_every_range_reads_the_same_across_an_object_and_chunks(store, root):
    write(store, "one", "둘")
    archive(store, root)
    write(store, "three", "four")
    whole, log = "one\n둘\nthree\nfour\n".encode(), LogReader(store, load_settings(), NAME)

    assert log.size() == len(whole)
    for start in range(len(whole) + 2):
        for length in (0, 1, 5, 100):
            assert log.read(start, length) == whole[start : start + length]


def test_a_log_that_grows_after_its_move_ends_as_one_object_and_its_reader_continues(store, root):
    write(store, "task")
    archive(store, root)
    reader = LogReader(store, load_settings(), NAME)
    end = pages.page_from(reader, 0).end
    write(store, "callback")

    assert archive(store, root) is None
    assert delete_orphans(store, []) is None

    assert (objects(root), with_pieces(store)) == (["task\ncallback\n"], [])
    assert [line.text for line in pages.page_from(reader, end).lines] == ["callback"]


@on_sqlite
def test_lines_that_come_during_a_move_are_kept(store, root, monkeypatch):
    write(store, "early")
    upload = object_storage.write_stream
    monkeypatch.setattr(object_storage, "write_stream", lambda *given: (upload(*given), write(store, "late")))

    archive(store, root)

    assert (objects(root), text(store)) == (["early\n"], "early\nlate\n")


@on_sqlite
def test_a_move_that_fails_loses_no_line_and_leaves_no_fragment(store, root, monkeypatch):
    def break_off(url, parts):
        object_storage.write(url, b"li")
        raise WindwardError("it is away")

    write(store, "line")
    with monkeypatch.context() as patch:
        patch.setattr(object_storage, "write_stream", break_off)
        assert "it is away. Logs stay in the database" in archive(store, root)
    assert text(store) == "line\n"

    assert archive(store, root) is None
    assert delete_orphans(store, []) is None
    assert objects(root) == ["line\n"]


@on_sqlite
def test_a_log_that_is_deleted_during_its_move_leaves_no_object(store, root, monkeypatch):
    def upload_late(url, parts):
        content = b"".join(parts)
        clean(store)
        delete_orphans(store, [])
        object_storage.write(url, content)

    write(store, "line")
    monkeypatch.setattr(object_storage, "write_stream", upload_late)

    archive(store, root)

    assert (objects(root), with_pieces(store), text(store)) == ([], [], "")


def test_cleaning_deletes_old_logs_that_belong_to_no_task_and_retries_their_objects(store, root, monkeypatch):
    def refuse(place):
        raise WindwardError("it is away")

    write(store, "of a DAG's callback")
    write(store, "of a watcher", name="watchers/a.log")
    archive(store, root)
    logs.mark_non_task_logs(store, datetime.now(UTC) - timedelta(days=1))
    delete_orphans(store, [])
    with store.read() as tx:
        assert logs.non_task_logs(tx) == [NAME, "watchers/a.log"]

    clean(store)
    with monkeypatch.context() as patch:
        patch.setattr(object_storage, "remove", refuse)
        assert "1 left to delete" in delete_orphans(store, [])
    assert with_pieces(store) == []
    assert delete_orphans(store, []) is None
    assert objects(root) == []


@on_sqlite
def test_a_missing_or_truncated_object_is_reported(store, root):
    write(store, "line")
    archive(store, root)
    files = fsspec.filesystem("memory")
    [path] = files.find(root)

    files.pipe_file(path, b"li")
    with pytest.raises(UnreadableLogError, match="is truncated"):
        text(store)
    files.rm(path)
    with pytest.raises(UnreadableLogError, match=f"{root}/2024-01-01/a.* cannot be read"):
        text(store)


def test_a_store_that_hangs_gets_only_so_many_threads():
    caller, answers = BoundedCaller(timeout=0.01, max_threads=1), threading.Event()

    with pytest.raises(WindwardError, match="not answered within"):
        caller.call(answers.wait)
    with pytest.raises(WindwardError, match="not answered earlier requests"):
        caller.call(pytest.fail)
    answers.set()


@on_sqlite
def test_a_log_is_found_in_order_after_its_settings_have_changed_twice(store, tmp_path, empty_home):
    LogWriter(store, with_logs(base_log_folder=str(tmp_path / "former")), Masker())
    write(store, "2000-01-01T00:00:00.000Z in pieces")
    (tmp_path / "former" / NAME).parent.mkdir(parents=True)
    (tmp_path / "former" / NAME).write_text("1999-01-01T00:00:00.000Z in a former folder\n")
    with contextlib.closing(LogFile(empty_home / "logs" / NAME)) as file:
        file.write(["at home"])

    page = pages.page_before(LogReader(store, load_settings(), NAME), None, 10)

    assert [line.text for line in page.lines] == ["in a former folder", "in pieces", "at home"]


@on_sqlite
def test_a_triggers_lines_that_are_sent_twice_are_stored_once(store, root, tmp_path):
    async def run():
        log_writer = LogWriter(store, with_logs(base_log_folder=root), Masker())

        async def append_twice(*given):
            await log_writer.append(*given)
            await log_writer.append(*given)

        forwarded = ForwardedLogs(buffers, append_twice)
        log = forwarded.open(NAME)
        for line in ("first", "second"):
            log.write([line])
            await forwarded.stored(NAME)
        log.close()

    buffers = tmp_path / "buffers"
    buffers.mkdir()
    asyncio.run(run())

    assert [line.split()[1] for line in text(store).splitlines()] == ["first", "second"]
    assert list(buffers.iterdir()) == []


def append_as_a_new_server(store, folder, text, source):
    log_writer = LogWriter(store, with_logs(base_log_folder=str(folder)), Masker())
    asyncio.run(log_writer.append(NAME, f"{text}\n".encode(), source))


@on_sqlite
def test_lines_that_are_sent_again_to_another_server_are_written_to_a_file_once(store, tmp_path):
    for line, source in [("a", "one:1"), ("a", "one:1"), ("a", "one:2"), ("a", "one:1"), ("b", "two:1")]:
        append_as_a_new_server(store, tmp_path, line, source)

    assert (tmp_path / NAME).read_text().split() == ["a", "a", "b"]


@on_sqlite
def test_lines_whose_server_died_just_before_writing_them_are_written_by_the_next(store, tmp_path, monkeypatch):
    append_as_a_new_server(store, tmp_path, "first", "one:1")
    with monkeypatch.context() as patch:
        patch.setattr(log_storage, "append_lines", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            append_as_a_new_server(store, tmp_path, "second", "one:2")

    append_as_a_new_server(store, tmp_path, "second", "one:2")

    assert (tmp_path / NAME).read_text().split() == ["first", "second"]


@on_sqlite
def test_only_running_launches_keep_their_receipts(store, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "held_leases", lambda _: [cluster.HeldLease("running", "worker", 1, False)])
    for launch in ("running", "ended"):
        append_as_a_new_server(store, tmp_path, "line", f"{launch}:1")

    log_storage.delete_old_receipts(store, tmp_path)

    assert [path.name for path in (tmp_path / log_storage.RECEIPT_FOLDER).iterdir()] == ["running"]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"base_log_folder": "cloudwatch://group"}, "URL for logs .* cannot be used: .*cloudwatch"),
        ({"remote_logging": True}, "needs a URL in remote_base_log_folder"),
    ],
)
@on_sqlite
def test_an_unusable_log_location_is_rejected_at_startup(store, given, said):
    with pytest.raises(WindwardError, match=said):
        LogWriter(store, with_logs(**given), Masker())


def test_airflows_own_remote_logs_are_left_alone(empty_home):
    theirs = {"__LOGGING__REMOTE_LOGGING": "True", "__LOGGING__REMOTE_BASE_LOG_FOLDER": "s3://bucket/logs/"}

    def url(prefix):
        named = {prefix + name: text for name, text in theirs.items()}
        return load_settings(environ={"WINDWARD_HOME": str(empty_home), **named}).log_url

    assert (url("WINDWARD"), url("AIRFLOW")) == ("s3://bucket/logs", None)
