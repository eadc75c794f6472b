"""The chain of `windward why`, as far as one user may follow it."""

from dataclasses import replace

from windward.model.records import Run
from windward.scheduler.reading import why, why_assets, wording
from windward.scheduler.reading.lineage import Declared
from windward.scheduler.reading.why import Cause
from windward.web.showing import masked
from windward.web.visit import Visit


def of_dag(visit: Visit, dag_id: str) -> list[Cause]:
    return _visible(visit, why.of_dag(visit.tx, dag_id, server_is_up=True))


def of_run(visit: Visit, run: Run) -> list[Cause]:
    return _visible(visit, why.of_run(visit.tx, run, server_is_up=True))


def of_task(visit: Visit, run: Run, task_id: str, map_index: int | None) -> list[Cause]:
    return _visible(visit, why.of_task(visit.tx, run, task_id, map_index, server_is_up=True))


def problems_of(visit: Visit, found: Declared) -> list[str]:
    """What keeps its watchers and its consumers' gates from looking at it."""
    troubled = [each for each in visit.troubled_assets if each.uri == found.asset.uri]
    dags = map(visit.dag, dict.fromkeys(dag_id for dag_id, _ in found.uses)) if troubled else ()
    said = (masked(visit.masker, text) for dag in dags for _, text in why_assets.troubles(troubled, dag))
    return list(dict.fromkeys(said))


def subject(cause: Cause) -> str:
    return " ".join(filter(None, (cause.dag_id, cause.run_id, wording.task_name(cause.task) if cause.task else None)))


def sentence(cause: Cause) -> str:
    said = "; ".join(str(each) for each in (cause.text, cause.failure, *cause.items) if each)
    return ": ".join(filter(None, (cause.state, said)))


def _visible(visit: Visit, chain: list[Cause]) -> list[Cause]:
    kept: list[Cause] = []
    for cause in chain:
        reason = visit.reason(cause.reason)
        if reason and reason != cause.reason:
            cause = replace(cause, reason=reason, text=reason.phrase)
        items = [masked(visit.masker, item) for item in cause.items]
        failure = cause.failure and cause.failure.masked(visit.masker.mask)
        kept.append(replace(cause, text=masked(visit.masker, cause.text), failure=failure, items=items))
    return kept
