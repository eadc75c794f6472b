"""Run random DAGs on Airflow and on Windward, and compare the results."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from conformance.differential import dag_source, nested_dags, recordings, systems
from conformance.differential.comparison import compare
from conformance.differential.plans import plan


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m conformance.differential", description=__doc__)
    add = parser.add_argument
    add("dialect", type=int, choices=[2, 3])
    add("seeds", nargs="*", type=seed_range, help="such as 7 or 0-99 (default: all that are recorded)")
    add("--airflow", type=Path, help="the `airflow` command to run (default: use the recording)")
    add("--record", action="store_true", help="add Airflow's results to the recording")
    add("--edges", action="store_true", help="compare the edges of nested setups, teardowns and groups; run nothing")
    add("--show", action="store_true", help="only print the DAG file")
    arguments = parser.parse_args()
    if arguments.record and not arguments.airflow:
        parser.error("--record needs --airflow")
    return arguments


def checked_version(airflow, dialect, folder):
    version = systems.version_of(airflow, folder)
    if not version.startswith(f"{dialect}."):
        sys.exit(f"{airflow} is version {version}, not {dialect}.")
    return version


def compare_edges(arguments, seeds, expected, folder):
    dialect, counts = arguments.dialect, Counter()
    if arguments.airflow:
        airflow = arguments.airflow.absolute()
        version = checked_version(airflow, dialect, folder)
        expected = expected | systems.edges_on_airflow(airflow, seeds, dialect, folder / "airflow")
        if arguments.record:
            recordings.write(dialect, version, expected, "edges")
    for seed in seeds:
        if expected[seed] is None:
            counts["rejected"] += 1
            continue
        difference = {*expected[seed].split()} ^ {*systems.edges_on_windward(seed, dialect).split()}
        if difference:
            print(f"Seed {seed}, only one has {' '.join(sorted(difference))}")
        counts["different" if difference else "same"] += 1
    shutil.rmtree(folder)
    print(f"{counts['same']} the same, {counts['rejected']} rejected by Airflow, {counts['different']} different")
    return int(counts["different"] > 0)


def run_on_airflow(arguments, seeds, recorded, folder):
    airflow, dialect, results = arguments.airflow.absolute(), arguments.dialect, {}
    version = checked_version(airflow, dialect, folder)
    with contextlib.closing(systems.on_airflow(airflow, seeds, dialect, folder / "airflow")) as answers:
        for seed, result in answers:
            results[seed] = result
            if arguments.record:
                recordings.write(dialect, version, recorded | results)
    return results


def main():
    arguments = parse_arguments()
    dialect, recorded = arguments.dialect, recordings.read(arguments.dialect, "edges" if arguments.edges else "runs")
    seeds = sorted({seed for span in arguments.seeds for seed in span} or recorded)
    if arguments.show and arguments.edges:
        print(*(nested_dags.file_of(seed, dialect) for seed in seeds), sep="\n")
        return 0
    if arguments.show:
        print(dag_source.file_of(seeds, dialect))
        return 0
    if not seeds or (not arguments.airflow and {*seeds} - {*recorded}):
        sys.exit("Name seeds that are recorded, or give --airflow.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="differential-"))
    if arguments.edges:
        return compare_edges(arguments, seeds, recorded, folder)
    expected = run_on_airflow(arguments, seeds, recorded, folder) if arguments.airflow else recorded
    counts = Counter()
    for seed, result in systems.on_windward(seeds, dialect, folder / "windward"):
        findings = compare(plan(seed, dialect), dialect, expected[seed], result)
        for finding in findings:
            print(f"Seed {seed}, {finding}", flush=True)
        if not findings:
            counts["same"] += 1
        elif all(finding.known_cause for finding in findings):
            counts["known"] += 1
        else:
            counts["different"] += 1
    shutil.rmtree(folder)
    print(f"{counts['same']} the same, {counts['known']} with known differences, {counts['different']} different")
    return int(counts["different"] > 0)


sys.exit(main())
