"""Renders an operator's `template_fields`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, TypeVar

import jinja2
import jinja2.nativetypes
import jinja2.sandbox

from windward.model.errors import suggestion
from windward.protocol.fork_server import CODE_CACHE_VARIABLE
from windward.sdk.assets import Asset, AssetAlias, Dataset

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.execution.context import Context

R = TypeVar("R")

_SCALARS = frozenset({str, int, float, bool, type(None)})

#: How the names begin that only a run with a logical date has.
DATE_KEY_PREFIXES = ("ds", "ts", "logical_date", "data_interval", "prev_data_interval", "task_instance_key_str")
NO_LOGICAL_DATE_HINT = "This run has no logical date: trigger it with one, or use dag_run.run_after."


class Resolvable:
    """Stands in a templated field for a value that exists only once the task runs."""

    def resolve(self, context: Context) -> Any:
        raise NotImplementedError


class LiteralValue(Resolvable):
    def __init__(self, value: Any) -> None:
        self.value = value

    def resolve(self, context: Context) -> Any:
        return self.value


def literal(value: Any) -> LiteralValue:
    """Keep a value in a templated field from being rendered."""
    return LiteralValue(value)


class SandboxedEnvironment(jinja2.sandbox.SandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # DAGs read attributes with one underscore, which Jinja's own sandbox would refuse.
        return not jinja2.sandbox.is_internal_attribute(obj, attr)


class NativeEnvironment(SandboxedEnvironment, jinja2.nativetypes.NativeEnvironment):
    pass


def _formatter(pattern: str) -> Callable[[date | None], str | None]:
    return lambda value: None if value is None else value.strftime(pattern)


FILTERS: dict[str, Callable[[Any], str | None]] = {
    "ds": _formatter("%Y-%m-%d"),
    "ds_nodash": _formatter("%Y%m%d"),
    "ts": lambda value: None if value is None else value.isoformat(),
    "ts_nodash": _formatter("%Y%m%dT%H%M%S"),
    "ts_nodash_with_tz": _formatter("%Y%m%dT%H%M%S%z"),
}


def _search_path(dag: DAG) -> Iterator[str]:
    """On a worker, an absolute path means the copy of the server's folder, and then its own."""
    for folder in map(os.fspath, dag.template_searchpath or ()):
        if (mirror := os.environ.get(CODE_CACHE_VARIABLE)) and folder.startswith("/") and not folder.startswith(mirror):
            yield mirror + folder
        yield folder


def create_environment(dag: DAG | None, *, native: bool = False) -> jinja2.Environment:
    options: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "extensions": ["jinja2.ext.do"], "cache_size": 0}
    if dag:
        loader = jinja2.FileSystemLoader([dag.folder, *_search_path(dag)], encoding="utf-8-sig")
        options |= {"loader": loader, "undefined": dag.template_undefined, **(dag.jinja_environment_kwargs or {})}
    made = (NativeEnvironment if native else SandboxedEnvironment)(**options)
    made.filters.update(FILTERS)
    made.globals.update(Asset=Asset, Dataset=Dataset, AssetAlias=AssetAlias, DatasetAlias=AssetAlias)
    if dag:
        made.globals.update(dag.user_defined_macros or {})
        made.filters.update(dag.user_defined_filters or {})
    return made


