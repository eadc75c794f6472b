"""ObjectStoragePath on local files: writing, listing, copying, and a trip through XCom."""

from datetime import datetime

import probe
from airflow.sdk import DAG, ObjectStoragePath, task

BASE = ObjectStoragePath(f"file://{probe.path('store')}")

with DAG("a3_object_storage", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def write(ds=None):
        folder = BASE / "in"
        folder.mkdir(parents=True, exist_ok=True)
        target = folder / f"{ds}.csv"
        with target.open("w") as out:
            out.write("a,b\n")
        (folder / "other.txt").write_bytes(b"x")
        return target

    @task
    def read(path):
        probe.record("path", [isinstance(path, ObjectStoragePath), path.protocol, path.name, path.stem, path.suffix])
        probe.record("content", [path.read_text(), path.stat().st_size, path.is_file(), path.parent.is_dir()])
        path.copy(path.with_suffix(".bak"))
        (path.parent / "other.txt").unlink()
        probe.record("listed", sorted(p.name for p in path.parent.iterdir()))
        probe.record("globbed", [p.name for p in BASE.glob("*/*.csv")])

    read(write())
