import json
import os
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import pytest

from windward.runner import asset_polling
from windward.runner.asset_polling import FileLocation
from windward.sdk.assets import storage_path_of

from support import servers

pytestmark = pytest.mark.usefixtures("airflow3")

LONG_AGO, AHEAD = datetime(2024, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)


class Watch:
    """Looks with a clock of its own."""

    def __init__(self, path, since=AHEAD):
        self.now, self.position, self.since = 0, None, since
        self.looker = asset_polling.FilePoller(str(path), None, lambda: self.now)
        self.look()

    def look(self, after=0):
        self.now += after
        self.last = self.looker(self.position, self.since)
        self.position = self.last.position
        return [name for update in self.last.updates for name in update.extra["files"]]

    def settled(self):
        return self.look() + self.look(after=asset_polling.SETTLE_SECONDS)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/old.csv").write_text("1")
    return tmp_path / "inbox"


def fingerprint(path):
    return FileLocation(str(path), None).fingerprint()


def test_a_fingerprint_goes_by_names_and_content(inbox):
    seen = [fingerprint(inbox)]
    os.utime(inbox / "old.csv", (0, 0))
    (inbox / ".old.csv.crc").write_text("x")
    assert fingerprint(inbox) == seen[0]

    for change in (lambda: (inbox / "old.csv").write_text("2"), lambda: (inbox / "old.csv").rename(inbox / "new.csv")):
        change()
        seen.append(fingerprint(inbox))
    assert len(set(seen)) == 3
    assert fingerprint(inbox / "absent") is None


def test_a_uri_names_its_file_however_it_is_spelled(inbox):
    (inbox / "주문 1.csv").write_text("1")
    quoted = (inbox / "주문 1.csv").as_uri()

    for uri in (quoted, quoted.removeprefix("file://"), quoted.replace("file://", "file://localhost")):
        assert storage_path_of(uri) == str(inbox / "주문 1.csv")
    assert fingerprint(storage_path_of(quoted))


def test_old_files_emit_no_event_but_files_written_before_the_first_poll_do(inbox):
    assert Watch(inbox).settled() == []
    assert Watch(inbox, since=LONG_AGO).settled() == ["old.csv"]


def test_files_that_arrive_together_emit_one_event_once_all_stop_changing(inbox):
    watch = Watch(inbox)
    (inbox / "a.csv").write_text("1")
    assert watch.look() == []
    (inbox / "b.csv").write_text("1")
    (inbox / "c.csv.part").write_text("1")

    assert [watch.look(after=2), watch.look(after=2), watch.settled()] == [[], ["a.csv", "b.csv"], []]


def test_a_writer_that_pauses_is_waited_for_and_named_in_the_end(inbox):
    watch = Watch(inbox / "old.csv")
    with (inbox / "old.csv").open("a", buffering=1) as stream:
        stream.write("half\n")
        assert (watch.settled(), watch.last.problem) == ([], None)
        assert watch.look(after=asset_polling.MAX_BATCH_SECONDS) == []
        assert f"process {os.getpid()} keeps it open" in watch.last.problem

    assert watch.look() == ["old.csv"]


def test_a_folder_that_changes_continuously_still_emits_events(inbox):
    watch, found = Watch(inbox), []
    for second in range(70):
        (inbox / f"{second}.csv").write_text("1")
        found += watch.look(after=1)
    assert len(found) == len(set(found)) > 50


def test_deleting_a_file_emits_no_event_but_recreating_it_does(inbox):
    watch = Watch(inbox / "*.csv")
    (inbox / "old.csv").rename(inbox / "old.done")
    assert watch.settled() == []

    (inbox / "old.done").rename(inbox / "old.csv")
    assert watch.settled() == ["old.csv"]


def test_a_link_changes_with_its_target(inbox, tmp_path):
    (tmp_path / "real").write_text("1")
    (inbox / "link").symlink_to(tmp_path / "real")
    (inbox / "broken").symlink_to(tmp_path / "absent")
    watch = Watch(inbox)

    (tmp_path / "real").write_text("22")

    assert watch.settled() == ["link"]


