"""The chain of `windward why`, as far as one user may follow it."""

from dataclasses import replace

from windward.model.records import Run
from windward.queries import deliveries, formatting, why
from windward.queries.lineage import DeclaredAsset
from windward.queries.why import Cause
from windward.web.core.context import RequestContext
from windward.web.core.masking import mask_text


def explain_dag(visit: RequestContext, dag_id: str) -> list[Cause]:
    return _visible(visit, why.explain_dag(visit.tx, dag_id, server_is_up=True))


def explain_run(visit: RequestContext, run: Run) -> list[Cause]:
    return _visible(visit, why.explain_run(visit.tx, run, server_is_up=True))


def explain_task(visit: RequestContext, run: Run, task_id: str, map_index: int | None) -> list[Cause]:
    return _visible(visit, why.explain_task(visit.tx, run, task_id, map_index, server_is_up=True))


def asset_errors(visit: RequestContext, found: DeclaredAsset) -> list[str]:
    """What keeps its watchers and its consumers' gates from looking at it."""
    troubled = [each for each in visit.troubled_assets if each.uri == found.asset.uri]
    dags = map(visit.dag, dict.fromkeys(dag_id for dag_id, _ in found.uses)) if troubled else ()
    said = (mask_text(visit.masker, text) for dag in dags for _, text in deliveries.describe_errors(troubled, dag))
    return list(dict.fromkeys(said))


def subject(cause: Cause) -> str:
    return " ".join(
        filter(None, (cause.dag_id, cause.run_id, formatting.task_name(cause.task) if cause.task else None))
    )


def sentence(cause: Cause) -> str:
    said = "; ".join(str(each) for each in (cause.text, cause.failure, *cause.items) if each)
    return ": ".join(filter(None, (cause.state, said)))


def _visible(visit: RequestContext, chain: list[Cause]) -> list[Cause]:
    kept: list[Cause] = []
    for cause in chain:
        reason = visit.reason(cause.reason)
        if reason and reason != cause.reason:
            cause = replace(cause, reason=reason, text=reason.phrase)
        items = [mask_text(visit.masker, item) for item in cause.items]
        failure = cause.failure and cause.failure.masked(visit.masker.mask)
        kept.append(replace(cause, text=mask_text(visit.masker, cause.text), failure=failure, items=items))
    return kept
