"""The recorded DAGs give the same results on Windward as they did on Airflow."""

import pytest

from conformance.differential import recordings, systems
from conformance.differential.comparison import compare
from conformance.differential.plans import plan


@pytest.mark.drill
@pytest.mark.parametrize("dialect", [2, 3])
def test_random_dags_end_as_on_airflow(tmp_path, dialect):
    recorded = recordings.read(dialect)
    seeds = sorted(recorded)[:: len(recorded) // 30]

    ours = dict(systems.on_windward(seeds, dialect, tmp_path))

    findings = [
        (seed, finding)
        for seed in seeds
        for finding in compare(plan(seed, dialect), dialect, recorded[seed], ours[seed])
    ]
    assert [f"Seed {seed}, {finding}" for seed, finding in findings if not finding.known_cause] == []


def test_a_changed_state_is_a_difference():
    seed, result = next(row for row in recordings.read(3).items() if row[1].get("t0") == ["success", [1]])

    findings = compare(plan(seed, 3), 3, result, result | {"t0": ["failed", [1]]})

    assert [(finding.subject, finding.known_cause) for finding in findings] == [("t0", None)]


@pytest.mark.parametrize("dialect", [2, 3])
def test_nested_setups_teardowns_and_groups_get_the_edges_that_airflow_gives(dialect):
    recorded = recordings.read(dialect, "edges")
    expected = {seed: edges for seed, edges in recorded.items() if edges is not None}

    ours = {seed: systems.edges_on_windward(seed, dialect) for seed in expected}

    assert len(recorded) == 500
    assert ours == expected
