"""Sentences, times and lengths of time in a reader's language and zone."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from importlib.resources import files
from typing import Any

from babel.messages.pofile import read_po
from jinja2.filters import do_filesizeformat
from markupsafe import Markup, escape

from windward import timetables
from windward.model.assets import format_expression
from windward.model.i18n import EnglishFormatter, Phrase
from windward.model.reasons import ReasonCode
from windward.model.records import Run
from windward.model.schedules import Never, Timing
from windward.model.states import RunState
from windward.queries.why import Cause

LANGUAGES = {"en": "English", "ko": "한국어"}
_LOCALES = {"en": "en_US", "ko": "ko_KR"}
_YEAR_IS_OBVIOUS = timedelta(days=120)

STATE_LABELS = {
    "success": Phrase("success"),
    "failed": Phrase("failed"),
    "upstream_failed": Phrase("upstream failed"),
    "running": Phrase("running"),
    "restarting": Phrase("restarting"),
    "up_for_retry": Phrase("up for retry"),
    "up_for_reschedule": Phrase("up for reschedule"),
    "deferred": Phrase("deferred"),
    "awaiting_input": Phrase("awaiting input"),
    "scheduled": Phrase("scheduled"),
    "queued": Phrase("queued"),
    "skipped": Phrase("skipped"),
    "none": Phrase("no state"),
    "removed": Phrase("removed"),
    "cancelled": Phrase("cancelled"),
}
RUN_TYPE_LABELS = {
    "scheduled": Phrase("Schedule"),
    "manual": Phrase("Manual"),
    "backfill": Phrase("Backfill"),
    "operator_triggered": Phrase("Another DAG"),
    "asset_triggered": Phrase("Dataset"),
}
#: Why a backfill does not run a date.
SKIP_REASONS = {
    each: each
    for each in (
        Phrase("still running"),
        Phrase("already succeeded"),
        Phrase("already failed"),
        Phrase("cancelled"),
        Phrase("its run was deleted"),
    )
}


def display_state(run: Run | Cause) -> str:
    """Return the state to show for a run. One that its backfill's cancellation stopped is stored as failed."""
    is_cancelled = run.state == RunState.FAILED and run.reason and run.reason.code is ReasonCode.BACKFILL_CANCELLED
    return "cancelled" if is_cancelled else run.state


@cache
def catalog(language: str) -> dict[str, str]:
    """English sentences are the keys, so English needs none."""
    if language == "en":
        return {}
    with (files("windward.web") / "locale" / f"{language}.po").open("rb") as file:
        return {str(each.id): str(each.string) for each in read_po(file) if each.id and each.string}


class Localizer(EnglishFormatter):
    def __init__(self, language: str, zone: tzinfo) -> None:
        self.language, self.zone, self._catalog = language, zone, catalog(language)
        self._now = datetime.now(UTC)

    def say(self, template: str, /, **values: Any) -> str:
        said = self._catalog.get(template, template)
        return self.format(said, **values) if values else said

    def html(self, template: str, /, **values: Any) -> Markup:
        """A value is escaped, unless it is markup."""
        safe = {name: value if isinstance(value, int) else escape(self.show(value)) for name, value in values.items()}
        said = escape(self._catalog.get(template, template))
        return Markup(self.format(said, **safe)) if values else said

    def show(self, value: Any) -> Any:
        """What a template prints for a value."""
        return self.time(value) if isinstance(value, datetime) else self.text(value)

    def text(self, value: Any) -> Any:
        """The same, without markup."""
        match value:
            case Phrase():
                return self.say(value.template, **value.values)
            case datetime():
                return self.clock(value)
            case timedelta():
                return self.span(value)
        return "" if value is None else value

    def format_field(self, value: Any, format_spec: str) -> str:
        return super().format_field(self.text(value), format_spec)

    def state(self, state: str) -> str:
        return str(self.text(STATE_LABELS.get(state, state)))

    def clock(self, moment: datetime, *, seconds: bool = True) -> str:
        return self.local(moment).strftime("%Y-%m-%d %H:%M:%S" if seconds else "%Y-%m-%d %H:%M")

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone) if 1 < moment.year < 9999 else moment

    def time(self, moment: datetime | None, *, brief: bool = False) -> Markup:
        if moment is None:
            return Markup()
        text = self.clock(moment, seconds=not brief)
        if brief and abs(moment - self._now) < _YEAR_IS_OBVIOUS:
            text = text.partition("-")[2]
        utc = f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
        return Markup(f'<time datetime="{moment.isoformat(timespec="seconds")}" title="{utc}">{text}</time>')

    def span(self, time: timedelta) -> str:
        exact = max(time.total_seconds(), 0)
        minutes, seconds = divmod(round(exact), 60)
        hours, minutes = divmod(minutes, 60)
        days, hours = divmod(hours, 24)
        if days:
            return self.say("{days}d {hours}h", days=days, hours=hours) if hours else self.say("{days}d", days=days)
        if hours:
            return (
                self.say("{hours}h {minutes}m", hours=hours, minutes=minutes)
                if minutes
                else self.say("{hours}h", hours=hours)
            )
        if minutes:
            return (
                self.say("{minutes}m {seconds}s", minutes=minutes, seconds=seconds)
                if seconds
                else self.say("{minutes}m", minutes=minutes)
            )
        return (
            self.say("{seconds}s", seconds=f"{exact:.1f}".removesuffix(".0")) if exact >= 1 else f"{exact * 1000:.0f}ms"
        )

    def size(self, count: int) -> str:
        return do_filesizeformat(count) if count >= 1000 else self.say("{count:byte}", count=count)

    def schedule(self, timing: Timing) -> str:
        delta = timetables.fixed_delta(timing.schedule)
        by_time = timetables.describe(timing.schedule, _LOCALES[self.language])
        if daily := re.fullmatch(r"At (\d\d:\d\d)", timetables.describe(timing.schedule)):
            by_time = Phrase("Daily at {time}", time=daily[1])
        elif delta and self.language != "en":
            by_time = Phrase("Every {span}", span=self.span(delta))
        if not timing.assets:
            return str(self.text(by_time))
        if isinstance(timing.schedule, Never):
            return self.say("On {datasets}", datasets=format_expression(timing.assets))
        return self.say("{times}, or on {datasets}", times=by_time, datasets=format_expression(timing.assets))
