"""Running again on an output that exists."""

import json
import os
import random
import shutil
import sys

import pytest

from tests import reference
from tests.building import (
    alternating_rows,
    build,
    chat,
    message_lines,
    random_conversations,
    read_pairs,
    read_rejects,
    read_rows,
    read_summary,
    snapshot,
    write_messages,
    write_rows,
)
from turnmill.core.errors import ShardError, TurnmillError, UsageError
from turnmill.dataset.folder import Store


@pytest.fixture
def logs(tmp_path):
    return write_messages(tmp_path / "logs/a.jsonl", [chat("a", "b", "c"), chat("d", "e")]).parent


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 2])
def test_appends_equal_one_run_and_small_files_are_joined(tmp_path, out, tune, window):
    tune(SMALL_FILES=3)
    settings = {"split": {"validation": 0.4}, "episodes": {"max_context_turns": window}}
    earlier = []
    for day in range(7):
        write_messages(tmp_path / f"logs/{day}.jsonl", random_conversations(day, 60))
        grown = build([tmp_path / "logs"], out, **settings)
        assert read_rows(out)[: len(earlier)] == earlier
        earlier = read_rows(out)
    once = build([tmp_path / "logs"], tmp_path / "once", **settings)

    for folder in ("episodes/train", "episodes/validation", "manifests"):
        assert read_rows(out, folder) == read_rows(tmp_path / "once", folder)
    assert read_summary(out) == read_summary(tmp_path / "once")
    assert grown.counts == once.counts
    assert len(read_rejects(out)) == len(read_rejects(tmp_path / "once"))
    assert len(grown.blocks_of("train")) <= 3
    assert len(grown.rejects) <= 3


def test_a_validation_episode_leaves_when_training_gets_it(tmp_path, logs, out):
    held = write_messages(tmp_path / "held.jsonl", [chat("x", "y"), chat("p", "q")])
    sources = [logs, {"path": held, "split": "validation"}]
    build(sources, out)
    write_messages(logs / "b.jsonl", [chat("x", "y")])
    assert build(sources, out).counts["leak"] == 1
    assert [(row["episode_id"], row["context"]) for row in read_rows(out, "episodes/validation")] == [
        (0, "p")
    ]


def test_nothing_new_changes_nothing_even_if_touched(logs, out):
    build([logs], out)
    before = snapshot(out)
    build([logs], out)
    assert snapshot(out) == before
    os.utime(logs / "a.jsonl", (1, 1))
    build([logs], out)
    assert snapshot(out) == before


def test_new_batch_settings_only_plan_again(logs, out):
    first = build([logs], out)
    second = build([logs], out, batches={"size": 2})
    assert second.blocks == first.blocks
    assert [second.plan(each.id).plan.total_steps for each in second.plans] == [1, 2]
    assert len(read_rows(out, "manifests")) == 4


def test_from_step_keeps_earlier_steps_and_stays_the_plan(logs, out):
    batches = {"size": 2, "epochs": 3}
    build([logs], out, batches=batches)
    before = read_rows(out, "manifests")
    write_messages(logs / "b.jsonl", [chat("f", "g", "h")])
    continued = build([logs], out, batches=batches, from_step=3)
    after = read_rows(out, "manifests")
    assert after[:6] == before[:6]
    assert {row["episode_id"] for row in after[6:12]} == set(range(5))
    assert build([logs], out, batches=batches) == continued


@pytest.mark.parametrize("cut", [-1, -9, 0])
def test_a_grown_shard_is_read_on_from_its_last_whole_line(tmp_path, out, tune, cut):
    tune(SHARD_PAGE_BYTES=300, SCANNED_BYTES=1200, PART_BYTES=900)
    conversations = [chat(f"q{n}", f"r{n}") for n in range(60)]
    text, start = message_lines(conversations), len(message_lines(conversations[:40])) + cut
    (log := tmp_path / "log.jsonl").write_text(text[:start])
    build([{"path": log, "max_rejected": 0}], out)
    assert [(each["line"], each["reason"]) for each in read_rejects(out)] == [(40, "unfinished line")] * (
        cut == -9
    )
    append(log, text[start:])
    assert build([log], out).counts["records"] == 60
    assert read_rejects(out) == []
    assert [(row["context"], row["record"]) for row in read_rows(out)] == [
        (f"q{n}", n + 1) for n in range(60)
    ]


