"""0.1.0 wrote the secrets of a large XCom to the audit log."""

from datetime import UTC, datetime

from windward.queries import listings
from windward.queries.listings import Search
from windward.settings import load_settings
from windward.store.db import schema
from windward.store.db.backends import backend_from_settings
from windward.store.db.database import Store

from support import databases

FILE = '"offloaded":{"blob":"4f1c","size":70020'
#: Each detail as 0.1.0 wrote it, and as it is after the upgrade.
DETAILS = {
    f'{{"key":"rows",{FILE},"secrets":["hunter2-비밀","a\\"]}}"]}}}}': f'{{"key":"rows",{FILE}}}}}',
    f'{{"map_index":***,"key":"k",{FILE},"secrets":["hunter2"]}}}}': f'{{"map_index":***,"key":"k",{FILE}}}}}',
    '{"key":"a,\\"secrets\\":[b"}': '{"key":"a,\\"secrets\\":[b"}',
}


def test_an_upgrade_removes_the_secrets_and_keeps_the_entries(url, empty_home):
    settings = load_settings()
    databases.create_schema(settings, "0001")
    engine = backend_from_settings(settings).engine()
    with engine.begin() as tx:
        for detail in DETAILS:
            tx.execute(schema.audit.insert().values(at=datetime.now(UTC), actor="ana", event="set_xcom", detail=detail))
    engine.dispose()

    with Store.open(settings) as store, store.read() as tx:
        entries = listings.audit_entries(tx, Search(order=["id"])).rows
        files = b"".join(path.read_bytes() for path in empty_home.glob("windward.db*"))

    assert [(entry.actor, entry.detail) for entry in entries] == [("ana", detail) for detail in DETAILS.values()]
    assert b"hunter2" not in files
