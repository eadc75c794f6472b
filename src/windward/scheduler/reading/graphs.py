"""Stored graphs, for those who only read. A graph is named by its content, so a kept one is never stale."""

import threading
from collections import OrderedDict

from windward.engine.graph import Graph
from windward.store import code
from windward.store.database import Transaction

#: Graphs are kept until they have this many tasks between them.
MAX_TASKS_KEPT = 30_000

_kept: OrderedDict[str, Graph] = OrderedDict()
_lock = threading.Lock()


def named(tx: Transaction, name: str) -> Graph:
    with _lock:
        if name in _kept:
            _kept.move_to_end(name)
            return _kept[name]
    graph = Graph(code.get_graph(tx, name))
    with _lock:
        _kept[name] = graph
        excess = sum(len(each.tasks) + 10 for each in _kept.values()) - MAX_TASKS_KEPT
        while excess > 0 and len(_kept) > 1:
            excess -= len(_kept.popitem(last=False)[1].tasks) + 10
    return graph
