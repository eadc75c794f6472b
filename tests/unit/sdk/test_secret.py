import copy
import pickle
from dataclasses import dataclass

import pandas
import pytest

from windward import DAG, Secret, task
from windward.protocol import values
from windward.sdk.logs import redact
from windward.testing import Kit

pytestmark = pytest.mark.usefixtures("empty_home")


@dataclass
class Login:
    word: str


@pytest.mark.parametrize("value", ["hunter2!", "", 7, b"\xff\x00key", {"a": ("b",)}, None, Login("open sesame")])
def test_a_secret_is_never_shown_and_survives_every_copy(value):
    secret = Secret(value)

    assert [str(secret), f"{secret:>9}", repr([secret])] == ["***", "***", "[Secret(***)]"]
    assert values.contains_secret(values.encode({"in": [secret]}))
    for again in (values.decode(values.encode(secret)), copy.deepcopy(secret), pickle.loads(pickle.dumps(secret))):
        assert again.reveal() == value


def test_each_part_is_masked_from_the_moment_that_it_is_wrapped():
    Secret({"login": Login("open sesame"), "pin": 42, "raw": b"\xff\x00key"})

    assert redact(r"open sesame, 42, '\n42', 1425, b'\xff\x00key'") == r"***, ***, '\n***', 1425, b'***'"


def test_text_cannot_pass_for_a_secret():
    assert not values.contains_secret(values.encode([values.encode(Secret("abc")).decode(), {"__type__": "secret"}]))


def test_a_secret_is_rejected_where_it_would_be_lost():
    with pytest.raises(values.UnencodableError, match="cannot be a key"):
        values.encode({Secret("abcd"): 1})
    with pytest.raises(values.UnencodableError, match="DataFrame cannot be stored as Parquet"):
        values.encode(pandas.DataFrame({"a": [Secret("abcd")]}))


def test_the_kit_gives_secrets_back_whole_and_removes_scratch():
    with Kit() as kit:
        with DAG("d") as dag:

            @task
            def make(scratch):
                (scratch / "file").touch()
                return [Secret("plum-tree"), scratch, "x" * 70_000]

            make()
        secret, folder, _ = kit.run(dag)["make"].result
        assert secret.reveal() == "plum-tree"
        assert (folder / "file").exists()
    assert not folder.exists()
