"""Why something is not running, or failed."""

from pydantic import BaseModel

from windward.model.access import Right
from windward.scheduler.reading import queries
from windward.web import diagnosis
from windward.web.api.shapes import Whole, routes
from windward.web.guard import Visiting, needs

router = routes("DAGs")


class Cause(BaseModel):
    dag_id: str
    dag_run_id: str | None
    task_id: str | None
    map_index: int | None
    state: str
    reason: str
    error: str | None
    in_the_way: list[str]


class Causes(BaseModel):
    causes: list[Cause]


@router.get("/dags/{dag_id}/why")
@needs(Right.READ)
def get_why(
    visit: Visiting,
    dag_id: str,
    dag_run_id: str | None = None,
    task_id: str | None = None,
    map_index: Whole | None = None,
) -> Causes:
    """A chain in which each cause is explained by the next. A task with no run is taken in the latest."""
    visit.dag(dag_id)
    if task_id is not None:
        chain = diagnosis.of_task(visit, queries.run(visit.tx, dag_id, dag_run_id), task_id, map_index)
    elif dag_run_id is not None:
        chain = diagnosis.of_run(visit, visit.run(dag_id, dag_run_id))
    else:
        chain = diagnosis.of_dag(visit, dag_id)
    causes = [
        Cause(
            dag_id=each.dag_id,
            dag_run_id=each.run_id,
            task_id=each.task.task_id if each.task else None,
            map_index=each.task.map_index if each.task else None,
            state=each.state,
            reason=each.text,
            error=str(each.failure) if each.failure else None,
            in_the_way=each.items,
        )
        for each in chain
    ]
    return Causes(causes=causes)