class Instance(BaseHTTPRequestHandler):
    """An API in which the test says when each event becomes visible."""

    events, now, state = [], LONG_AGO, "running"

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        if "events" in self.path:
            start = datetime.fromisoformat(query["timestamp_gte"])
            key, rows = (
                "asset_events",
                sorted(
                    (each for each in self.events if each["timestamp"] >= start), key=lambda each: each["timestamp"]
                ),
            )
        elif "dagRuns" in self.path:
            return self.answer({"state": self.state})
        else:
            key, rows = "assets", [{"id": 1, "uri": "x://orders2"}, {"id": 2, "uri": "x://orders"}]
        page = rows[int(query["offset"]) :][: int(query["limit"])]
        return self.answer({key: page, "total_entries": len(rows)})

    def answer(self, body):
        self.send_response_only(200)
        self.send_header("Date", format_datetime(self.now, usegmt=True))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body, default=datetime.isoformat).encode())


@pytest.fixture
def follow(monkeypatch, request):
    """Makes events visible, each as its id and its second, and gives the ids taken, negative for a failed run."""
    monkeypatch.setattr(Instance, "events", [])
    position = None

    def after(*events, **more):
        nonlocal position
        Instance.events += [{"id": key, "timestamp": LONG_AGO + timedelta(seconds=at), **more} for key, at in events]
        Instance.now = max(each["timestamp"] for each in Instance.events)
        look, taken = None, []
        while not look or look.soon == 0:
            look = looker(position, LONG_AGO)
            position = look.position
            origins = [each.extra["from_instance"] for each in look.updates]
            taken += [-each["id"] if each.get("run_failed") else each["id"] for each in origins]
        return taken

    with servers.http(Instance) as address:
        monkeypatch.setenv("AIRFLOW_CONN_HQ", json.dumps({"conn_type": "http", "host": address, "password": "a token"}))
        looker = asset_polling.RemoteInstancePoller("x://orders", "hq", after_run=getattr(request, "param", False))
        yield after


def test_an_event_that_commits_behind_a_later_one_is_taken_once(follow):
    assert follow((1, -1), (3, 1000)) == [3]
    assert follow() == []
    assert follow((2, 900)) == [2]
    assert follow((4, 5000)) == [4]
    assert follow() == []


def test_a_long_backlog_with_equal_times_is_taken_whole(follow):
    assert follow(*((key, key // 250 * 200) for key in range(2500))) == list(range(2500))


def test_an_event_is_not_passed_on_a_second_time(follow):
    assert follow((1, 1), extra={"from_instance": {}}) == []


@pytest.mark.parametrize("follow", [True], indirect=True)
@pytest.mark.parametrize(("state", "taken"), [("success", [1, 3]), ("failed", [-1, -3])])
def test_after_run_holds_a_remote_instances_events_until_their_run_ends(follow, monkeypatch, state, taken):
    of_run = {"source_dag_id": "d", "source_run_id": "manual__2024-01-01T00:00:00+00:00"}
    assert [follow((1, 0), **of_run), follow((2, 5000)), follow((3, 9000), **of_run)] == [[], [2], []]

    monkeypatch.setattr(Instance, "state", state)

    assert [follow(), follow()] == [taken, []]


@pytest.mark.parametrize("follow", [True], indirect=True)
def test_a_remote_instances_events_are_delivered_once_when_their_failed_run_is_fixed(follow, monkeypatch):
    def for_a_while():
        return [taken for _ in range(asset_polling.POLLS_PER_RECHECK) for taken in follow()]

    monkeypatch.setattr(Instance, "state", "failed")
    assert follow((1, 0), (2, 1), source_dag_id="d", source_run_id="one") == [-1, -2]
    assert (follow((3, 9000)), for_a_while()) == ([3], [])

    monkeypatch.setattr(Instance, "state", "success")

    assert (for_a_while(), for_a_while()) == ([1, 2], [])


def test_a_pattern_includes_the_folders_that_it_matches(inbox):
    watch = Watch(inbox / "day=*")
    (inbox / "day=1").mkdir()
    (inbox / "day=1/a.csv").write_text("1")

    assert watch.settled() == ["day=1/a.csv"]


def test_over_http_the_login_is_used_and_only_not_found_means_absent(monkeypatch):
    class Site(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(int(self.path[1:]) if self.headers["Authorization"] == "Basic YTpi" else 401)
            self.send_header("Content-Length", "1")
            self.send_header("ETag", "1")
            self.end_headers()

        do_GET = do_HEAD

    with servers.http(Site) as address:
        monkeypatch.setenv(
            "AIRFLOW_CONN_SITE", json.dumps({"conn_type": "http", "host": address, "login": "a", "password": "b"})
        )

        assert [len(FileLocation(f"{address}/{status}", "site").files()) for status in (200, 404)] == [1, 0]
        with pytest.raises(ConnectionError, match="503"):
            FileLocation(f"{address}/503", "site").files()
