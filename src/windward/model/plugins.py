"""What the server knows about plugins, without any of their code."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from windward.model.events import EventKind
from windward.model.reasons import Failure

#: The name of the event stream's consumer that calls listeners.
LISTENERS = "listeners"


class ListenerHookSpec(NamedTuple):
    """The arguments of a listener hook, and the event that calls it."""

    #: A listener may take any of these.
    arguments: tuple[str, ...]
    #: The kind of event that calls it outside a task's process.
    kind: EventKind | None = None


#: `session` is from Airflow 2.
_TASK_ARGUMENTS = ("previous_state", "task_instance", "session")

LISTENER_HOOKS = {
    "on_starting": ListenerHookSpec(("component",)),
    "before_stopping": ListenerHookSpec(("component",)),
    "on_task_instance_running": ListenerHookSpec(_TASK_ARGUMENTS),
    "on_task_instance_success": ListenerHookSpec(_TASK_ARGUMENTS, EventKind.TASK),
    "on_task_instance_failed": ListenerHookSpec((*_TASK_ARGUMENTS, "error"), EventKind.TASK),
    "on_task_instance_skipped": ListenerHookSpec(_TASK_ARGUMENTS, EventKind.TASK),
    "on_dag_run_running": ListenerHookSpec(("dag_run", "msg"), EventKind.RUN),
    "on_dag_run_success": ListenerHookSpec(("dag_run", "msg"), EventKind.RUN),
    "on_dag_run_failed": ListenerHookSpec(("dag_run", "msg"), EventKind.RUN),
    "on_asset_created": ListenerHookSpec(("asset",), EventKind.NEW_ASSET),
    "on_dataset_created": ListenerHookSpec(("dataset",), EventKind.NEW_ASSET),
    "on_asset_alias_created": ListenerHookSpec(("asset_alias",), EventKind.NEW_ASSET),
    "on_dataset_alias_created": ListenerHookSpec(("dataset_alias",), EventKind.NEW_ASSET),
    "on_asset_changed": ListenerHookSpec(("asset",), EventKind.ASSET_EVENT),
    "on_dataset_changed": ListenerHookSpec(("dataset",), EventKind.ASSET_EVENT),
    "on_asset_event_emitted": ListenerHookSpec(("asset_event",), EventKind.ASSET_EVENT),
    "on_new_dag_import_error": ListenerHookSpec(("filename", "stacktrace"), EventKind.IMPORT_ERROR),
    "on_existing_dag_import_error": ListenerHookSpec(("filename", "stacktrace"), EventKind.IMPORT_ERROR),
}


class PluginSource(Struct, frozen=True):
    """A file of the plugins folder or an entry point of a package, which may define plugins."""

    #: A path relative to the plugins folder, or an entry point's `module:attribute`.
    location: str
    #: The name and version of the package that has the entry point.
    package: str | None = None
    #: Whether the file does more than define names, so that tasks need it even if it has no plugin.
    has_side_effects: bool = False

    def __str__(self) -> str:
        return f"{self.package} ({self.location})" if self.package else self.location


#: Where a menu link is shown: on every page, or on those that show a DAG, a run, a task or a task instance.
LinkScope = Literal["nav", "dag", "dag_run", "task", "task_instance"]


class MenuLink(Struct, frozen=True, omit_defaults=True):
    """A link in the web UI's menu."""

    name: str
    #: It can contain {DAG_ID}, {RUN_ID}, {TASK_ID} and {MAP_INDEX}.
    url: str
    category: str = ""
    scope: LinkScope = "nav"


class PluginInfo(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One plugin."""

    name: str
    #: The names of what it adds, by part, such as "macros" or "listeners".
    parts: dict[str, list[str]] = {}
    #: A notice for each part that Windward skips.
    skipped: list[str] = []
    menu_links: list[MenuLink] = []


class PluginReport(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="PluginReport"):
    """What a runner has found by loading one source of plugins."""

    plugins: list[PluginInfo] = []
    #: The listener hooks that it implements.
    hooks: list[str] = []
    #: Whether it has a part that must be loaded in each task's process. Macros are loaded when they are used.
    is_for_tasks: bool = False
    error: Failure | None = None
    #: Whether its import has hung or has ended the process, so that no task may try it.
    is_fatal: bool = False
    #: The libraries that a fork server may preload for it.
    libraries: list[str] = []
    #: Whether it leaves the environment, the working folder and the import path as they were.
    keeps_import_settings: bool = False


def event_kinds(report: PluginReport | None) -> set[EventKind]:
    """Return the kinds of event that a source's listeners need. Until it has been inspected, that may be any."""
    if report is None:
        return set(EventKind)
    return {hook.kind for name, hook in LISTENER_HOOKS.items() if hook.kind and name in report.hooks}


def is_for_tasks(source: PluginSource, report: PluginReport | None) -> bool:
    """Return whether each task must load a source. One that has failed before it added anything is left out."""
    return report is None or report.is_for_tasks or (source.has_side_effects and not report.error)


def preloadable_libraries(reports: Iterable[PluginReport | None]) -> list[str]:
    """Return the libraries of the sources that tasks load in this order, up to one that may affect later imports."""
    libraries: list[str] = []
    for report in reports:
        if not (report and report.keeps_import_settings):
            break
        libraries += report.libraries
    return libraries
