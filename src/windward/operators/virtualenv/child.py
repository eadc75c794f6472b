"""The script that the other interpreter runs. That may be Python 3.7, with only the standard library.

It is copied to a folder that holds `call.json` and `arguments`, and leaves `result` or `error.json` there.
"""

from __future__ import annotations
import __future__

import contextlib
import datetime
import importlib
import io
import json
import pickle
import sys
import traceback
import types
from pathlib import Path
from typing import Any, Iterator  # noqa: UP035

FOLDER = Path(__file__).parent


class ContextReader(pickle.Unpickler):
    """Unpickles a context value, rebuilding its dates and modules with what this interpreter has."""

    def persistent_load(self, reference: Any) -> Any:
        kind, text = reference
        if kind == "module":
            return importlib.import_module(text)
        moment = datetime.datetime.fromisoformat(text)
        try:
            return importlib.import_module("pendulum").instance(moment)
        except ImportError:
            return moment


@contextlib.contextmanager
def reporting_errors(name: str, subject: str = "") -> Iterator[None]:
    """If the block raises, write `error.json` and exit as an uncaught exception would."""
    try:
        yield
    except Exception as error:
        start = error.__traceback__
        while start and start.tb_frame.f_code.co_filename == __file__:
            start = start.tb_next
        traceback.print_exception(type(error), error, start)
        report = {
            "stage": name,
            "subject": subject,
            "kind": type(error).__name__,
            "message": str(error),
            "frames": [(frame.filename, frame.lineno, frame.name) for frame in traceback.extract_tb(start)],
        }
        (FOLDER / "error.json").write_text(json.dumps(report))
        sys.exit(1)


def context_values(values: dict[str, bytes], needed: list[str]) -> dict[str, Any]:
    """Unpickle the context values. One that fails is an error only if the function requires it."""
    found = {}
    for name, data in values.items():
        with reporting_errors("context", name) if name in needed else contextlib.suppress(Exception):
            found[name] = ContextReader(io.BytesIO(data)).load()
    return found


def main() -> None:
    """Call the function that `call.json` describes, and write its result."""
    call = json.loads((FOLDER / "call.json").read_text())
    sys.path += call["search_path"]
    if call["expect_pendulum"]:
        try:
            importlib.import_module("pendulum")
        except ImportError:
            print(f"expect_pendulum is set, but {sys.executable} has no pendulum. Dates are plain datetimes.")
    with reporting_errors("arguments"):
        serializer = importlib.import_module(call["serializer"])
        args, kwargs, context = serializer.loads((FOLDER / "arguments").read_bytes())
    kwargs.update(context_values(context, call["needed"]))
    # Under Airflow a function can use `sys` and its serializer without importing them, and some do.
    scope = {"__name__": "__main__", "sys": sys, call["serializer"]: serializer}
    scope["virtualenv_string_args"] = call["string_args"]
    with reporting_errors("function"):
        # Annotations may name what only the DAG file imports.
        exec(compile(call["source"], call["path"], "exec", __future__.annotations.compiler_flag), scope)
        function: Any = scope[call["name"]]
        result = function(*args, **kwargs)
        if isinstance(result, types.CoroutineType):
            result = importlib.import_module("asyncio").run(result)
    with reporting_errors("result"):
        (FOLDER / "result").write_bytes(serializer.dumps(result, call["protocol"]))


if __name__ == "__main__":
    main()
