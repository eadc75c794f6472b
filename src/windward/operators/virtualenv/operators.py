"""Calls a function in an interpreter that a subclass supplies."""

import json
import os
import shutil
import tempfile
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from windward.model.errors import suggestion
from windward.operators.isolated import commands, failures, packing
from windward.operators.python import PythonOperator
from windward.operators.subprocess import checked_variables, ending, exit_codes
from windward.sdk import authoring, runtime, source
from windward.sdk.exceptions import AirflowException, AirflowSkipException, InvalidArgumentError


class IsolatedOperator(PythonOperator):
    """Only the function's own source is sent, so it must import or define all that it uses."""

    expect_pendulum = False
    _how_to_install = ""

    def __init__(
        self,
        *,
        serializer: str | None = None,
        use_dill: bool | None = None,
        string_args: Iterable[object] | None = None,
        expect_airflow: bool = True,
        skip_on_exit_code: int | Container[int] | None = None,
        env_vars: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        **kwargs: Any,
    ) -> None:
        """The function finds `string_args` in the global `virtualenv_string_args`, a line to an item."""
        super().__init__(**kwargs)
        source.plain_function(self.python_callable, self.task_id)
        if use_dill is not None and "use_dill" not in self.default_args:
            authoring.note_removed("use_dill=", 'Write serializer="dill"')
        if use_dill and serializer not in (None, "dill"):
            raise InvalidArgumentError(f"Task {self.task_id!r} has both use_dill and a serializer. Remove use_dill.")
        self.serializer = "dill" if use_dill else serializer or "pickle"
        if self.serializer not in packing.SERIALIZERS:
            fix = suggestion(str(serializer), packing.SERIALIZERS, f"Use one of: {', '.join(packing.SERIALIZERS)}.")
            raise InvalidArgumentError(f"Task {self.task_id!r} has the unknown serializer {serializer!r}. {fix}")
        self.skip_on_exit_code = exit_codes(skip_on_exit_code)
        self.string_args = [string_args] if isinstance(string_args, str) else list(string_args or ())
        self.expect_airflow = expect_airflow
        self.env_vars = env_vars
        self.inherit_env = inherit_env

    def execute_callable(self) -> Any:
        serializer, environment = packing.load_serializer(self.serializer), self._environment()
        with tempfile.TemporaryDirectory(prefix="windward-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch, "call")
            # First, so that a bad argument is reported before minutes of installing.
            script = self._write_call(folder, serializer)
            status, last_line = commands.run([self._interpreter(Path(scratch)), "-u", script], environment)
            if status:
                raise self._failure(folder, status, last_line)
            return self._result(folder / "result", serializer)

    def _interpreter(self, scratch: Path) -> str:
        """The program to run. `scratch` is deleted after the call."""
        raise NotImplementedError

    def _environment(self) -> dict[str, str]:
        return {**(os.environ if self.inherit_env else {}), **checked_variables(self.env_vars, "env_vars")}

    def _write_call(self, folder: Path, serializer: ModuleType) -> str:
        function = source.plain_function(self.python_callable, self.task_id)
        if function is not getattr(self.python_callable, "function", self.python_callable):
            self.log.warning("%s() runs without its decorators, which are not sent with it.", function.__name__)
        kwargs = {**self.op_kwargs, "templates_dict": self.templates_dict}
        arguments = packing.packed(
            function, self.op_args, kwargs, self._context, serializer, expect_airflow=self.expect_airflow
        )
        settings = runtime.settings()
        lent = folder / "lent"
        call = {
            "source": source.definition_of(function),
            "path": function.__code__.co_filename,
            "name": function.__code__.co_name,
            "needed": packing.required_names(function, len(self.op_args)),
            "serializer": self.serializer,
            "protocol": packing.PROTOCOL,
            "string_args": [line.strip() for each in self.string_args for line in str(each).split("\n")],
            "expect_pendulum": self.expect_pendulum,
            "search_path": [str(each) for each in (lent, settings.dags_folder, settings.plugins_folder)],
        }
        lent.mkdir(parents=True)
        # cloudpickle and dill are pure Python, so an interpreter that lacks them can use ours.
        for package in getattr(serializer, "__path__", ()):
            (lent / self.serializer).symlink_to(package)
        (folder / "arguments").write_bytes(arguments)
        (folder / "call.json").write_text(json.dumps(call))
        # A copy, or the modules beside it would hide the user's own.
        return str(shutil.copyfile(Path(__file__).with_name("child.py"), folder / "windward_call.py"))

    def _failure(self, folder: Path, status: int, last_line: str) -> AirflowException:
        function = source.plain_function(self.python_callable, self.task_id)
        ended = f"The interpreter of {function.__name__}() {ending(status)}"
        if status in self.skip_on_exit_code:
            return AirflowSkipException(f"{ended}, which means skip.")
        if (report := folder / "error.json").exists():
            return failures.reported(json.loads(report.read_text()), function, self._how_to_install)
        return AirflowException(f"{ended}." + (f" Its last line was: {last_line}" if last_line else ""))

    def _result(self, file: Path, serializer: ModuleType) -> Any:
        if not file.exists():  # It called sys.exit(0).
            return None
        try:
            return serializer.loads(file.read_bytes())
        except Exception as error:
            raise AirflowException(
                f"What the function returned cannot be rebuilt outside its interpreter: {type(error).__name__}: "
                f"{error}. Return plain data, or install the same package beside Windward."
            ) from None
