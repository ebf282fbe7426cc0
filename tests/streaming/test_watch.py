import gzip
import io
import json
import os
import signal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.building import build, chat, configure, message_lines, read_pairs, read_rejects, read_summary
from tests.streaming.helpers import pairs_of, utterance
from turnmill.core.errors import TurnmillError, UsageError

CSV = b'question,answer\nq1,a1\nq2,"two\nlines"\nq3,a3\n'
CSV_PAIRS = [("q1", "a1"), ("q2", "two\nlines"), ("q3", "a3")]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows who has a file open")


def lines(*names):
    return message_lines([chat(f"{name}?", f"{name}!") for name in names]).encode()


def pairs(*names):
    return [(f"{name}?", f"{name}!") for name in names]


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_a_growing_log_is_committed_up_to_its_last_whole_line(watching, logs, out):
    watch = watching(configure([logs], out))
    watch.wait()
    with (logs / "app.jsonl").open("wb", buffering=0) as log:
        log.write(lines("a") + lines("b")[:20])
        watch.wait()
        assert read_pairs(out) == pairs("a")
        watch.wait(5)
        log.write(lines("b")[20:] + lines("c").rstrip())
    watch.wait()
    assert read_pairs(out) == pairs("a", "b", "c")
    assert (read_rejects(out), watch.warnings) == ([], [])


