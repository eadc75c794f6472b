import logging

from windward.sdk.logs import LoggingMixin


def test_a_log_takes_fields_as_in_airflow_3(caplog):
    log = LoggingMixin().log

    with caplog.at_level(logging.INFO):
        log.info("Job %s started", 7, done="5%", exc_info=False)
        log.bind(job=7).warning("100% done", took=2)
        log.info("No fields")

    assert caplog.messages == ["Job 7 started done=5%", "100% done job=7 took=2", "No fields"]
    assert {record.pathname for record in caplog.records} == {__file__}
