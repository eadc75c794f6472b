import json

from windward.engine.trigger_rules import Decision, StateCounts, evaluate_rule
from windward.model.states import TaskState, TriggerRule

from support.instance import ROOT

ROWS = [json.loads(line) for line in (ROOT / "tests/conformance/vectors/trigger_rules.jsonl").read_text().splitlines()]
VERDICTS = {
    "run": Decision.RUN,
    "wait": Decision.WAIT,
    "skipped": Decision.SKIP,
    "upstream_failed": Decision.UPSTREAM_FAILED,
}


def tally(states):
    counted = StateCounts(pending=len(states))
    for state in states:
        if state != "running":
            counted.settle(TaskState(state))
    return counted


def test_every_decision_matches_airflows_recording():
    def ours(row):
        setups = row.get("setups", [])
        return evaluate_rule(TriggerRule(row["rule"]), tally(row["upstream"] + setups), tally(setups))

    assert len(ROWS) == 1752
    assert [row for row in ROWS if ours(row) is not VERDICTS[row["decision"]]] == []