def test_files_that_are_cut_short_are_set_aside_until_they_are_whole(watching, logs, out):
    table = io.BytesIO()
    pq.write_table(pa.table({"question": ["p?"], "answer": ["p!"]}), table)
    records = [json.loads(line) for line in lines("j", "k").splitlines()]
    contents = {
        "a.json": json.dumps(records, indent=1).encode(),
        "b.jsonl.gz": gzip.compress(lines("g")),
        "c.parquet": table.getvalue(),
    }
    for name, data in contents.items():
        (logs / name).write_bytes(data[: len(data) * 3 // 4])
    (logs / "d.jsonl").write_bytes(lines("d"))
    watch = watching(configure([logs], out))
    watch.wait()
    watch.wait(40)
    assert read_pairs(out) == pairs("d")
    assert [sum(name in warning for warning in watch.warnings) for name in contents] == [1, 1, 1]
    for name, data in contents.items():
        append(logs / name, data[len(data) * 3 // 4 :])
    watch.wait()
    assert read_pairs(out) == pairs("d", "j", "k", "g", "p")


@needs_proc
def test_an_open_table_is_committed_now_and_then_up_to_its_last_whole_row(watching, logs, out):
    watch = watching(configure([logs], out))
    with (logs / "a.csv").open("wb", buffering=0) as file:
        file.write(CSV[:28])
        watch.wait(20)
        assert watch.commits == []
        watch.wait(20)
        assert (read_pairs(out), read_rejects(out)) == (CSV_PAIRS[:1], [])
        file.write(CSV[28:])
    watch.wait()
    assert read_pairs(out) == CSV_PAIRS


def test_a_closed_table_is_read_on_even_if_its_writer_never_rests(watching, logs, out):
    watch = watching(configure([logs], out))
    append(logs / "a.csv", CSV)
    watch.wait()
    for number in range(4):
        append(logs / "a.csv", f"{number}?,{number}!\n".encode())
        watch.wait(10)
    assert (read_pairs(out)[:6], watch.warnings) == (CSV_PAIRS + pairs(0, 1, 2), [])


def test_a_closed_table_that_stops_inside_a_row_waits_for_a_while(watching, logs, out):
    watch, start = watching(configure([logs], out)), 0
    for stop in (20, CSV.index(b"lines"), len(CSV) - 1):
        append(logs / "a.csv", CSV[start:stop])
        watch.wait(20)
        assert not watch.commits or read_pairs(out) == CSV_PAIRS[:1]
        start = stop
    watch.wait(20)
    assert read_pairs(out) == CSV_PAIRS


@pytest.mark.slow
def test_a_table_whose_writer_reopens_it_waits_for_a_while(watching, logs, out):
    watch = watching(configure([logs], out))
    for rows, pause in ((CSV[:22], 2), (CSV[22:-6], 20), (CSV[-6:], 30)):
        assert watch.commits == []
        append(logs / "a.csv", rows)
        watch.wait(pause)
    assert read_pairs(out) == CSV_PAIRS


@pytest.mark.slow
def test_a_shard_that_fails_without_being_named_is_found(watching, logs, out):
    def write(name, *speakers):
        (logs / name).write_text(message_lines([[(who, f"{name} {who}") for who in speakers]]))

    write("a.jsonl", "ann", "bob")
    watch = watching(configure([logs], out))
    watch.wait()
    write("b.jsonl", "user", "system", "user", "system")
    write("c.jsonl", "ann", "bob")
    watch.wait()
    watch.wait()
    assert [context for context, _ in read_pairs(out)] == ["a.jsonl ann", "c.jsonl ann"]
    (warning,) = watch.warnings
    assert "b.jsonl: In source 'logs', system prompts answer the user" in warning


@needs_proc
def test_rows_that_are_being_copied_are_not_cut_apart(watching, logs, out):
    watch = watching(configure([logs], out))
    with (logs / "rows.jsonl").open("wb", buffering=0) as file:
        file.write(utterance("c", 1) + b"\n" + utterance("c", 2) + b"\n")
        watch.wait(10)
        file.write(utterance("c", 0) + b"\n")
    watch.wait()
    assert read_pairs(out) == pairs_of("c0", "c1", "c2")


def test_touched_moved_and_removed_files_add_nothing_and_are_looked_at_once(watching, logs, out):
    for name in "abc":
        (logs / f"{name}.jsonl").write_bytes(lines(name))
    watch = watching(configure([logs], out))
    watch.wait()
    os.utime(logs / "a.jsonl", (1, 1))
    (logs / "b.jsonl").rename(logs / "b.1.jsonl")
    (logs / "c.jsonl").unlink()
    watch.wait()
    watch.wait()
    assert (len(watch.commits), watch.warnings) == (2, [])
    assert watch.commits[-1].funnel()["records"] == 3


def test_rotated_logs_are_followed_and_each_record_is_read_once(watching, logs, out):
    log, first, second = (logs / f"app.jsonl{suffix}" for suffix in ("", ".1", ".2"))
    log.write_bytes(lines("a"))
    watch = watching(configure([logs], out))
    watch.wait()
    append(log, lines("b"))
    log.rename(first)
    log.touch()
    watch.wait()
    append(log, lines("c"))
    watch.wait()
    first.rename(second)
    log.rename(first)
    log.write_bytes(lines("d", "e"))
    watch = watching(configure([logs], out))
    watch.wait()
    assert (read_pairs(out), watch.warnings) == (pairs(*"abcde"), [])
    watch.stop()
    assert build([logs], out).funnel()["records"] == 5


@pytest.mark.slow
def test_a_new_log_does_not_overtake_the_end_of_the_rotated_one(watching, logs, out):
    log, rows = logs / "app.jsonl", [utterance("c", turn) + b"\n" for turn in range(4)]
    log.write_bytes(rows[0] + rows[1])
    watch = watching(configure([logs], out))
    watch.wait()
    append(log, rows[2])
    watch.wait(0)
    log.rename(logs / "app.jsonl.1")
    with log.open("wb", buffering=0) as file:
        file.write(rows[3])
        watch.now += 30
        watch.wait(30)
    assert (read_pairs(out), read_rejects(out)) == (pairs_of("c0", "c1", "c2", "c3"), [])


def test_an_edited_file_is_set_aside_but_the_oldest_log_may_be_rotated_away(watching, logs, out):
    log, oldest, edited = logs / "app.jsonl", logs / "app.jsonl.1", logs / "edited.jsonl"
    for path, name in ((log, "a"), (oldest, "b"), (edited, "c")):
        path.write_bytes(lines(name))
    watch = watching(configure([logs], out))
    watch.wait()
    log.rename(oldest)
    log.write_bytes(lines("d"))
    edited.write_bytes(lines("e", "f"))
    watch.wait(30)
    assert read_pairs(out) == pairs(*"abcd")
    set_aside, rotated_away = watch.warnings
    assert "app.jsonl.1 was rotated away" in rotated_away
    assert "edited.jsonl: it has changed" in set_aside
    watch.stop()
    with pytest.raises(TurnmillError, match=r"would lose data.*app.jsonl.1 \(until commit 1\)"):
        build([logs], out, overwrite=True)


def test_a_broken_shard_is_set_aside_until_mended_and_a_good_one_goes_on(watching, logs, out):
    (logs / "a.jsonl").write_bytes(lines(*range(1000)))
    watch = watching(configure([logs], out))
    watch.wait()
    (logs / "b.jsonl").write_bytes(lines(*range(1000, 1100)) + b"broken\n")
    (logs / "c.jsonl").write_bytes(lines("c", "d", "e") + b"broken\n" * 12)
    watch.wait()
    assert read_pairs(out) == pairs(*range(1100))
    (warning,) = watch.warnings
    assert f"Set aside until it changes: {logs / 'c.jsonl'}: too many rejects" in warning
    (logs / "c.jsonl").write_bytes(lines("c", "d", "e", "f"))
    watch.wait()
    assert (read_pairs(out)[1100:], len(read_rejects(out))) == (pairs(*"cdef"), 1)


@pytest.mark.slow
def test_one_source_waits_for_no_other_and_takes_no_blame_for_it(watching, tmp_path, out):
    for name, data in (("one", lines("a") + b"broken\n" * 3 + lines("b") * 3), ("two", lines("c"))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "day.jsonl").write_bytes(data)
    watch = watching(configure([tmp_path / name for name in ("one", "two", "absent")], out))
    watch.wait()
    watch.wait()
    assert read_pairs(out) == pairs("c")
    (warning,) = watch.warnings
    assert "one/day.jsonl: too many rejects" in warning


@pytest.mark.slow
def test_input_without_an_episode_waits_for_more(watching, logs, out):
    (logs / "a.jsonl").write_text(message_lines([chat("alone")]))
    watch = watching(configure([logs], out))
    watch.wait()
    watch.wait()
    (warning,) = watch.warnings
    assert "No training episodes" in warning
    (logs / "b.jsonl").write_bytes(lines("b"))
    watch.wait()
    assert read_pairs(out) == pairs("b")
    assert watch.commits[-1].funnel()["short"] == 1


@pytest.mark.slow
def test_plans_follow_growth_on_an_interval_and_slight_growth_on_a_longer_one(watching, logs, out):
    (logs / "a.jsonl").write_bytes(lines(*range(200)))
    watch = watching(configure([logs], out))
    watch.wait()
    for added, waits, planned in ((range(200, 210), 60, 210), ([210], 3600, 211)):
        append(logs / "a.jsonl", lines(*added))
        watch.wait(waits / 2)
        assert read_summary(out)["episodes"] < len(read_pairs(out)) == planned
        watch.wait(waits / 2)
        assert read_summary(out)["episodes"] == planned
    watch.wait(10_000)
    assert len(watch.commits[-1].plans) == 3


@pytest.mark.slow
def test_a_continued_plan_stays_until_it_is_continued_again(watching, logs, out):
    (logs / "a.jsonl").write_bytes(lines(*"abcd"))
    build([logs], out, batches={"size": 1})
    config = configure([logs], out, batches={"size": 1})
    watch = watching(config, from_step=2)
    (logs / "b.jsonl").write_bytes(lines("e"))
    watch.wait()
    watch.wait(10_000)
    watch.watcher.finish()
    segments = watch.commits[-1].plan().plan.segments
    assert [(each.first_step, each.episodes) for each in segments] == [(0, 4), (2, 5)]
    (logs / "c.jsonl").write_bytes(lines("f"))
    watch.wait(10_000)
    watch.watcher.finish()
    assert (watch.commits[-1].plan().plan.segments, len(read_pairs(out))) == (segments, 6)


def test_other_settings_are_refused_at_the_start(watching, logs, out):
    (logs / "a.jsonl").write_bytes(lines("a"))
    build([logs], out)
    with pytest.raises(UsageError, match="min_turns"):
        watching(configure([logs], out, episodes={"min_turns": 3}))
    with pytest.raises(UsageError, match="99"):
        watching(configure([logs], out), from_step=99)


def test_it_takes_a_new_ignore_as_a_run_does(watching, logs, out):
    (logs / "a.jsonl").write_bytes(lines("a"))
    build([logs], out)
    (logs / "b.jsonl").write_bytes(lines("b"))
    watch = watching(configure([{"path": logs, "ignore": ["notes"]}], out))
    watch.wait()
    assert (watch.warnings, len(read_pairs(out))) == ([], 2)


@pytest.mark.slow
def test_sigterm_stops_the_command_with_its_plan_up_to_date(watch_command, logs, out):
    (logs / "a.jsonl").write_bytes(lines("a"))
    watch = watch_command({"sources": [{"path": "logs"}], "watch": {"settle_seconds": 0.1}})
    watch.until("Commit 1")
    (logs / "b.jsonl").write_bytes(lines("b"))
    watch.until("Commit 2")
    assert watch.stop(signal.SIGTERM) == 0
    assert read_summary(out)["episodes"] == 2
    assert not (out / "store/lock").exists()