class Templated:
    #: The attributes to render before `execute`.
    template_fields: Collection[str] = ()
    #: Text that ends in one of these is the name of a template file.
    template_ext: Sequence[str] = ()
    template_fields_renderers: Mapping[str, str] = {}
    #: The ids of values that came from other tasks. They are data, whatever braces they hold.
    skip_render_ids: Collection[int] = ()

    def get_template_env(self, dag: DAG | None = None) -> jinja2.Environment:
        return dag.get_template_env() if dag else create_environment(None)

    def prepare_template(self) -> None:
        """Called before the fields are rendered."""

    def resolve_template_files(self) -> None:
        """Put each template file's text in place of its name, and call `prepare_template`."""
        endings, env = tuple(field_names(self.template_ext)), self.get_template_env()

        def resolved(value: Any) -> Any:
            if (
                isinstance(value, str)
                and value.endswith(endings)
                and env.loader
                and id(value) not in self.skip_render_ids
            ):
                with contextlib.suppress(jinja2.TemplateNotFound):  # Rendering will say so.
                    return env.loader.get_source(env, value)[0]
            return value

        for name in field_names(self.template_fields) if endings else ():
            if isinstance(value := getattr(self, name), str | list) and id(value) not in self.skip_render_ids:
                setattr(self, name, list(map(resolved, value)) if isinstance(value, list) else resolved(value))
        self.prepare_template()

    def render_template_fields(self, context: Context, jinja_env: jinja2.Environment | None = None) -> None:
        # Making an environment costs a new process more than most tasks' rendering does.
        if not all(_is_empty(getattr(self, name)) for name in field_names(self.template_fields)):
            self._do_render_template_fields(
                self, self.template_fields, context, jinja_env or self.get_template_env(), set()
            )

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        """Render text, and whatever is inside containers and objects that have `template_fields` of their own."""
        env, seen = jinja_env or self.get_template_env(), set() if seen_oids is None else seen_oids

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
        if (fields := nested_fields(content)) and id(content) not in seen_oids:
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
                error.add_note(f"This is in the template of {name}. {_advice(error, context, jinja_env)}".strip())
                raise
            if rendered is not value:
                setattr(parent, name, rendered)

    def _render_text(self, text: str, context: Context, env: jinja2.Environment) -> Any:
        if text.endswith(tuple(field_names(self.template_ext))):
            return env.get_template(text).render(context)
        return text if _is_plain(text, env) else env.from_string(text).render(context)


def _is_empty(value: object) -> bool:
    return value is None or (type(value) in (list, tuple, dict) and not value)


def is_plain_data(value: Any) -> bool:
    """A quick test, for each field of each task: whether it surely holds no object."""
    kind = type(value)
    if kind is list or kind is tuple or kind is dict:
        return _SCALARS.issuperset(map(type, value.values() if kind is dict else value))
    return kind in _SCALARS


def field_names(fields: Collection[str] | None) -> Collection[str]:
    """`("sql")` is a common slip for `("sql",)`."""
    return (fields,) if isinstance(fields, str) else fields or ()


def nested_fields(value: object) -> Collection[str]:
    fields = None if isinstance(value, type) else getattr(value, "template_fields", None)
    return field_names(fields) if isinstance(fields, Collection) else ()


def find(kind: type[R], value: object, seen: set[int] | None = None) -> Iterator[R]:
    """Every `kind` that rendering would meet in `value`."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                yield from find(kind, item, seen)
    elif (fields := nested_fields(value)) and id(value) not in (seen := set() if seen is None else seen):
        seen.add(id(value))
        for name in fields:
            yield from find(kind, getattr(value, name, None), seen)


def _is_plain(text: str, env: jinja2.Environment) -> bool:
    """Whether Jinja would hand the text back as it is. Compiling a template takes longer than starting a task."""
    openers = (env.variable_start_string, env.block_start_string, env.comment_start_string, "\r")
    line_based = env.line_statement_prefix or env.line_comment_prefix or env.newline_sequence != "\n"
    changes_text = isinstance(env, NativeEnvironment) or line_based or text.endswith("\n")
    return type(text) is str and not changes_text and not any(opener in text for opener in openers)


def _advice(error: jinja2.TemplateError, context: Context, env: jinja2.Environment) -> str:
    if isinstance(error, jinja2.TemplateNotFound):
        folders = ", ".join(map(os.fspath, getattr(env.loader, "searchpath", ())))
        return f"It was taken for a file, and looked for in {folders}. If it is a command, add a space at its end."
    if isinstance(error, jinja2.UndefinedError) and (error.message or "").endswith("' is undefined"):
        name = str(error.message).split("'")[1]
        if "logical_date" not in context and name.startswith(DATE_KEY_PREFIXES):
            return NO_LOGICAL_DATE_HINT
        fix = "A template sees only the context. Add other names with the DAG's user_defined_macros."
        return suggestion(name, [*context, *env.globals], fix)
    return ""
