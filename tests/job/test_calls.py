"""The logged calls of one chat become one conversation, and each reply stays tied to its own call."""

import json
import random
import signal
import tempfile
from functools import partial

import apache_beam as beam
import pytest

from tests.building import block_of, build, configure, read_rows, remove, snapshot
from tests.job import crashing
from tests.reading.support import Read, lines, source_of, write
from tests.removal.searching import files_with
from turnmill import Exposure
from turnmill.cleaning.calls import join_calls
from turnmill.commit.preview import preview_source
from turnmill.core.blocks import Role
from turnmill.reading import read_records
from turnmill.storage.files import Files
from turnmill.transforms import (
    AccumulateEpisodes,
    DedupeEpisodes,
    Mask,
    ReadConversations,
    WriteEpisodes,
    append_to,
)

CHAT = {"format": "chat"}


def call(name, *said, system=None, tools=None, **fields):
    """Texts are the user's and the assistant's by turns. A dict is a whole message."""
    messages = [
        each if isinstance(each, dict) else {"role": ("user", "assistant")[at % 2], "content": each}
        for at, each in enumerate(said)
    ]
    request = {
        "messages": [{"role": "system", "content": system}] * bool(system) + messages[:-1],
        "tools": tools,
    }
    response = {"choices": [{"finish_reason": "stop", "message": messages[-1]}]}
    return {"request_id": name, "request": request, "response": response, **fields}


def calls_of(name, *said, **fields):
    return [call(f"{name}{stop // 2}", *said[:stop], **fields) for stop in range(2, len(said) + 1, 2)]


def joined(*records, keep=()):
    return Read.of(read_records(records, source_of("x"), keep, "x"))


def replies(found):
    """For each conversation, the call of each reply that gets loss, and None for one that does not."""
    listed = (
        [None if turn["masked"] else turn["request_id"] for turn in turns if turn["role"] == Role.ASSISTANT]
        for turns in found.turns
    )
    return sorted(listed, key=str)


def trained(out):
    return sorted((row["conversation_id"], row["completion"][0]["content"]) for row in read_rows(out))


def test_calls_in_any_order_are_one_conversation_with_the_fields_of_each():
    records = [each | {"model": f"m{n}"} for n, each in enumerate(calls_of("r", *"abcdef"))]
    found = joined(*reversed(records), keep=("model",))
    assert (found.texts, replies(found)) == ([[*"abcdef"]], [["r1", "r2", "r3"]])
    assert found.field("model") == [["m0", "m0", "m1", "m1", "m2", "m2"]]
    assert "left out: reply resent as history" not in found.counts


def test_reply_whose_call_is_missing_is_counted_once():
    first, _, *later = calls_of("r", *"abcdefgh")
    found = joined(first, *later)
    assert replies(found) == [["r1", None, "r3", "r4"]]
    assert found.counts["left out: reply resent as history"] == 1


def test_siblings_are_branches_of_one_family():
    found = joined(*calls_of("r", *"abcd"), call("again", *"abcx"))
    assert replies(found) == [["r1", "again"], ["r1", "r2"]]
    assert len({each["family"] for each in found.conversations}) == 1


@pytest.mark.parametrize(
    "other", [{"system": "Be kind."}, {"tools": [{"name": "look"}]}, {"session_id": "another"}]
)
def test_call_with_another_prompt_tools_or_session_stays_apart(other):
    found = joined(call("r1", *"ab"), call("r2", *"abcd", **other))
    assert replies(found) == [["r1"], [None, "r2"]]


def test_equal_calls_stay_apart_unless_they_are_one_record():
    first, second = calls_of("r", *"abcd")
    assert replies(joined(first, call("twin", *"ab"), second)) == [
        ["r1"],
        ["twin"],
        [None, "r2"],
    ]
    found = joined(first, first, second)
    assert (replies(found), found.counts["repeated_rows"]) == ([["r1", "r2"]], 1)


@pytest.mark.parametrize(
    "own", [{"content": "Wait.", "reasoning_content": "Hm."}, {"content": "<think>Hm.</think>\n\nWait."}]
)
def test_reply_keeps_its_reasoning_and_its_result_still_answers_it(own):
    def asking(call_id, arguments, **message):
        asked = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}
        return {"role": "assistant", "tool_calls": [asked], **message}

    result = {"role": "tool", "tool_call_id": "new", "content": "noon"}
    found = joined(
        call("r1", "When?", asking("old", '{"a": 1, "b": 2}', **own)),
        call("r2", "When?", asking("new", '{"b":2,"a":1}', content="Wait. "), result, "Noon."),
    )
    ((_, reply, answer, _),) = found.turns
    assert replies(found) == [["r1", "r2"]]
    assert "Hm." in (reply["reasoning"] or reply["text"])
    assert json.loads(reply["calls"])[0]["id"] == answer["call_id"]


