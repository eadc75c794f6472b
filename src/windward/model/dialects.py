"""What the same source means in Airflow 2 and in Airflow 3."""

from datetime import timedelta
from enum import IntEnum

from msgspec import Struct


class Dialect(IntEnum):
    TWO = 2
    THREE = 3

    @property
    def rules(self) -> "DialectRules":
        return _RULES[self]


class DialectRules(Struct, frozen=True, kw_only=True):
    """One column of the table of differences. Code asks for a rule, never for a version."""

    default_schedule: timedelta | None
    catchup: bool
    #: A cron or a delta covers the period before it fires, rather than an instant.
    data_intervals: bool
    schedule_needs_start_date: bool
    #: Manual and asset-triggered runs get a logical date even when nobody gave one.
    always_has_logical_date: bool
    #: Run ids carry the logical date, rather than the time at which the run fell due.
    names_runs_by_logical_date: bool
    asset_term: str
    max_active_tasks_spans_runs: bool
    ignore_first_depends_on_past: bool
    #: `xcom_pull` without `task_ids` searches the whole run, and leaves out what is missing.
    xcom_pull_searches_run: bool
    #: A tuple inside a list or dict comes back from XCom as a tuple, rather than a list.
    keeps_nested_tuples: bool
    #: The context has `execution_date`, `next_ds` and their kin.
    legacy_context: bool
    #: `a >> empty_group >> b` puts b after a.
    bridges_empty_groups: bool
    #: `dag.start_date` falls back on the one in `default_args`.
    inherits_default_start_date: bool
    checks_slas: bool
    #: `dagrun_timeout` also skips the tasks that were not yet ready, rather than leave them with no state.
    timeout_skips_unready: bool
    #: A run that a task triggers has a type of its own, rather than `manual`.
    has_operator_run_type: bool
    #: A deferral that runs out of time raises a timeout, rather than a plain deferral error.
    has_deferral_timeout_error: bool
    missing_variable_is_key_error: bool
    #: `sys.exit(0)` in a task counts as success.
    clean_exit_succeeds: bool
    #: After a change of cron, the first new interval may start before the last old one did.
    cron_rewinds: bool
    #: Without catch-up, months are counted from the start date, rather than as 30-day blocks since 1970.
    months_from_start: bool
    ignore_file_syntax: str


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
    ),
}


class DialectSign(Struct, frozen=True):
    """A piece of source that shows which Airflow a file was written for."""

    dialect: Dialect
    what: str
    path: str
    line: int
    #: False for Windward's own imports, which say nothing about the neighbouring files.
    from_airflow: bool = True


class DialectEvidence(Struct, frozen=True):
    """What a file and its local imports say about their dialect."""

    decisive: DialectSign | None = None
    #: Usual in one dialect, but possible in both.
    hint: DialectSign | None = None
