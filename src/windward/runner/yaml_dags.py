"""Build DAGs from a file in Airflow 3.4's YAML format. Each document of the file is one DAG."""

import contextlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import yaml

from windward.compat.import_hints import hint_for_import_error
from windward.model.errors import suggestion
from windward.operators.standard.control_flow import EmptyOperator
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.xcom_arg import XComArg
from windward.sdk.execution.templates import field_names, literal
from windward.sdk.parse_context import InvalidDagError, SourceLine

SCHEMA = "https://airflow.apache.org/schemas/dag/2026-10-30.json"

#: The keys that make a mapping stand for another value, each with its long form.
_MARKERS = {"$x": "$xcom", "$t": "$template", "$f": "$file"}
_MARKERS |= {name: name for name in (*_MARKERS.values(), "$const")}
#: The arguments of a DAG or a task that take Python objects, which the format cannot express.
_NEEDS_PYTHON = re.compile(r"\w+_callback|inlets|outlets|deadline")
_SHORT_DURATION = re.compile(r"(?:(\d+)w)?(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?")
_ISO_DURATION = re.compile(r"P(?:(\d+)W)?(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)S)?)?")
_KINDS: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}
_DURATION_UNITS = ("weeks", "days", "hours", "minutes", "seconds")


class _Mapping(dict[Any, Any]):
    """A YAML mapping that knows its line."""

    line = 1


class _Loader(yaml.SafeLoader):
    """Gives each mapping its line, and rejects a key that is repeated."""

    def construct_numbered(self, node: yaml.MappingNode) -> _Mapping:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        mapping = _Mapping(self.construct_mapping(node, deep=True))
        mapping.line = node.start_mark.line + 1
        return mapping


_Loader.add_constructor(yaml.SafeLoader.DEFAULT_MAPPING_TAG, _Loader.construct_numbered)


def load_dags(path: str, source: bytes) -> list[DAG]:
    """Return the DAGs of a YAML file. Raise InvalidDagError, with the line, for any mistake in it."""
    try:
        documents = list(yaml.load_all(source, _Loader))
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = SourceLine(path, mark.line + 1 if mark else 1)
        raise InvalidDagError(f"The file is not valid YAML: {problem}.", place) from None
    return [_DagBuilder(path).build(document) for document in documents if document is not None]


