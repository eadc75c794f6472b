"""This version works with the workers of every protocol that it accepts, as far as their recordings can show.

If a test fails, see "Changing the worker protocol" in docs/development.md.
"""

import base64
import json
from typing import Literal

import msgspec
import pytest
from msgspec import defstruct

from windward.model.errors import ConflictError, NotFoundError, StaleVersionError, WindwardError
from windward.protocol import wire, worker_api
from windward.protocol.task_api import IncompatibleSenderError, Reply
from windward.protocol.worker_api import OLDEST_PROTOCOL, PROTOCOL, protocol_problem
from windward.worker import connection

from support.worker_protocol import FROM_WORKER, TO_WORKER, record, recorded_type, recording_path, samples

accepted_protocols = pytest.mark.parametrize("protocol", range(OLDEST_PROTOCOL, PROTOCOL + 1))


def recording_of(protocol):
    return json.loads(recording_path(protocol).read_text())


def not_understood_now(recording, types):
    """Return what today's types cannot decode of the recorded messages, or would drop from them."""
    problems = []
    for name, recorded in recording["messages"].items():
        for sample in map(base64.b64decode, recorded["samples"]):
            try:
                again = wire.encode(wire.decode(sample, types[name]))
            except msgspec.ValidationError as error:
                problems.append(f"{name}: {error}")
            else:
                problems += losses(msgspec.msgpack.decode(sample), msgspec.msgpack.decode(again), name)
    return sorted(set(problems))


def losses(recorded, current, place):
    if isinstance(recorded, dict) and isinstance(current, dict):
        return [
            loss for key, value in recorded.items() for loss in losses(value, current.get(key, ...), f"{place}.{key}")
        ]
    if isinstance(recorded, list) and isinstance(current, list) and len(recorded) == len(current):
        return [loss for pair in zip(recorded, current, strict=True) for loss in losses(*pair, place)]
    return [] if recorded == current else [f"{place} is lost or changed"]


def not_understood_then(recording, types):
    """Return what the recorded decoders would reject of today's messages."""
    problems = []
    for name in types.keys() & recording["messages"].keys():
        decoder = wire.decoder(recorded_type(recording, name))
        for sample in samples(types[name]):
            try:
                decoder.decode(sample)
            except msgspec.ValidationError as error:
                problems.append(f"{name}: {error}")
    return sorted(set(problems))


@accepted_protocols
def test_recorded_messages_of_both_directions_are_read_whole(protocol):
    assert not_understood_now(recording_of(protocol), FROM_WORKER | TO_WORKER) == []


@accepted_protocols
def test_a_recorded_worker_can_read_all_that_a_server_sends(protocol):
    assert not_understood_then(recording_of(protocol), TO_WORKER) == []


def test_workers_send_only_what_every_server_of_their_protocol_can_read():
    assert not_understood_then(recording_of(PROTOCOL), FROM_WORKER) == []


def test_errors_and_the_frames_of_local_workers_keep_their_numbers():
    errors = [WindwardError, NotFoundError, ConflictError, StaleVersionError, IncompatibleSenderError]
    frames = ["NOTIFICATION", "REQUEST", "CANCEL", "REPLY", "ERROR", "UNAVAILABLE"]

    assert [Reply.from_error(error()).kind for error in errors] == [0, 1, 2, 3, 4]
    assert [connection._Kind[name] for name in frames] == [0, 1, 2, 3, 4, 5]
    assert connection._HEADER.format == "!BQQ"


LAUNCH, STATE = ("launch", str), ("state", Literal["up", "down"], "up")


@pytest.mark.parametrize(
    ("fields", "tag", "breaks_reading", "breaks_sending"),
    [
        ([LAUNCH, STATE, ("note", str, "")], "Report", False, False),
        ([LAUNCH, ("note", str), STATE], "Report", True, False),
        ([LAUNCH, ("status", *STATE[1:])], "Report", True, False),
        ([("launch", bytes), STATE], "Report", True, True),
        ([("launch", str | None), STATE], "Report", False, True),
        ([LAUNCH, ("state", Literal["up", "down", "lost"], "up")], "Report", False, True),
        ([STATE], "Report", True, True),
        ([LAUNCH, STATE], "Renamed", True, True),
    ],
)
def test_the_checks_notice_each_kind_of_change(fields, tag, breaks_reading, breaks_sending):
    recording = record({"report": defstruct("Report", [LAUNCH, STATE], tag="Report")})
    changed = {"report": defstruct("Report", fields, tag=tag)}

    assert bool(not_understood_now(recording, changed)) == breaks_reading
    assert bool(not_understood_then(recording, changed)) == breaks_sending


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("4", None),
        (5, None),
        ("3", "accepts protocols 4 to 5, and the worker uses protocol 3. Upgrade the worker"),
        ("6", "uses protocol 6. Upgrade every server first"),
        (None, "from before protocol 1. Upgrade the worker"),
        ("9" * 5000, "Upgrade the worker"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_protocol_outside_the_range_is_rejected_with_the_fix(monkeypatch, given, fix):
    monkeypatch.setattr(worker_api, "OLDEST_PROTOCOL", 4)
    monkeypatch.setattr(worker_api, "PROTOCOL", 5)

    problem = protocol_problem(given)

    assert problem.endswith(fix) if fix else problem is None
