"""What Airflow gave, kept by seed: a line for each, after one that names the version."""

import json
from pathlib import Path

from differential.writing import digest

FOLDER = Path(__file__).parent / "recorded"


def read(dialect):
    """The results by seed, less those whose DAG would now be another."""
    path = FOLDER / f"airflow{dialect}.jsonl"
    lines = path.read_text("utf-8").splitlines()[1:] if path.exists() else []
    return {seed: result for seed, mark, result in map(json.loads, lines) if mark == digest(seed, dialect)}


def write(dialect, version, results):
    rows = [{"recorded_on": version}, *([seed, digest(seed, dialect), results[seed]] for seed in sorted(results))]
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (FOLDER / f"airflow{dialect}.jsonl").write_text(text, "utf-8")
