"""Findings of lint rules: errors in a DAG file that show without running a task."""

from enum import StrEnum

from msgspec import Struct


class LintRule(StrEnum):
    """The kinds of finding, by the names that `windward check` shows."""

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


class Finding(Struct, frozen=True, order=True, rename={"rule": "mistake"}):
    """One problem that a lint rule has found at a line of a file."""

    path: str
    line: int
    rule: LintRule
    #: The cause, and then the fix.
    message: str
    #: True if it fails wherever the file runs. A warning may be intended, or be set up elsewhere.
    is_error: bool = False
