"""Ids and edges for repeated, unprefixed and empty groups, groups with lists, Labels and returned tasks."""

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Label, TaskGroup, chain, task, task_group


def empty(name):
    return EmptyOperator(task_id=name)


def pair(name, **kwargs):
    with TaskGroup(name, **kwargs) as group:
        empty("a") >> empty("b")
    return group


with DAG("a3_group_ids", schedule=None) as ids:
    for _ in range(3):
        pair("same", add_suffix_on_collision=True)
    with TaskGroup("outer") as outer:
        pair("bare", prefix_group_id=False)
        for _ in range(2):
            task(lambda: None, task_id="again")()
    with TaskGroup("plain", prefix_group_id=False):
        inner = pair("inner")
    probe.parsed("groups", [sorted(outer.children), inner.group_id, inner.child_id("x"), ids.get_task("inner.a").label])

with DAG("a3_group_lists", schedule=None) as lists:
    pair("fan") >> [empty("x"), pair("y")]
    [empty("p"), pair("q")] >> pair("join")
    pair("left") << empty("right")
    chain(empty("c1"), [pair("c2"), pair("c3")], empty("c4"))
    empty("from") >> Label("go") >> pair("labelled") >> Label("on") >> [empty("to1"), empty("to2")]

with DAG("a3_group_empty", schedule=None) as hollow:
    empty("before") >> TaskGroup("nothing") >> empty("after")
    early = empty("early")
    with TaskGroup("late") as late:
        early >> late
        empty("added_after_the_edge")
    late >> empty("end")

with DAG("a3_group_returns", schedule=None) as returns:

    @task_group
    def steps(give_back):
        last = task(lambda: 1, task_id="first")() >> task(lambda: 2, task_id="last")()
        empty("loose")
        return last if give_back else None

    empty("start") >> steps.override(group_id="task")(True) >> steps.override(group_id="group")(False) >> empty("end")

for graph in (ids, lists, hollow, returns):
    probe.edges(graph)
