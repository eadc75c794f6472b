from __future__ import annotations

import os
import subprocess

from airflow.providers.amazon.aws.operators.step_function import StepFunctionStartExecutionOperator
from airflow.providers.cncf.kubernetes.operators.kubernetes_pod import KubernetesPodOperator
from airflow.providers.docker.operators.docker import DockerOperator
from airflow.providers.http.operators.http import SimpleHttpOperator
from airflow.providers.slack.notifications.slack_webhook import send_slack_webhook_notification
from airflow.providers.slack.operators.slack_webhook import SlackWebhookOperator
from airflow.sdk import DAG, Variable, task

with DAG("http", schedule=None):
    SimpleHttpOperator(task_id="read", http_conn_id="site", method="GET", endpoint="/{{ dag.dag_id }}", deferrable=True)

told = send_slack_webhook_notification(slack_webhook_conn_id="slack", text="{{ dag.dag_id }} is done")
with DAG("slack", schedule=None, on_success_callback=told):
    SlackWebhookOperator(task_id="post", slack_webhook_conn_id="slack", message="안녕 from {{ task.task_id }}")

with DAG("link", schedule=None):
    StepFunctionStartExecutionOperator(task_id="start", state_machine_arn="{{ var.value.machine }}")


def run_here(self, context):
    """In place of a container: the command that the decorator has made, with its /tmp elsewhere."""
    scratch = Variable.get("scratch")
    command = self.command.replace("/tmp/", f"{scratch}/")
    subprocess.run(command, shell=True, check=True, env=os.environ | self.environment)
    with open(f"{scratch}/script.out", "rb") as result:
        return self.pickling_library.load(result)


DockerOperator.execute = run_here

with DAG("docker", schedule=None):

    @task.docker(image="python")
    def read(word: Unknown, times):  # noqa: F821
        return {"said": word * times}

    read("{{ dag.dag_id }}", times=2)

with DAG("kubernetes", schedule=None, default_args={"kubernetes_conn_id": "cluster", "get_logs": False}):
    pod = {"image": "python", "namespace": "windward-tasks", "startup_check_interval_seconds": 1}
    KubernetesPodOperator(
        task_id="deferred",
        cmds=["sh", "-c"],
        arguments=["sleep 2; echo $TEAM > {{ var.value.scratch }}/pod.txt"],
        deferrable=True,
        poll_interval=0.5,
        **pod,
    )

    @task.kubernetes(**pod)
    def write(path):
        with open(path, "w") as file:
            file.write("from a function")

    write("{{ var.value.scratch }}/function.txt")
