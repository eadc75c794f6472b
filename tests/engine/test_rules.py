import json
from pathlib import Path

from windward.engine.rules import Tally, Verdict, judge
from windward.model.states import TaskState, TriggerRule

ROWS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "vectors/trigger_rules.jsonl").read_text().splitlines()
]
VERDICTS = {
    "run": Verdict.RUN,
    "wait": Verdict.WAIT,
    "skipped": Verdict.SKIP,
    "upstream_failed": Verdict.UPSTREAM_FAILED,
}


def tally(states):
    counted = Tally(pending=len(states))
    for state in states:
        if state != "running":
            counted.settle(TaskState(state))
    return counted


def test_every_recorded_decision_of_airflow_is_ours():
    def ours(row):
        setups = row.get("setups", [])
        return judge(TriggerRule(row["rule"]), tally(row["upstream"] + setups), tally(setups))

    assert len(ROWS) == 1752
    assert [row for row in ROWS if ours(row) is not VERDICTS[row["decision"]]] == []
