"""Turns the other interpreter's report of a failure into an exception here."""

import re
import sys
from types import FunctionType, TracebackType
from typing import TypedDict

from windward.sdk.exceptions import AirflowException


class Report(TypedDict):
    stage: str
    subject: str
    kind: str
    message: str
    frames: list[tuple[str, int, str]]


def reported(report: Report, function: FunctionType, how_to_install: str) -> AirflowException:
    name, cause = f"{function.__name__}()", f"{report['kind']}: {report['message']}".removesuffix(": ")
    match report["stage"]:
        case "arguments":
            return AirflowException(
                f"The other interpreter cannot rebuild the arguments of {name}: {cause}. Pass plain data, or give it "
                "the package that they come from. A class from the DAG file needs serializer='cloudpickle'."
            )
        case "context":
            return AirflowException(
                f"{name} takes {report['subject']!r}, which the other interpreter cannot rebuild: {cause}. "
                "Pass what it needs from it as a templated argument."
            )
        case "result":
            return AirflowException(f"What {name} returned cannot be sent back: {cause}. Return plain data.")
    error = AirflowException(cause)
    if advice := _advice(report, function, how_to_install):
        error.add_note(advice)
    path = function.__code__.co_filename
    return error.with_traceback(_traceback([frame for frame in report["frames"] if frame[0] == path]))


def _advice(report: Report, function: FunctionType, how_to_install: str) -> str:
    match report["kind"]:
        case "ModuleNotFoundError":
            return how_to_install
        case "AirflowSkipException":
            return "To skip from another interpreter, call sys.exit() with a status that is in skip_on_exit_code."
        case "NameError" if found := re.search(r"'(\w+)'", report["message"]):
            if found[1] in function.__globals__ or found[1] in function.__code__.co_freevars:
                return f"Only the function's own source is sent. Import or define {found[1]} inside it, or pass it in."
    return ""


def _traceback(frames: list[tuple[str, int, str]]) -> TracebackType | None:
    """Stand-ins for the user's frames, so that the failure is shown at their line like any other."""
    below = None
    for path, line, name in reversed(frames):
        code = compile("here()", path, "eval").replace(co_name=name, co_firstlineno=line)
        below = TracebackType(below, eval(code, {"here": sys._getframe}), -1, line)
    return below
