import pytest

from windward.sdk import hook_lineage, plugins
from windward.sdk.hook_lineage import HookLineageReader, get_hook_lineage_collector
from windward.sdk.storage import ObjectStoragePath


@pytest.fixture
def reader(airflow3, monkeypatch):
    class Plugin(plugins.AirflowPlugin):
        hook_lineage_readers = (HookLineageReader,)

    monkeypatch.setattr(plugins, "loaded_plugins", lambda: [Plugin])
    yield HookLineageReader()
    hook_lineage._collector.cache_clear()


def test_nothing_is_collected_unless_a_plugin_reads_it(airflow3):
    collector = get_hook_lineage_collector()

    collector.add_input_asset("hook", uri="s3://bucket/key")
    collector.add_extra("hook", "sql", "SELECT 1")

    assert not collector.has_collected


def test_a_repeated_asset_is_counted_and_an_invalid_one_is_ignored(reader):
    collector, hook = get_hook_lineage_collector(), object()

    collector.add_input_asset(hook, uri="s3://bucket/key")
    collector.add_input_dataset(hook, uri="s3://bucket/key")
    collector.add_input_asset(hook, uri="s3://bucket/key", asset_extra={"part": 1})
    collector.add_input_asset(hook, scheme="unknown")

    inputs = reader.retrieve_hook_lineage().inputs
    assert [(info.asset.extra, info.count, info.context) for info in inputs] == [({}, 2, hook), ({"part": 1}, 1, hook)]


def test_a_hook_in_a_loop_cannot_fill_the_memory(reader):
    for number in range(1, 500):
        reader.lineage_collector.add_output_asset("hook", uri=f"s3://bucket/{number}")
        reader.lineage_collector.add_extra("hook", "rows", number)

    lineage = reader.retrieve_hook_lineage()
    assert (len(lineage.outputs), len(lineage.extra)) == (100, 200)


def test_a_path_reports_what_it_opens(reader, tmp_path):
    path = ObjectStoragePath(f"file://{tmp_path}/orders.csv")

    path.open("w").close()
    assert not reader.retrieve_hook_lineage().inputs
    path.open("rb").close()

    lineage = reader.retrieve_hook_lineage()
    assert [info.asset.uri for info in (*lineage.inputs, *lineage.outputs)] == [f"file://{tmp_path}/orders.csv"] * 2