def test_reasoning_in_the_first_reply_does_not_part_a_chat_from_its_split():
    first, second = joined(call("r1", "a", "<think>Hm.</think>b")), joined(call("r2", *"abcd"))
    assert first.conversations[0]["family"] == second.conversations[0]["family"]


def test_whole_conversation_among_calls_is_not_joined():
    whole = {"id": "w", "messages": call("", *"abcdx")["request"]["messages"]}
    source = source_of("x", preset="request_log")
    found = Read.of(read_records([call("r1", *"ab"), whole], source, (), "x"))
    assert found.texts == [[*"ab"], [*"abcd"]]
    assert "request_id" not in block_of([whole]).turns.column_names


def random_calls(rng):
    """Trees of calls, some of which the log lacks or rates bad."""
    paths, records = [()] * 8, []
    for number in range(60):
        paths.append(path := (*rng.choice(paths), rng.choice("ab"), rng.choice(["ok", f"reply {number}"])))
        rating = {"feedback": "thumbs_down"} if rng.random() < 0.2 else {}
        records += [call(f"r{number}", *path, model=f"m{number}", **rating)] * (rng.random() < 0.85)
    return rng.sample(records, len(records))


def check_each_call_is_an_episode(rows, records):
    def said(record):
        reply = record["response"]["choices"][0]["message"]
        return tuple(each["content"] for each in (*record["request"]["messages"], reply))

    bad = {said(each) for each in records if "feedback" in each}
    good = {each["request_id"]: said(each) for each in records if said(each) not in bad}
    found = {
        row["conversation_id"]: tuple(m["content"] for m in row["prompt"] + row["completion"]) for row in rows
    }
    assert found.items() <= good.items()
    assert sorted(found.values()) == sorted(set(good.values()))
    assert len(rows) == len(found)


@pytest.mark.parametrize("runner", ["embedded", pytest.param("relayed", marks=pytest.mark.slow)])
def test_scattered_calls_each_give_their_own_episode(tmp_path, out, tune, runner, monkeypatch):
    tune(PART_BYTES=2000, GATHER_PARTITION_BYTES=1000, FAN_OUT=3)
    if runner == "relayed":
        monkeypatch.setattr("turnmill.transforms._exchange.runs_in_one_process", lambda _: False)
    records = random_calls(random.Random(runner))
    for number in range(5):
        write(tmp_path / "log", f"{number}.jsonl", lines(*records[number::5]))
    catalog = build([{"path": tmp_path / "log", "keep": ["model"]}], out, workers=1, episodes=CHAT)
    check_each_call_is_an_episode(rows := read_rows(out), records)
    for row in rows:
        own = records[int(row["shard"][0]) :: 5][row["record"] - 1]
        assert (row["conversation_id"], row["model"]) == (own["request_id"], own["model"])
    assert catalog.funnel()["conversations"] == len(joined(*records).conversations) < len(records)


@pytest.mark.parametrize("is_appended", [False, True])
def test_calls_in_a_pcollection(out, tune, is_appended):
    tune(PART_BYTES=4000)
    records = random_calls(random.Random(1))

    def run(*dataset):
        with beam.Pipeline("FnApiRunner") as pipeline:
            blocks = pipeline | beam.Create(records) | ReadConversations(*dataset, name="calls")
            episodes = blocks | AccumulateEpisodes(format="chat") | DedupeEpisodes(*dataset)
            _ = episodes | WriteEpisodes(*dataset or [str(out)])

    if is_appended:
        with append_to(out, episodes=CHAT) as dataset:
            run(dataset)
    else:
        run()
    check_each_call_is_an_episode(read_rows(out), records)


def unchanged(conversation):
    return conversation


STEPS = ["mask", {"python": f"{__file__}:unchanged"}]


@pytest.mark.parametrize("steps", [pytest.param([], marks=pytest.mark.slow), STEPS])
def test_any_call_names_its_chat_in_every_commit(tmp_path, out, steps):
    name = "ann@mail.example-" if steps else "r"
    chat = calls_of(name, "Hi", "Hello", "my rash", "See a doctor", "When", "Today", "Where", "In town")
    other, example = (
        calls_of("other", "Hi", "Hello", "Open?", "Yes"),
        call("shot", "Hi", "Hello", "Shut?", "No"),
    )
    chat[2]["request"]["messages"].insert(0, {"role": "system", "content": "It is late."})

    def append(day, *records, **how):
        write(tmp_path / "log", f"{day}.jsonl", lines(*records))
        build([tmp_path / "log"], out, workers=1, episodes=CHAT, steps=steps, **how)

    append(1, *other, example, *chat[:2])
    append(2, chat[2], rebuild=True)
    assert [Exposure(out).conversation(f"{name}{n}")["episodes"] for n in (2, 3)] == [2, 2]
    assert files_with(out, "ann@") == []

    remove(out, conversations=[f"{name}3"])
    append(3, chat[3], call("new", "Hi", "Hello", "Late?", "A bit"))
    staying = [("new", "A bit"), ("other1", "Hello"), ("other2", "Yes"), ("shot", "No")]
    assert (trained(out), files_with(out, "my rash")) == (staying, [])
    append(4, overwrite=True)
    assert (trained(out), files_with(out, "my rash")) == (staying, [])


