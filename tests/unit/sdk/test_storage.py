import copy
import gzip
import json
import pickle
import shutil
import stat
import sys
from datetime import datetime

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry, get_filesystem_class as real_class

from windward import DAG, Asset, task
from windward.protocol import values
from windward.sdk import storage
from windward.sdk.exceptions import AirflowException, AirflowNotFoundException
from windward.sdk.storage import CLOUDS, ObjectStoragePath, attach


class Mock(MemoryFileSystem):
    """Keeps its options, and its files apart from every other instance's."""

    cachable = False

    def __init__(self, **options):
        super().__init__()
        self.options, self.store, self.pseudo_dirs = options, {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])

    def sign(self, path, expiration=100):
        return f"signed:{path}:{expiration}"


@pytest.fixture(autouse=True)
def only_mocks(empty_home, monkeypatch):
    """No test can reach a real store, whatever is installed."""
    before = dict(_registry)
    fsspec.register_implementation("mock", Mock)
    # Not registered, since UPath would then read their URLs as it reads memory://.
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda name: Mock if name in CLOUDS else real_class(name))
    monkeypatch.setattr(storage, "_attached", {})
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    yield
    _registry.clear()
    _registry.update(before)


@pytest.fixture
def places(tmp_path):
    attach("memory", conn_id="other", fs=Mock())
    urls = {
        "plain": tmp_path / "p",
        "file": f"file://{tmp_path}/f",
        "memory": "memory://m",
        "other": "memory://other@o",
    }
    made = {name: ObjectStoragePath(url) for name, url in urls.items()}
    for each in made.values():
        each.mkdir()
    return made


@pytest.fixture(params=["plain", "file", "memory", "other"])
def base(request, places):
    return places[request.param]


@pytest.fixture
def connection(monkeypatch):
    return lambda conn_id, **fields: monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(fields))


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def test_a_path_has_the_parts_of_its_url():
    path = ObjectStoragePath("s3://lake@bucket/raw/a#1?.csv")

    assert (path.conn_id, path.bucket, path.container, path.namespace) == ("lake", "bucket", "bucket", "s3://bucket")
    assert (path.key, path.path, path.suffix) == ("raw/a#1?.csv", "bucket/raw/a#1?.csv", ".csv")
    assert path == ObjectStoragePath("s3://bucket/raw/a#1?.csv", conn_id="lake")
    assert path != ObjectStoragePath("s3://bucket/raw/a#1?.csv")


def test_derived_paths_keep_the_connection_and_look_nothing_up(monkeypatch):
    monkeypatch.setattr(storage, "get_fs", None)
    base = ObjectStoragePath("s3://bucket/raw", conn_id="lake")
    elsewhere = ObjectStoragePath("gs://other/x/y.csv")

    derived = [
        base / "y.csv",
        base / elsewhere.relative_to("gs://other/x"),
        (base / "a" / "b").parent.with_name("y").with_suffix(".csv"),
        ObjectStoragePath(base, "y.csv"),
        copy.deepcopy(base).joinpath("y.csv"),
    ]

    assert set(map(str, derived)) == {"s3://lake@bucket/raw/y.csv"}
    assert all(each.samestore(base) and each.is_relative_to(base) for each in derived)


def test_a_missing_connection_shows_at_the_first_use():
    path = ObjectStoragePath("s3://lake@bucket") / "a"

    with pytest.raises(AirflowNotFoundException, match="no connection 'lake'"):
        path.exists()


def test_a_local_path_needs_no_connection(tmp_path):
    assert ObjectStoragePath(f"file://{tmp_path}", conn_id="lake").is_dir()


def test_of_two_connections_each_airflow_takes_its_own(both_dialects):
    assert ObjectStoragePath("s3://url@b/k", conn_id="arg").conn_id == ("arg" if both_dialects.dialect == 2 else "url")


def test_an_azure_container_is_not_taken_for_a_connection():
    path = ObjectStoragePath("abfs://box@acme.dfs.core.windows.net/a.csv")

    assert (path.conn_id, path.container, path.key) == (None, "box", "a.csv")
    assert path.fs.options == {"account_name": "acme"}


@pytest.mark.parametrize(
    ("url", "message"), [("memroy://b/k", "Did you mean 'memory'"), ("s3://me:pw@b/k", r"^s3://\*\*\*@b/k holds a")]
)
def test_a_bad_url_is_rejected(url, message):
    with pytest.raises(ValueError, match=message):
        ObjectStoragePath(url)


