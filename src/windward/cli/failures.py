"""Prints a failure: the start of its message, where it happened, and its fix."""

from windward.cli import output
from windward.model.reasons import Failure
from windward.model.records import DagFile

MAX_MESSAGE_LINES = 10
MAX_MESSAGE_LENGTH = 1000


def show_import_error(file: DagFile) -> None:
    assert file.error
    output.say((file.path, "bold red"))
    show(file.error, "  ")


def show(failure: Failure, indent: str) -> None:
    whole = f"{failure.kind}: {failure.message}".removesuffix(": ").rstrip()
    head = "\n".join(whole[:MAX_MESSAGE_LENGTH].split("\n")[:MAX_MESSAGE_LINES])
    output.say(indent, head.replace("\n", f"\n{indent}"), " ..." * (head != whole))
    for frame in failure.frames[:3]:
        output.say(indent, (f"{frame.path}, line {frame.line}", "dim"), f": {frame.source}" * bool(frame.source))
    if failure.fix:
        output.say(indent, (failure.fix, "cyan"))
