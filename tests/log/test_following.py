import contextlib
import signal
import time

from steadyloader._log import logfile
from steadyloader._log.reader import LogReader
from steadyloader._log.schema import IncidentRecord
from tests.log.logbook import START, Logbook, started
from tests.support import wait_for


def batches(reader):
    return [record.batch for record in reader.read(follow=True) if record.event == "incident"]


def write(log, *numbers):
    for number in numbers:
        log.write(IncidentRecord(cause="crash", batch=number))


def test_a_half_written_line_waits_for_its_end(tmp_path):
    *whole, last = Logbook().incident("crash", batch=7, detail="x").lines()
    data = last.replace('"x"', '"é"').encode()
    cut = data.index("é".encode()) + 1
    path = tmp_path / "run.jsonl"
    path.write_bytes("".join(whole).encode() + data[:cut])
    with LogReader(str(path)) as reader, path.open("ab", buffering=0) as file:
        assert batches(reader) == []
        file.write(data[cut:])
        assert [(r.batch, r.detail) for r in reader.read(follow=True)] == [(7, "é")]
        assert reader.skipped == 0


def test_no_record_is_lost_or_repeated_as_the_log_rotates(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "MAX_FILE_BYTES", 2500)
    log = logfile.LogFile(tmp_path, 0, 1)
    write(log, 0)
    with LogReader(str(tmp_path)) as reader:
        seen = batches(reader)
        for burst in [1, 3, 25, 9, 25, 25, 2]:  # A part holds about 9.
            write(log, *range(len(seen), len(seen) + burst))
            seen += batches(reader)
    assert seen == list(range(91))
    assert log.path.with_name(f"{log.path.name}.{logfile.MAX_OLD_FILES}").exists()


def test_following_survives_deletion_and_truncation(tmp_path):
    log = logfile.LogFile(tmp_path, 0, 1)
    write(log, 0)
    with LogReader(str(log.path)) as reader:
        assert batches(reader) == [0]
        write(log, 1)
        log.path.unlink()
        assert batches(reader) == [1]
        write(log, 2, 3, 4)
        assert batches(reader) == [2, 3, 4]
        log.path.write_text("")
        write(log, 5)
        assert batches(reader) == [5]


def test_a_directory_is_followed_to_late_ranks_and_to_the_next_job(tmp_path):
    job = {"group": "head:1", "world_size": 2}
    Logbook(START, 0, **job).samples(3).incident("hang", batch=0).save(tmp_path, "a.jsonl")
    with LogReader(str(tmp_path)) as reader:
        assert batches(reader) == [0]
        Logbook(START + 5, 1, **job).incident("hang", batch=1).save(tmp_path, "b.jsonl")
        reader.look_for_runs(or_the_next_job=True)
        assert batches(reader) == [1]
        Logbook.of_this_host(time.time()).incident("hang", batch=2).save(tmp_path, "c.jsonl")
        reader.look_for_runs(or_the_next_job=True)
        assert batches(reader) == [2]
        Logbook(time.time() + 1).incident("hang", batch=3).save(tmp_path, "unrelated.jsonl")
        reader.look_for_runs(or_the_next_job=True)
        assert batches(reader) == []


def test_follow_prints_as_records_come_and_ends_quietly_on_ctrl_c(tmp_path):
    log, out = logfile.LogFile(tmp_path, 0, 1), tmp_path / "out"
    write(log, 41)
    with contextlib.ExitStack() as stack:
        follower = stack.enter_context(
            started(
                "logs",
                "--follow",
                log.path,
                stdout=stack.enter_context(out.open("w")),
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        wait_for(lambda: "batch 41" in out.read_text())
        write(log, 42)
        wait_for(lambda: "batch 42" in out.read_text())
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(30), follower.stderr.read()) == (130, b"")
