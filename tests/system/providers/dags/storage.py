from airflow import DAG
from airflow.contrib.sensors.sftp_sensor import SFTPSensor
from airflow.decorators import task
from airflow.hooks.base import BaseHook
from airflow.hooks.S3_hook import S3Hook
from airflow.models import Variable
from airflow.providers.amazon.aws.operators.s3 import S3CreateObjectOperator
from airflow.providers.amazon.aws.sensors.s3 import S3KeySensor, S3PrefixSensor
from airflow.providers.common.sql.sensors.sql import SqlSensor
from airflow.providers.postgres.operators.postgres import PostgresOperator
from airflow.providers.sftp.operators.sftp import SFTPOperator
from airflow.providers.ssh.operators.ssh import SSHOperator

with DAG("s3", schedule=None):
    arrived = S3KeySensor(task_id="deferred", bucket_key="s3://windward/in/0.txt", deferrable=True, poke_interval=0.2)

    @task
    def when_deferred(dag_run):
        import time

        while dag_run.get_task_instance("deferred").state != "deferred":
            time.sleep(0.1)

    put = S3CreateObjectOperator.partial(task_id="put", s3_bucket="windward", data="{{ dag.dag_id }}")

    @task
    def read():
        return [S3Hook().read_key("in/1.txt", "windward"), type(BaseHook.get_hook("aws_default")).__name__]

    written = put.expand(s3_key=["in/0.txt", "in/1.txt"])
    when_deferred() >> written
    [arrived, written] >> S3PrefixSensor(task_id="prefix", bucket_name="windward", prefix="in") >> read()

with DAG("postgres", schedule=None, default_args={"postgres_conn_id": "db", "conn_id": "db"}):

    @task.sql
    def read():
        return "SELECT n, '{{ dag.dag_id }}' FROM t"

    create = PostgresOperator(task_id="create", sql=["CREATE TABLE t (n NUMERIC)", "INSERT INTO t VALUES (7)"])
    create >> SqlSensor(task_id="filled", sql="SELECT COUNT(*) FROM t") >> read()

with DAG("ssh", schedule=None, default_args={"ssh_conn_id": "box"}):
    there = "{{ var.value.scratch }}/there.txt"
    (
        SFTPOperator(task_id="put", local_filepath=__file__, remote_filepath=there)
        >> SFTPSensor(task_id="seen", sftp_conn_id="files", path=there)
        >> SFTPSensor(task_id="deferred", sftp_conn_id="files", path=there, deferrable=True)
        >> SSHOperator(task_id="read", command=f"head -c 12 {there}")
    )

with DAG("backend", schedule=None):

    @task
    def read():
        print("The password is", (connection := BaseHook.get_connection("kept_outside")).password)
        return [connection.host, Variable.get("scratch") != "", Variable.get("region")]

    read()
