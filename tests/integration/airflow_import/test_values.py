import json
import math
import pickle
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings, strategies as st

from windward.airflow_import import columns
from windward.logs.reader import open_imported_log
from windward.protocol import values
from windward.protocol.airflow_values import convert_value

from support.instance import WindwardInstance
from support.servers import Bucket

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=50)
@given(PLAIN, st.integers(0, 5))
def test_plain_data_is_read_from_a_pickle_of_any_protocol(value, protocol):
    data = pickle.dumps({"a": value, "again": value}, protocol)

    assert columns.is_pickle(data)
    assert columns.read_plain_pickle(data) == json.loads(json.dumps({"a": value, "again": value}))


def test_a_pickle_of_objects_loops_or_endless_references_is_not_plain():
    loop, wide = [], ["x" * 1000]
    loop.append(loop)
    for _ in range(40):
        wide = [wide, wide]

    for value in (datetime.now(UTC), {1, 2}, b"bytes", loop, wide):
        with pytest.raises(columns.NotPlainDataError):
            columns.read_plain_pickle(pickle.dumps(value))


def typed(name, data):
    return {"__classname__": name, "__version__": 1, "__data__": data}


@pytest.mark.parametrize(
    ("theirs", "ours", "length"),
    [
        ({"__type__": "date", "value": "mine"}, {"__type__": "date", "value": "mine"}, 2),
        ([math.inf], [math.inf], 1),
        ({"__type": "tuple", "__var": [{"__type": "timedelta", "__var": 60}]}, (timedelta(minutes=1),), 1),
        (typed("datetime.datetime", {"timestamp": 0, "tz": "UTC"}), datetime(1970, 1, 1, tzinfo=UTC), 0),
        (typed("numpy.int64", 3), 3, 0),
        (typed("support.servers.Bucket", {"endpoint": "here"}), Bucket("here"), 0),
        (None, None, None),
    ],
)
def test_tagged_json_becomes_the_same_value(theirs, ours, length):
    found = convert_value(theirs)

    assert (values.decode(found.value), found.length, found.is_complete) == (ours, length, True)


@pytest.mark.parametrize("theirs", [typed("kubernetes.client.V1Pod", {"id": 1}), typed("datetime.date", "soon")])
def test_what_cannot_be_rebuilt_stays_json(theirs):
    found = convert_value(theirs)

    assert (values.decode(found.value), found.is_complete) == (theirs, False)


def test_an_object_of_a_class_in_a_dag_file_is_rebuilt_for_that_files_tasks(tmp_path):
    body = """
        from dataclasses import dataclass
        from windward.protocol import values

        @dataclass
        class Order:
            id: int

        with DAG("shop"):
            task(lambda: note("got", values.decode(os.environ["STORED"].encode()) == Order(1)), task_id="read")()
        """
    found = convert_value(typed(f"unusual_prefix_{'5f' * 20}_my_가게.Order", {"id": 1}))
    with WindwardInstance(tmp_path, STORED=found.value.decode()) as windward:
        windward.run("dags", "test", windward.write_dag("my-가게.py", body))

        assert (windward.notes("got"), found.is_complete) == (["True"], True)


def test_a_stored_name_calls_no_function():
    with pytest.raises(values.UndecodableError):
        values.decode(convert_value(typed("os.getcwd", {})).value)


def test_a_log_outside_airflows_folder_is_referenced_but_not_read(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "other.log").write_text("private")

    assert b"look for it at" in open_imported_log(f"{tmp_path}/logs/../other.log").read(0, 999)
