"""Compute the URLs of a task's extra links: its operator's own, and those that plugins add."""

import inspect
import logging
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from windward.runner import interrupts
from windward.runner.failures import sendable_text
from windward.sdk import plugins, runtime
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.sdk.execution.task_instance import TaskInstance

log = logging.getLogger("airflow.task")

#: How long one link may take. In Airflow a plugin's link runs in the web server, where it cannot hold up a task.
LINK_TIMEOUT = timedelta(seconds=10)


def links_from_plugins(task: BaseOperator) -> list[Any]:
    """Return the links that the loaded plugins add to a task."""
    return [*plugins.global_links(), *plugins.links_for_class(task.operator_class)]


def all_links(task: BaseOperator) -> list[Any]:
    """Return a task's links. Of two with the same name, the later one wins."""
    return [*plugins.global_links(), *task.operator_extra_links, *plugins.links_for_class(task.operator_class)]


def urls_of(links: Iterable[Any], ti: TaskInstance, *, log_errors: bool) -> dict[str, str]:
    """Return the URL of each link that has one, by its name. A link that fails is left out."""
    urls = {}
    for link in links:
        try:
            with interrupts.interruptible(LINK_TIMEOUT, runtime.now() + LINK_TIMEOUT):
                if url := _get_link(link, ti):
                    urls[sendable_text(str(link.name))] = sendable_text(str(url))
        except (Exception, SystemExit, AirflowTaskTimeout) as error:
            if log_errors:
                is_late = isinstance(error, AirflowTaskTimeout)
                cause = f"it took over {LINK_TIMEOUT.total_seconds():g} s" if is_late else repr(error)
                log.warning("The link %s cannot be made: %s", getattr(link, "name", link), cause)
    return urls


def _get_link(link: Any, ti: TaskInstance) -> Any:
    parameters = inspect.signature(link.get_link).parameters
    positional = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if "ti_key" not in parameters and len(positional) > 1:  # Before Airflow 2.3, a link got the logical date.
        return link.get_link(ti.task, ti.logical_date)
    return link.get_link(ti.task, ti_key=ti.key)
