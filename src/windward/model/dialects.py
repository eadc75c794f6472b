"""The differences between how Airflow 2 and Airflow 3 interpret the same DAG file."""

from datetime import timedelta
from enum import IntEnum

from msgspec import Struct

#: How the name of a DAG file in YAML ends. Only Airflow 3 has that format.
YAML_SUFFIXES = (".yaml", ".yml")


class Dialect(IntEnum):
    """The major version of Airflow whose behaviour a DAG gets."""

    TWO = 2
    THREE = 3

    @property
    def rules(self) -> "DialectRules":
        return _RULES[self]


class DialectRules(Struct, frozen=True, kw_only=True):
    """The behaviour of one dialect. Code checks a rule here instead of comparing versions."""

    default_schedule: timedelta | None
    catchup: bool
    #: A cron or timedelta schedule covers the period before each tick, rather than the instant of the tick.
    data_intervals: bool
    schedule_needs_start_date: bool
    #: Manual and asset-triggered runs get a logical date even if none was given.
    always_has_logical_date: bool
    #: Run ids contain the logical date, rather than `run_after`.
    names_runs_by_logical_date: bool
    asset_term: str
    max_active_tasks_spans_runs: bool
    ignore_first_depends_on_past: bool
    #: `xcom_pull` without `task_ids` searches the whole run, and omits missing values.
    xcom_pull_searches_run: bool
    #: A tuple inside a list or dict comes back from XCom as a tuple, rather than a list.
    keeps_nested_tuples: bool
    #: The template context has `execution_date`, `next_ds` and the other deprecated keys.
    legacy_context: bool
    #: `a >> empty_group >> b` makes b depend on a.
    bridges_empty_groups: bool
    #: `dag.start_date` defaults to the one in `default_args`.
    inherits_default_start_date: bool
    checks_slas: bool
    #: `dagrun_timeout` also skips the tasks that were not ready yet, instead of leaving them without a state.
    timeout_skips_unready: bool
    #: A run triggered by a task has the type `operator_triggered`, rather than `manual`.
    has_operator_run_type: bool
    #: A deferral that times out raises a timeout error, rather than a general deferral error.
    has_deferral_timeout_error: bool
    missing_variable_is_key_error: bool
    #: `sys.exit(0)` in a task counts as success.
    clean_exit_succeeds: bool
    #: After the cron changes, the first new interval may start before the last old one did.
    cron_rewinds: bool
    #: Without catch-up, months are counted from the start date, rather than as 30-day blocks since 1970.
    months_from_start: bool
    ignore_file_syntax: str
    #: An XCom backend gives and gets JSON as bytes, rather than plain data.
    xcom_backends_store_bytes: bool
    #: `task_instance_mutation_hook` is also called in the task's process, where it can change the operator.
    mutates_in_task_process: bool


_RULES = {
    Dialect.TWO: DialectRules(
        default_schedule=timedelta(days=1),
        catchup=True,
        data_intervals=True,
        schedule_needs_start_date=True,
        always_has_logical_date=True,
        names_runs_by_logical_date=True,
        asset_term="dataset",
        max_active_tasks_spans_runs=True,
        ignore_first_depends_on_past=True,
        xcom_pull_searches_run=True,
        keeps_nested_tuples=False,
        legacy_context=True,
        bridges_empty_groups=False,
        inherits_default_start_date=False,
        checks_slas=True,
        timeout_skips_unready=False,
        has_operator_run_type=False,
        has_deferral_timeout_error=False,
        missing_variable_is_key_error=True,
        clean_exit_succeeds=True,
        cron_rewinds=True,
        months_from_start=False,
        ignore_file_syntax="regexp",
        xcom_backends_store_bytes=True,
        mutates_in_task_process=True,
    ),
    Dialect.THREE: DialectRules(
        default_schedule=None,
        catchup=False,
        data_intervals=False,
        schedule_needs_start_date=False,
        always_has_logical_date=False,
        names_runs_by_logical_date=False,
        asset_term="asset",
        max_active_tasks_spans_runs=False,
        ignore_first_depends_on_past=False,
        xcom_pull_searches_run=False,
        keeps_nested_tuples=True,
        legacy_context=False,
        bridges_empty_groups=True,
        inherits_default_start_date=True,
        checks_slas=False,
        timeout_skips_unready=True,
        has_operator_run_type=True,
        has_deferral_timeout_error=True,
        missing_variable_is_key_error=False,
        clean_exit_succeeds=False,
        cron_rewinds=False,
        months_from_start=True,
        ignore_file_syntax="glob",
        xcom_backends_store_bytes=False,
        mutates_in_task_process=False,
    ),
}


class DialectSign(Struct, frozen=True):
    """A line of source code that shows which Airflow version a file was written for."""

    dialect: Dialect
    what: str
    path: str
    line: int
    #: False for an import from `windward`, which says nothing about the other files in the folder.
    from_airflow: bool = True


class DialectEvidence(Struct, frozen=True):
    """The signs of a dialect found in a file and its local imports."""

    #: A sign that is valid in only one dialect.
    decisive: DialectSign | None = None
    #: A sign that is typical of one dialect, but valid in both.
    hint: DialectSign | None = None