def test_files_are_written_listed_and_read(base):
    fill(base, "a.csv", "deep/b.csv", "c.txt")
    with (base / "a.csv").open("ab") as file:
        file.write(b"\ntwo\nthree\n")

    assert sorted(base.iterdir()) == [base / "a.csv", base / "c.txt", base / "deep"]
    assert [each.read_text() for each in base.glob("deep/*.csv")] == ["deep/b.csv"]
    assert (base / "a.csv").read_block(0, 7, delimiter=b"\n") == b"a.csv\ntwo\n"


def test_open_takes_the_options_of_fsspec(base):
    with (base / "a.gz").open("w", compression="gzip", encoding="utf-8") as file:
        file.write("안녕")

    assert gzip.decompress((base / "a.gz").read_bytes()).decode() == "안녕"


def test_status_is_a_dict_with_the_attributes_of_os_stat(base):
    (path := base / "a").write_bytes(b"12345")
    status, marks = path.stat(), (path.ukey(), path.checksum())

    assert (status["size"], status.st_size, path.size(), status["conn_id"]) == (5, 5, 5, base.conn_id)
    assert (stat.S_ISREG(status.st_mode), stat.S_ISDIR(base.stat().st_mode)) == (True, True)
    assert path.samefile(str(path))
    path.write_bytes(b"1")
    assert (path.ukey() != marks[0], path.checksum() != marks[1]) == (True, True)


def test_signing_is_left_to_the_store():
    assert ObjectStoragePath("s3://b/k").sign(60) == "signed:b/k:60"


@pytest.mark.parametrize("where", ["plain", "file", "memory", "other"])
def test_a_file_is_copied_and_moved_between_any_two_stores(base, places, where):
    fill(base, "from/a[1]", "from/a1")
    source, target = base / "from" / "a[1]", places[where] / "to"
    fill(target, "inner/b", "b")

    source.copy(target / "b")
    source.copy(target)
    source.move_into(target / "inner")

    assert files(target) == ["a[1]", "b", "inner/a[1]", "inner/b"]
    assert ((target / "b").read_text(), files(base / "from")) == ("from/a[1]", ["a1"])


@pytest.mark.parametrize(
    ("origin", "where"), [("file", "plain"), ("file", "memory"), ("memory", "file"), ("memory", "memory")]
)
def test_a_folder_goes_inside_one_that_exists_and_otherwise_takes_the_name(places, origin, where):
    source, target = places[origin] / "src", places[where] / "to"
    fill(source, "a", "sub/b")

    source.copy(target, recursive=True)
    source.move(target, recursive=True)

    assert (files(target), source.exists()) == (["a", "src/a", "src/sub/b", "sub/b"], False)


def test_between_two_remote_stores_a_folder_keeps_its_whole_key(places):
    fill(places["memory"], "raw/2024/a")

    (places["memory"] / "raw/2024").copy(places["other"] / "out")

    assert files(places["other"]) == ["out/raw/2024/a"]


def test_a_pattern_copies_what_it_matches(base, tmp_path):
    fill(base, "a.csv", "b.csv", "c.txt")

    (base / "*.csv").copy(str(tmp_path / "out"))

    assert files(tmp_path / "out") == ["a.csv", "b.csv"]


@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda base: (base / "d").copy(base / "e"), IsADirectoryError),
        (lambda base: (base / "d").copy(base / "d/e", recursive=True), shutil.SameFileError),
        (lambda base: (base / "d/a").move(base / "d"), shutil.SameFileError),
        (lambda base: (base / "d/a").copy_into(base / "e"), NotADirectoryError),
        (lambda base: (base / "none").move(base / "e"), FileNotFoundError),
        (lambda base: (base / "*/a").move(base / "e"), FileExistsError),
    ],
)
def test_a_transfer_that_makes_no_sense_loses_nothing(base, act, error):
    fill(base, "c/a", "d/a")

    with pytest.raises(error):
        act(base)
    assert files(base) == ["c/a", "d/a"]


def test_replace_overwrites_and_unlink_takes_only_the_file_named(base):
    fill(base, "new", "a1", "a[1]")

    replaced = (base / "new").replace((base / "a1").path)
    (base / "a[1]").unlink()

    assert (replaced, replaced.read_text(), files(base)) == (base / "a1", "new", ["a1"])


@pytest.mark.parametrize("url", ["s3://b/k", "file:///tmp/a b", "/tmp/a", "a/b", "memory://b/k"])
def test_a_path_survives_being_stored(url):
    options = {"anon": True} if "://" in url else {}
    path = ObjectStoragePath(url, conn_id="lake", **options)

    for back in (values.decode(values.encode([path]))[0], pickle.loads(pickle.dumps(path))):
        assert (type(back), back, back.conn_id, back.storage_options) == (type(path), path, "lake", options)


