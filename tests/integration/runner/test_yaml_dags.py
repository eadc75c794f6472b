"""DAG files in YAML. What a valid file gives was compared with Airflow 3.4.1."""

from datetime import UTC, datetime, timedelta

import pytest

from windward.runner.yaml_dags import SCHEMA, load_dags
from windward.sdk.parse_context import InvalidDagError

HEAD = f"$schema: {SCHEMA}\ndag_id: d\n"
BASH = "airflow.providers.standard.operators.bash.BashOperator"
GREETINGS = f"""
{HEAD}
templates:
  shell: {{uses: {BASH}}}
tasks:
  - id: show
    extends: shell
    with:
      bash_command: {{$f: show.sh}}
      env: {{FIRST: {{$x: first}}, PLAIN: "{{{{ run_id }}}}", RENDERED: {{$t: "{{{{ run_id }}}}"}}}}
  - id: first
    extends: shell
    with: {{bash_command: "echo '{{{{ kept }}}}'"}}
"""


@pytest.fixture
def load(airflow3, tmp_path):
    return lambda body: load_dags(str(tmp_path / "d.yaml"), (HEAD + body).encode())


def test_a_server_runs_a_yaml_dag_and_leaves_other_yaml_files_alone(windward):
    windward.write("greetings.yml", GREETINGS)
    windward.write("show.sh", 'echo "$FIRST|$PLAIN|$RENDERED|{{ raw }}"')
    windward.write("dbt_project.yml", "name: dag of airflow\n")
    windward.write("broken.yaml", HEAD.replace(": d\n", ": e\n") + "tasks:\n  - {id: a, needs: [b]}\n")
    windward.start()

    windward.run("dags", "unpause", "d")
    windward.run("dags", "trigger", "d", "-r", "one")
    [run] = windward.wait_for_runs("d")

    assert (run.state, run.dialect) == ("success", 3)
    assert "{{ kept }}|{{ run_id }}|one|{{ raw }}" in windward.log("d", "show")
    [row] = windward.rows("dags", "list-import-errors", status=1)
    assert "broken.yaml" in row["filepath"]
    assert "There is no task 'b'" in row["error"]


def test_check_reports_an_unmarked_template_and_an_importer_that_is_not_called(windward):
    windward.write("d.yaml", HEAD + f"tasks: [{{id: a, uses: {BASH}, with: {{bash_command: 'echo {{{{ ds }}}}'}}}}]")
    importers = '["airflow.sdk.importers.yaml_importer.YamlDagImporter", {"classpath": "shop.TomlImporter"}]'

    report = windward.run("check", AIRFLOW__DAG_PROCESSOR__DAG_IMPORTER_CONFIGS=importers).stdout

    assert "write {$t: TEXT}" in report
    assert "shop.TomlImporter" in report
    assert "YamlDagImporter" not in report


def test_text_becomes_the_duration_or_the_time_that_an_argument_takes(load):
    [dag] = load("""
start_date: 2024-01-01
dagrun_timeout: P1DT2H
schedule: {uses: airflow.sdk.DeltaTriggerTimetable, with: {delta: 1w}}
tasks:
  - id: wait
    uses: airflow.providers.standard.sensors.external_task.ExternalTaskSensor
    retry_delay: 1h30m
    end_date: "2024-02-01T09:00:00+09:00"
    with: {external_dag_id: 2d, execution_delta: 2d}
  - {id: pause, uses: airflow.providers.standard.sensors.time_delta.TimeDeltaSensor, with: {delta: 90s}}
""")

    [task, pause] = dag.tasks
    assert pause.delta == timedelta(seconds=90)
    assert (dag.start_date, dag.dagrun_timeout) == (datetime(2024, 1, 1, tzinfo=UTC), timedelta(hours=26))
    assert (task.retry_delay, task.end_date) == (timedelta(minutes=90), datetime(2024, 2, 1, tzinfo=UTC))
    assert (task.external_dag_id, task.execution_delta) == ("2d", timedelta(days=2))


def test_a_later_template_wins_and_only_with_is_merged(load):
    [dag, second] = load(f"""
templates:
  base: {{uses: {BASH}, retries: 1, with: {{bash_command: base, cwd: /base, env: {{A: a}}}}}}
  more: {{extends: base, retries: 2, with: {{bash_command: more}}}}
tasks:
  - {{id: a, extends: [base, more], with: {{env: {{B: b}}}}}}
---
{HEAD}
---
""")

    [task] = dag.tasks
    assert (task.retries, task.bash_command, task.cwd, task.env) == (2, "more", "/base", {"B": "b"})
    assert second.tasks == []


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("{id: b, needs: [c]}", "There is no task 'c'"),
        ("{id: a}", "Two tasks have the id 'a'"),
        ("{uses: x.Y}", "`id` must be text, and is missing"),
        ("{id: b, retries: 1, retries: 2}", "'retries' is given twice"),
        ("{id: b, retry_delay: soon}", "Write a duration as 90s"),
        ("{id: b, extends: none}", "There is no template 'none'"),
        ("{id: b, run: {}}", "other languages"),
        ("{id: b, outlets: [x]}", "outlets cannot be given in YAML"),
        ("{id: b, uses: BashOperator}", "the whole path"),
        ("{id: b, uses: datetime.date}", "not an operator"),
        (f"{{id: b, uses: {BASH}x}}", "Did you mean 'BashOperator'"),
        (f"{{id: b, uses: {BASH}, with: {{bash_command: {{$x: b}}}}}}", "depends on its own XCom"),
        (f"{{id: b, uses: {BASH}, with: {{bash_command: {{$f: ../x.sh}}}}}}", "outside the folder"),
        (f"{{id: b, uses: {BASH}, with: {{bash_command: {{$f: x.sh}}}}}}", "cannot be read"),
        (f"{{id: b, uses: {BASH}, with: {{bash_command: {{$q: 1}}}}}}", "one of \\$x"),
        (f"{{id: b, uses: {BASH}, with: {{bash_command: x, append_env: {{$x: a}}}}}}", "only a templated argument"),
    ],
)
def test_a_mistake_is_reported_at_its_line(load, task, message):
    with pytest.raises(InvalidDagError, match=message) as caught:
        load(f"tasks:\n  - id: a\n  - {task}\n")

    assert caught.value.place.line == 5
