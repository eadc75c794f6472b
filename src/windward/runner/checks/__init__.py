"""Looks for the classic mistakes as a file is loaded. In doubt it says nothing, since a false alarm costs trust."""

import contextlib
import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from windward.model.findings import Finding
from windward.protocol.jobs import Described
from windward.runner.checks import functions, imports, joins, start_dates, templates
from windward.sdk.dag import DAG

#: Of one kind, in one file or DAG.
MOST = 50


def of_file(path: str, dags: list[DAG] | None) -> list[Finding]:
    """`dags` is None if the file has failed."""
    return _gathered(imports.missing(path, dags), () if dags is None else functions.never_called(path, dags))


def with_findings(described: Described, dag: DAG) -> Described:
    spec, named = described.spec, {(each.kind, each.name) for each in described.spec.mentions}
    found = _gathered(templates.mistakes(dag, spec), start_dates.moving(dag, spec), joins.always_skipped(dag))
    looked_up = [each for each in functions.lookups(dag) if (each.kind, each.name) not in named]
    return replace(described, spec=replace(spec, findings=tuple(found), mentions=(*spec.mentions, *looked_up)))


def _gathered(*checks: Iterable[Finding]) -> list[Finding]:
    found: dict[tuple[object, ...], Finding] = {}
    for check in checks:
        # A check reads users' objects, which can raise anything. That must not keep a sound DAG from loading.
        with contextlib.suppress(Exception):
            for each in itertools.islice(_once_a_line(check), MOST):
                found[each.path, each.line, each.message] = each
    return sorted(each for each in found.values() if (each.path + each.message).isprintable())


def _once_a_line(findings: Iterable[Finding]) -> Iterable[Finding]:
    """A loop makes the same mistake in each of its tasks."""
    seen = set()
    for each in findings:
        if (key := (each.path, each.line, each.mistake, each.message.partition(": ")[2] or each.message)) not in seen:
            seen.add(key)
            yield each
