from windward.logs.reader import FileLogSource, read_log
from windward.logs.writer import LogFile


def test_a_log_past_its_limit_keeps_its_head_and_tail(tmp_path):
    log = LogFile(tmp_path / "a.log", max_bytes=2000, tail_bytes=500)
    for number in range(1000):
        log.write([f"line {number}"])
    log.close()

    text = "".join(read_log(FileLogSource(tmp_path / "a.log")))
    assert len(text) < 2100
    assert all(part in text for part in ("line 0\n", "bytes left out", "line 999\n"))


def test_an_unfinished_line_is_written_at_once_and_ends_up_whole(tmp_path):
    log = LogFile(tmp_path / "a.log")

    def texts():
        return [line.partition(" ")[2] for line in (tmp_path / "a.log").read_text().split("\n")]

    log.write(["one"], "받는 중")
    log.write([], "받는 중")
    log.write([], "받는 중...")
    assert texts() == ["one", "받는 중..."]

    log.write(["받는 중... done", ""], "next")
    log.write(["next"])
    log.close()
    assert texts() == ["one", "받는 중... done", "", "next", ""]
