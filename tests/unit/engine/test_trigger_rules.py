import json

from windward.engine.state import StateCounts
from windward.engine.trigger_rules import Decision, evaluate_rule
from windward.model.states import TaskState, TriggerRule

from support.instance import ROOT

ROWS = [json.loads(line) for line in (ROOT / "tests/conformance/vectors/trigger_rules.jsonl").read_text().splitlines()]
DECISIONS = {
    "run": Decision.RUN,
    "wait": Decision.WAIT,
    "skipped": Decision.SKIP,
    "upstream_failed": Decision.UPSTREAM_FAILED,
}


def count_states(states):
    counted = StateCounts(pending=len(states))
    for state in states:
        if state != "running":
            counted.finish(TaskState(state))
    return counted


def test_every_decision_matches_airflows_recording():
    def ours(row):
        setups = row.get("setups", [])
        return evaluate_rule(TriggerRule(row["rule"]), count_states(row["upstream"] + setups), count_states(setups))

    assert len(ROWS) == 1752
    assert [row for row in ROWS if ours(row) is not DECISIONS[row["decision"]]] == []