def test_a_changed_shard_or_setting_is_refused(logs, out):
    build([logs], out)
    before = snapshot(out)
    with pytest.raises(UsageError, match=r"episodes\.min_turns \(was 2, is 3\).*--overwrite"):
        build([logs], out, episodes={"min_turns": 3})
    write_messages(logs / "a.jsonl", [chat("A", "b", "c"), chat("d", "e"), chat("f", "g")])
    with pytest.raises(ShardError, match=r"a\.jsonl.*--overwrite"):
        build([logs], out)
    assert snapshot(out) == before
    build([logs], out, overwrite=True)
    assert [context for context, _ in read_pairs(out)] == ["A", "A\nb", "d", "f"]


def test_a_gone_shard_keeps_its_rows_and_blocks_overwrite(logs, out):
    build([logs], out)
    (logs / "a.jsonl").unlink()
    write_messages(logs / "b.jsonl", [chat("f", "g")])
    assert build([logs], out).episodes("train") == 4
    # Only its checksum tells that this file is not the one that is gone.
    write_messages(logs / "more/a.jsonl", [chat("A", "b", "c"), chat("d", "e")])
    with pytest.raises(TurnmillError, match=r"a\.jsonl.*new output folder"):
        build([logs], out, overwrite=True)


def test_a_log_that_grew_and_was_rotated_is_read_on(logs, out):
    build([logs], out)
    append(logs / "a.jsonl", message_lines([chat("f", "g")]))
    (logs / "a.jsonl").rename(logs / "a.1.jsonl")
    write_messages(logs / "a.jsonl", [chat("h", "i")])
    assert build([logs], out).counts["records"] == 4
    assert [context for context, _ in read_pairs(out)] == ["a", "a\nb", "d", "f", "h"]


def test_a_moved_project_is_not_read_again(tmp_path, logs, out):
    counts = build([logs], out).counts
    moved = shutil.move(logs, tmp_path / "elsewhere")
    after = build([{"path": moved, "name": "logs"}], out)
    assert (after.counts, after.shards[0].name) == (counts, "a.jsonl")


def test_other_peoples_files_are_never_touched(tmp_path, logs, out):
    with pytest.raises(UsageError, match="not empty"):
        build([logs], tmp_path)
    build([logs], out)
    (out / "episodes/train/mine.parquet").write_text("mine")
    append(out / "README.md", "My own notes.\n")
    write_messages(logs / "b.jsonl", [chat("f", "g")])
    build([logs], out, overwrite=True)
    assert (out / "episodes/train/mine.parquet").read_text() == "mine"
    assert (out / "README.md").read_text().endswith("My own notes.\n")


def test_an_output_inside_the_input_is_not_read(logs):
    first = build([logs], logs / "out")
    assert build([logs], logs / "out") == first


def test_a_commit_that_lost_a_file_is_not_built_on(logs, out):
    build([logs], out)
    next((out / "store/blocks").iterdir()).write_bytes(b"")
    shutil.rmtree(out / "store/reports")
    with pytest.raises(TurnmillError, match=r"lost or changed 1 of the files .* such as store/blocks/"):
        build([logs], out)
    assert build([logs], out, overwrite=True).episodes("train") == len(read_rows(out))


def test_gathered_rows_have_the_limit_on_utterances(tmp_path, out, monkeypatch):
    monkeypatch.setattr("turnmill.cleaning.row_rules.MAX_UTTERANCES", 5)
    write_rows(tmp_path / "a.csv", [*alternating_rows([0], range(5)), *alternating_rows([1], range(6))])
    with pytest.raises(ShardError, match="conversation 'c1' has more than"):
        build([tmp_path / "a.csv"], out)


def numbered_lines(tag, good, broken=0):
    return message_lines(chat(f"{tag}{n}?", f"{tag}{n}!") for n in range(good)) + "{oops\n" * broken