@pytest.mark.slow
@pytest.mark.parametrize("steps", [[], STEPS])
def test_removing_a_shard_leaves_the_calls_of_the_others(tmp_path, out, steps):
    records = random_calls(random.Random(2))
    for record in records[::3]:
        record["response"]["choices"][0]["message"]["reasoning_content"] = "secret thought"
        record["model"] = "secret model"
    for number in range(3):
        write(tmp_path / "log", f"{number}.jsonl", lines(*records[number::3]))
    run = partial(
        build, [{"path": tmp_path / "log", "keep": ["model"]}], out, workers=1, episodes=CHAT, steps=steps
    )
    run()
    staying = [*records[1::3], *records[2::3]]
    for change in (
        partial(remove, out, shards=["0.jsonl"]),
        partial(run, rebuild=True),
        partial(run, overwrite=True),
    ):
        change()
        check_each_call_is_an_episode(read_rows(out), staying)
        assert files_with(out, "secret thought", "secret model") == []


@pytest.mark.parametrize("has_dataset", [True, False])
def test_calls_that_wait_to_be_masked_are_readable_in_no_file(tmp_path, monkeypatch, has_dataset):
    found, written = [], tmp_path / "written"

    def searching(*given):
        found.append((any(written.rglob("spill/*")), files_with(written, "ann@mail.example")))
        return join_calls(*given)

    written.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(written))
    monkeypatch.setattr("turnmill.transforms._gathering.join_calls", searching)
    log = write(tmp_path, "log.jsonl", lines(call("r2", "ann@mail.example", *"bcd")))
    if has_dataset:
        build([log], written / "out", workers=1, episodes=CHAT, steps=["mask"])
        (chat,) = Exposure(written / "out").conversation("r2")["conversations"]
        assert "resent" in chat["turns"][1]["why"]
    else:
        with beam.Pipeline("FnApiRunner") as pipeline:
            pipeline | ReadConversations(log) | Mask()
    assert found == [(True, [])]


def build_with_temporary_folder(folder, *args, **settings):
    tempfile.tempdir = str(folder)
    build(*args, **settings)


@pytest.mark.slow
def test_killed_run_is_finished_and_leaves_no_unmasked_call(tmp_path, out, tune):
    tune(PART_BYTES=crashing.PART_BYTES)
    records = [*random_calls(random.Random(2)), call("mail", "ann@mail.example", "Thanks")]
    for number in range(3):
        write(tmp_path / "log", f"{number}.jsonl", lines(*records[number::3]))
    sources, settings = [tmp_path / "log"], {"workers": 1, "episodes": CHAT, "steps": ["mask"]}
    (temporary := tmp_path / "tmp").mkdir()
    run_until = partial(crashing.run_until, work=partial(build_with_temporary_folder, temporary), **settings)
    _, changes = run_until(None, None, sources, tmp_path / "clean")
    for point in (changes // 4, changes // 2):
        assert run_until(point, "kill", sources, out)[0] == -signal.SIGKILL
        assert files_with(temporary, "ann@") == files_with(out, "ann@") == []
    build(sources, out, **settings)
    assert snapshot(out) == snapshot(tmp_path / "clean")


def test_preview_joins_calls_and_keeps_the_setting(tmp_path, out):
    log = write(tmp_path, "log.jsonl", lines(*calls_of("r", *"abcd")))
    config = configure([{"path": log, "history": "targets"}], out)
    preview = preview_source(config.sources[0], config, Files())
    assert (preview.length, preview.source.history) == (4, "targets")


def test_removal_reaches_the_reject_of_a_later_call(tmp_path, out):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    records = [
        call("r1", "my rash", "Show me"),
        call("r2", "my rash", "Show me", image, "Oh"),
        call("r3", *"ab"),
    ]
    records.append(call("r4", "my cat", "Show me", image, "Oh"))
    build([write(tmp_path, "log.jsonl", lines(*records))], out, workers=1, episodes=CHAT)
    remove(out, conversations=["r1"])
    assert files_with(out, "my rash") == [] != files_with(out, "my cat")


@pytest.mark.slow
def test_call_names_its_session(tmp_path, out):
    records = [call("r1", *"ab", session_id="s"), call("r2", *"cd", session_id="s"), call("r3", *"ef")]
    build([write(tmp_path, "log.jsonl", lines(*records))], out, workers=1, episodes=CHAT)
    remove(out, conversations=["r1"])
    assert trained(out) == [("r3", "f")]
