"""Run the lint rules on a DAG file as it is parsed. A rule that is in doubt reports nothing."""

import contextlib
import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from windward.lint import dag_structure, functions, imports, templates
from windward.model.findings import Finding
from windward.model.spec import ExternalReference
from windward.protocol.jobs import SerializedDag
from windward.sdk.definitions.dag import DAG

#: Of one kind, in one file or DAG.
MOST = 50


def lint_file(path: str, dags: list[DAG] | None) -> list[Finding]:
    """`dags` is None if the file has failed."""
    return _gathered(imports.missing(path, dags), () if dags is None else functions.never_called(path, dags))


def with_findings(described: SerializedDag, dag: DAG) -> SerializedDag:
    spec, reader = described.spec, templates.Reader(dag, described.spec)
    found = _gathered(
        reader.mistakes(),
        templates.in_functions(dag),
        dag_structure.moving(dag, spec),
        dag_structure.always_skipped(dag),
        dag_structure.unwired_work(dag),
    )
    named, looked_up = {(each.kind, each.name) for each in spec.references}, dict[tuple[str, str], ExternalReference]()
    with contextlib.suppress(Exception):
        for each in itertools.chain(reader.lookups.values(), functions.lookups(dag)):
            looked_up.setdefault((each.kind, each.name), each)
    further = [each for key, each in looked_up.items() if key not in named]
    return replace(described, spec=replace(spec, findings=tuple(found), references=(*spec.references, *further)))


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
