"""A DAG's tasks, as its file defines them."""

from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from windward.model.access import Right
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.records import Dag
from windward.model.spec import TaskSpec
from windward.store.search import Search
from windward.web.api.searching import page_of
from windward.web.api.shapes import Counted, routes
from windward.web.guard import Visiting, needs
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Tasks")

_ORDERS = (
    "task_id",
    "task_display_name",
    "owner",
    "start_date",
    "end_date",
    "pool",
    "queue",
    "priority_weight",
    "retries",
)


class Length(BaseModel):
    kind: str = Field(default="TimeDelta", serialization_alias="__type")
    days: int
    seconds: int
    microseconds: int


class Task(BaseModel):
    task_id: str
    task_display_name: str
    owner: str
    start_date: datetime | None
    end_date: datetime | None
    trigger_rule: str
    depends_on_past: bool
    wait_for_downstream: bool
    retries: int
    queue: str
    pool: str
    pool_slots: int
    execution_timeout: Length | None
    retry_delay: Length | None
    retry_exponential_backoff: float
    priority_weight: int
    weight_rule: str
    template_fields: list[str]
    downstream_task_ids: list[str]
    doc_md: str | None
    operator_name: str
    class_ref: dict[str, str]
    is_mapped: bool
    extra_links: list[str]
    ui_color: None = None
    ui_fgcolor: None = None
    params: None = None


class Tasks(Counted):
    tasks: list[Task]


@router.get("/dags/{dag_id}/tasks")
@needs(Right.READ)
def get_tasks(visit: Visiting, dag_id: str, order_by: str = "task_id") -> Tasks:
    if order_by.removeprefix("-") not in _ORDERS:
        raise WindwardError(f"order_by cannot be {order_by[:50]!r}. Use one of: {', '.join(_ORDERS)}.")
    dag = visit.dag(dag_id)
    specs = visit.graph(dag).spec.tasks
    page = page_of((_task(visit, dag, spec) for spec in specs), Search(order=[order_by], limit=len(specs)))
    return Tasks(tasks=page.rows, total_entries=page.total)


@router.get("/dags/{dag_id}/tasks/{task_id}")
@needs(Right.READ)
def get_task(visit: Visiting, dag_id: str, task_id: str) -> Task:
    dag = visit.dag(dag_id)
    if task_id not in (known := visit.graph(dag).tasks):
        raise NotFoundError(f"DAG {dag_id!r} has no task {task_id!r}. {suggestion(task_id, known)}".strip())
    return _task(visit, dag, known[task_id])


def _task(visit: Visit, dag: Dag, spec: TaskSpec) -> Task:
    return Task(
        task_id=spec.task_id,
        task_display_name=spec.display_name or spec.task_id,
        owner=spec.owner,
        start_date=spec.start or dag.spec.timing.start,
        end_date=spec.end or dag.spec.timing.end,
        trigger_rule=spec.trigger_rule,
        depends_on_past=spec.depends_on_past,
        wait_for_downstream=spec.wait_for_downstream,
        retries=spec.retries,
        queue=spec.queue,
        pool=spec.pool,
        pool_slots=spec.pool_slots,
        execution_timeout=_length(spec.timeout),
        retry_delay=_length(spec.retry_delay),
        retry_exponential_backoff=spec.retry_factor,
        priority_weight=spec.priority_weight,
        weight_rule=spec.weight_rule,
        template_fields=list(spec.template_fields),
        downstream_task_ids=sorted(visit.graph(dag).children[spec.task_id]),
        doc_md=shown(visit, spec.doc),
        operator_name=spec.operator,
        class_ref={"class_name": spec.operator},
        is_mapped=spec.map_length is not None,
        extra_links=list(spec.links),
    )


def _length(time: timedelta | None) -> Length | None:
    return None if time is None else Length(days=time.days, seconds=time.seconds, microseconds=time.microseconds)