def test_a_broken_shard_fails_an_append_to_a_large_source(logs, out):
    (logs / "a.jsonl").write_text(numbered_lines("a", 1000))
    build([logs], out)
    (logs / "b.jsonl").write_text(numbered_lines("b", 3, broken=10))
    with pytest.raises(ShardError, match=r"^b\.jsonl: too many rejects\. 10 of the 13 new records.*line 4"):
        build([logs], out)
    (logs / "b.jsonl").write_text(numbered_lines("b", 13))
    assert build([logs], out).episodes("train") == 1013


@pytest.mark.parametrize(("good", "broken", "limit"), [(3, 9, 0.05), (190, 10, 0.05), (3, 10, 0.8)])
@pytest.mark.slow
def test_an_append_within_the_floor_or_its_share_is_committed(logs, out, good, broken, limit):
    (logs / "a.jsonl").write_text(numbered_lines("a", 1000))
    build([logs], out)
    (logs / "b.jsonl").write_text(numbered_lines("b", good, broken))
    counts = build([{"path": logs, "max_rejected": limit}], out).counts
    assert (counts["train"], counts["malformed"]) == (1000 + good, broken)


@pytest.mark.parametrize("size", [1, 100])  # small files are parsed as one
def test_a_shard_within_its_share_is_not_blamed_for_having_the_most_rejects(logs, out, size):
    (logs / "a.jsonl").write_text(numbered_lines("a", 480 * size, broken=20 * size))
    (logs / "b.jsonl").write_text(numbered_lines("b", 30, broken=15 * size))
    with pytest.raises(ShardError, match=r"^b\.jsonl: too many rejects") as caught:
        build([logs], out)
    assert "a.jsonl" not in caught.value.problem


def test_a_wrong_table_of_possible_pairs_fails_before_any_work(tmp_path, logs, out):
    with pytest.raises(UsageError, match=r"exposure\.possible names .*none\.csv"):
        build([logs], out, exposure={"possible": str(tmp_path / "none.csv")})
    assert not out.exists()


def test_a_newer_format_is_refused(logs, out):
    build([logs], out)
    (out / "dataset.json").write_text('{"format_version": 99}')
    with pytest.raises(TurnmillError, match=r"version 99.*Upgrade"):
        Store(str(out)).catalog()


def test_rows_are_gathered_from_all_shards_in_numeric_order(tmp_path, out, tune):
    tune(PART_BYTES=100, GATHER_PARTITION_BYTES=300)
    rows = alternating_rows(range(20), range(12))
    shuffled = random.Random(0).sample(rows + rows[:30], len(rows) + 30)
    for day in range(3):
        write_rows(tmp_path / f"logs/{day}.csv", shuffled[day * 90 : day * 90 + 90])
    assert build([tmp_path / "logs"], out).counts["repeated_rows"] == 30
    conversations = [
        [row[2:] for row in rows if row[0] == name] for name in dict.fromkeys(row[0] for row in shuffled)
    ]
    assert read_pairs(out) == reference.dataset(conversations)[0]


def test_a_task_keeps_its_split_as_a_float_and_on_a_later_message(tmp_path, out):
    def run(task, form):
        asked = {"role": "user", "content": f"{form} {task}"} | ({"task": task} if form == "late" else {})
        messages = [{"role": "system", "content": "Be brief"}, asked, {"role": "assistant", "content": "ok"}]
        return {"messages": messages} | {"int": {"task": task}, "float": {"task": float(task)}}.get(form, {})

    (logs := tmp_path / "runs").mkdir()
    for form in ("int", "float", "late"):
        (logs / f"{form}.jsonl").write_text("".join(json.dumps(run(task, form)) + "\n" for task in range(20)))
    build([logs], out, split={"validation": 0.5, "by": ["task"]}, episodes={"targets": "assistant"})
    train, held = (
        [context.split()[-1] for context, _ in read_pairs(out, each)] for each in ("train", "validation")
    )
    assert len(train) + len(held) == 60
    assert 0 < len(held) < 60
    assert set(train).isdisjoint(held)


