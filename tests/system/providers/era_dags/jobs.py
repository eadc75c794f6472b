from airflow import DAG
from airflow.decorators import task
from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.trino.hooks.trino import TrinoHook

with DAG("jobs", schedule=None):
    submit = SparkSubmitOperator(
        task_id="submit",
        conn_id="spark",
        application="/jobs/count.py",
        application_args=["{{ dag.dag_id }}", "서울 역"],
        conf={"spark.executor.cores": 2},
        keytab="/keys/etl.keytab",
        principal="etl@EXAMPLE.COM",
    )
    query = SQLExecuteQueryOperator(task_id="query", conn_id="trino", sql="SELECT '{{ task.task_id }}'")

    @task
    def read(rows):
        print("Rows:", [list(row) for row in (*rows, *TrinoHook("trino").get_records("SELECT 'hook'"))])

    submit >> query
    read(query.output)