def test_one_task_reads_the_file_whose_path_another_returned(both_dialects, tmp_path):
    seen = []

    @task
    def write(base):
        (base / "a").write_text("hello")
        return base / "a"

    @task
    def read(path):
        seen.append((type(path), path.read_text()))

    with DAG("d", schedule=None) as dag:
        read(write(ObjectStoragePath(tmp_path)))
    dag.test(datetime(2024, 3, 1))

    assert seen == [(ObjectStoragePath, "hello")]


def test_a_path_can_be_a_template():
    path = ObjectStoragePath("s3://lake@b", anon=True) / "{{ ds }}.csv"

    rendered = path.rendered_by(lambda text: text.replace("{{ ds }}", "today"))

    assert rendered == ObjectStoragePath("s3://lake@b/today.csv", anon=True)


def test_a_path_is_an_assets_uri():
    assert Asset(uri=ObjectStoragePath("s3://lake@b") / "k") == Asset("s3://lake@b/k")
    assert Asset(ObjectStoragePath("file:///tmp/k")).uri == "file:///tmp/k"


def test_an_attached_filesystem_serves_a_protocol_of_its_own():
    store = attach("ours", fs=(fs := Mock()))

    (ObjectStoragePath("ours://b") / "k").write_text("x")

    assert (fs.cat("/b/k"), attach("ours")) == (b"x", store)


def test_attached_options_lie_between_the_connections_and_the_paths(connection):
    connection("c", conn_type="other", extra={"a": 1, "b": 1, "c": 1})
    attach("mock", conn_id="c", storage_options={"b": 2, "c": 2})

    assert ObjectStoragePath("mock://c@b/k", c=3).fs.options == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize(
    ("protocol", "fields", "options"),
    [
        (
            "s3",
            {"login": "id", "password": "pw", "extra": {"region_name": "r", "endpoint_url": "u", "verify": "False"}},
            {"key": "id", "secret": "pw", "endpoint_url": "u", "client_kwargs": {"region_name": "r", "verify": False}},
        ),
        ("mock", {"conn_type": "aws", "extra": {"config_kwargs": {"signature_version": "unsigned"}}}, {"anon": True}),
        (
            "gs",
            {"extra": {"extra__google_cloud_platform__project": "p", "keyfile_dict": '{"type": "x"}', "key_path": ""}},
            {"project": "p", "token": {"type": "x"}},
        ),
        ("gs", {}, {"token": "google_default"}),
        ("abfs", {"login": "acme", "password": "pw"}, {"account_name": "acme", "account_key": "pw", "anon": False}),
        (
            "abfs",
            {
                "host": "https://acme.blob.core.windows.net",
                "login": "id",
                "password": "pw",
                "extra": {"tenant_id": "t"},
            },
            {"account_name": "acme", "tenant_id": "t", "client_id": "id", "client_secret": "pw", "anon": False},
        ),
        ("abfs", {"extra": {"connection_string": "all"}}, {"connection_string": "all"}),
        (
            "mock",
            {"conn_type": "sftp", "host": "h", "port": 22, "login": "me", "password": "pw", "extra": {"timeout": 5}},
            {"host": "h", "port": 22, "username": "me", "password": "pw", "timeout": 5},
        ),
    ],
)
def test_a_connection_becomes_the_filesystems_options(connection, protocol, fields, options):
    connection("c", **fields)

    assert ObjectStoragePath(f"{protocol}://c@bucket/key").fs.options == options


def test_without_a_conn_id_the_clouds_default_connection_is_used_if_there_is_one(connection):
    assert ObjectStoragePath("s3://b/k").fs.options == {}
    connection("aws_default", login="id")
    assert ObjectStoragePath("s3://b/k").fs.options == {"key": "id"}


def test_a_login_that_cannot_be_honoured_is_rejected(connection):
    connection("c", conn_type="aws", extra={"role_arn": "reader"})

    with pytest.raises(AirflowException, match="'c' has role_arn"):
        ObjectStoragePath("s3://c@b/k").exists()


def test_a_missing_filesystem_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(fsspec, "get_filesystem_class", real_class)
    path = ObjectStoragePath("s3://b") / "k"

    assert "s3" not in fsspec.registry
    with pytest.raises(ImportError, match="Run `pip install s3fs`"):
        path.exists()
