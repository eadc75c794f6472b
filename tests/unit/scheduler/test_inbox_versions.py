"""What the leader accepts in its inbox from processes of other versions."""

from datetime import timedelta

import pytest

from windward.protocol import sender, wire, worker_api
from windward.protocol.commands import SetPaused
from windward.protocol.task_api import IncompatibleSenderError
from windward.protocol.worker_api import OLDEST_PROTOCOL, PROTOCOL, Claim
from windward.scheduler.messages import InboxMessage
from windward.settings import load_settings
from windward.store import inbox
from windward.store.db.database import Store

COMMAND, FORWARDED = SetPaused(["etl"], True), Claim("launch", "node")


@pytest.mark.parametrize(
    ("message", "version", "protocol", "fix"),
    [
        (COMMAND, "0.0.9", OLDEST_PROTOCOL, None),
        (COMMAND, "99.0.0", PROTOCOL, "Restart that server on the new version"),
        (FORWARDED, "99.0.0", PROTOCOL, None),
        (FORWARDED, "99.0.0", PROTOCOL + 1, "Upgrade every server first"),
        (FORWARDED, "0.0.9", OLDEST_PROTOCOL - 1, "Upgrade the standby"),
    ],
)
def test_a_command_goes_by_version_and_a_forwarded_message_by_protocol(
    empty_home, monkeypatch, message, version, protocol, fix
):
    with Store.open(load_settings()) as store, store.write() as tx, monkeypatch.context() as patch:
        patch.setattr(sender, "VERSION", version)
        patch.setattr(worker_api, "PROTOCOL", protocol)
        now, actor = inbox.database_time(tx), "ana" if message is COMMAND else ""
        inbox.add_command(tx, "row", wire.encode(message), actor, now, now + timedelta(hours=1))
        [row] = inbox.unanswered_commands(tx)

    received = InboxMessage.decode(*row).command

    if fix:
        with pytest.raises(IncompatibleSenderError, match=fix):
            received.unwrap(None)
    else:
        assert received == message
