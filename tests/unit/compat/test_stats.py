import socket
from datetime import timedelta

from airflow.stats import Stats


def test_metrics_go_to_statsd_once_that_is_turned_on(empty_home, monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AIRFLOW__METRICS__STATSD_HOST", "127.0.0.1")
        monkeypatch.setenv("AIRFLOW__METRICS__STATSD_PORT", str(statsd.getsockname()[1]))
        Stats.incr("unheard")
        monkeypatch.setenv("AIRFLOW__METRICS__STATSD_ON", "True")

        Stats.incr("rows", 2, tags={"a": "b"})
        Stats.gauge("level", -1)
        Stats.timing("load", timedelta(seconds=1))

        heard = [statsd.recv(100).decode() for _ in range(4)]
    assert heard == ["airflow.rows:2|c", "airflow.level:0|g", "airflow.level:-1|g", "airflow.load:1000.0|ms"]
