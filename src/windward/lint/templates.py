"""Templates that cannot be rendered, and those that never will be."""

import ast
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jinja2
from jinja2 import meta, nodes

from windward.lint import functions, syntax
from windward.model.dialects import Dialect
from windward.model.errors import suggestion
from windward.model.findings import Finding, LintRule
from windward.model.schedules import Never
from windward.model.spec import DagSpec, ExternalReference
from windward.operators.standard.python import PythonOperator
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.execution import context, macros, scratch, templates
from windward.sdk.parse_context import PACKAGE_DIR, SourceLine

_NAME = rf"(?:{'|'.join(sorted(context.CONTEXT_KEYS))})\b(?!\s*\()"
#: Other tools have `{{ ... }}` too, so only Airflow's own names count. dbt's `var(...)` is not one.
_MEANT_FOR_AIRFLOW = re.compile(rf"\{{\{{-?[\s(]*{_NAME}[^{{}}]*\}}\}}|\{{%-?\s*(?:if|for \w+ in) {_NAME}[^{{}}]*%\}}")
#: What an f-string leaves of `{{ ds }}`.
_HALVED = re.compile(rf"(?<![{{$])\{{ {_NAME}(?:[.\[][^{{}}\n]*| ?\|[^{{}}\n]*)? \}}(?!\}})")
_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}|\{[{%#]", re.DOTALL)
#: `get` with a default is left out.
_LOOKUP = re.compile(
    r"""(?<![\w.'"])(var\.value|var\.json|conn)"""
    r"""(?:\.get\(\s*['"]([^'"]+)['"]\s*\)|\[['"]([^'"]+)['"]\]|\.(?!get\b)(\w+))"""
)
_RENDERING = frozenset({"render_template", "render_template_fields", "get_template_env", "Template", "from_string"})
_MAY_RENDER = re.compile(r"render|template|from_string|replace|write|\bsub\b", re.IGNORECASE)
_INSTEAD = {
    "execution_date": "logical_date",
    "next_execution_date": "data_interval_end",
    "next_ds": "data_interval_end | ds",
    "yesterday_ds": "macros.ds_add(ds, -1)",
    "tomorrow_ds": "macros.ds_add(ds, 1)",
}


class Flaw(NamedTuple):
    #: By which its line is found.
    word: str
    problem: str
    is_certain: bool = True


def in_functions(dag: DAG) -> Iterator[Finding]:
    """Templates in the code of a task, which nothing renders."""
    plain = (task for task in dag.tasks if issubclass(task.operator_class, PythonOperator))
    for task, path, function in functions.of_tasks(plain):
        code = [node for statement in function.body for node in ast.walk(statement)]
        remarks = {node.value for node in code if isinstance(node, ast.Expr)}
        if not _MAY_RENDER.search(" ".join(syntax.last_name(node) for node in code if isinstance(node, ast.Call))):
            for node in (node for node in code if isinstance(node, ast.Constant) and node not in remarks):
                if isinstance(node.value, str) and (found := _MEANT_FOR_AIRFLOW.search(node.value)):
                    message = (
                        f"Task {task.task_id!r}: a function's code is not templated, so {_shown(found)} "
                        "stays as it is. Pass it as an argument, or read it from the context."
                    )
                    yield Finding(path, node.lineno, LintRule.NOT_TEMPLATED, message)


def _shown(found: re.Match[str]) -> str:
    return " ".join(found[0].split())[:80]


def _arguments(task: BaseOperator) -> Mapping[str, Any]:
    return task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)


@functools.cache
def _own_arguments(kind: type) -> set[str]:
    return argument_names(kind) - argument_names(BaseOperator) | {"pool", "queue", "email"}


@functools.cache
def _renders_by_itself(kind: type) -> bool:
    """Then it may render other fields, or with more names."""
    codes = (getattr(each, "__code__", None) for base in kind.__mro__ for each in vars(base).values())
    theirs = (code for code in codes if code and not code.co_filename.startswith(PACKAGE_DIR))
    return any(not _RENDERING.isdisjoint((code.co_name, *code.co_names)) for code in theirs)


def _unrendered(
    task: BaseOperator, name: str, value: object, fields: Collection[str], rendered: Collection[str]
) -> Iterator[Finding]:
    for text in _texts(value):
        if "{" in text and text not in rendered and (found := _MEANT_FOR_AIRFLOW.search(text)):
            fix = f"Move it to one that is ({', '.join(fields)}), or add" if fields else "Add"
            message = (
                f"Task {task.task_id!r}: {name} is not templated, so {_shown(found)} stays as it is. "
                f"{fix} {name} to the template_fields of a subclass."
            )
            yield Finding(*syntax.narrowed(task.defined_at, name, found[0]), LintRule.NOT_TEMPLATED, message)


class Reader:
    def __init__(self, dag: DAG, spec: DagSpec) -> None:
        self._dag, self._spec = dag, spec
        self._flaws: dict[tuple[object, ...], list[Flaw]] = {}
        #: The Variables and connections that the templates read so far have named.
        self.lookups: dict[tuple[str, str], ExternalReference] = {}

    def mistakes(self) -> Iterator[Finding]:
        for task in self._dag.tasks:
            kind: Any = task.operator_class
            given = _arguments(task)
            if _renders_by_itself(kind):
                continue
            own = kind if isinstance(task, MappedOperator) else task
            fields = templates.field_names(own.template_fields)
            rendered = {text: name for name in fields for text in _texts(given.get(name))}
            for text, name in rendered.items():
                yield from self._findings(task, name, text, tuple(templates.field_names(own.template_ext)))
            for name in _own_arguments(kind).difference(fields):
                if (value := given.get(name, given.get(f"_{name}"))) is not None:
                    yield from _unrendered(task, name, value, fields, rendered)
            yield from _unrendered(task, "params", task._own_params, fields, rendered)

    @functools.cached_property
    def _env(self) -> jinja2.Environment:
        return self._dag.get_template_env(force_sandboxed=True)

    def _findings(self, task: BaseOperator, field: str, text: str, endings: tuple[str, ...]) -> Iterator[Finding]:
        start, file = f"Task {task.task_id!r}: {field}", None
        if text.endswith(endings):
            try:
                assert self._env.loader
                text, file, _ = self._env.loader.get_source(self._env, text)
            except jinja2.TemplateNotFound:
                fix = (
                    "Put it beside the DAG file or in template_searchpath; if it is a command, add a space at its end."
                )
                message = f"{start} is taken for the name of a template file, and there is no such file. {fix}"
                yield Finding(*syntax.narrowed(task.defined_at, field), LintRule.BAD_TEMPLATE, message)
                return
        if "{" not in text:
            return

        def place_of(word: str) -> SourceLine:
            if not file:
                return syntax.narrowed(task.defined_at, field, word)
            found = re.search(rf"\{{[{{%][^}}]*?{re.escape(word)}", text)
            return SourceLine(file, text.count("\n", 0, found.end() if found else 0) + 1)

        for flaw in self._flaws_of(text, task):
            yield Finding(*place_of(flaw.word), LintRule.BAD_TEMPLATE, f"{start} {flaw.problem}", flaw.is_certain)
        if not file and (halved := _HALVED.search(text)):
            message = f"{start} has {_shown(halved)}, which is no template. In an f-string, write four braces a side."
            yield Finding(*place_of(halved[0]), LintRule.NOT_TEMPLATED, message)
        for kind, name in _looked_up_in(text):
            if (kind, name) not in self.lookups and (kind == "Variable" or "conn" not in self._env.globals):
                path, line = place_of(name)
                self.lookups[kind, name] = ExternalReference(kind, name, str(task.task_id), path=path, line=line)

    def _flaws_of(self, text: str, task: BaseOperator) -> list[Flaw]:
        """Parsing is slow, and the tasks of a loop differ only between their tags."""
        tags = [text] if self._dag.jinja_environment_kwargs else _TAG.findall(text)
        params = frozenset(task.params) if "params" in text else frozenset[str]()
        if (key := (params, *tags)) not in self._flaws:
            self._flaws[key] = list(self._examined(text, params)) if tags else []
        return self._flaws[key]

    def _examined(self, text: str, params: Collection[str]) -> Iterator[Flaw]:
        try:
            tree = self._env.parse(text)
            names = meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            fix = "Correct it, or keep it from Jinja with literal() or {% raw %}."
            yield Flaw("{", f"is no valid template ({(error.message or '').rstrip('.')}). {fix}")
            return
        guarded, strict = _guarded_in(tree), issubclass(self._env.undefined, jinja2.StrictUndefined)
        known = context.context_keys_for(self._spec.dialect) | {scratch.SCRATCH_KEY, *self._env.globals}
        for name in sorted(names - known - guarded):
            yield Flaw(name, f"uses {name}, {self._about(name, known)}", strict)
        from_context = names - self._env.globals.keys() - guarded
        of_var = _attributes_of("var", tree.find_all(nodes.Getattr)) if "var" in from_context else set()
        for name in sorted(of_var - {"value", "json", *dir(dict)}):
            yield Flaw(name, f"uses var.{name}, which is not defined. Write var.value.{name}.", strict)
        called = _attributes_of("macros", (each.node for each in tree.find_all(nodes.Call)))
        for name in sorted(called - vars(macros).keys()) if "macros" in from_context else ():
            fix = suggestion(name, vars(macros), "A plugin's macro is macros.PLUGIN.NAME.")
            yield Flaw(name, f"uses macros.{name}, which is not defined. {fix}")
        # A conf can bring further params, but a scheduled run has none.
        if not isinstance(self._spec.timing.schedule, Never) or self._spec.timing.assets:
            for name in sorted(_params_in(tree) - {*params, *dir(dict)} - guarded):
                fix = suggestion(name, params, "Add it to the params.")
                yield Flaw(name, f"uses params.{name}, which is not defined. {fix}", is_certain=False)

    def _about(self, name: str, known: Collection[str]) -> str:
        if self._spec.dialect is Dialect.THREE and name in context.context_keys_for(Dialect.TWO):
            return f"which only Airflow 2 has. Use {_INSTEAD.get(name, 'logical_date or the data interval')}."
        fix = f"Write params.{name}." if name in self._dag.params else suggestion(name, known)
        return f"which is not defined. {fix or 'Add it to user_defined_macros, or pass it in params.'}"


def _looked_up_in(text: str) -> Iterator[tuple[Literal["connection", "Variable"], str]]:
    if re.search(r"\{%-?\s*(raw|(for|set) (conn|var))\b", text):
        return
    for found in (each for tag in _TAG.findall(text) if tag[1] != "#" for each in _LOOKUP.finditer(tag)):
        if (name := next(filter(None, found.groups()[1:]))).isprintable():
            yield "connection" if found[1] == "conn" else "Variable", name


def _attributes_of(owner: str, among: Iterable[nodes.Node]) -> set[str]:
    read = (each for each in among if isinstance(each, nodes.Getattr))
    return {each.attr for each in read if isinstance(each.node, nodes.Name) and each.node.name == owner}


def _params_in(tree: nodes.Template) -> set[str]:
    read: list[nodes.Getattr | nodes.Getitem] = [*tree.find_all(nodes.Getattr), *tree.find_all(nodes.Getitem)]
    of_params = (each for each in read if isinstance(each.node, nodes.Name) and each.node.name == "params")
    return set(filter(None, map(_name_of, of_params)))


def _guarded_in(tree: nodes.Template) -> set[str]:
    """The names that it does not count on."""
    tests = (node.node for node in tree.find_all(nodes.Test) if node.name in ("defined", "undefined"))
    defaults = (node.node for node in tree.find_all(nodes.Filter) if node.name in ("default", "d"))
    asked = (node.expr for node in tree.find_all(nodes.Compare) if isinstance(node.expr, nodes.Const))
    return set(filter(None, map(_name_of, (*tests, *defaults, *asked))))


def _name_of(node: nodes.Node | None) -> str | None:
    match node:
        case nodes.Name(name=name) | nodes.Getattr(attr=name) | nodes.Const(value=str(name)):
            return name
        case nodes.Getitem(arg=nodes.Const(value=str(name))):
            return name
    return None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
