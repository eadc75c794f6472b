import asyncio
import json

from windward import DAG
from windward.protocol.task_api import GetXComs
from windward.queries.task_api import answer
from windward.server.xcom_storage import MapInputCache

from support.simulation import work


def test_a_long_list_is_read_once_for_all_its_items(sim):
    with DAG("d", schedule=None) as dag:
        work("source")
    query = GetXComs(dag_id="d", run_id=sim.trigger(dag), task_ids=["source"], key="k")
    sim.finish("source", xcoms={"k": json.dumps(list(range(5000))).encode()})
    reads = []

    async def fetch(query):
        reads.append(query)
        return answer(sim.store, query)

    async def ask(*positions):
        lists = MapInputCache(sim.store, fetch)
        return [(await lists.answer(query, each)).unwrap(query.reply_type)[0] for each in positions]

    whole, *items = asyncio.run(ask(0, 1, 4999))

    assert (len(json.loads(whole.value)), whole.list_length, len(reads)) == (5000, None, 1)
    assert [(each.value, each.list_length) for each in items] == [(b"1", 5000), (b"4999", 5000)]
