"""Which values are rendered when a classic operator is mapped, strict expand_kwargs, and map_index_template."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, BaseOperator, get_current_context, literal, task


@task
def give(value):
    return value


class Echo(BaseOperator):
    template_fields = ("a", "b")

    def __init__(self, *, a, b="default", plain=None, **kwargs):
        super().__init__(**kwargs)
        self.a, self.b, self.plain = a, b, plain

    def execute(self, context):
        probe.record(f"{self.task_id}[{context['ti'].map_index}]", [self.a, self.b, self.plain, self.retries])


with DAG(
    "a3_mapping_classic",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args={"plain": "from defaults"},
    params={"p": "param"},
):
    Echo.partial(task_id="literal", b="{{ ti.map_index }} {{ params.p }}", retries=2).expand(a=["{{ ds }}", 2])
    Echo.partial(task_id="from_xcom").expand(a=give(literal(["{{ ds }}"])))
    Echo.partial(task_id="not_a_template_field", a=1).expand(plain=["{{ ds }}"])
    Echo.partial(task_id="kwargs").expand_kwargs(give(literal([{"a": 1}, {"a": 2, "b": "{{ ds }}"}])))
    Echo.partial(task_id="strict", a=1).expand_kwargs([{"a": 2}])
    Echo.partial(task_id="lenient", a=1).expand_kwargs([{"a": 2}], strict=False)
    PythonOperator.partial(task_id="op_args", python_callable=lambda a, b: probe.record("op_args", [a, b])).expand(
        op_args=[[1, "{{ ds }}"]]
    )

with DAG("a3_map_index_template", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(map_index_template="{{ label }}")
    def named(value):
        if value:
            get_current_context()["label"] = value

    named.expand(value=["set", None])
