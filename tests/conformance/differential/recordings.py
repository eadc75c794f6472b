"""What Airflow gave, kept by seed: a line for each, after one that names the version."""

import json
from pathlib import Path

from conformance.differential import dag_source, nested_dags

FOLDER = Path(__file__).parent / "recorded"
#: For each kind of recording, the start of its file's name and the digest of a seed's DAG.
KINDS = {"runs": ("airflow", dag_source.digest), "edges": ("edges_airflow", nested_dags.digest)}


def read(dialect, kind="runs"):
    """The results by seed, less those whose DAG would now be another."""
    stem, digest = KINDS[kind]
    path = FOLDER / f"{stem}{dialect}.jsonl"
    lines = path.read_text("utf-8").splitlines()[1:] if path.exists() else []
    return {seed: result for seed, mark, result in map(json.loads, lines) if mark == digest(seed, dialect)}


def write(dialect, version, results, kind="runs"):
    stem, digest = KINDS[kind]
    rows = [{"recorded_on": version}, *([seed, digest(seed, dialect), results[seed]] for seed in sorted(results))]
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (FOLDER / f"{stem}{dialect}.jsonl").write_text(text, "utf-8")
