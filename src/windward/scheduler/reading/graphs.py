"""Stored graphs, for those who only read. A graph is named by its content, so a kept one is never stale."""

import threading
from collections import OrderedDict

import msgspec

from windward.engine.graph import Graph
from windward.store import code
from windward.store.database import Transaction

#: The limit on the cached graphs' total size as JSON. In memory they take several times as much.
MAX_CACHED_BYTES = 8 << 20
#: Added to each graph's size, for its indexes.
_BYTES_PER_GRAPH, _BYTES_PER_TASK = 1000, 100

#: Each graph with its size, by digest. The least recently used comes first.
_graph_cache: OrderedDict[str, tuple[Graph, int]] = OrderedDict()
_graph_cache_lock = threading.Lock()


def named(tx: Transaction, name: str) -> Graph:
    """Return a stored graph by its digest. A digest names the content, so a cached graph is never stale."""
    with _graph_cache_lock:
        if name in _graph_cache:
            _graph_cache.move_to_end(name)
            return _graph_cache[name][0]
    graph = Graph(code.get_graph(tx, name))
    size = len(msgspec.json.encode(graph.spec)) + _BYTES_PER_GRAPH + _BYTES_PER_TASK * len(graph.tasks)
    with _graph_cache_lock:
        _graph_cache[name] = graph, size
        total = sum(size for _, size in _graph_cache.values())
        while total > MAX_CACHED_BYTES and len(_graph_cache) > 1:
            _, (_, evicted_size) = _graph_cache.popitem(last=False)
            total -= evicted_size
    return graph
