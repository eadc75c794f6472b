"""Keeps what watchers and gates last saw of their assets, and what stops them from looking."""

from windward.model.records import AssetCursor
from windward.scheduler.messages import AssetProblem
from windward.scheduler.step import Step


def begun(step: Step, key: str, uri: str, dag_id: str | None = None) -> AssetCursor:
    if key not in step.state.observations:
        step.state.observations[key] = AssetCursor(id=key, uri=uri, dag_id=dag_id, since=step.now)
        step.changes.add(step.state.observations[key])
    return step.state.observations[key]


def forget(step: Step, seen: AssetCursor) -> None:
    step.changes.remove(step.state.observations.pop(seen.id))
    step.state.alarms.cancel(seen)


def set_problem(step: Step, seen: AssetCursor, problem: str | None) -> None:
    if bool(problem) != bool(seen.problem):
        step.actions.notices.append(AssetProblem(seen.uri, problem))
    step.changes.update(seen, problem=problem, problem_since=(seen.problem_since or step.now) if problem else None)
