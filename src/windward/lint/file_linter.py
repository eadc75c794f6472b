"""Run the lint rules on a DAG file as it is parsed. A rule that is in doubt reports nothing."""

import contextlib
import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from windward.lint import dag_structure, functions, imports, templates
from windward.model.findings import Finding
from windward.protocol.jobs import SerializedDag
from windward.sdk.definitions.dag import DAG

#: The most findings from one rule, in one file or DAG.
MAX_FINDINGS = 50


def lint_file(path: str, dags: list[DAG] | None) -> list[Finding]:
    """Return the findings about a file as a whole. `dags` is None if the file has failed to import."""
    rules = [imports.missing_imports(path, dags)]
    if dags is not None:
        rules.append(functions.never_called(path, dags))
    return _collect(*rules)


def with_findings(serialized: SerializedDag, dag: DAG) -> SerializedDag:
    """Return the serialized DAG with its findings, and with the Variables and connections that its code needs."""
    spec, template_linter = serialized.spec, templates.TemplateLinter(dag, serialized.spec)
    findings = _collect(
        template_linter.findings(),
        templates.templates_in_functions(dag),
        dag_structure.moving_start_dates(dag, spec),
        dag_structure.always_skipped_joins(dag),
        dag_structure.tasks_outside_scope(dag),
    )
    references, known = list(spec.references), {(reference.kind, reference.name) for reference in spec.references}
    with contextlib.suppress(Exception):
        for reference in itertools.chain(template_linter.lookups.values(), functions.lookups(dag)):
            if (reference.kind, reference.name) not in known:
                known.add((reference.kind, reference.name))
                references.append(reference)
    return replace(serialized, spec=replace(spec, findings=tuple(findings), references=tuple(references)))


def _collect(*rules: Iterable[Finding]) -> list[Finding]:
    findings: dict[tuple[object, ...], Finding] = {}
    for rule in rules:
        # A rule reads users' objects, which can raise anything. That must not keep a valid DAG from loading.
        with contextlib.suppress(Exception):
            for finding in itertools.islice(_once_per_line(rule), MAX_FINDINGS):
                findings[finding.path, finding.line, finding.message] = finding
    return sorted(finding for finding in findings.values() if (finding.path + finding.message).isprintable())


def _once_per_line(findings: Iterable[Finding]) -> Iterable[Finding]:
    """Drop findings that differ only in their task, as those of tasks that one loop creates do."""
    seen = set()
    for finding in findings:
        key = (finding.path, finding.line, finding.rule, finding.message.partition(": ")[2] or finding.message)
        if key not in seen:
            seen.add(key)
            yield finding
