"""The loops that a DAG file cannot define, and the edges of those that it can."""

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group


@task
def one(item=None):
    return [1]


@task
def positional(loop):
    return loop


@task
def keyword(*, loop):
    return loop


async def awaited():
    return True


single = task_group(group_id="single")(lambda: one())
empty = task_group(group_id="empty")(lambda: None)
two_ends = task_group(group_id="two_ends")(lambda: [one(), one()])
nested = task_group(group_id="nested")(lambda: single.loop(max_iterations=2))
mapped = task_group(group_id="mapped")(lambda item: single.loop(max_iterations=2))


def expand_from_outside(dag):
    single.loop(max_iterations=2)
    one.expand(item=dag.get_task("single.one").output)
    dag.validate()


def result_in_loop(dag):
    single.loop(max_iterations=2)
    dag.add_result(dag.get_task("single.one").output)
    dag.validate()


def edge_from_inside(dag):
    end = EmptyOperator(task_id="end")
    task_group(group_id="body")(lambda: one() >> end).loop(max_iterations=2)


def named_like_a_task(dag):
    single.loop(max_iterations=2, until=one.function)
    single.loop(max_iterations=2)


ATTEMPTS = {
    "zero": lambda dag: single.loop(max_iterations=0),
    "true": lambda dag: single.loop(max_iterations=True),
    "text": lambda dag: single.loop(max_iterations="3"),
    "until_not_callable": lambda dag: single.loop(max_iterations=2, until=True),
    "until_async": lambda dag: single.loop(max_iterations=2, until=awaited),
    "empty": lambda dag: empty.loop(max_iterations=2),
    "two_ends": lambda dag: two_ends.loop(max_iterations=2),
    "nested": lambda dag: nested.loop(max_iterations=2),
    "in_mapped_group": lambda dag: mapped.expand(item=[1]),
    "positional": lambda dag: task_group(group_id="g")(lambda: positional()).loop(max_iterations=2),
    "positional_outside": lambda dag: positional(1),
    "keyword_outside": lambda dag: keyword(),
    "expand_from_outside": expand_from_outside,
    "result_in_loop": result_in_loop,
    "edge_from_inside": edge_from_inside,
    "named_like_a_task": named_like_a_task,
}


def outcome(name):
    try:
        with DAG(name, auto_register=False) as dag:
            ATTEMPTS[name](dag)
    except Exception as error:
        return type(error).__name__
    return {task.task_id: sorted(task.downstream_task_ids) for task in dag.tasks}


for name in ATTEMPTS:
    probe.parsed(name, outcome(name))

with DAG("a3_loop_refusals", schedule=None):
    one()
