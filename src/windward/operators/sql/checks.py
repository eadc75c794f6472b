"""Data quality checks: operators that fail unless a query returns what is expected."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from windward.model.errors import suggestion
from windward.operators.sql.hook import Parameters
from windward.operators.sql.operators import BaseSQLOperator, first_cell
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.execution.context import Context

_RATIOS: Mapping[str, Callable[[float, float], float]] = {
    "max_over_min": lambda now, then: max(now, then) / min(now, then),
    "relative_diff": lambda now, then: abs(now - then) / then,
}
_MEASURES: Mapping[str, str] = {
    "null_check": "COUNT(*) - COUNT({column})",
    "distinct_check": "COUNT(DISTINCT {column})",
    "unique_check": "COUNT({column}) - COUNT(DISTINCT {column})",
    "min": "MIN({column})",
    "max": "MAX({column})",
}
_LOWER_BOUNDS: Mapping[str, Callable[[Any, Any], bool]] = {"greater_than": operator.gt, "geq_to": operator.ge}
_UPPER_BOUNDS: Mapping[str, Callable[[Any, Any], bool]] = {"less_than": operator.lt, "leq_to": operator.le}
_CONDITIONS = ("equal_to", *_LOWER_BOUNDS, *_UPPER_BOUNDS)


class _QueryCheckOperator(BaseSQLOperator):
    """The base of checks on the first row of a query."""

    template_ext: Sequence[str] = (".hql", ".sql")
    template_fields_renderers: Mapping[str, str] = {"sql": "sql"}
    ui_color = "#fff7e6"

    def _first_row(self, sql: str, parameters: Parameters = None) -> list[Any]:
        # A custom hook may accept only the statement.
        row = self.get_db_hook().get_first(sql, *([parameters] if parameters else []))
        if not row:
            self._raise_exception(f"The query gave no row to check: {sql}")
        cells = list(row.values() if isinstance(row, Mapping) else row)
        self.log.info("Got: %s", cells)
        return cells


class SQLCheckOperator(_QueryCheckOperator):
    """Checks that every value in a query's first row is true: not NULL, 0, false or empty."""

    template_fields: Collection[str] = ("sql", *BaseSQLOperator.template_fields)

    def __init__(self, *, sql: str, parameters: Parameters = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.parameters = parameters

    def execute(self, context: Context) -> None:
        row = self._first_row(self.sql, self.parameters)
        if not all(row):
            self._raise_exception(f"The check failed: not all of {row} is true. The query was: {self.sql}")


class SQLValueCheckOperator(_QueryCheckOperator):
    """Checks that every value in a query's first row equals `pass_value`, within the fraction `tolerance` of it."""

    template_fields: Collection[str] = ("sql", "pass_value", *BaseSQLOperator.template_fields)

    def __init__(
        self, *, sql: str, pass_value: Any, tolerance: Any = None, parameters: Parameters = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.pass_value = pass_value
        self.parameters = parameters
        self.tol = _to_float(tolerance)
        if tolerance is not None and self.tol is None:
            raise InvalidArgumentError(f"Task {self.task_id!r} has tolerance={tolerance!r}. Use a fraction, as in 0.1.")

    def execute(self, context: Context) -> None:
        self.check_value(self._first_row(self.sql, self.parameters))

    def check_value(self, records: Sequence[Any]) -> None:
        if not all(map(self._passes, records)):
            within = f", within {self.tol * 100:g}%" if self.tol else ""
            self._raise_exception(
                f"The check failed: got {records}, but expected {self.pass_value}{within}. The query was: {self.sql}"
            )

    def _passes(self, cell: Any) -> bool:
        expected, value = _to_float(str(self.pass_value)), _to_float(cell)
        if expected is None:
            return str(cell) == str(self.pass_value)
        low, high = sorted([expected * (1 - (self.tol or 0)), expected * (1 + (self.tol or 0))])
        return value is not None and low <= value <= high


class SQLThresholdCheckOperator(_QueryCheckOperator):
    """Checks that a query's first value is within two inclusive bounds, each a number or a query."""

    template_fields: Collection[str] = ("sql", "min_threshold", "max_threshold", *BaseSQLOperator.template_fields)

    def __init__(self, *, sql: str, min_threshold: Any, max_threshold: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.min_threshold = min_threshold
        self.max_threshold = max_threshold

    def execute(self, context: Context) -> None:
        result = self._first_row(self.sql)[0]
        low, high = (
            self._first_row(bound)[0] if _to_float(bound) is None else _to_float(bound)
            for bound in (self.min_threshold, self.max_threshold)
        )
        within = None not in (low, result, high) and _comparable(low) <= _comparable(result) <= _comparable(high)
        bounds = {"min_threshold": low, "max_threshold": high}
        self.push({"result": result, "task_id": self.task_id, **bounds, "within_threshold": within})
        if not within:
            self._raise_exception(
                f"The check failed: {result} is not between {low} and {high}. The query was: {self.sql}"
            )

    def push(self, meta_data: dict[str, Any]) -> None:
        """Receive the check's result and bounds. Override it to record them elsewhere."""


class SQLIntervalCheckOperator(_QueryCheckOperator):
    """Checks that each metric's ratio between the run's day and `days_back` days earlier is below its threshold.

    With `ignore_zero`, a metric that is 0 on either day passes.
    """

    template_fields: Collection[str] = ("sql1", "sql2", *BaseSQLOperator.template_fields)
    template_fields_renderers: Mapping[str, str] = {"sql1": "sql", "sql2": "sql"}
    ratio_formulas = _RATIOS

    def __init__(
        self,
        *,
        table: str,
        metrics_thresholds: Mapping[str, float],
        date_filter_column: str = "ds",
        days_back: int = -7,
        ratio_formula: str = "max_over_min",
        ignore_zero: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if ratio_formula not in self.ratio_formulas:
            raise InvalidArgumentError(
                f"Task {self.task_id!r} has the unknown ratio_formula {ratio_formula!r}. "
                f"Use one of: {', '.join(self.ratio_formulas)}."
            )
        self.table = table
        self.metrics_thresholds = metrics_thresholds
        self.metrics_sorted = sorted(metrics_thresholds)
        self.date_filter_column = date_filter_column
        self.days_back = -abs(int(days_back))
        self.ratio_formula = ratio_formula
        self.ignore_zero = ignore_zero
        # These are templates, like the SQL that users write, and they only ever insert a date.
        query = f"SELECT {', '.join(self.metrics_sorted)} FROM {table} WHERE {date_filter_column}="
        self.sql1 = query + "'{{ ds }}'"
        self.sql2 = query + f"'{{{{ macros.ds_add(ds, {self.days_back}) }}}}'"

    def execute(self, context: Context) -> None:
        rows = zip(self.metrics_sorted, self._first_row(self.sql1), self._first_row(self.sql2), strict=True)
        if problems := list(filter(None, (self._problem(*row) for row in rows))):
            self._raise_exception(f"The check of {self.table} failed: {'; '.join(problems)}.")

    def _problem(self, metric: str, now: Any, then: Any) -> str | None:
        change = f"{metric} went from {then} to {now}"
        if now == 0 or then == 0:
            return None if self.ignore_zero else f"{change}, and 0 gives no ratio"
        if now is None or then is None:
            return f"{change}, and NULL gives no ratio"
        ratio, limit = self.ratio_formulas[self.ratio_formula](float(now), float(then)), self.metrics_thresholds[metric]
        return None if ratio < limit else f"{change}, a ratio of {ratio:g}, which is not below {limit}"


class _TableCheckOperator(BaseSQLOperator):
    """The base of checks that build their own queries: one each, since a UNION would force one result type."""

    def __init__(self, *, table: str, partition_clause: str | None, accept_none: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.partition_clause = partition_clause
        self.accept_none = accept_none

    def _from_clause(self, check: Mapping[str, Any]) -> str:
        """Return a check's FROM clause: the table, filtered by the partition clauses."""
        given = (self.partition_clause, check.get("partition_clause"))
        clauses = [clause for clause in given if clause and clause.strip()]
        if any(";" in clause for clause in clauses):
            raise ValueError(f"A partition_clause of task {self.task_id!r} has a semicolon. Give only a condition.")
        condition = " AND ".join(f"({clause})" for clause in clauses)
        return f"{self.table} WHERE {condition}" if condition else self.table

    def _value_of(self, sql: str) -> Any:
        return first_cell(self.get_db_hook().get_first(sql))

    def _reject_unknown(self, what: str, given: Collection[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                fix = suggestion(name, known, f"Use one of: {', '.join(known)}.")
                raise InvalidArgumentError(f"Task {self.task_id!r} has the unknown {what} {name!r}. {fix}")

    def _report(self, problems: list[str]) -> None:
        if problems:
            self._raise_exception(f"The check of {self.table} failed: {'; '.join(problems)}.")
        self.log.info("All checks of %s passed.", self.table)


class SQLColumnCheckOperator(_TableCheckOperator):
    """Checks a table's columns, given a mapping such as `{"price": {"min": {"geq_to": 0}}}`.

    With `accept_none`, the NULL that an empty table gives counts as 0.
    """

    template_fields: Collection[str] = ("table", "partition_clause", "column_mapping", *BaseSQLOperator.template_fields)
    column_checks = _MEASURES

    def __init__(
        self,
        *,
        table: str,
        column_mapping: Mapping[str, Mapping[str, Mapping[str, Any]]],
        partition_clause: str | None = None,
        accept_none: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(table=table, partition_clause=partition_clause, accept_none=accept_none, **kwargs)
        self.column_mapping = column_mapping
        if isinstance(column_mapping, Mapping):  # Otherwise it is a template, or another task's result.
            for column, measure, check in self._checks():
                self._validate(column, measure, check)

    def execute(self, context: Context) -> None:
        problems = []
        for column, measure, check in self._checks():
            expression = self.column_checks[measure].format(column=column)
            value = self._value_of(f"SELECT {expression} FROM {self._from_clause(check)}")
            value = 0 if value is None and self.accept_none else value
            if value is None or not _meets_conditions(check, value):
                expected = " and ".join(f"{name} {check[name]}" for name in _CONDITIONS if name in check)
                problems.append(f"{measure} of {column} is {value}, but must be {expected}")
        self._report(problems)

    def _checks(self) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
        for column, measures in self.column_mapping.items():
            for measure, check in measures.items():
                yield column, measure, check

    def _validate(self, column: str, measure: str, check: Mapping[str, Any]) -> None:
        self._reject_unknown("column check", [measure], self.column_checks)
        self._reject_unknown("condition", check, [*_CONDITIONS, "tolerance", "partition_clause"])
        lower, upper = ([name for name in side if name in check] for side in (_LOWER_BOUNDS, _UPPER_BOUNDS))
        where = f"In task {self.task_id!r}, {measure} of {column}"
        if ("equal_to" in check) == bool(lower or upper) or len(lower) > 1 or len(upper) > 1:
            raise ValueError(f"{where} needs either equal_to, or a lower bound, an upper bound or one of each.")
        if lower and upper:
            low, high = check[lower[0]], check[upper[0]]
            if not (_LOWER_BOUNDS[lower[0]](high, low) and _UPPER_BOUNDS[upper[0]](low, high)):
                raise ValueError(f"{where} cannot be both {lower[0]} {low} and {upper[0]} {high}.")


class SQLTableCheckOperator(_TableCheckOperator):
    """Checks conditions on every row of a table or on its aggregates, given `{name: {"check_statement": sql}}`.

    With `accept_none`, a condition on rows passes if there are no rows.
    """

    template_fields: Collection[str] = ("table", "partition_clause", "checks", *BaseSQLOperator.template_fields)

    def __init__(
        self,
        *,
        table: str,
        checks: Mapping[str, Mapping[str, Any]],
        partition_clause: str | None = None,
        accept_none: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(table=table, partition_clause=partition_clause, accept_none=accept_none, **kwargs)
        self.checks = checks
        if not isinstance(checks, Mapping):  # It is a template, or another task's result.
            return
        for name, check in checks.items():
            self._reject_unknown("key in a check", check, ["check_statement", "partition_clause"])
            if "check_statement" not in check:
                raise InvalidArgumentError(f"In task {self.task_id!r}, the check {name!r} needs a check_statement.")

    def execute(self, context: Context) -> None:
        problems = []
        for name, check in self.checks.items():
            condition = check["check_statement"]
            verdicts = f"SELECT CASE WHEN {condition} THEN 1 ELSE 0 END AS ok FROM {self._from_clause(check)}"
            worst = self._value_of(f"SELECT MIN(ok) FROM ({verdicts}) verdicts")
            if worst is None and not self.accept_none:
                problems.append(f"{name} had no rows to check, which only accept_none=True allows")
            elif worst == 0:
                problems.append(f"{name} ({condition}) does not hold")
        self._report(problems)


def _to_float(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _comparable(value: Any) -> Any:
    """Convert a number to a float, since Decimal("0.1") is less than 0.1. Leave other values, such as dates."""
    return value if _to_float(value) is None else _to_float(value)


def _meets_conditions(check: Mapping[str, Any], value: Any) -> bool:
    """Return whether a value meets a column check's conditions, within its tolerance."""
    value = float(value) if isinstance(value, Decimal) else value

    def widened(name: str, direction: int) -> Any:
        bound = float(check[name]) if isinstance(check[name], Decimal) else check[name]
        return bound + direction * abs(bound) * check["tolerance"] if check.get("tolerance") else bound

    if "equal_to" in check:
        low, high = widened("equal_to", -1), widened("equal_to", 1)
        return bool(value == low if low == high else low <= value <= high)
    lower_holds = all(test(value, widened(name, -1)) for name, test in _LOWER_BOUNDS.items() if name in check)
    return lower_holds and all(test(value, widened(name, 1)) for name, test in _UPPER_BOUNDS.items() if name in check)