class _DagBuilder:
    """Builds the DAG of one document."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._templates: dict[str, Any] = {}
        #: The definition of each task by its id, with its templates applied.
        self._definitions: dict[str, _Mapping] = {}
        self._tasks: dict[str, BaseOperator] = {}
        self._being_built: list[str] = []

    def build(self, document: Any) -> DAG:
        with self._errors_at(document) as place:
            arguments = dict(_expect(document, dict, "Each document"))
            if arguments.pop("$schema", None) != SCHEMA:
                raise ValueError(f"Each document must have `$schema: {SCHEMA}`.")
            if "default_args" in arguments:
                raise ValueError("A YAML DAG has no default_args. Put them in `templates`, and give tasks `extends`.")
            _expect(arguments.get("dag_id"), str, "`dag_id`")
            self._templates = _expect(arguments.pop("templates", {}), dict, "`templates`")
            tasks = _expect(arguments.pop("tasks", []), list, "`tasks`")
            schedule = _schedule(arguments.pop("schedule", None))
            dag = DAG(**_plain_arguments(DAG, arguments), schedule=schedule)
            dag.defined_at, dag.importing_file = place, self._path
            for task in tasks:
                self._define(_expect(task, dict, "Each item of `tasks`"))
        with dag:
            for task_id in self._definitions:
                self._task(task_id)
        for task_id, definition in self._definitions.items():
            with self._errors_at(definition):
                for upstream_id in _expect(definition.get("needs", []), list, "`needs`"):
                    self._task(upstream_id).set_downstream(self._tasks[task_id])
        return dag

    @contextlib.contextmanager
    def _errors_at(self, mapping: Any) -> Iterator[SourceLine]:
        """Report any error in the block at the line of a mapping."""
        place = SourceLine(self._path, getattr(mapping, "line", 1))
        try:
            yield place
        except InvalidDagError:
            raise
        except ImportError as error:
            raise InvalidDagError(f"{error}. {hint_for_import_error(error)}".strip(), place) from error
        except Exception as error:
            raise InvalidDagError(str(error), place) from error

    def _define(self, task: _Mapping) -> None:
        with self._errors_at(task):
            definition = _Mapping(self._with_templates(task, ()))
            definition.line, task_id = task.line, _expect(task.get("id"), str, "A task's `id`")
            if task_id in self._definitions:
                raise ValueError(f"Two tasks have the id {task_id!r}. Rename one of them.")
            self._definitions[task_id] = definition

    def _with_templates(self, own: dict[str, Any], chain: tuple[str, ...]) -> dict[str, Any]:
        """Return a task or a template over those that it extends. A later key wins, also within `with`."""
        names = own.get("extends", [])
        layers = []
        for name in [names] if isinstance(names, str) else _expect(names, list, "`extends`"):
            if name not in self._templates:
                raise ValueError(f"There is no template {name!r}. {suggestion(str(name), self._templates)}".strip())
            if name in chain:
                raise ValueError(f"Template {name!r} extends itself. Remove that from its `extends`.")
            layers.append(self._with_templates(_expect(self._templates[name], dict, "A template"), (*chain, name)))
        merged: dict[str, Any] = {}
        for layer in (*layers, own):
            merged |= {**layer, "with": merged.get("with", {}) | _expect(layer.get("with", {}), dict, "`with`")}
        return merged

    def _task(self, task_id: str) -> BaseOperator:
        """Return a task, and build it first if need be, since an XCom can refer to a later task."""
        if task_id not in self._definitions:
            raise ValueError(f"There is no task {task_id!r}. {suggestion(str(task_id), self._definitions)}".strip())
        if task_id in self._being_built:
            raise ValueError(f"Task {task_id!r} depends on its own XCom. Remove one `$x` of that cycle.")
        if task_id not in self._tasks:
            self._being_built.append(task_id)
            with self._errors_at(self._definitions[task_id]) as place:
                self._tasks[task_id] = self._new_task(task_id, self._definitions[task_id])
                self._tasks[task_id].defined_at = place
            self._being_built.pop()
        return self._tasks[task_id]

    def _new_task(self, task_id: str, definition: _Mapping) -> BaseOperator:
        if definition.get("run") is not None:
            raise ValueError("`run` is for tasks in other languages, which are not supported. Use BashOperator.")
        operator = _import_class(definition["uses"]) if definition.get("uses") else EmptyOperator
        if not issubclass(operator, BaseOperator):
            raise ValueError(f"`uses` names {operator.__name__}, which is not an operator.")
        own_keys = ("id", "needs", "extends", "uses", "run", "with")
        arguments = _plain_arguments(operator, {key: value for key, value in definition.items() if key not in own_keys})
        fields, constants = field_names(operator.template_fields), set(arguments)
        for name, value in definition["with"].items():
            if name in arguments:
                raise ValueError(f"{name} is given both to the task and in its `with`. Remove one of the two.")
            if name not in fields:
                arguments |= _plain_arguments(operator, {name: value})
            elif any(marker in ("$xcom", "$template") for marker in _markers_in(value)):
                arguments[name] = self._resolve(value, literal)
            else:
                arguments[name] = _convert(operator, name, self._resolve(value, lambda constant: constant))
                constants.add(name)
        task = operator(task_id=task_id, **arguments)
        # Only what `$t` marks is a template, and no text is taken for the name of a template file.
        task.template_fields, task.template_ext = tuple(name for name in fields if name not in constants), ()
        return task

    def _resolve(self, value: Any, keep: Callable[[Any], Any]) -> Any:
        """Replace the markers in a value. `keep` wraps each part that must not be rendered."""
        if isinstance(value, list):
            return [self._resolve(item, keep) for item in value]
        if not isinstance(value, dict):
            return keep(value)
        marker = _marker_of(value)
        if not marker:
            return {key: self._resolve(item, keep) for key, item in value.items()}
        match marker, *value.values():
            case "$const", constant:
                return keep(_plain(constant))
            case "$file", str(name):
                return keep(self._read(name))
            case "$template", str(text):
                return text
            case "$template", {"$f": str(name)} | {"$file": str(name)}:
                return self._read(name)
            case "$xcom", str(task_id):
                return self._task(task_id).output
            case "$xcom", {"task": str(task_id), **rest} if rest.keys() <= {"key"}:
                return XComArg(self._task(task_id), rest["key"]) if rest.get("key") else self._task(task_id).output
        forms = {"$file": "a file's name", "$template": "text, or a `$f`", "$xcom": "a task id, or `task` and `key`"}
        raise ValueError(f"`{next(iter(value))}` takes {forms[marker]}.")

    def _read(self, name: str) -> str:
        folder = Path(self._path).parent
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name} is outside the folder of this file. Move it there.")
        try:
            return (folder / name).read_text("utf-8")
        except OSError as error:
            raise ValueError(f"{folder / name} cannot be read: {error.strerror}.") from None


def _expect(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be {_KINDS[kind]}, and is {'missing' if value is None else repr(value)}.")
    return value


def _marker_of(mapping: dict[Any, Any]) -> str | None:
    """Return the long form of the marker that a mapping is, or None if it is plain data."""
    key = next((key for key in mapping if str(key).startswith("$")), None)
    if key and (key not in _MARKERS or len(mapping) > 1):
        raise ValueError(f"{key} must be the only key of its mapping, and one of $x, $t, $f and $const.")
    return _MARKERS[key] if key else None


def _markers_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and (marker := _marker_of(value)):
        yield marker
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _markers_in(item)


def _schedule(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if not value.keys() <= {"uses", "with"}:
        raise ValueError("`schedule` must be a cron expression, or a mapping of `uses` and `with`.")
    timetable = _import_class(value.get("uses"))
    return timetable(**_plain_arguments(timetable, _expect(value.get("with", {}), dict, "`with`")))


def _import_class(path: Any) -> type:
    module, _, name = _expect(path, str, "`uses`").rpartition(".")
    if not module:
        raise ValueError(f"`uses` is {path!r}. Give the whole path of the class, with its module.")
    found = getattr(pkgutil.resolve_name(f"{module}:"), name, None)
    if not isinstance(found, type):
        raise ImportError(f"cannot import name {name!r} from {module!r}", name=module)
    return found


def _plain_arguments(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    """Return arguments that can have no markers, converted for the class that takes them."""
    for name, value in given.items():
        if _NEEDS_PYTHON.fullmatch(str(name)):
            raise ValueError(f"{name} cannot be given in YAML. Write this DAG in Python.")
        if marker := next(_markers_in(value), None):
            raise ValueError(f"{name} has a {marker}, which only a templated argument in a task's `with` can have.")
    return {name: _convert(cls, name, value) for name, value in given.items()}


def _convert(cls: type, name: str, value: Any) -> Any:
    """Return a value as a duration or a time if the argument is annotated as one, and otherwise as plain data."""
    if not isinstance(value, str | date):
        return _plain(value)
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    parameters = (inspect.signature(constructor).parameters.get(name) for constructor in constructors)
    annotation = next((str(parameter.annotation) for parameter in parameters if parameter), "")
    types = set(re.findall(r"\w+\b(?!\.)", annotation))
    if isinstance(value, str) and "timedelta" in types:
        duration = _duration(value)
        if duration is not None:
            return duration
        if "str" not in types:
            raise ValueError(f"{name} is {value!r}. Write a duration as 90s, 1h30m, 2d or PT1H30M.")
    if isinstance(value, str) and "str" in types:
        return value
    if types.isdisjoint(("datetime", "DateTime")) or isinstance(value, datetime):
        return value
    try:
        return datetime.fromisoformat(value) if isinstance(value, str) else datetime.combine(value, time())
    except ValueError:
        raise ValueError(f"{name} is {value!r}. Write a time as 2024-01-31 or 2024-01-31T09:00:00+01:00.") from None


def _duration(text: str) -> timedelta | None:
    found = _SHORT_DURATION.fullmatch(text) or _ISO_DURATION.fullmatch(text)
    if not found or not any(found.groups()):
        return None
    return timedelta(**{unit: int(count or 0) for unit, count in zip(_DURATION_UNITS, found.groups(), strict=True)})


def _plain(value: Any) -> Any:
    """Return a value with ordinary dicts, which can be stored as JSON and pickled."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
