import asyncio
import json

from windward import DAG
from windward.protocol.task_api import GetXComs
from windward.secrets.masking import Masker
from windward.server.xcom_storage import XComStorage

from support.simulation import work
from support.statements import recorded_statements


def test_a_long_list_is_read_once_for_all_its_items(sim):
    with DAG("d", schedule=None) as dag:
        work("source")
    pull = {"dag_id": "d", "run_id": sim.trigger(dag), "task_ids": ["source"], "key": "k"}
    sim.finish("source", xcoms={"k": json.dumps(list(range(5000))).encode()})

    async def ask(*positions):
        storage = XComStorage(sim.store, sim.settings, Masker())
        replies = [await storage.answer(GetXComs(**pull, item=position)) for position in positions]
        return [reply.unwrap(GetXComs.reply_type)[0] for reply in replies]

    with recorded_statements(sim.store) as statements:
        whole, *items = asyncio.run(ask(0, 1, 4999))

    assert (len(json.loads(whole.value)), whole.list_length) == (5000, None)
    assert [(each.value, each.list_length) for each in items] == [(b"1", 5000), (b"4999", 5000)]
    assert sum(" xcom.value, " in statement.sql for statement in statements) == 1
