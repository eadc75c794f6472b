"""Lint rules for templates that cannot be rendered, and for those that never will be."""

import ast
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jinja2
from jinja2 import meta, nodes

from windward.lint import syntax
from windward.model.dialects import YAML_SUFFIXES, Dialect
from windward.model.errors import suggestion
from windward.model.reasons import Finding, LintRule
from windward.model.schedules import Never
from windward.model.spec import DagSpec, ExternalReference
from windward.operators.standard.python import PythonOperator
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.execution import context, macros, templates
from windward.sdk.execution.loops import LOOP_KEY
from windward.sdk.parse_context import PACKAGE_DIR, SourceLine

_NAME = rf"(?:{'|'.join(sorted(context.CONTEXT_KEYS))})\b(?!\s*\()"
#: Other tools have `{{ ... }}` too, so only Airflow's own names count. dbt's `var(...)` is not one.
_AIRFLOW_TEMPLATE = re.compile(rf"\{{\{{-?[\s(]*{_NAME}[^{{}}]*\}}\}}|\{{%-?\s*(?:if|for \w+ in) {_NAME}[^{{}}]*%\}}")
#: What an f-string leaves of `{{ ds }}`.
_F_STRING_REMAINS = re.compile(rf"(?<![{{$])\{{ {_NAME}(?:[.\[][^{{}}\n]*| ?\|[^{{}}\n]*)? \}}(?!\}})")
_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}|\{[{%#]", re.DOTALL)
#: A use of a Variable or a connection, other than `get` with a default.
_LOOKUP = re.compile(
    r"""(?<![\w.'"])(var\.value|var\.json|conn)"""
    r"""(?:\.get\(\s*['"]([^'"]+)['"]\s*\)|\[['"]([^'"]+)['"]\]|\.(?!get\b)(\w+))"""
)
_RENDERING = frozenset({"render_template", "render_template_fields", "get_template_env", "Template", "from_string"})
_MAY_RENDER = re.compile(r"render|template|from_string|replace|write|\bsub\b", re.IGNORECASE)
#: What to write in Airflow 3 for names that only Airflow 2 has.
_INSTEAD = {
    "execution_date": "logical_date",
    "next_execution_date": "data_interval_end",
    "next_ds": "data_interval_end | ds",
    "yesterday_ds": "macros.ds_add(ds, -1)",
    "tomorrow_ds": "macros.ds_add(ds, 1)",
}


class _Problem(NamedTuple):
    #: The text by which its line is found.
    word: str
    description: str
    #: False if it may still work at run time.
    is_certain: bool = True


def templates_in_functions(dag: DAG) -> Iterator[Finding]:
    """Yield a finding for each template in a task's Python code, where nothing renders it."""
    plain = (task for task in dag.tasks if issubclass(task.operator_class, PythonOperator))
    for task, path, function in syntax.task_functions(plain):
        code = [node for statement in function.body for node in ast.walk(statement)]
        docstrings = {node.value for node in code if isinstance(node, ast.Expr)}
        if not _MAY_RENDER.search(" ".join(syntax.last_name(node) for node in code if isinstance(node, ast.Call))):
            for node in code:
                text = node.value if isinstance(node, ast.Constant) and node not in docstrings else None
                if isinstance(text, str) and (match := _AIRFLOW_TEMPLATE.search(text)):
                    message = (
                        f"Task {task.task_id!r}: a function's code is not templated, so {_excerpt(match)} "
                        "stays as it is. Pass it as an argument, or read it from the context."
                    )
                    yield Finding(path, getattr(node, "lineno", 1), LintRule.NOT_TEMPLATED, message)


def _excerpt(match: re.Match[str]) -> str:
    return " ".join(match[0].split())[:80]


@functools.cache
def _own_arguments(kind: type) -> set[str]:
    """Return the arguments of an operator class in which users may expect templates to work."""
    return argument_names(kind) - argument_names(BaseOperator) | {"pool", "queue", "email"}


@functools.cache
def _renders_by_itself(kind: type) -> bool:
    """Return whether an operator has rendering code of its own, which may use other fields or names."""
    codes = (getattr(member, "__code__", None) for base in kind.__mro__ for member in vars(base).values())
    foreign = (code for code in codes if code and not code.co_filename.startswith(PACKAGE_DIR))
    return any(not _RENDERING.isdisjoint((code.co_name, *code.co_names)) for code in foreign)


def _untemplated_findings(
    task: BaseOperator, name: str, value: object, fields: Collection[str], rendered: Collection[str]
) -> Iterator[Finding]:
    """Yield a finding for each template in an argument that is not a templated field."""
    for text in _strings_in(value):
        if "{" in text and text not in rendered and (match := _AIRFLOW_TEMPLATE.search(text)):
            fix = f"Move it to one that is ({', '.join(fields)}), or add" if fields else "Add"
            fix += f" {name} to the template_fields of a subclass."
            if task.defined_at.path.endswith(YAML_SUFFIXES) and name in type(task).template_fields:
                fix = "To render it, write {$t: TEXT}."
            message = f"Task {task.task_id!r}: {name} is not templated, so {_excerpt(match)} stays as it is. {fix}"
            yield Finding(*syntax.argument_line(task.defined_at, name, match[0]), LintRule.NOT_TEMPLATED, message)


class TemplateLinter:
    """Checks the templates in a DAG's task arguments, and collects the Variables and connections that they use."""

    def __init__(self, dag: DAG, spec: DagSpec) -> None:
        self._dag, self._spec = dag, spec
        self._problems: dict[tuple[object, ...], list[_Problem]] = {}
        #: The Variables and connections that the templates read so far have named.
        self.lookups: dict[tuple[str, str], ExternalReference] = {}

    def findings(self) -> Iterator[Finding]:
        """Yield the findings about all tasks' arguments."""
        for task in self._dag.tasks:
            kind: Any = task.operator_class
            arguments = syntax.arguments_of(task)
            if _renders_by_itself(kind):
                continue
            own = kind if isinstance(task, MappedOperator) else task
            fields = templates.field_names(own.template_fields)
            rendered = {text: name for name in fields for text in _strings_in(arguments.get(name))}
            for text, name in rendered.items():
                yield from self._field_findings(task, name, text, tuple(templates.field_names(own.template_ext)))
            for name in _own_arguments(kind).difference(fields):
                value = arguments.get(name, arguments.get(f"_{name}"))
                yield from _untemplated_findings(task, name, value, fields, rendered)
            yield from _untemplated_findings(task, "params", task._own_params, fields, rendered)

    @functools.cached_property
    def _env(self) -> jinja2.Environment:
        return self._dag.get_template_env(force_sandboxed=True)

    def _field_findings(
        self, task: BaseOperator, field: str, text: str, extensions: tuple[str, ...]
    ) -> Iterator[Finding]:
        start, file = f"Task {task.task_id!r}: {field}", None
        if text.endswith(extensions):
            try:
                assert self._env.loader
                text, file, _ = self._env.loader.get_source(self._env, text)
            except jinja2.TemplateNotFound:
                fix = (
                    "Put it beside the DAG file or in template_searchpath; if it is a command, add a space at its end."
                )
                message = f"{start} is read as the name of a template file, and there is no such file. {fix}"
                yield Finding(*syntax.argument_line(task.defined_at, field), LintRule.BAD_TEMPLATE, message)
                return
        if "{" not in text:
            return

        def line_of(word: str) -> SourceLine:
            if not file:
                return syntax.argument_line(task.defined_at, field, word)
            match = re.search(rf"\{{[{{%][^}}]*?{re.escape(word)}", text)
            return SourceLine(file, text.count("\n", 0, match.end() if match else 0) + 1)

        for problem in self._cached_problems(text, task):
            message = f"{start} {problem.description}"
            yield Finding(*line_of(problem.word), LintRule.BAD_TEMPLATE, message, problem.is_certain)
        if not file and (remains := _F_STRING_REMAINS.search(text)):
            message = f"{start} has {_excerpt(remains)}, which is not a template. In an f-string, double the braces."
            yield Finding(*line_of(remains[0]), LintRule.NOT_TEMPLATED, message)
        for kind, name in _looked_up_in(text):
            if (kind, name) not in self.lookups and (kind == "Variable" or "conn" not in self._env.globals):
                path, line = line_of(name)
                self.lookups[kind, name] = ExternalReference(kind, name, str(task.task_id), path=path, line=line)

    def _cached_problems(self, text: str, task: BaseOperator) -> list[_Problem]:
        """Return a template's errors. They are cached by its tags, since parsing is slow and loops repeat them."""
        tags = [text] if self._dag.jinja_environment_kwargs else _TAG.findall(text)
        params = frozenset(task.params) if "params" in text else frozenset[str]()
        in_loop = task.enclosing_loop is not None
        key = (params, in_loop, *tags)
        if key not in self._problems:
            self._problems[key] = list(self._find_problems(text, params, in_loop)) if tags else []
        return self._problems[key]

    def _find_problems(self, text: str, params: Collection[str], in_loop: bool) -> Iterator[_Problem]:
        try:
            tree = self._env.parse(text)
            names = meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            fix = "Correct it, or keep it from Jinja with literal() or {% raw %}."
            yield _Problem("{", f"is not a valid template ({(error.message or '').rstrip('.')}). {fix}")
            return
        optional, strict = _optional_names(tree), issubclass(self._env.undefined, jinja2.StrictUndefined)
        known = context.context_keys_for(self._spec.dialect) | {context.SCRATCH_KEY, *self._env.globals}
        if in_loop:
            known |= {LOOP_KEY}
        for name in sorted(names - known - optional):
            yield _Problem(name, f"uses {name}, {self._explain_unknown(name, known)}", strict)
        from_context = names - self._env.globals.keys() - optional
        if "var" in from_context:
            for name in sorted(_attributes_of("var", tree.find_all(nodes.Getattr)) - {"value", "json", *dir(dict)}):
                yield _Problem(name, f"uses var.{name}, which is not defined. Write var.value.{name}.", strict)
        if "macros" in from_context:
            called = _attributes_of("macros", (call.node for call in tree.find_all(nodes.Call)))
            for name in sorted(called - vars(macros).keys()):
                fix = suggestion(name, vars(macros), "A plugin's macro is macros.PLUGIN.NAME.")
                yield _Problem(name, f"uses macros.{name}, which is not defined. {fix}")
        # A conf can bring further params, but a scheduled run has none.
        if not isinstance(self._spec.timing.schedule, Never) or self._spec.timing.assets:
            for name in sorted(_params_in(tree) - {*params, *dir(dict)} - optional):
                fix = suggestion(name, params, "Add it to the params.")
                yield _Problem(name, f"uses params.{name}, which is not defined. {fix}", is_certain=False)

    def _explain_unknown(self, name: str, known: Collection[str]) -> str:
        if self._spec.dialect is Dialect.THREE and name in context.context_keys_for(Dialect.TWO):
            return f"which only Airflow 2 has. Use {_INSTEAD.get(name, 'logical_date or the data interval')}."
        fix = f"Write params.{name}." if name in self._dag.params else suggestion(name, known)
        return f"which is not defined. {fix or 'Add it to user_defined_macros, or pass it in params.'}"


def _looked_up_in(text: str) -> Iterator[tuple[Literal["connection", "Variable"], str]]:
    """Yield the Variables and connections that a template uses without a default."""
    if re.search(r"\{%-?\s*(raw|(for|set) (conn|var))\b", text):
        return
    for tag in _TAG.findall(text):
        if not tag.startswith("{#"):
            for match in _LOOKUP.finditer(tag):
                name = next(filter(None, match.groups()[1:]))
                if name.isprintable():
                    yield "connection" if match[1] == "conn" else "Variable", name


def _attributes_of(owner: str, among: Iterable[nodes.Node]) -> set[str]:
    read = (node for node in among if isinstance(node, nodes.Getattr))
    return {node.attr for node in read if isinstance(node.node, nodes.Name) and node.node.name == owner}


def _params_in(tree: nodes.Template) -> set[str]:
    read: list[nodes.Getattr | nodes.Getitem] = [*tree.find_all(nodes.Getattr), *tree.find_all(nodes.Getitem)]
    of_params = (node for node in read if isinstance(node.node, nodes.Name) and node.node.name == "params")
    return set(filter(None, map(_name_of, of_params)))


def _optional_names(tree: nodes.Template) -> set[str]:
    """Return the names that a template tests for or gives a default, and so can do without."""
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


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _strings_in(item)
