"""Describe an exception from the point of view of the user whose code raised it."""

import itertools
import linecache
import re
import sys
import traceback

from windward.compat.import_hints import hint_for_attribute, hint_for_import_error
from windward.lint.syntax import MixedDialectsError
from windward.model.errors import suggestion
from windward.model.reasons import Failure, StackFrame
from windward.protocol.reports import MAX_FIELD_SENT
from windward.sdk.definitions.operator import argument_names
from windward.sdk.exceptions import AirflowOptionalProviderFeatureException
from windward.sdk.execution.variables_and_connections import BaseHook
from windward.sdk.parse_context import PACKAGE_DIR, InvalidDagError, is_user_file
from windward.sdk.renamed_arguments import rename_advice

MAX_FRAMES = 10
_UNEXPECTED_ARGUMENT = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'")


def failure_from_exception(error: BaseException) -> Failure:
    """Return the exception as a `Failure`, with the user's own frames and a suggested fix."""
    linecache.checkcache()
    stack = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    user_stack = [(code, line) for code, line in reversed(stack) if is_user_file(code.co_filename)]
    frames = [_frame(code.co_filename, line, code.co_name) for code, line in user_stack]
    # Merge repeated frames: recursion would hide the caller, and a generator expression would show its line twice.
    frames = [[*same][-1] for _, same in itertools.groupby(frames, lambda frame: (frame.path, frame.line))]
    message = _safe_str(error)
    match error:
        case SyntaxError(filename=str(path)) if not path.startswith("<"):  # Not text that was given to `eval`.
            frames.insert(0, _frame(path, error.lineno or 1))
            message = error.msg
        case InvalidDagError(place=place):
            frames.insert(0, _frame(*place))
        case MixedDialectsError(mark=sign):
            frames.insert(0, _frame(sign.path, sign.line))
        case SystemExit(code=code):
            message = f"sys.exit({code!r}) was called"
    template_line = next((line for code, line in stack if code.co_filename == "<template>"), 0)
    if template_line > 1:
        message += f" (line {template_line} of the template)"
    fix = " ".join(map(str, getattr(error, "__notes__", ()))) or _suggested_fix(error)
    innermost = tuple(frames[:MAX_FRAMES])
    return Failure(type(error).__name__, _escaped(message), innermost, _escaped(fix), _missing_secret(error))


def log_failure(heading: str, error: BaseException) -> Failure:
    """Log an exception and return its failure. The user's frames come first, then the traceback if it says more."""
    failure = failure_from_exception(error)
    # The supervisor reads a carriage return as the end of any unfinished line. The test kit has no supervisor.
    line_start = "\r" if sys.stdout is sys.__stdout__ else ""
    lines = [f"{line_start}{heading}: {failure}"]
    for frame in failure.frames:
        lines += [f'  File "{frame.path}", line {frame.line}, in {frame.function}', f"    {frame.source}"]
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith(PACKAGE_DIR):
        start = start.tb_next
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(start)]
    chained = error.__cause__ or (error.__context__ and not error.__suppress_context__)
    has_library_frames = any(not is_user_file(path) and not path.startswith(PACKAGE_DIR) for path in files)
    if chained or has_library_frames or len(files) > MAX_FRAMES or isinstance(error, BaseExceptionGroup):
        lines += ["", "".join(traceback.format_exception(type(error), error, start)).rstrip()]
    # A single write gives all lines the same timestamp, which the log's Errors filter uses to group them.
    print("\n".join([*lines, ""]), end="", file=sys.stdout, flush=True)
    return failure


def sendable_text(text: str) -> str:
    """Return text from user code in a form that any message and any database can hold."""
    return text.encode(errors="replace").decode().replace("\0", "")[:MAX_FIELD_SENT]


def _frame(path: str, line: int, function: str = "<module>") -> StackFrame:
    try:
        source = linecache.getline(path, line).strip()
    except (SyntaxError, UnicodeError):
        source = ""
    return StackFrame(_escaped(path), line, function, _escaped(source))


def _missing_secret(error: BaseException) -> tuple[str, str] | None:
    """Return the connection or Variable that was not found, if any. Hooks often wrap our error in their own."""
    notes = (getattr(raised, "windward_missing", None) for raised in (error, error.__cause__, error.__context__))
    return next(((kind, _escaped(name)) for kind, name in filter(None, notes)), None)


def _suggested_fix(error: BaseException) -> str:
    match error:
        case ImportError(msg=str(message)) if "no known parent package" in message:
            return "A DAG file is not part of a package. Import by the path from the DAG folder, with no leading dot."
        case ImportError():
            return hint_for_import_error(error)
        case SyntaxError(msg=message) if "utf-8" in message.lower() or "null bytes" in message:
            return "Save the file as UTF-8, or name its encoding in a `# coding:` line."
        case SyntaxError():
            return "Correct the line."
        case NameError(name=str(name)):
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            return suggestion(name, [*frame.f_locals, *frame.f_globals], "Import or define it first.")
        case AttributeError(name=str(name)):
            return hint_for_attribute(error.obj, name)
        case TypeError() if unexpected := _UNEXPECTED_ARGUMENT.match(_safe_str(error)):
            return _hook_argument_advice(*unexpected.groups())
        case AirflowOptionalProviderFeatureException(__context__=ModuleNotFoundError() as missing):
            return "" if "pip install" in str(error) else hint_for_import_error(missing)
    return ""


def _hook_argument_advice(class_name: str, argument: str) -> str:
    """Name the successor of an argument that a hook has rejected. Python's error has only the name of the class."""
    pending = BaseHook.__subclasses__()
    while pending:
        hook = pending.pop()
        if hook.__name__ == class_name:
            return rename_advice(argument, argument_names(hook))
        pending += hook.__subclasses__()
    return ""


def _safe_str(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ fails)"


def _escaped(text: str) -> str:
    """Escape bytes that are not text, which file names and messages can hold."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
