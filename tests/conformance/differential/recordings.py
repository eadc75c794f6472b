"""Read and write Airflow's recorded results. The first line names its version, and each other line holds one seed."""

import json
from pathlib import Path

from conformance.differential import dag_source, nested_dags

FOLDER = Path(__file__).parent / "recorded"
#: For each kind of recording, the start of its file's name and the digest of a seed's DAG.
KINDS = {"runs": ("airflow", dag_source.digest), "edges": ("edges_airflow", nested_dags.digest)}


def read(dialect, kind="runs"):
    """Return the results by seed, without those whose DAG has changed since they were recorded."""
    stem, digest = KINDS[kind]
    path = FOLDER / f"{stem}{dialect}.jsonl"
    lines = path.read_text("utf-8").splitlines()[1:] if path.exists() else []
    return {
        seed: result
        for seed, recorded_digest, result in map(json.loads, lines)
        if recorded_digest == digest(seed, dialect)
    }


def write(dialect, version, results, kind="runs"):
    stem, digest = KINDS[kind]
    rows = [{"recorded_on": version}, *([seed, digest(seed, dialect), results[seed]] for seed in sorted(results))]
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (FOLDER / f"{stem}{dialect}.jsonl").write_text(text, "utf-8")
