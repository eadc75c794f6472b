"""A secret that is sent back masked stays with its entry, or the edit is refused."""

import json
import random

import pytest

from windward.model.errors import WindwardError
from windward.queries.masking import restore_secrets
from windward.secrets.masking import Masker


def server(name, password="***", **more):
    return {"name": name, "password": password, **more}


def edit(stored, edited):
    return restore_secrets(edited, Masker().mask_value(stored), stored)


A, B, C = (server(name, f"secret-{name}") for name in "abc")
RANKED = [A | {"rank": 1}, B | {"rank": 2}]


@pytest.mark.parametrize(
    ("stored", "edited", "expected"),
    [
        ([A, B, C], [server("c"), server("a"), server("b")], [C, A, B]),
        ([A, B, C], [server("b"), server("c")], [B, C]),
        ([A, B], [server("new", "typed"), server("a"), server("b")], [server("new", "typed"), A, B]),
        ([A, B], [server("b"), server("new", "typed")], [B, server("new", "typed")]),
        ([A, B], [server("b", port=1), server("a", port=2)], [B | {"port": 1}, A | {"port": 2}]),
        ([A, B], [server("renamed"), server("b")], [A | {"name": "renamed"}, B]),
        ([A, B], [server("b", "typed"), server("a")], [server("b", "typed"), A]),
        ({"in": [[A], [B]]}, {"in": [[server("b")], [server("a")]]}, {"in": [[B], [A]]}),
        ({"tokens": ["first", "second"]}, {"tokens": ["***", "***", "new"]}, {"tokens": ["first", "second", "new"]}),
        (
            [server(1, "one!"), server(2, "two!")],
            [server(2, on=1), server(1)],
            [server(2, "two!", on=1), server(1, "one!")],
        ),
        ({"stars": "***", "on": 1}, {"stars": "****", "on": True}, {"stars": "****", "on": True}),
    ],
)
def test_each_secret_follows_its_entry(stored, edited, expected):
    assert json.dumps(edit(stored, edited)) == json.dumps(expected)


@pytest.mark.parametrize(
    ("stored", "edited"),
    [
        ([A, B], [server("b2"), server("a2")]),
        ([A, B], [server("b"), server("new")]),
        ([A, B], [server("a"), server("b"), server("new")]),
        ([A, B], [server("b"), server("b")]),
        (RANKED, [server("b", rank=1), server("a", rank=2)]),
        (RANKED, [server("b2", rank=1), server("a2", rank=2)]),
        ({"tokens": ["first", "second"]}, {"tokens": ["***"]}),
        ({"tokens": ["first", "second"]}, {"tokens": ["***", "new"]}),
        ({"primary": A, "replica": B}, {"primary": server("b"), "replica": server("a")}),
        ({"primary": A}, {"renamed": server("a")}),
        (A, server("a", "***!")),
    ],
)
def test_a_mask_that_could_stand_for_another_secret_is_rejected(stored, edited):
    with pytest.raises(WindwardError, match="in full"):
        edit(stored, edited)


def test_no_shuffle_deletion_or_edit_moves_a_secret():
    chance, accepted = random.Random(7), 0
    for _ in range(500):
        stored = [server(name, f"secret-{name}", port=chance.randrange(3)) for name in "abcde"]
        edited = chance.sample(Masker().mask_value(stored), chance.randint(1, 5))
        for entry in chance.sample(edited, chance.randint(0, len(edited))):
            entry["port"] = chance.randrange(4)
        try:
            restored = edit(stored, edited)
        except WindwardError:
            continue
        accepted += 1
        assert restored == [entry | {"password": f"secret-{entry['name']}"} for entry in edited]

    assert accepted > 300


def test_the_api_keeps_each_password_with_its_entry(windward, admin):
    stored, swapped = json.dumps({"servers": [A, B]}), json.dumps({"servers": [server("b"), server("a")]})
    connection = {"connection_id": "fleet", "conn_type": "http"}
    admin.post("variables", {"key": "fleet", "value": stored})
    admin.post("connections", connection | {"extra": stored})

    admin.patch("variables/fleet", {"key": "fleet", "value": swapped})
    admin.patch("connections/fleet", connection | {"extra": swapped})

    assert json.loads(windward.run("variables", "get", "fleet").stdout) == {"servers": [B, A]}
    assert json.loads(windward.rows("connections", "get", "fleet", "--show-values")[0]["extra"]) == {"servers": [B, A]}