def test_a_later_shard_extends_conversations_in_their_split(tmp_path, out):
    logs, split = tmp_path / "logs", {"validation": 0.5}
    write_rows(logs / "1.csv", [*alternating_rows(range(20), [0, 1, 3]), *alternating_rows([20], [0])])
    build([logs], out, split=split)
    held_out = {row["conversation_id"] for row in read_rows(out, "episodes/validation")}
    write_rows(
        logs / "2.csv",
        [*alternating_rows(range(20), [3, 4]), *alternating_rows([0], [2]), *alternating_rows([20], [1])],
    )
    counts = build([logs], out, split=split).counts

    assert {row["conversation_id"] for row in read_rows(out, "episodes/validation")} - {"c20"} == held_out
    expected = {("20.0", "20.1")}
    expected |= {("\n".join(f"0.{t}" for t in range(turn)), f"0.{turn}") for turn in range(1, 5)}
    for c in range(1, 20):
        expected |= {(f"{c}.0", f"{c}.1 {c}.3"), (f"{c}.0\n{c}.1 {c}.3", f"{c}.4")}
    assert sorted(read_pairs(out) + read_pairs(out, "validation")) == sorted(expected)
    assert (counts.get("late"), counts["repeated_rows"], counts["extended"], counts.get("duplicate")) == (
        None,
        20,
        20,
        None,
    )
    assert counts["utterances"] == counts["records_used"]
    assert read_summary(out)["conversations"] == len({row["conversation_id"] for row in read_rows(out)})


@pytest.mark.slow
def test_a_budget_holds_where_a_shard_adds_no_target(tmp_path, out):
    source, episodes = {"path": tmp_path / "logs", "max_conversations": 3}, {"targets": "assistant"}
    days = [
        [*alternating_rows(range(10), [0, 1]), *alternating_rows(range(10, 20), [1, 2])],
        alternating_rows(range(10), [2]),
        alternating_rows(range(20), [3]),
    ]
    for day, rows in enumerate(days):
        write_rows(tmp_path / f"logs/{day}.csv", rows)
        build([source], out, episodes=episodes)
    assert len({row["conversation_id"] for row in read_rows(out)}) == 3


