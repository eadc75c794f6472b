"""Operators that fail unless a query gives what is expected."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from windward.operators.sql.hook import Parameters
from windward.operators.sql.operators import BaseSQLOperator
from windward.sdk.context import Context
from windward.sdk.exceptions import InvalidArgumentError

_RATIOS: Mapping[str, Callable[[float, float], float]] = {
    "max_over_min": lambda now, then: max(now, then) / min(now, then),
    "relative_diff": lambda now, then: abs(now - then) / then,
}


class QueryCheck(BaseSQLOperator):
    template_ext: Sequence[str] = (".hql", ".sql")
    template_fields_renderers: Mapping[str, str] = {"sql": "sql"}
    ui_color = "#fff7e6"

    def _first_row(self, sql: str, parameters: Parameters = None) -> list[Any]:
        # Hooks of users' own may take nothing but the statement.
        row = self.get_db_hook().get_first(sql, *([parameters] if parameters else []))
        if not row:
            self._raise_exception(f"The query gave no row to check: {sql}")
        cells = list(row.values() if isinstance(row, Mapping) else row)
        self.log.info("Got: %s", cells)
        return cells


class SQLCheckOperator(QueryCheck):
    """Every value in the query's first row must be true: not NULL, 0, false or empty."""

    template_fields: Collection[str] = ("sql", *BaseSQLOperator.template_fields)

    def __init__(self, *, sql: str, parameters: Parameters = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.parameters = parameters

    def execute(self, context: Context) -> None:
        if not all(row := self._first_row(self.sql, self.parameters)):
            self._raise_exception(f"The check failed: not all of {row} is true. The query was: {self.sql}")


class SQLValueCheckOperator(QueryCheck):
    """Every value in the query's first row must be `pass_value`, give or take the fraction `tolerance` of it."""

    template_fields: Collection[str] = ("sql", "pass_value", *BaseSQLOperator.template_fields)

    def __init__(
        self, *, sql: str, pass_value: Any, tolerance: Any = None, parameters: Parameters = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.pass_value = pass_value
        self.parameters = parameters
        self.tol = number(tolerance)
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
        if (wanted := number(str(self.pass_value))) is None:
            return str(cell) == str(self.pass_value)
        low, high = sorted([wanted * (1 - (self.tol or 0)), wanted * (1 + (self.tol or 0))])
        return (value := number(cell)) is not None and low <= value <= high


class SQLThresholdCheckOperator(QueryCheck):
    """The query's first value must lie between two bounds, each a number or a query, or be one of them."""

    template_fields: Collection[str] = ("sql", "min_threshold", "max_threshold", *BaseSQLOperator.template_fields)

    def __init__(self, *, sql: str, min_threshold: Any, max_threshold: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.min_threshold = min_threshold
        self.max_threshold = max_threshold

    def execute(self, context: Context) -> None:
        result = self._first_row(self.sql)[0]
        low, high = (
            self._first_row(bound)[0] if number(bound) is None else number(bound)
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
        """Override it to record each check's figures elsewhere."""


class SQLIntervalCheckOperator(QueryCheck):
    """For each metric, the ratio between the run's day and `days_back` days before it must be below its threshold."""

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
        """With `ignore_zero`, a metric that is 0 on either day passes."""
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
        # Templates, like the SQL that users write. What they put in is only ever a date.
        query = f"SELECT {', '.join(self.metrics_sorted)} FROM {table} WHERE {date_filter_column}="
        self.sql1 = query + "'{{ ds }}'"
        self.sql2 = query + f"'{{{{ macros.ds_add(ds, {self.days_back}) }}}}'"

    def execute(self, context: Context) -> None:
        rows = zip(self.metrics_sorted, self._first_row(self.sql1), self._first_row(self.sql2), strict=True)
        if problems := [problem for row in rows if (problem := self._problem(*row))]:
            self._raise_exception(f"The check of {self.table} failed: {'; '.join(problems)}.")

    def _problem(self, metric: str, now: Any, then: Any) -> str | None:
        change = f"{metric} went from {then} to {now}"
        if now == 0 or then == 0:
            return None if self.ignore_zero else f"{change}, and 0 gives no ratio"
        if now is None or then is None:
            return f"{change}, and NULL gives no ratio"
        ratio, limit = self.ratio_formulas[self.ratio_formula](float(now), float(then)), self.metrics_thresholds[metric]
        return None if ratio < limit else f"{change}, a ratio of {ratio:g}, which is not below {limit}"


def number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _comparable(value: Any) -> Any:
    """Numbers as floats, since Decimal("0.1") is less than 0.1. Dates stay as they are."""
    return value if number(value) is None else number(value)
