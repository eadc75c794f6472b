import os
from collections.abc import Collection
from typing import Any

from windward.operators.triggers import FileTrigger, has_file
from windward.sdk.arguments import is_deferrable
from windward.sdk.connections import BaseHook
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowNotFoundException
from windward.sdk.sensors import BaseSensorOperator


class FSHook(BaseHook):
    """A folder, named by the `path` in a connection's extra. `fs_default` is the root unless it is defined."""

    conn_name_attr = "fs_conn_id"
    default_conn_name = "fs_default"
    conn_type = "fs"

    def __init__(self, fs_conn_id: str = default_conn_name) -> None:
        self.fs_conn_id = fs_conn_id
        try:
            self.basepath: str = self.get_connection(fs_conn_id).extra_dejson.get("path", "")
        except AirflowNotFoundException:
            if fs_conn_id != self.default_conn_name:
                raise
            self.basepath = "/"

    def get_conn(self) -> None:
        pass

    def get_path(self) -> str:
        return self.basepath


class FileSensor(BaseSensorOperator):
    """Waits for a file, or for a folder to have one in it. `filepath` may be a glob."""

    template_fields: Collection[str] = ("filepath", "fs_conn_id")
    ui_color = "#91818a"

    def __init__(
        self,
        *,
        filepath: str | os.PathLike[str],
        fs_conn_id: str = FSHook.default_conn_name,
        recursive: bool = False,
        deferrable: bool | None = None,
        start_from_trigger: bool = False,
        trigger_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """The last two only save Airflow a worker, and the result is the same without them."""
        super().__init__(**kwargs)
        self.filepath = filepath
        self.fs_conn_id = fs_conn_id
        self.recursive = recursive
        self.deferrable = is_deferrable(deferrable)

    @property
    def path(self) -> str:
        return os.path.join(FSHook(self.fs_conn_id).get_path(), self.filepath)

    def poke(self, context: Context) -> bool:
        self.log.info("Looking for %s", path := self.path)
        return has_file(path, self.recursive)

    def execute(self, context: Context) -> None:
        if not self.deferrable:
            super().execute(context)
        elif not self.poke(context):
            trigger = FileTrigger(self.path, self.recursive, self.poke_interval)
            self.defer(trigger=trigger, method_name="execute_complete", timeout=self.timeout)

    def execute_complete(self, context: Context, event: Any = None) -> None:
        pass
