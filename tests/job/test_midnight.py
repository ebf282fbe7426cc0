"""Rows that are ordered by a time of day, wherever midnight falls among them."""

import json

import pytest

from tests.building import build, read_pairs, read_rejects
from tests.streaming.helpers import message_source, pairs_of
from turnmill.config import Source
from turnmill.config.source import Release
from turnmill.core.errors import ShardError
from turnmill.sources.streaming.messages import MessageReader
from turnmill.sources.streaming.release import assemble_release

REFUSAL = r"conversation 'x', at record \d+, .* past midnight.*`date`.*fields\.order"


def lines(*times, conversation="x"):
    """Each row says its time, and has a speaker of its own."""
    rows = ({"chat_id": conversation, "time": time, "speaker": f"s{time}", "text": time} for time in times)
    return [json.dumps(row) + "\n" for row in rows]


def write(path, *times):
    path.write_text("".join(lines(*times)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["23:58:00", "23:59:00"], ["00:01:00"]),
        (["23:58", "23:59"], ["0:01"]),
        (["11:58 PM", "11:59 PM"], ["12:01 AM"]),
        (["00:01:00", "00:02:00"], ["23:58:00"]),  # as when the newer of two logs sorts first
    ],
)
@pytest.mark.slow
def test_midnight_between_two_files_or_commits_stops_the_run(tmp_path, logs, out, first, second):
    write(logs / "1.jsonl", *first)
    build([logs], out)
    write(logs / "2.jsonl", *second)
    for output in (out, tmp_path / "once"):
        with pytest.raises(ShardError, match=rf"^2\.jsonl: {REFUSAL}"):
            build([logs], output)
    assert read_pairs(out) == pairs_of(*first)


@pytest.mark.parametrize("between", [0, 40_000])
@pytest.mark.slow
def test_midnight_far_into_a_file_names_the_setting(logs, out, between):
    others = [line for n in range(250 + between) for line in lines("10:00:00", conversation=f"{n:0200}")]
    rows = [*others[:250], *lines("23:59:00"), *others[250:], *lines("0:00:10")]
    (logs / "a.jsonl").write_text("".join(rows))
    with pytest.raises(ShardError, match=REFUSAL):
        build([logs], out)
    build([{"path": logs, "fields": {"order": []}}], out)
    assert read_pairs(out) == [("23:59:00", "0:00:10")]


def test_midnight_among_shuffled_rows_stops_the_run(logs, out):
    write(logs / "a.jsonl", "00:02", "00:01", "23:58")
    with pytest.raises(ShardError, match=REFUSAL):
        build([logs], out)


def test_rows_that_were_stored_without_a_day_length_are_judged_too(logs, out, monkeypatch):
    write(logs / "1.jsonl", "23:58", "23:59")
    with monkeypatch.context() as older:
        older.setattr("turnmill.reading.layouts.rows.DAY_LENGTH", "unknown")
        build([logs], out, workers=1)
    write(logs / "2.jsonl", "00:01")
    with pytest.raises(ShardError, match=REFUSAL):
        build([logs], out)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["08:00:00", "21:00:00"], ["08:00:00", "21:05:00"]),  # a long pause, and a repeated row
        (["00:20", "00:10"], ["25:00"]),  # minutes and seconds
        (["00060", "00030"], ["86000"]),
    ],
)
@pytest.mark.slow
def test_other_long_gaps_are_sorted(logs, out, first, second):
    for name, times in (("1.jsonl", first), ("2.jsonl", second)):
        write(logs / name, *times)
        build([logs], out)
    assert read_pairs(out) == pairs_of(*sorted({*first, *second}))


def test_a_subscription_rejects_the_rows_and_goes_on(logs, out):
    source = message_source(logs).model_dump() | {"path": logs}
    # The last two fill the gap, which must not bring back the rejected row.
    for number, times in enumerate([["23:58:00", "23:59:00"], ["00:01:00"], ["08:00:00", "16:00:00"]]):
        other = lines(f"10:0{number}:00", conversation="y")
        (logs / f"{number}.jsonl").write_text("".join(lines(*times) + other))
        counts = build([source], out).counts
    assert read_pairs(out) == pairs_of("23:58:00", "23:59:00") + pairs_of("10:00:00", "10:01:00", "10:02:00")
    assert [(each["record"], each["reason"]) for each in read_rejects(out)] == [
        (time, "time without a date") for time in ("00:01:00", "08:00:00", "16:00:00")
    ]
    assert (counts["records"], counts["malformed"], counts["records_used"]) == (8, 3, 5)


def test_a_streaming_pipeline_rejects_them_too():
    source = Source(path="messages", on_clash="keep_both")
    reader = MessageReader(source, Release())
    block = assemble_release([[reader.read(line.encode()) for line in lines("23:58", "00:01")]], source)
    assert (len(block), [each.reason for each in block.ledger.rejects]) == (0, ["time without a date"] * 2)
