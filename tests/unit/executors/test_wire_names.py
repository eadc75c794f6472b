"""Names that brokers, pods, homes and other processes hold, and that must survive any renaming."""

from windward.executors.kubernetes.pods import BASE_URL_ANNOTATION, EPOCH_ANNOTATION, INSTALLATION_LABEL
from windward.model.nodes import NodeKind
from windward.protocol import wire
from windward.protocol.fork_server import CODE_CACHE_VARIABLE, JOB_VARIABLE, OWNER_VARIABLE, WATCHDOG_VARIABLE
from windward.protocol.pods import BASE_CONTAINER, OVERRIDE_KEY, TEMPLATE_KEY, TOKEN_VARIABLE
from windward.protocol.worker_api import LAUNCH_HEADER, PATH, PROTOCOL_HEADER, VERSION_HEADER, Claim
from windward.worker.celery_broker import TASK_NAME, Broker, ConnectionOptions, broker_queue_name
from windward.worker.node_dir import acquire_node_dir


def test_the_celery_task_its_queues_and_its_exchange_keep_their_names():
    broker = Broker(ConnectionOptions(["memory://"], {}, {}, "memory://", []))

    assert TASK_NAME == "windward.launch"
    assert broker_queue_name("default") == "windward.default"
    assert broker.app.conf.event_exchange == "windward.events"


def test_pods_keep_their_labels_and_variables():
    assert INSTALLATION_LABEL == "windward/installation"
    assert (EPOCH_ANNOTATION, BASE_URL_ANNOTATION) == ("windward/epoch", "windward/base-url")
    assert (BASE_CONTAINER, OVERRIDE_KEY, TEMPLATE_KEY) == ("base", "pod_override", "pod_template_file")
    assert TOKEN_VARIABLE == "WINDWARD_LAUNCH_TOKEN"


def test_workers_keep_their_path_and_headers():
    assert (PATH, VERSION_HEADER, LAUNCH_HEADER) == ("/workers", "Windward-Version", "Windward-Launch")
    assert PROTOCOL_HEADER == "Windward-Protocol"


def test_runners_keep_their_environment_variables():
    assert (JOB_VARIABLE, OWNER_VARIABLE) == ("WINDWARD_JOB", "WINDWARD_RUNNER_OF")
    assert (CODE_CACHE_VARIABLE, WATCHDOG_VARIABLE) == ("WINDWARD_MIRROR", "WINDWARD_RUNNER_PATIENCE")


def test_a_node_keeps_its_files_where_a_restart_finds_them(tmp_path):
    with acquire_node_dir(tmp_path, NodeKind("server")) as node_dir:
        assert (tmp_path / "nodes" / "server-0" / "seat").is_file()
        assert node_dir.spool == tmp_path / "nodes" / "server-0" / "spool"


def test_a_workers_claim_needs_only_a_launch_and_a_token():
    assert wire.decode(wire.encode({"launch": "one", "token": "secret"}), Claim) == Claim("one", token="secret")
