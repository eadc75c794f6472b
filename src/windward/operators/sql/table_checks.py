"""Checks that are described as data, and that write their own queries."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

from windward.model.errors import suggestion
from windward.operators.sql.operators import BaseSQLOperator, first_cell
from windward.sdk.context import Context
from windward.sdk.exceptions import InvalidArgumentError

_MEASURES: Mapping[str, str] = {
    "null_check": "COUNT(*) - COUNT({column})",
    "distinct_check": "COUNT(DISTINCT {column})",
    "unique_check": "COUNT({column}) - COUNT(DISTINCT {column})",
    "min": "MIN({column})",
    "max": "MAX({column})",
}
_LOWER: Mapping[str, Callable[[Any, Any], bool]] = {"greater_than": operator.gt, "geq_to": operator.ge}
_UPPER: Mapping[str, Callable[[Any, Any], bool]] = {"less_than": operator.lt, "leq_to": operator.le}
_CONDITIONS = ("equal_to", *_LOWER, *_UPPER)


class TableCheck(BaseSQLOperator):
    """One query for each check, since a UNION would force their results into one type."""

    def __init__(self, *, table: str, partition_clause: str | None, accept_none: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.partition_clause = partition_clause
        self.accept_none = accept_none

    def _source(self, check: Mapping[str, Any]) -> str:
        given = (self.partition_clause, check.get("partition_clause"))
        clauses = [clause for clause in given if clause and clause.strip()]
        if any(";" in clause for clause in clauses):
            raise ValueError(f"A partition_clause of task {self.task_id!r} has a semicolon. Give only a condition.")
        return self.table + " WHERE " * bool(clauses) + " AND ".join(f"({clause})" for clause in clauses)

    def _value_of(self, sql: str) -> Any:
        return first_cell(self.get_db_hook().get_first(sql))

    def _refuse_unknown(self, what: str, given: Collection[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                fix = suggestion(name, known, f"Use one of: {', '.join(known)}.")
                raise InvalidArgumentError(f"Task {self.task_id!r} has the unknown {what} {name!r}. {fix}")

    def _conclude(self, problems: list[str]) -> None:
        if problems:
            self._raise_exception(f"The check of {self.table} failed: {'; '.join(problems)}.")
        self.log.info("Every check of %s holds.", self.table)


class SQLColumnCheckOperator(TableCheck):
    """Takes `{column: {measure: {condition: value}}}`, as in `{"price": {"min": {"geq_to": 0}}}`."""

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
        """With `accept_none`, the NULL that an empty table gives counts as 0."""
        super().__init__(table=table, partition_clause=partition_clause, accept_none=accept_none, **kwargs)
        self.column_mapping = column_mapping
        for column, measure, check in self._checks() if isinstance(column_mapping, Mapping) else ():
            self._validate(column, measure, check)

    def execute(self, context: Context) -> None:
        problems = []
        for column, measure, check in self._checks():
            expression = self.column_checks[measure].format(column=column)
            value = self._value_of(f"SELECT {expression} FROM {self._source(check)}")
            value = 0 if value is None and self.accept_none else value
            if value is None or not _holds(check, value):
                wanted = " and ".join(f"{name} {check[name]}" for name in _CONDITIONS if name in check)
                problems.append(f"{measure} of {column} is {value}, but must be {wanted}")
        self._conclude(problems)

    def _checks(self) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
        for column, measures in self.column_mapping.items():
            for measure, check in measures.items():
                yield column, measure, check

    def _validate(self, column: str, measure: str, check: Mapping[str, Any]) -> None:
        self._refuse_unknown("column check", [measure], self.column_checks)
        self._refuse_unknown("condition", check, [*_CONDITIONS, "tolerance", "partition_clause"])
        lower, upper = ([name for name in side if name in check] for side in (_LOWER, _UPPER))
        where = f"In task {self.task_id!r}, {measure} of {column}"
        if ("equal_to" in check) == bool(lower or upper) or len(lower) > 1 or len(upper) > 1:
            raise ValueError(f"{where} needs either equal_to, or a lower bound, an upper bound or one of each.")
        if lower and upper:
            low, high = check[lower[0]], check[upper[0]]
            if not (_LOWER[lower[0]](high, low) and _UPPER[upper[0]](low, high)):
                raise ValueError(f"{where} cannot be both {lower[0]} {low} and {upper[0]} {high}.")


class SQLTableCheckOperator(TableCheck):
    """Takes `{name: {"check_statement": condition}}`. A condition is on every row, or on aggregates."""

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
        """With `accept_none`, a condition on rows holds where there are none."""
        super().__init__(table=table, partition_clause=partition_clause, accept_none=accept_none, **kwargs)
        self.checks = checks
        for name, check in checks.items() if isinstance(checks, Mapping) else ():
            self._refuse_unknown("key in a check", check, ["check_statement", "partition_clause"])
            if "check_statement" not in check:
                raise InvalidArgumentError(f"In task {self.task_id!r}, the check {name!r} needs a check_statement.")

    def execute(self, context: Context) -> None:
        problems = []
        for name, check in self.checks.items():
            verdicts = f"SELECT CASE WHEN {check['check_statement']} THEN 1 ELSE 0 END AS ok FROM {self._source(check)}"
            worst = self._value_of(f"SELECT MIN(ok) FROM ({verdicts}) verdicts")
            if worst is None and not self.accept_none:
                problems.append(f"{name} had no rows to check, which only accept_none=True allows")
            elif worst == 0:
                problems.append(f"{name} ({check['check_statement']}) does not hold")
        self._conclude(problems)


def _holds(check: Mapping[str, Any], value: Any) -> bool:
    value = float(value) if isinstance(value, Decimal) else value

    def widened(name: str, direction: int) -> Any:
        bound = float(check[name]) if isinstance(check[name], Decimal) else check[name]
        return bound + direction * abs(bound) * check["tolerance"] if check.get("tolerance") else bound

    if "equal_to" in check:
        low, high = widened("equal_to", -1), widened("equal_to", 1)
        return bool(value == low if low == high else low <= value <= high)
    sides = ((_LOWER, -1), (_UPPER, 1))
    return all(test(value, widened(name, way)) for side, way in sides for name, test in side.items() if name in check)
