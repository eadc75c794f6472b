"""Turn plans into the source of DAG files."""

import hashlib
from itertools import groupby

from conformance.differential.plans import Group, Task, plan

#: A compromise: every task parses its whole file, and Airflow starts a process for every file.
DAGS_PER_FILE = 5

_IMPORTS = {
    2: """
from airflow import DAG
from airflow.decorators import task, task_group
from airflow.exceptions import AirflowFailException, AirflowSkipException
from airflow.operators.empty import EmptyOperator
""",
    3: """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
""",
}

_PRELUDE = """
import json
import os
from datetime import datetime, timedelta

ONCE = {"schedule": "@once", "start_date": datetime(2024, 1, 1), "default_args": {"retry_delay": timedelta(0)}}


def act(does, gives=None, item=None, other=None, reads=None, ti=None):
    name = ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]"
    with open(os.path.join(os.environ["DIFFERENTIAL_TRIES"], ti.dag_id), "a") as file:
        file.write(json.dumps([name, ti.try_number, item, other, reads], default=list) + "\\n")
    outcome = does[ti.map_index % len(does)]
    if outcome == "skip":
        raise AirflowSkipException("as planned")
    if outcome == "fatal":
        raise AirflowFailException("as planned")
    if outcome == "fail" or (outcome == "flaky" and ti.try_number == 1):
        raise ValueError("as planned")
    if outcome != "none":
        return gives[ti.map_index % len(gives)] if gives else name
"""

_DECORATORS = {"work": "task", "branch": "task.branch", "short_circuit": "task.short_circuit"}


def dag_id(seed):
    return f"seed_{seed}"


def file_of(seeds, dialect):
    return "\n\n".join([_IMPORTS[dialect].lstrip() + _PRELUDE, *(dag_of(seed, dialect) for seed in seeds)])


def files_of(seeds, dialect):
    """Return the source of the seeds' files by file name."""
    batches = (seeds[start : start + DAGS_PER_FILE] for start in range(0, len(seeds), DAGS_PER_FILE))
    return {f"from_{batch[0]}.py": file_of(batch, dialect) for batch in batches}


def digest(seed, dialect):
    """Return a hash of the seed's file. A recording is valid only while it matches."""
    return hashlib.sha256(file_of([seed], dialect).encode()).hexdigest()[:6]


def dag_of(seed, dialect):
    lines = []
    for group, tasks in groupby(plan(seed, dialect), lambda task: task.group):
        body = [line for task in tasks for line in _task(task)]
        lines += _group(group, body) if group else body
    return "\n    ".join([f"with DAG({dag_id(seed)!r}, **ONCE):", "t = {}", *lines]) + "\n"


def _group(group, body):
    mapped = group.over is not None
    yield "@task_group"
    yield f"def {group.name}({'item' if mapped else ''}):"
    yield from (f"    {line}" for line in body)
    yield f"{_text(group)} = {group.name}" + (f".expand(item={_text(group.over)})" if mapped else "()")
    if group.after:
        yield f"{_text(group.after)} >> {_text(group)}"


def _task(task):
    options = _arguments(task_id=task.name, trigger_rule=task.rule != "all_success" and task.rule, retries=task.retries)
    if task.kind == "short_circuit":
        options += f", ignore_downstream_trigger_rules={task.skips_all}"
    if task.kind == "empty":
        made = f"EmptyOperator({options})"
    else:
        given = _arguments(does=task.does, gives=task.gives, reads=task.reads)
        if task.takes_item:
            given += ", item=item"
        over = ", ".join(f"{name}={_text(values)}" for name, values in zip(("item", "other"), task.over, strict=False))
        made = f"{_DECORATORS[task.kind]}({options})(act)" + (
            f".partial({given}).expand({over})" if over else f"({given})"
        )
    if task.role:
        made += f".as_{task.role}({_arguments(on_failure_fail_dagrun=task.fails_run)})"
    yield f"{_text(task)} = {made}"
    yield from (f"{_text(upstream)} >> {_text(task)}" for upstream in task.after)


def _arguments(**given):
    return ", ".join(f"{name}={_text(value)}" for name, value in given.items() if value)


def _text(value):
    return f"t[{value.name!r}]" if isinstance(value, Task | Group) else repr(value)
