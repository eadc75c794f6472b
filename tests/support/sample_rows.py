"""Sample rows for any table, for tests of the store."""

from datetime import UTC, datetime

import sqlalchemy as sa

from windward.model.events import AssetAliasDeclared
from windward.model.plugins import PluginReport, PluginSource
from windward.model.reasons import Finding, LintRule
from windward.model.schedules import Interval, Never, Timing
from windward.model.spec import DagSpec, Mutation
from windward.model.waits import TimeWait
from windward.store.db.columns import EnumText, StructJson, UserJson, UtcDateTime

#: After 2038, and not on a whole millisecond.
FAR_FUTURE = datetime(2106, 2, 7, 6, 28, 16, 123457, tzinfo=UTC)
UNUSUAL_TEXT = "적재 🚚 \\ ' \" % \0 \1\2 \t\n "


def add(tx, table, **given):
    """Insert a row, with a sample value in each required column that is not given. Default keys match across tables."""
    required = [column for column in table.c if not column.nullable and column.autoincrement is not True]
    tx.execute(table.insert().values({column.name: sample(column) for column in required} | given))


def sample(column):
    """Return a valid value for the column."""
    match column.type:
        case EnumText(kind=members):
            return next(iter(members))
        case StructJson(kind=kind) if kind is DagSpec:
            return DagSpec(dag_id="d", dialect=2, timing=Timing(schedule=Never()))
        case StructJson(kind=kind) if kind is Interval:
            return Interval(FAR_FUTURE, FAR_FUTURE)
        case StructJson(kind=kind) if kind is PluginSource:
            return PluginSource(UNUSUAL_TEXT)
        case StructJson(kind=kind) if kind is PluginReport:
            return PluginReport(hooks=[UNUSUAL_TEXT])
        case StructJson(kind=kind) if kind is Mutation:
            return Mutation(try_number=1, queue=UNUSUAL_TEXT, pool=UNUSUAL_TEXT, pool_slots=1, priority_weight=1)
        case StructJson() if column.name == "change":
            return AssetAliasDeclared(UNUSUAL_TEXT)
        case StructJson() if column.name == "awaited":
            return TimeWait(FAR_FUTURE)
        case StructJson() if column.name in ("alerts", "needs") or column.table.name == "code_version":
            return {}
        case StructJson() if column.name == "findings":
            return [Finding(UNUSUAL_TEXT, 1, LintRule.NO_EFFECT, UNUSUAL_TEXT)]
        case StructJson():
            return [UNUSUAL_TEXT]
        case UserJson():
            return {UNUSUAL_TEXT: 2**70}
        case UtcDateTime():
            return FAR_FUTURE
        case sa.Boolean():
            return False
        case sa.Integer():
            return 1
        case sa.LargeBinary():
            return bytes(range(256))
    return UNUSUAL_TEXT
