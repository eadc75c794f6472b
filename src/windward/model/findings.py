"""Mistakes in a DAG file that show without running a task."""

from enum import StrEnum

from msgspec import Struct


class LintRule(StrEnum):
    DOES_NOT_LOAD = "does-not-load"
    MISSING_IMPORT = "missing-import"
    SLOW_IMPORT = "slow-import"
    NEVER_CALLED = "never-called"
    NOT_TEMPLATED = "not-templated"
    BAD_TEMPLATE = "bad-template"
    MOVING_START_DATE = "moving-start-date"
    SKIPPED_JOIN = "skipped-join"
    OUTSIDE_SCOPE = "outside-scope"
    MISSING_POOL = "missing-pool"
    MISSING_CONNECTION = "missing-connection"
    MISSING_VARIABLE = "missing-variable"
    SENSOR_NEVER_MET = "sensor-never-met"
    UNKNOWN_DAG = "unknown-dag"
    NO_PRODUCER = "no-producer"
    UNCLEAR_DIALECT = "unclear-dialect"
    NO_EFFECT = "no-effect"


class Finding(Struct, frozen=True, order=True):
    path: str
    line: int
    mistake: LintRule
    #: The cause, and then the fix.
    message: str
    #: It goes wrong wherever the file runs. Anything else may be meant, or be set up elsewhere.
    is_error: bool = False
