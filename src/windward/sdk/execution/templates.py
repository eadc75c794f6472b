"""Render Jinja templates in the `template_fields` of operators and notifiers."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import date
from typing import Any, TypeVar

import jinja2
import jinja2.nativetypes
import jinja2.sandbox

from windward.model.errors import suggestion
from windward.protocol.fork_server import CODE_CACHE_VARIABLE
from windward.sdk.assets import Asset, AssetAlias, Dataset
from windward.sdk.execution.context import Context

R = TypeVar("R")

_SCALARS = frozenset({str, int, float, bool, type(None)})

#: The prefixes of the context names that exist only in a run with a logical date.
DATE_KEY_PREFIXES = ("ds", "ts", "logical_date", "data_interval", "prev_data_interval", "task_instance_key_str")
NO_LOGICAL_DATE_HINT = "This run has no logical date: trigger it with one, or use dag_run.run_after."


class Resolvable:
    """A placeholder in a templated field, for a value that exists only when the task runs."""

    def resolve(self, context: Context) -> Any:
        raise NotImplementedError


class LiteralValue(Resolvable):
    """Wraps a value in a templated field so that it is not rendered."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def resolve(self, context: Context) -> Any:
        return self.value


def literal(value: Any) -> LiteralValue:
    """Keep a value in a templated field from being rendered."""
    return LiteralValue(value)


class SandboxedEnvironment(jinja2.sandbox.SandboxedEnvironment):
    """Jinja's sandbox, changed to allow attributes that start with one underscore, which DAGs read."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return not jinja2.sandbox.is_internal_attribute(obj, attr)


class NativeEnvironment(SandboxedEnvironment, jinja2.nativetypes.NativeEnvironment):
    """A sandboxed environment that renders to Python objects instead of strings."""


def _formatter(pattern: str) -> Callable[[date | None], str | None]:
    return lambda value: None if value is None else value.strftime(pattern)


FILTERS: dict[str, Callable[[Any], str | None]] = {
    "ds": _formatter("%Y-%m-%d"),
    "ds_nodash": _formatter("%Y%m%d"),
    "ts": lambda value: None if value is None else value.isoformat(),
    "ts_nodash": _formatter("%Y%m%dT%H%M%S"),
    "ts_nodash_with_tz": _formatter("%Y%m%dT%H%M%S%z"),
}


def create_environment(dag: Any, *, native: bool = False) -> jinja2.Environment:
    """Create a Jinja environment, with the template folders, macros and filters of a DAG if one is given."""
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "extensions": ["jinja2.ext.do"], "cache_size": 0}
    if dag:
        loader = jinja2.FileSystemLoader([dag.folder, *_search_path(dag)], encoding="utf-8-sig")
        options |= {"loader": loader, "undefined": dag.template_undefined, **(dag.jinja_environment_kwargs or {})}
    env = (NativeEnvironment if native else SandboxedEnvironment)(**options)
    env.filters.update(FILTERS)
    env.globals.update(Asset=Asset, Dataset=Dataset, AssetAlias=AssetAlias, DatasetAlias=AssetAlias)
    if dag:
        env.globals.update(dag.user_defined_macros or {})
        env.filters.update(dag.user_defined_filters or {})
    return env


class Templated:
    """The base of objects whose `template_fields` are rendered before they run."""

    #: The attributes to render before `execute`.
    template_fields: Collection[str] = ()
    #: Text that ends in one of these is the name of a template file.
    template_ext: Sequence[str] = ()
    template_fields_renderers: Mapping[str, str] = {}
    #: The `id()` of each value that came from another task. Those are data, even if they look like templates.
    skip_render_ids: Collection[int] = ()

    @property
    def own_template_fields(self) -> Collection[str]:
        """The templated fields that are attributes of this object. A mapped task has none until it is unmapped."""
        return field_names(self.template_fields)

    def get_template_env(self, dag: Any = None) -> jinja2.Environment:
        env: jinja2.Environment = dag.get_template_env() if dag else create_environment(None)
        return env

    def prepare_template(self) -> None:
        """Do nothing by default. A subclass can override it to act before the fields are rendered."""

    def resolve_template_files(self) -> None:
        """Replace each name of a template file with the file's text, and call `prepare_template`."""
        extensions, env = tuple(field_names(self.template_ext)), self.get_template_env()

        def read_if_file(value: Any) -> Any:
            is_file_name = isinstance(value, str) and value.endswith(extensions)
            if is_file_name and env.loader and id(value) not in self.skip_render_ids:
                with contextlib.suppress(jinja2.TemplateNotFound):  # Rendering reports it.
                    return env.loader.get_source(env, value)[0]
            return value

        if extensions:
            for name in self.own_template_fields:
                value = getattr(self, name)
                if isinstance(value, str):
                    setattr(self, name, read_if_file(value))
                elif isinstance(value, list) and id(value) not in self.skip_render_ids:
                    setattr(self, name, [read_if_file(item) for item in value])
        self.prepare_template()

    def render_template_fields(self, context: Context, jinja_env: jinja2.Environment | None = None) -> None:
        """Replace each templated field with its rendered value."""
        # In a new process, creating an environment takes longer than most tasks' rendering.
        if not all(_is_empty(getattr(self, name)) for name in self.own_template_fields):
            env = jinja_env or self.get_template_env()
            self._do_render_template_fields(self, self.template_fields, context, env, set())

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        """Render a string, the items of a container, or an object that has its own `template_fields`."""
        env = jinja_env or self.get_template_env()
        seen = set() if seen_oids is None else seen_oids

        def render(item: Any) -> Any:
            return self.render_template(item, context, env, seen)

        match content:
            case _ if id(content) in self.skip_render_ids:
                return content
            case str():
                return self._render_text(content, context, env)
            case Resolvable():
                return content.resolve(context)
            case os.PathLike() if hasattr(type(content), "rendered_by"):
                return content.rendered_by(lambda text: env.from_string(text).render(context))  # type: ignore[attr-defined]
            case tuple() if hasattr(content, "_fields"):
                return type(content)(*map(render, content))
            case tuple():
                return tuple(map(render, content))
            case list():
                return list(map(render, content))
            case set():
                return set(map(render, content))
            case dict():
                return {key: render(item) for key, item in content.items()}
        self._render_nested_template_fields(content, context, env, seen)
        return content

    # Providers override and call the next two, so they keep Airflow's names.
    def _render_nested_template_fields(
        self, content: Any, context: Context, jinja_env: jinja2.Environment, seen_oids: set[int]
    ) -> None:
        fields = nested_fields(content)
        if fields and id(content) not in seen_oids:
            seen_oids.add(id(content))
            self._do_render_template_fields(content, fields, context, jinja_env, seen_oids)

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Collection[str],
        context: Context,
        jinja_env: jinja2.Environment,
        seen_oids: set[int],
    ) -> None:
        for name in field_names(template_fields):
            value = getattr(parent, name)
            try:
                if parent is self and callable(value) and not nested_fields(value):
                    rendered = value(context=context, jinja_env=jinja_env)
                else:
                    rendered = self.render_template(value, context, jinja_env, seen_oids)
            except jinja2.TemplateError as error:
                error.add_note(f"This is in the template of {name}. {_error_hint(error, context, jinja_env)}".strip())
                raise
            if rendered is not value:
                setattr(parent, name, rendered)

    def _render_text(self, text: str, context: Context, env: jinja2.Environment) -> Any:
        if text.endswith(tuple(field_names(self.template_ext))):
            return env.get_template(text).render(context)
        return text if _renders_unchanged(text, env) else env.from_string(text).render(context)


