"""A record of a task's templates and links, for people to look at. The supervisor masks it, and then cuts it."""

import contextlib
import json
import logging
from typing import Any

from windward.protocol.reports import MAX_FIELD_SENT, Field, Rendering
from windward.sdk.instances import TaskInstance
from windward.sdk.logs import sensitive_names
from windward.sdk.operator import BaseOperator
from windward.sdk.templates import field_names
from windward.secrets.masking import Masker, may_hold_secret

log = logging.getLogger("airflow.task")


def templates_of(task: BaseOperator) -> dict[str, Any]:
    return {name: getattr(task, name, None) for name in field_names(task.template_fields)}


def fields_of(task: BaseOperator, templates: dict[str, Any]) -> dict[str, Field]:
    rendered = templates_of(task)
    return {name: Field(_as_json(name, templates.get(name)), _as_json(name, value)) for name, value in rendered.items()}


def after_failure(task: BaseOperator, templates: dict[str, Any]) -> Rendering:
    """Return the fields that were rendered before one failed, and the templates of the others."""
    fields = {name: field for name, field in fields_of(task, templates).items() if field.rendered != field.template}
    # An error names a line of a template file, so the file's text is shown in place of its name.
    if type(task).prepare_template is BaseOperator.prepare_template:
        with contextlib.suppress(Exception):  # It must not hide why the task failed.
            task.resolve_template_files()
    unrendered = {name: _as_json(name, value) for name, value in templates_of(task).items() if name not in fields}
    return Rendering(fields, unrendered=unrendered)


def with_links(rendering: Rendering, ti: TaskInstance) -> Rendering:
    links = {}
    for link in ti.task.operator_extra_links:
        try:
            if url := link.get_link(ti.task, ti_key=ti.key):
                links[str(link.name)] = str(url)
        except Exception as error:
            log.warning("The link %s cannot be made: %r", getattr(link, "name", link), error)
    return Rendering(rendering.fields, links, rendering.unrendered)


def _as_json(name: str, value: Any) -> str:
    try:
        text = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
        if may_hold_secret(name, sensitive_names()) or may_hold_secret(text, sensitive_names()):
            text = json.dumps(Masker().mask_value(json.loads(text), name, sensitive_names()), ensure_ascii=False)
    except Exception:
        text = json.dumps(f"<{type(value).__name__}>")
    return text[:MAX_FIELD_SENT].encode(errors="backslashreplace").decode()