def test_media_in_one_shard_rejects_its_conversation_in_all(tmp_path, out):
    rows = [
        dict(zip(("conversation_id", "turn_id", "role", "content"), row, strict=True))
        for row in alternating_rows(range(2), range(3))
    ]
    rows[0]["content"] = [
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "text", "text": "And this?"},
    ]
    (tmp_path / "logs").mkdir()
    for name, some in (("1", rows[::2]), ("2", rows[1::2])):
        (tmp_path / f"logs/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    counts = build([tmp_path / "logs"], out).counts
    assert {row["conversation_id"] for row in read_rows(out)} == {"c1"}
    assert (counts["records"], counts["media"], counts["records_used"], len(read_rejects(out))) == (
        6,
        3,
        3,
        3,
    )


def test_shards_that_disagree_on_a_row_need_a_setting(tmp_path, out):
    write_rows(tmp_path / "logs/1.csv", [("c", 0, "user", "a"), ("c", 1, "assistant", "b")])
    write_rows(tmp_path / "logs/2.csv", [("c", 0, "user", "x"), ("c", 1, "assistant", "y")])
    with pytest.raises(ShardError, match="on_clash"):
        build([tmp_path / "logs"], out)
    build([{"path": tmp_path / "logs", "on_clash": "separate"}], out)
    assert read_pairs(out) == [("a", "b"), ("x", "y")]
    build([{"path": tmp_path / "logs", "on_clash": "keep_both"}], out, overwrite=True)
    assert read_pairs(out) == [("a x", "b y")]


@pytest.mark.parametrize("episodes", [{"min_turns": 3}, {"targets": "assistant", "min_turns": 1}])
@pytest.mark.slow
def test_a_conversation_that_had_no_episode_yet_is_counted_as_in_one_run(tmp_path, out, episodes):
    for turn, conversations in enumerate(([0, 1, 2], [0, 1], [0], [0])):
        first = alternating_rows([9], range(4)) if turn == 0 else []
        write_rows(tmp_path / f"logs/{turn}.csv", first + alternating_rows(conversations, [turn]))
        grown = build([tmp_path / "logs"], out, episodes=episodes)
    once = build([tmp_path / "logs"], tmp_path / "once", episodes=episodes)

    assert sorted(map(str, read_rejects(out))) == sorted(map(str, read_rejects(tmp_path / "once")))
    assert grown.sources["logs"].reasons == once.sources["logs"].reasons
    counts = dict(grown.counts)
    counts["conversations"] -= counts.pop("extended")
    assert counts == once.counts


@pytest.mark.parametrize(
    ("name", "start", "rest"),
    [
        ("a.csv", '\ufeffExport\nquestion,answer\nq1,"a\n1"\n', 'q2,a2\nq3,"a,3"\n'),
        ("a.csv", "question;answer\r\nq1;a1", "\r\nq2;a2"),
        ("a.csv", 'question,answer\nIs my 27" screen dead?,a1\n', "q2,a2\n"),
        ("a.csv", "question,answer\n", "q1,a1\n"),
        ("a.txt", "One statement.\nAnother.\n", "A third.\n"),
    ],
)
@pytest.mark.slow
def test_a_table_or_text_that_grew_is_read_on(tmp_path, out, name, start, rest):
    (path := tmp_path / name).write_bytes(start.encode())
    sources = [write_messages(tmp_path / "other.jsonl", [chat("Hi", "Hello")]), path]
    build(sources, out)
    path.write_bytes((start + rest).encode())
    assert build(sources, out).counts == build(sources, tmp_path / "once").counts
    assert read_rows(out) == read_rows(tmp_path / "once")


@pytest.mark.parametrize(
    ("start", "rest", "cause"),
    [
        ("question,answer\nq1,a1\nq2,a", "2\n", "inside a row"),
        ('question,answer\nq1,a1\nq2,"a\n', '2",x\n', "inside a row"),
        ("conversation_id,speaker,text\nc,user,a\nc,assistant,b\n", "c,user,c\n", "an order"),
        (
            "conversation_id,created_at,speaker,text\n"
            + "".join(f"c{n},2024-01-01 10:00,{who},{who}{n}\n" for n in range(12) for who in "AB"),
            "c0,2024-01-01 10:05,A,later\n",
            "an order",
        ),
    ],
)
@pytest.mark.slow
def test_growth_that_changes_a_committed_record_is_refused(tmp_path, out, start, rest, cause):
    (path := tmp_path / "a.csv").write_text(start)
    build([{"path": path, "max_rejected": 1}], out)
    append(path, rest)
    with pytest.raises(ShardError, match=rf"a\.csv.*{cause}.*--overwrite"):
        build([{"path": path, "max_rejected": 1}], out)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows that a file is open")
@pytest.mark.parametrize(
    ("cut", "rest", "name"),
    [
        ("q2,Please do", " not\n", "a.csv"),
        ('q2,"Please\r\n', 'wait"\r\n', "a.csv"),
        ('q2,"a\nb"', "\n", "a.csv"),
        ("q2,whole", "", "a.csv"),
        ("q2,whole", "", "renamed.csv"),
    ],
)
@pytest.mark.slow
def test_the_last_row_of_an_open_table_waits_until_it_is_whole(tmp_path, out, cut, rest, name):
    (logs := tmp_path / "logs").mkdir()
    with (logs / "a.csv").open("wb", buffering=0) as log:
        log.write(f"question,answer\nq1,a1\n{cut}".encode())
        for _ in range(2):
            build([logs], out)
            assert read_pairs(out) == [("q1", "a1")]
            assert [(each["reason"], each["line"]) for each in read_rejects(out)] == [("unfinished line", 3)]
        log.write(rest.encode())
    (logs / "a.csv").rename(logs / name)
    assert build([logs], out).counts == build([logs], tmp_path / "once").counts
    assert (read_pairs(out), read_rejects(out)) == (read_pairs(tmp_path / "once"), [])
