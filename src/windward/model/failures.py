"""What went wrong in an attempt or an import, as it is stored and shown."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

#: The kind of failure of a try that was cleared or marked while it ran.
STOPPED = "Stopped"


class Frame(Struct, frozen=True):
    path: str
    line: int
    function: str
    source: str


class Failure(Struct, frozen=True, omit_defaults=True):
    """What went wrong in an attempt or an import."""

    #: The exception's class, or a word such as `Killed` where there was none.
    kind: str
    message: str
    #: The user's own frames, innermost first.
    frames: tuple[Frame, ...] = ()
    fix: str = ""
    #: The `connection` or the `Variable` that it asked for in vain, and its name.
    missing: tuple[str, str] | None = None

    def __str__(self) -> str:
        text = f"{self.kind}: {self.message}" if self.message else self.kind
        return f"{text.rstrip('.')}. {self.fix}" if self.fix else text

    def masked(self, mask: Callable[[str], str]) -> "Failure":
        frames = tuple(Frame(each.path, each.line, each.function, mask(each.source)) for each in self.frames)
        return replace(self, message=mask(self.message), frames=frames, fix=mask(self.fix))

    @property
    def likeness(self) -> tuple[str, ...]:
        """The same for the same fault. Messages often hold the run's date, so it goes by the line instead."""
        return self.kind, *(frame.source for frame in self.frames[:1])

    @property
    def location(self) -> str:
        return f"{self.frames[0].path}, line {self.frames[0].line}" if self.frames else ""