def is_plain_data(value: Any) -> bool:
    """Return whether a value is a scalar or a flat container of scalars. It is a fast way to rule out XComArgs."""
    kind = type(value)
    if kind is list or kind is tuple or kind is dict:
        return _SCALARS.issuperset(map(type, value.values() if kind is dict else value))
    return kind in _SCALARS


def field_names(fields: Collection[str] | None) -> Collection[str]:
    """Return `template_fields` or `template_ext` as a collection, accepting `("sql")` for `("sql",)`."""
    return (fields,) if isinstance(fields, str) else fields or ()


def nested_fields(value: object) -> Collection[str]:
    """Return the `template_fields` of an object inside a templated field, if it has any."""
    fields = None if isinstance(value, type) else getattr(value, "template_fields", None)
    return field_names(fields) if isinstance(fields, Collection) else ()


def find(kind: type[R], value: object, seen: set[int] | None = None) -> Iterator[R]:
    """Yield every instance of `kind` that rendering would reach in `value`."""
    seen = set() if seen is None else seen
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                yield from find(kind, item, seen)
    elif id(value) not in seen:
        for name in nested_fields(value):
            seen.add(id(value))
            yield from find(kind, getattr(value, name, None), seen)


def _search_path(dag: Any) -> Iterator[str]:
    """Yield the DAG's template folders. On a worker, the cached copy of an absolute folder comes before the folder."""
    cache = os.environ.get(CODE_CACHE_VARIABLE)
    for folder in map(os.fspath, dag.template_searchpath or ()):
        if cache and folder.startswith("/") and not folder.startswith(cache):
            yield cache + folder
        yield folder


def _is_empty(value: object) -> bool:
    return value is None or (type(value) in (list, tuple, dict) and not value)


def _renders_unchanged(text: str, env: jinja2.Environment) -> bool:
    """Return whether Jinja would return the text as it is. Compiling a template takes longer than starting a task."""
    openers = (env.variable_start_string, env.block_start_string, env.comment_start_string, "\r")
    line_based = env.line_statement_prefix or env.line_comment_prefix or env.newline_sequence != "\n"
    changes_text = isinstance(env, NativeEnvironment) or line_based or text.endswith("\n")
    return type(text) is str and not changes_text and not any(opener in text for opener in openers)


def _error_hint(error: jinja2.TemplateError, context: Context, env: jinja2.Environment) -> str:
    if isinstance(error, jinja2.TemplateNotFound):
        folders = ", ".join(map(os.fspath, getattr(env.loader, "searchpath", ())))
        return f"It was read as a file name, and looked for in {folders}. If it is a command, add a space at its end."
    if isinstance(error, jinja2.UndefinedError) and (error.message or "").endswith("' is undefined"):
        name = str(error.message).split("'")[1]
        if "logical_date" not in context and name.startswith(DATE_KEY_PREFIXES):
            return NO_LOGICAL_DATE_HINT
        fix = "A template sees only the context. Add other names with the DAG's user_defined_macros."
        return suggestion(name, [*context, *env.globals], fix)
    return ""
