"""Translate messages, and format times and durations, for a user's language and time zone."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from importlib.resources import files
from typing import Any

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
#: A short time omits its year if it is closer to now than this.
_OMIT_YEAR_WITHIN = timedelta(days=120)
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
    "asset_triggered": Phrase("Asset"),
}
#: The stored reasons for which a backfill skips a date, each with its translatable form.
SKIP_REASONS = {
    reason: reason
    for reason in (
        Phrase("still running"),
        Phrase("already succeeded"),
        Phrase("already failed"),
        Phrase("cancelled"),
        Phrase("its run was deleted"),
    )
}


def display_state(run: Run | Cause) -> str:
    """Return the state to show for a run. A run that a cancelled backfill dropped is stored as failed."""
    is_cancelled = run.state == RunState.FAILED and run.reason and run.reason.code is ReasonCode.BACKFILL_CANCELLED
    return "cancelled" if is_cancelled else run.state


@cache
def catalog(language: str) -> dict[str, str]:
    """Return a language's translations, keyed by the English text."""
    if language == "en":
        return {}
    from babel.messages.pofile import read_po  # Babel is large, and English pages do not need it.

    with (files("windward.web") / "locale" / f"{language}.po").open("rb") as file:
        return {str(entry.id): str(entry.string) for entry in read_po(file) if entry.id and entry.string}


class Localizer(EnglishFormatter):
    """Formats messages and values in one language and time zone."""

    def __init__(self, language: str, zone: tzinfo) -> None:
        self.language, self.zone, self._catalog = language, zone, catalog(language)
        self._now = datetime.now(UTC)

    def translate(self, template: str, /, **values: Any) -> str:
        """Translate a message and fill in its values, as plain text."""
        translated = self._catalog.get(template, template)
        return self.format(translated, **values) if values else translated

    def html(self, template: str, /, **values: Any) -> Markup:
        """Translate a message and fill in its values, as HTML. Values are escaped unless they are markup."""
        safe = {key: value if isinstance(value, int) else escape(self.to_html(value)) for key, value in values.items()}
        translated = escape(self._catalog.get(template, template))
        return Markup(self.format(translated, **safe)) if values else translated

    def to_html(self, value: Any) -> Any:
        """Localize a value for a template. A datetime becomes a `<time>` element."""
        return self.time_tag(value) if isinstance(value, datetime) else self.to_text(value)

    def to_text(self, value: Any) -> Any:
        """Localize a phrase, a datetime or a timedelta as plain text. Other values are returned unchanged."""
        match value:
            case Phrase():
                return self.translate(value.template, **value.values)
            case datetime():
                return self.format_time(value)
            case timedelta():
                return self.duration(value)
        return "" if value is None else value

    def format_field(self, value: Any, format_spec: str) -> str:
        return super().format_field(self.to_text(value), format_spec)

    def state(self, state: str) -> str:
        """Return the translated label of a state."""
        return str(self.to_text(STATE_LABELS.get(state, state)))

    def format_time(self, moment: datetime, *, seconds: bool = True) -> str:
        """Format a time in the user's zone."""
        return self.to_local(moment).strftime("%Y-%m-%d %H:%M:%S" if seconds else "%Y-%m-%d %H:%M")

    def to_local(self, moment: datetime) -> datetime:
        """Convert a time to the user's zone, unless it is so extreme that this could overflow."""
        return moment.astimezone(self.zone) if 1 < moment.year < 9999 else moment

    def time_tag(self, moment: datetime | None, *, brief: bool = False) -> Markup:
        """Return a `<time>` element with UTC in its tooltip. `brief` drops the seconds, and a recent year."""
        if moment is None:
            return Markup()
        text = self.format_time(moment, seconds=not brief)
        if brief and abs(moment - self._now) < _OMIT_YEAR_WITHIN:
            text = text.partition("-")[2]
        utc = f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
        return Markup(f'<time datetime="{moment.isoformat(timespec="seconds")}" title="{utc}">{text}</time>')

    def duration(self, span: timedelta) -> str:
        """Format a duration in its two largest units."""
        exact = max(span.total_seconds(), 0)
        minutes, seconds = divmod(round(exact), 60)
        hours, minutes = divmod(minutes, 60)
        days, hours = divmod(hours, 24)
        if days and hours:
            return self.translate("{days}d {hours}h", days=days, hours=hours)
        if days:
            return self.translate("{days}d", days=days)
        if hours and minutes:
            return self.translate("{hours}h {minutes}m", hours=hours, minutes=minutes)
        if hours:
            return self.translate("{hours}h", hours=hours)
        if minutes and seconds:
            return self.translate("{minutes}m {seconds}s", minutes=minutes, seconds=seconds)
        if minutes:
            return self.translate("{minutes}m", minutes=minutes)
        if exact >= 1:
            return self.translate("{seconds}s", seconds=f"{exact:.1f}".removesuffix(".0"))
        return f"{exact * 1000:.0f}ms"

    def file_size(self, count: int) -> str:
        """Format a number of bytes."""
        return do_filesizeformat(count) if count >= 1000 else self.translate("{count:byte}", count=count)

    def schedule(self, timing: Timing) -> str:
        """Describe a DAG's schedule and asset condition."""
        delta = timetables.fixed_delta(timing.schedule)
        by_time = timetables.describe(timing.schedule, _LOCALES[self.language])
        if daily := re.fullmatch(r"At (\d\d:\d\d)", timetables.describe(timing.schedule)):
            by_time = Phrase("Daily at {time}", time=daily[1])
        elif delta and self.language != "en":
            by_time = Phrase("Every {span}", span=self.duration(delta))
        if not timing.assets:
            return str(self.to_text(by_time))
        if isinstance(timing.schedule, Never):
            return self.translate("On {assets}", assets=format_expression(timing.assets))
        if timing.waits_for_assets:
            return self.translate("{times}, and on {assets}", times=by_time, assets=format_expression(timing.assets))
        return self.translate("{times}, or on {assets}", times=by_time, assets=format_expression(timing.assets))
