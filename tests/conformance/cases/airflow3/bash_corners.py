"""Bash cwd, lists of skip codes, blank and stderr output, pipelines, and the context in the environment."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task

COMMANDS = {
    "cwd": {"bash_command": 'basename "$PWD"', "cwd": probe.path("")},
    "missing_cwd": {"bash_command": "true", "cwd": probe.path("nope")},
    "default_cwd_is_empty": {"bash_command": "ls -A | wc -l"},
    "skip_list": {"bash_command": "exit 4", "skip_on_exit_code": [3, 4]},
    "skip_off": {"bash_command": "exit 99", "skip_on_exit_code": None},
    "no_output": {"bash_command": "true"},
    "blank_last_line": {"bash_command": "echo a; echo"},
    "spaces": {"bash_command": "printf '  a b  '"},
    "stderr": {"bash_command": "echo out; echo err >&2"},
    "no_errexit": {"bash_command": "false; false | echo went on"},
    "context": {
        "bash_command": "echo $AIRFLOW_CTX_DAG_ID $AIRFLOW_CTX_TASK_ID $AIRFLOW_CTX_DAG_RUN_ID $A",
        "env": {"A": "$B"},
    },
}

with DAG("a3_bash_corners", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(trigger_rule="all_done")
    def report(ti=None):
        for name in COMMANDS:
            probe.record(name, ti.xcom_pull(task_ids=name))

    [BashOperator(task_id=name, **arguments) for name, arguments in COMMANDS.items()] >> report()
