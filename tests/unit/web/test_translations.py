import string
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from babel.messages.extract import extract_from_dir

from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.reasons import ReasonCode
from windward.web.ui.i18n import LANGUAGES, Localizer, catalog

from support.instance import ROOT


def messages():
    def given_to(folder, *functions):
        methods = [("**.py", "python"), ("**.html", "jinja2.ext:babel_extract")]
        found = extract_from_dir(ROOT / folder, methods, {"**.html": {"silent": "false"}}, dict.fromkeys(functions))
        return {message for _, _, message, *_ in found}

    on_pages = given_to("src/windward/web", "_", "translate", "html")
    return (
        on_pages | given_to("src/windward", "Phrase") | {*(code.template for code in ReasonCode), *map(str, Permission)}
    )


def placeholders(message):
    return {name for _, name, _, _ in string.Formatter().parse(message) if name}


@pytest.mark.parametrize("language", sorted(LANGUAGES.keys() - {"en"}))
def test_every_message_is_translated_with_its_placeholders_and_none_is_left_over(language):
    translated = catalog(language)

    assert sorted(messages() ^ translated.keys()) == []
    assert [key for key, text in translated.items() if placeholders(key) != placeholders(text)] == []


def test_a_phrase_is_formatted_in_the_readers_language_and_zone():
    phrase = Phrase("Late: a run was due at {time}", time=datetime(2024, 5, 6, 23, tzinfo=UTC))

    assert phrase == "Late: a run was due at 2024-05-06 23:00:00 UTC"
    assert Localizer("ko", ZoneInfo("Asia/Seoul")).to_text(phrase) == "지연: 2024-05-07 08:00:00에 실행될 예정이었음"


def test_values_in_a_message_stay_text():
    assert Localizer("en", UTC).html("Delete {name}", name="<b>{x}") == "Delete &lt;b&gt;{x}"


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.0123, "12ms"), (1.26, "1.3s"), (59.7, "1m"), (156, "2m 36s"), (7260, "2h 1m"), (-5, "0ms")]
)
def test_a_duration_is_shown_in_its_two_largest_units(seconds, text):
    assert Localizer("en", UTC).duration(timedelta(seconds=seconds)) == text
