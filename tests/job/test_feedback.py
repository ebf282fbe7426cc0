"""Ratings and corrections, before and after their replies."""

import itertools
import json
import shutil
from unittest import mock

import apache_beam as beam
import pyarrow.parquet as pq
import pytest

from tests.building import build, configure, read_pairs, read_rejects, read_rows, remove, snapshot, write_rows
from turnmill import Exposure
from turnmill.commit.verify import find_damage
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.blocks import load_tables
from turnmill.dataset.folder import Store
from turnmill.pipelines.commit import commit, writing
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.watch import Watcher
from turnmill.training.export.writing import ExportFormat, export_dataset


def write(path, *records):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(each) + "\n" for each in records)


def chat(name, *texts, **fields):
    """Each reply has the id NAME.N, counting turns from 0."""
    messages = [
        {"role": "assistant", "content": text, "reply_id": f"{name}.{n}"}
        if n % 2
        else {"role": "user", "content": text}
        for n, text in enumerate(texts)
    ]
    return {"id": name, "messages": messages, **fields}


class Project:
    def __init__(self, folder, feedback=(), **settings):
        self.folder, self.out, self.settings = (
            folder,
            folder / "out",
            {"episodes": {"targets": "assistant"}} | settings,
        )
        self.feedback = {"path": str(folder / "ratings"), "key": "reply_id", **dict(feedback)}
        self.source = {"path": folder / "logs"}
        (folder / "ratings").mkdir()

    def log(self, *records, name="a"):
        write(self.folder / f"logs/{name}.jsonl", *records)

    def rate(self, *rows, name="a"):
        """Each row is a key, a score, and perhaps a correction."""
        names = ("reply_id", "rating", "correction")
        write(self.folder / f"ratings/{name}.jsonl", *(dict(zip(names, row, strict=False)) for row in rows))

    def run(self, **options):
        source = self.source | ({"feedback": self.feedback} if self.feedback else {})
        self.catalog = build([source], self.out, **self.settings, **options)
        assert find_damage(Store(str(self.out)), self.catalog) == []
        return sorted(reply for _, reply in read_pairs(self.out))

    def counts(self, *names):
        return [self.catalog.funnel()[name] for name in names]

    def holds(self, text):
        """Whether any file of the output has the text, compressed or not."""
        store = Store(str(self.out))
        tables = (
            load_tables(store, each) for each in store.catalog().files() if each.path.endswith(".arrow")
        )
        decoded = [str(table.to_pylist()) for each in tables for table in each.values()]
        rows = str([read_rows(self.out, f"episodes/{split}") for split in ("train", "validation")])
        return text in "".join([*decoded, rows]) or any(
            text.encode() in each for each in snapshot(self.out).values()
        )


def test_late_and_changed_ratings_need_no_old_log(tmp_path):
    data = Project(tmp_path)
    data.log(chat("a", "q", "one", "r", "two"), chat("b", "s", "three"))
    data.rate(("b.1", "thumbs_up"), ("z.1", "thumbs_down"))
    assert data.run() == ["one", "three", "two"]
    first_plan = data.catalog.plan()
    (tmp_path / "logs/a.jsonl").unlink()

    data.rate(("a.1", "thumbs_down"), ("b.1", None, "better"))
    assert data.run() == ["better", "two"]
    assert ("q\none\nr", "two") in read_pairs(data.out)
    assert data.catalog.plan(first_plan.id).plan == first_plan.plan
    assert data.counts("rated_bad", "rated_corrected", "feedback_keys", "feedback_unmatched") == [1, 1, 3, 1]

    data.rate(("a.1", True), ("b.1", False, "best"))
    data.log(chat("z", "t", "four"), name="b")
    assert data.run() == ["best", "one", "two"]
    ids = {row["continuation"]: row["episode_id"] for row in read_rows(data.out)}
    assert (ids["two"], ids["one"] > 3) == (1, True)
    counts = data.counts("rated_good", "rated_bad", "rated_corrected", "feedback_keys", "feedback_unmatched")
    assert counts == [1, 1, 1, 3, 0]

    shutil.rmtree(tmp_path / "ratings")
    assert data.run(rebuild=True) == ["best", "one", "two"]
    assert (
        data.counts("rated_good", "rated_bad", "rated_corrected", "feedback_keys", "feedback_unmatched")
        == counts
    )


@pytest.mark.slow
def test_a_rating_of_a_duplicate_reaches_the_kept_copy_and_can_be_taken_back(tmp_path):
    data = Project(tmp_path)
    data.log(chat("a", "q", "same"), chat("b", "q", "same"), chat("c", "r", "other"))
    assert data.run() == ["other", "same"]
    data.rate(("b.1", "bad"))
    assert data.run() == ["other"]
    data.rate(("b.1", None))
    assert data.run() == ["other", "same"]


@pytest.mark.slow
def test_a_rating_in_a_record_counts_as_one_in_a_file_does(tmp_path):
    data = Project(tmp_path, {"require": True})
    bad, good = chat("a", "q", "same"), chat("c", "r", "liked")
    bad["messages"][1]["rating"], good["messages"][1]["rating"] = "thumbs_down", "thumbs_up"
    data.log(bad, chat("b", "q", "same"), good, chat("d", "s", "unrated"))
    data.rate(("b.1", 1))
    assert data.run() == ["liked"]
    data.rate(("a.1", 1))
    assert data.run() == ["liked", "same"]


@pytest.mark.parametrize("format", ["text", "chat"])
@pytest.mark.slow
def test_keys_survive_masking_merging_and_a_function(tmp_path, format):
    (tmp_path / "clean.py").write_text(
        "def shout(chat):\n"
        "    return chat | {'turns': [t | {'text': t['text'] + '!'} for t in chat['turns']]}\n"
    )
    steps = ["mask", {"python": f"{tmp_path}/clean.py:shout"}, {"drop": {"matches": "rude"}}]
    data = Project(tmp_path, steps=steps, episodes={"format": format, "targets": "assistant"})
    records = [chat(f"{name}@mail.example.org ", "q" + name, "one") for name in "abcd"]
    records[0]["messages"].append({"role": "assistant", "content": "more", "reply_id": "second"})
    data.log(*records)
    data.rate(
        ("second", 0), ("b@mail.example.org .1", 0, "Ask eve@corp.com"), ("c@mail.example.org .1", 0, "rude")
    )
    for rebuild in (False, True):
        build([data.source | {"feedback": data.feedback}], data.out, **data.settings, rebuild=rebuild)
        said = [
            (row["context"], row["continuation"])
            if format == "text"
            else (row["prompt"][0]["content"], row["completion"][0]["content"])
            for row in read_rows(data.out)
        ]
        assert sorted(said) == [("qb!", "Ask <EMAIL>!"), ("qd!", "one!")]
        assert not any(map(data.holds, ("eve@corp", "@mail.example")))


@pytest.mark.slow
def test_a_conversation_s_key_names_all_its_replies_and_its_correction_the_last(tmp_path):
    data = Project(tmp_path)
    data.feedback, rows = None, [("a", n, ("user", "assistant")[n % 2], f"a{n}") for n in range(6)]
    write_rows(tmp_path / "logs/1.csv", [*rows[:4], ("b", 0, "user", "q"), ("b", 1, "assistant", "b1")])
    assert data.run() == ["a1", "a3", "b1"]
    # The key is the conversations' id, so feedback can be added to a dataset that was built without it.
    data.feedback = {"path": str(tmp_path / "ratings"), "key": {"reply_id": "conversation_id"}}
    data.rate(("a", "down", "fixed"))
    data.run()
    assert sorted(read_pairs(data.out)) == [("a0\na1\na2", "fixed"), ("q", "b1")]
    write_rows(tmp_path / "logs/2.csv", rows[4:])
    data.run()
    assert sorted(read_pairs(data.out)) == [("a0\na1\na2\na3\na4", "fixed"), ("q", "b1")]


@pytest.mark.slow
def test_corrections_are_protected_and_no_near_duplicates(tmp_path):
    words = " ".join(f"w{n}" for n in range(60))
    secret = "the answer to the held out question is forty two and a half"
    write(tmp_path / "test.jsonl", {"question": secret})
    protect = [{"path": str(tmp_path / "test.jsonl"), "fields": {"text": "question"}}]
    data = Project(tmp_path, protect=protect, near_duplicates=0.8)
    data.log(chat("a", words, "fine", "q", "wrong"), chat("b", "r", "poor"))
    data.rate(("a.3", 0, "right"), ("b.1", 0, secret))
    assert data.run() == ["fine", "right"]
    assert data.counts("protected", "bad") == [1, 2]


def test_remove_erases_corrections_that_are_matched_wait_or_come_later(tmp_path):
    data = Project(tmp_path)
    data.source["keep"] = ["customer"]
    data.log(chat("a", "q", "one", "r", "two", customer="ann"), chat("b", "s", "three", customer="bob"))
    data.rate(("a.1", 0, "matched-text"), ("c.1", 0, "unknown-text"), ("b.1", 0, "stays"))
    write(tmp_path / "ratings/a.jsonl", {"reply_id": "y.1", "correction": "waiting-text", "customer": "ann"})
    assert data.run() == ["matched-text", "stays", "two"]
    assert data.holds("waiting-text")
    remove(data.out, where=["customer=ann"])
    assert not any(map(data.holds, ("matched-text", "waiting-text")))

    data.rate(("a.3", 0, "later-text"))
    data.log(chat("c", "t", "four", customer="ann"), name="b")
    for overwrite in (False, True):
        assert data.run(overwrite=overwrite) == ["stays"]
        assert not any(data.holds(f"{each}-text") for each in ("matched", "waiting", "later", "unknown"))


IMAGE = [{"type": "image_url", "image_url": {"url": "a.png"}}]


@pytest.mark.parametrize(
    ("texts", "steps", "key"),
    [
        (("q", "sorry"), [{"drop": {"matches": "sorry"}}, "mask"], "reply_id"),
        (("q", "sorry", "r", "fine"), [{"replace": {"pattern": "sorry", "with": ""}}], "reply_id"),
        (("q", ""), [], "id"),
        ((IMAGE, "a cat"), [], "reply_id"),
    ],
)
def test_remove_erases_the_correction_of_a_reply_that_was_not_stored(tmp_path, texts, steps, key):
    data = Project(tmp_path, {"key": {"reply_id": key}}, steps=steps)
    data.source["keep"] = ["customer"]
    data.log(chat("a", *texts, customer="mia"), chat("b", "s", "one", customer="bo"))
    suffix = ".1" * (key == "reply_id")
    data.rate((f"b{suffix}", False, "better"), (f"a{suffix}", False, "for Mia"))
    data.run()
    data.run(rebuild=True)
    remove(data.out, where=["customer=mia"])
    assert not data.holds("for Mia")
    data.rate((f"a{suffix}", False, "for Mia, again"), name="b")
    assert data.run() == ["better"]
    assert not data.holds("for Mia")


@pytest.mark.slow
def test_the_corrections_of_a_removed_file_stay_out_even_if_they_were_masked(tmp_path):
    data = Project(tmp_path, steps=["mask"])
    data.log(chat("a", "q", "one", "r", "two"))
    data.rate(("a.1", 0, "Write to eve@corp.com about it"), name="edits")
    assert data.run() == ["Write to <EMAIL> about it", "two"]
    remove(data.out, shards=["edits.jsonl"])
    for overwrite in (False, True):
        assert data.run(overwrite=overwrite) == ["two"]
        assert not data.holds("about it")


@pytest.mark.slow
def test_an_edited_file_overrides_what_it_held(tmp_path):
    data = Project(tmp_path, {"path": str(tmp_path / "logs/stars.csv"), "score": "stars", "good_from": 4})
    data.log(chat("a", "q", "one", "r", "two", "s", "three"))
    (tmp_path / "logs/stars.csv").write_text("reply_id,stars\na.1,1\na.3,3.5\n")
    assert data.run() == ["three"]
    (tmp_path / "logs/stars.csv").write_text("reply_id,stars\na.3,4\na.5,2\na.1,\n")
    for overwrite in (False, True):
        assert data.run(overwrite=overwrite) == ["one", "two"]
        assert data.counts("feedback_rows", "feedback_keys", "records") == [3, 3, 1]
    data.feedback["good_from"] = 2
    with pytest.raises(UsageError, match=r"feedback\.good_from"):
        data.run()
    assert data.run(rebuild=True) == ["one", "three", "two"]
    del data.feedback["good_from"]
    with pytest.raises(UsageError, match=r"was read with `feedback\.good_from`"):
        data.run(rebuild=True)


def test_a_rating_that_has_left_a_rewritten_file_still_counts(tmp_path):
    data, path = Project(tmp_path), tmp_path / "ratings/latest.csv"
    data.log(chat("a", "q", "one", "r", "two", "s", "three", "t", "four"))
    path.write_text("reply_id,rating\na.1,down\na.3,down\n")
    assert data.run() == ["four", "three"]
    path.write_text("reply_id,rating\na.3,down\na.5,down\n")
    assert data.run() == ["four"]
    assert data.counts("feedback_rows", "feedback_keys", "feedback_unmatched") == [3, 3, 0]
    with pytest.raises(TurnmillError, match=r"--overwrite would lose data.*latest\.csv \(until commit 1\)"):
        data.run(overwrite=True)


def test_removing_a_rewritten_file_erases_the_corrections_of_all_its_versions(tmp_path):
    data, path = Project(tmp_path), tmp_path / "ratings/latest.csv"
    data.log(chat("a", "q", "one", "r", "two", "s", "three"))
    (tmp_path / "ratings/latest (9).csv").write_text("reply_id,rating,correction\na.5,down,stays\n")
    path.write_text("reply_id,rating,correction\na.1,down,first-text\n")
    data.run()
    path.write_text("reply_id,rating,correction\na.1,up,\na.3,down,second-text\n")
    assert data.run() == ["one", "second-text", "stays"]
    assert data.holds("first-text")  # for the first plan
    remove(data.out, shards=["latest.csv"])
    assert [data.holds(each) for each in ("first-text", "second-text", "stays")] == [False, False, True]


@pytest.mark.slow
def test_a_mistyped_row_is_reported_when_it_leaves_and_can_be_taken_back(tmp_path):
    data, path = Project(tmp_path), tmp_path / "ratings/latest.csv"
    data.log(chat("a", "q", "one", "r", "two"))
    path.write_text("reply_id,rating,correction\na.1,down,better\n")
    data.run()
    for rating, thinned in (("down", [str(path)]), ("bad", [])):
        path.write_text(f"reply_id,rating,correction\na.3,{rating},better\n")
        config = configure([data.source | {"feedback": data.feedback}], data.out, **data.settings)
        assert commit(config, runner=choose_runner(config, [])).thinned == thinned
    assert data.run() == ["better", "better"]
    with path.open("a") as file:
        file.write("a.1,,\n")
    for overwrite in (False, True):
        assert data.run(overwrite=overwrite) == ["better", "one"]


@pytest.mark.slow
def test_a_correction_that_is_exported_again_is_stored_once(tmp_path):
    data, path = Project(tmp_path), tmp_path / "ratings/latest.csv"
    data.log(chat("a", "q", "one", "r", "two"))
    for rating in ("down", "up", "bad"):
        path.write_text(f"reply_id,rating,correction\na.3,{rating},\na.1,down,better\n")
        data.run()
        assert sum(each.rows for each in data.catalog.feedback) == 2


@pytest.mark.slow
def test_a_rewritten_file_may_be_empty_or_go_back_to_what_it_was(tmp_path):
    data, path = Project(tmp_path), tmp_path / "ratings/latest.csv"
    data.log(chat("a", "q", "one", "r", "two"))
    first = "reply_id,rating,correction\na.1,down,better\n"
    for text, replies in [
        (first, ["better", "two"]),
        ("reply_id,rating,correction\n", ["better", "two"]),
        ("reply_id,rating,correction\na.1,up,\n", ["one", "two"]),
        (first, ["better", "two"]),
        ("", ["better", "two"]),
    ]:
        path.write_text(text)
        assert data.run() == replies
    path.write_text("reply_id,rating,correction\na.3,down,\n")
    assert data.run(rebuild=True) == ["better"]
    assert data.counts("feedback_keys") == [2]


@pytest.mark.slow
def test_the_latest_row_counts_whenever_it_comes(tmp_path):
    data = Project(tmp_path, {"order": "at"})
    data.log(chat("a", "q", "one", "r", "two"))
    write(tmp_path / "ratings/a.jsonl", {"reply_id": "a.1", "rating": "down", "at": "2025-01-02T10:00:00Z"})
    assert data.run() == ["two"]
    write(
        tmp_path / "ratings/b.jsonl", {"reply_id": "a.1", "rating": "up", "at": "2025-01-02T10:30:00+01:00"}
    )
    assert data.run() == ["two"]


@pytest.mark.slow
def test_good_ratings_leave_the_episode_files_alone(tmp_path):
    data = Project(tmp_path)
    data.log(chat("a", "q", "one"))
    data.run()
    data.log(chat("b", "r", "two", "s", "three"), name="b")
    data.run()
    before = data.catalog.blocks
    data.rate(("b.1", "up"))
    data.run()
    assert data.catalog.blocks[0] == before[0]
    assert data.catalog.blocks[1].episodes == before[1].episodes


def test_only_the_files_that_lose_an_episode_are_written_again(tmp_path, tune):
    tune(EPISODE_FILE_BYTES=18)
    data = Project(tmp_path)
    data.source["keep"] = ["customer"]
    data.log(*(chat(f"c{n}", f"q{n}", f"reply {n}", customer=f"person-{n}") for n in range(8)))

    def files():
        paths = sorted((data.out / "episodes/train").iterdir())
        return {path.name: pq.read_table(path)["episode_id"].to_pylist() for path in paths}

    data.run()
    first = files()
    assert [*first.values()] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    data.rate(("c0.1", "down"), ("c4.1", "down"), ("c5.1", "down"))
    data.run()
    second = files()
    assert [*second.values()] == [[1], [2, 3], [6, 7]]
    assert [name in first for name in second] == [False, True, True]

    remove(data.out, where=["customer=person-3"])
    third = files()
    assert [*third.values()] == [[1], [2], [6, 7]]
    assert [name in second for name in third] == [True, False, True]
    # A file's dictionary may hold values that none of its episodes has.
    for name, ids in third.items():
        stored = pq.read_table(data.out / "episodes/train" / name, read_dictionary=["customer"])["customer"]
        assert stored.chunk(0).dictionary.to_pylist() == [f"person-{n}" for n in ids]

    (data.out / "episodes/train" / max(third)).unlink()
    assert data.run() == ["reply 1", "reply 2", "reply 6", "reply 7"]
    assert files() == third


def test_remove_erases_what_only_the_dictionaries_of_an_older_file_hold(tmp_path):
    data = Project(tmp_path)
    data.source["keep"] = ["customer"]
    data.log(chat("a", "q", "same", customer="ann"), chat("b", "q", "same", customer="bob"))

    def customers():
        (path,) = (data.out / "episodes/train").iterdir()
        return pq.read_table(path, read_dictionary=["customer"])["customer"].chunk(0).dictionary.to_pylist()

    # Formats 1 and 2 wrote a block's dictionaries whole.
    with mock.patch("turnmill.episodes.columns.without_unused_labels", lambda column: column):
        data.run()
    assert customers() == ["ann", "bob"]
    remove(data.out, where=["customer=bob"])
    assert customers() == ["ann"]


@pytest.mark.slow
def test_a_cap_is_refilled_when_a_later_record_rates_an_equal_reply_bad(tmp_path):
    data = Project(tmp_path, episodes={"targets": "assistant", "max_per_continuation": 1})
    data.feedback = None
    data.log(chat("a", "q", "same"), chat("b", "r", "same"), chat("c", "s", "other"))
    data.run()
    bad = chat("d", read_pairs(data.out)[0][0], "same")
    bad["messages"][1]["rating"] = "thumbs_down"
    data.log(bad, name="b")
    assert data.run() == ["other", "same"]
    assert data.counts("bad") == [1]


def test_a_key_that_the_logs_lack_is_an_error(tmp_path):
    data = Project(tmp_path, {"key": {"reply_id": "message_id"}})
    data.log(chat("a", "q", "one"))
    with pytest.raises(UsageError, match=r"'message_id', which `feedback.key` names"):
        data.run()
    data.feedback["path"] = str(tmp_path / "ratngs")
    with pytest.raises(TurnmillError, match=r"No file matches .*ratngs"):
        data.run()


@pytest.mark.slow
def test_a_broken_row_is_counted_and_not_quoted(tmp_path):
    data = Project(tmp_path)
    data.log(chat("a", "q", "one"))
    data.rate(*[("a.1", 1)] * 30)
    with (tmp_path / "ratings/a.jsonl").open("a") as file:
        file.write('{"reply_id": "a.1", "correction": "hush-hush\n')
    data.run()
    assert [(each["line"], each["reason"]) for each in read_rejects(data.out)] == [
        (31, "unreadable feedback")
    ]
    assert not data.holds("hush-hush")


@pytest.mark.parametrize("last", ["JoinFeedback", "DedupeEpisodes"])
@pytest.mark.slow
def test_in_a_pipeline_of_one_s_own(tmp_path, last):
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner
    from apache_beam.testing.util import assert_that, equal_to

    from turnmill import transforms

    data = Project(tmp_path)
    data.log(chat("a", "q", "one", "r", "two"))
    data.rate(("a.1", 0, "Ask eve@corp.com"))
    with beam.Pipeline(FnApiRunner()) as pipeline:
        episodes = (
            pipeline
            | transforms.ReadConversations(str(tmp_path / "logs"), feedback=data.feedback)
            | transforms.Mask()
            | transforms.AccumulateEpisodes(targets="assistant")
        )
        rows = episodes | getattr(transforms, last)() | transforms.EpisodeRows()
        assert_that(rows | beam.Map(lambda row: row["continuation"]), equal_to(["Ask <EMAIL>", "two"]))
    with pytest.raises(UsageError, match="JoinFeedback"):
        episodes | "Too early" >> transforms.EpisodeRows()


def generation(name, trace, *texts):
    *asked, reply = chat(name, *texts)["messages"]
    messages = [{"role": each["role"], "content": each["content"]} for each in asked]
    about = {"id": name, "type": "GENERATION", "traceId": trace, "sessionId": f"of-{trace}"}
    return about | {"input": messages, "output": {"role": "assistant", "content": reply["content"]}}


@pytest.mark.slow
def test_langfuse_needs_only_a_path_and_a_call_s_own_score_goes_first(tmp_path):
    data = Project(tmp_path)
    data.feedback = str(tmp_path / "ratings")
    data.log(generation("g1", "t1", "q", "one"), generation("g2", "t1", "q", "one", "r", "two"))
    data.log(generation("g3", "t2", "s", "three"), generation("g4", "t3", "t", "four"))
    nested = generation("g5", "t4", "u", "five")
    data.log({"id": "t4", "observations": [nested]}, generation("g6", "t5", "v", "six"))
    scores = [{"traceId": "t1"}, {"traceId": "t1", "observationId": "g1", "value": 1}, {"sessionId": "of-t2"}]
    scores += [{"traceId": "t3", "dataType": "CORRECTION", "stringValue": "4"}, {"traceId": "t4"}]
    write(
        tmp_path / "ratings/a.jsonl",
        *({"name": "user", "dataType": "BOOLEAN", "value": 0} | s for s in scores),
    )
    assert data.run() == ["4", "one", "six"]
    assert data.counts("feedback_unmatched") == [0]
    data.feedback = None
    with pytest.raises(UsageError, match=r"feedback\.path \(was set, is not set\)"):
        data.run(rebuild=True)


@pytest.mark.slow
def test_langsmith_s_feedback_on_a_chain_reaches_its_model_call(tmp_path):
    def run(name, reply):
        said = {"inputs": {"messages": [{"role": "user", "content": name}]}, "run_type": "llm"}
        outputs = {"choices": [{"message": {"role": "assistant", "content": reply}}]}
        return {"id": name, "trace_id": f"root-{name}", "outputs": outputs, **said}

    data = Project(tmp_path)
    data.feedback = {"path": str(tmp_path / "ratings")}
    data.log(run("a", "one"), run("b", "two"), run("c", "three"))
    rows = [{"run_id": "root-a", "score": 0}, {"run_id": "b", "correction": {"output": "2"}}]
    write(tmp_path / "ratings/a.jsonl", *({"key": "user"} | each for each in rows))
    assert data.run() == ["2", "three"]


@pytest.mark.slow
def test_require_needs_no_file(tmp_path):
    data = Project(tmp_path, steps=["mask"])
    data.feedback = {"require": True}
    data.log(chat("a", "q", "one", feedback="thumbs_up"), chat("b", "r", "two"))
    assert data.run() == ["one"]


@pytest.mark.slow
def test_records_may_hold_their_own_scores(tmp_path):
    data = Project(tmp_path)
    data.feedback = {"key": "id", "score": "stars", "good_from": 4}
    data.log(chat("a", "q", "one", stars=2), chat("b", "r", "two", stars=5), chat("c", "s", "three"))
    assert data.run() == ["three", "two"]


@pytest.mark.slow
@pytest.mark.parametrize("is_relayed", [False, True])
def test_many_blocks_and_files_meet_in_partitions(tmp_path, tune, monkeypatch, is_relayed):
    tune(PART_BYTES=1500, LEAST_PART_BYTES=1500, PARTITION_KEYS=16, FAN_OUT=3)
    if is_relayed:
        monkeypatch.setattr("turnmill.transforms._exchange.runs_in_one_process", lambda _: False)
    data = Project(tmp_path)
    for n in range(60):
        data.log(chat(f"c{n}", f"q{n}", f"reply {n}"), name=n // 10)
    for n in range(0, 90, 2):
        data.rate((f"c{n}.1", 0, f"fix {n}" * (n % 4 == 0)), name=n % 7)
    expected = [*(f"reply {n}" for n in range(1, 60, 2)), *(f"fix {n}" for n in range(0, 60, 4))]
    assert data.run() == sorted(expected)
    assert min(len(data.catalog.feedback), len(data.catalog.blocks) - 3) > 1
    assert data.counts("feedback_keys", "feedback_unmatched") == [45, 15]


@pytest.mark.slow
def test_a_watch_commits_feedback_and_a_lookup_says_why_a_reply_left(tmp_path):
    data = Project(tmp_path, batches={"size": 1}, watch={"settle_seconds": 0})
    data.log(chat("a", "q", "one", "r", "two"))
    config = configure([data.source | {"feedback": data.feedback}], data.out, **data.settings)
    clock, reporter = itertools.count(0, 100), mock.Mock()
    with writing(config, choose_runner(config, [])) as writer:
        watcher = Watcher(writer, reporter, clock=lambda: next(clock))
        watcher.poll({})
        before = Exposure(data.out).episode(0)
        data.rate(("a.1", "down"))
        watcher.poll({})
        watcher.finish()
    assert reporter.warn.call_args_list == []
    assert read_pairs(data.out) == [("q\none\nr", "two")]
    after = Exposure(data.out).episode(0)
    assert (after["retired_as"], after["rating"], after["times"]) == ("bad", "bad", 0)
    assert after["earlier_showings"] == [{"plan": before["plan"], "times": 1, "steps": before["steps"]}]


@pytest.mark.slow
def test_a_record_without_a_score_takes_back_no_score_of_another(tmp_path):
    data = Project(tmp_path)
    data.feedback = {"key": "conversation_id", "score": "stars", "good_from": 4}
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.csv").write_text(
        "conversation_id,turn,speaker,text,stars\n"
        "a,0,user,q,\na,1,assistant,one,1\na,2,user,bye,\nb,0,user,r,\nb,1,assistant,two,\n"
    )
    assert data.run() == ["two"]
    assert data.counts("feedback_keys", "feedback_skipped") == [1, 4]


@pytest.mark.slow
def test_a_run_says_so_when_no_row_of_feedback_counts(tmp_path):
    data = Project(tmp_path)
    data.feedback = {"key": "id", "score": "strs", "good_from": 4}
    data.log(chat("a", "q", "one", stars=1))
    data.run()
    assert "has a key and a score" in (data.out / "report.html").read_text()


@pytest.mark.slow
def test_a_correction_that_a_step_drops_is_counted_until_it_is_replaced(tmp_path):
    data = Project(tmp_path, steps=[{"drop": {"matches": "rude"}}])
    data.log(chat("a", "q", "one", "r", "two"), chat("b", "s", "three"))
    data.rate(("a.1", 0, "rude"), ("b.1", 0, "kind"))
    for rebuild in (False, True):
        assert data.run(rebuild=rebuild) == ["kind", "two"]
        assert data.counts("correction_dropped", "bad", "items") == [1, 2, 5]
    export_dataset(str(data.out), ExportFormat.KTO, str(tmp_path / "kto"))
    lines = map(json.loads, (tmp_path / "kto/train.jsonl").read_text().splitlines())
    labels = sorted((each["completion"][0]["content"], each["label"]) for each in lines)
    assert labels == [("kind", True), ("one", False), ("three", False)]
    data.rate(("a.1", 0, "polite"))
    assert data.run() == ["kind", "polite", "two"]
    assert data.counts("correction_dropped") == [0]


@pytest.mark.slow
def test_overwrite_refuses_to_lose_feedback(tmp_path):
    data = Project(tmp_path)
    data.log(chat("a", "q", "one", "r", "two"))
    data.rate(("a.1", 0))
    data.run()
    (tmp_path / "ratings/a.jsonl").unlink()
    with pytest.raises(TurnmillError, match=r"would lose data.*ratings/a\.jsonl"):
        data.run(overwrite=True)
    assert data.run() == ["two"]


def call(*texts, **fields):
    *asked, reply = (
        {"role": each["role"], "content": each["content"]} for each in chat("", *texts)["messages"]
    )
    return {
        **fields,
        "request": {"model": "m", "messages": asked},
        "response": {"choices": [{"message": reply}]},
    }


@pytest.mark.slow
def test_feedback_is_added_without_the_logs_if_its_key_is_their_id(tmp_path):
    data = Project(tmp_path)
    feedback, data.feedback = data.feedback | {"key": {"reply_id": "request_id"}}, None
    data.log(call("q", "one", request_id="r1"))
    data.log(call("s", "two", "t", "three", request_id="r2"), name="b")
    assert "one" in data.run()
    (tmp_path / "logs/a.jsonl").unlink()
    data.feedback = feedback
    data.rate(("r1", 0))
    assert "one" not in data.run()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "key"),
    [
        (call("q", "one", id="other", request_id="r1"), "request_id"),
        (chat("r1", "q", "one", conversation_id="other"), "id"),
        (
            {
                "messages": [
                    {"role": "user", "content": "q"},
                    {"role": "assistant", "content": "one", "id": "r1"},
                ]
            },
            "id",
        ),
    ],
)
def test_a_key_is_not_taken_for_the_stored_id_if_that_came_from_another_field(tmp_path, record, key):
    data = Project(tmp_path)
    feedback, data.feedback = data.feedback | {"key": {"reply_id": key}}, None
    data.log(record)
    data.run()
    data.feedback = feedback
    data.rate(("r1", 0))
    for rebuild in (False, True):
        with pytest.raises(UsageError, match=f"was read without '{key}'.*--overwrite"):
            data.run(rebuild=rebuild)


@pytest.mark.slow
def test_a_row_that_was_mended_is_no_longer_listed_or_counted(tmp_path):
    data = Project(tmp_path)
    data.log(chat("a", "q", "one", "r", "two"))
    data.rate(("a.3", 1), name="b")
    rows = '{"reply_id": "a.1", "rating": 1}\n' * 30
    (tmp_path / "ratings/a.jsonl").write_text(rows + '{"reply_id": "a.1", "rating": down}\n')
    assert data.run() == ["one", "two"]
    (tmp_path / "ratings/a.jsonl").write_text(rows + '{"reply_id": "a.1", "rating": "down"}\n')
    assert data.run() == ["two"]
    assert read_rejects(data.out) == []
    assert data.counts("feedback_rows", "feedback_unreadable") == [32, 0]


@pytest.mark.slow
def test_a_correction_that_repeats_the_logged_text_is_none(tmp_path):
    (tmp_path / "clean.py").write_text(
        "def shout(chat):\n"
        "    return chat | {'turns': [t | {'text': t['text'] + '!'} for t in chat['turns']]}\n"
    )
    data = Project(tmp_path, steps=[{"python": f"{tmp_path}/clean.py:shout"}])
    reasoned = chat("b", "r", "two")
    reasoned["messages"][1]["reasoning_content"] = "hm"
    data.log(chat("a", "q", "one"), reasoned, chat("c", "s", "three"))
    data.rate(("a.1", 0), ("b.1", 1, "two"))
    (with_reasoning, _) = data.run()
    assert "hm" in with_reasoning
    # This brings the reply back in a copy, which must judge the next correction as the original does.
    data.rate(("a.1", 1))
    data.run()
    data.rate(("a.1", 1, "one"), ("c.1", 1, "3"))
    for rebuild in (False, True):
        assert data.run(rebuild=rebuild) == sorted(["3!", with_reasoning, "one!"])
        assert data.counts("rated_good", "rated_corrected") == [2, 1]


def message(role, text, **more):
    return {"role": role, "content": text, **more}


def traced(name, *messages, **fields):
    """A call of the trace `t`, whose reply is the last message."""
    about = {"id": name, "type": "GENERATION", "traceId": "t"}
    return about | {"input": messages[:-1], "output": messages[-1], **fields}


def corrected_trace(folder, text):
    data = Project(folder)
    data.feedback = str(folder / "ratings")
    row = {"name": "output", "traceId": "t", "dataType": "CORRECTION", "value": 0, "stringValue": text}
    write(folder / "ratings/a.jsonl", row)
    return data


@pytest.mark.parametrize(
    ("correction", "first", "then"),
    [("better", ["better", "one"], ["one"]), ("two", ["one", "two"], ["one", "title", "two"])],
)
def test_the_correction_of_a_trace_with_several_chats_replaces_no_reply(tmp_path, correction, first, then):
    data = corrected_trace(tmp_path, correction)
    data.log(generation("g1", "t", "q", "one"), generation("g2", "t", "q", "one", "r", "two"))
    assert data.run() == first
    data.log(generation("g3", "t", "Name this chat", "title"), name="b")
    for overwrite in (False, True):
        assert data.run(overwrite=overwrite) == then


@pytest.mark.slow
def test_a_chat_that_goes_on_in_a_later_commit_is_one_chat(tmp_path):
    data, asked = corrected_trace(tmp_path, "better"), message("user", "q")
    data.log(traced("g1", asked, message("assistant", "one", reasoning_content="hm")))
    assert data.run() == ["better"]
    data.log(generation("g2", "t", "q", "one", "r", "two") | {"sessionId": None}, name="b")
    for overwrite in (False, True):
        with_reasoning, *others = sorted(data.run(overwrite=overwrite), key=lambda each: "hm" not in each)
        assert ("one" in with_reasoning, others) == (True, ["better"])


@pytest.mark.slow
@pytest.mark.parametrize("record", [chat("a", "q", "one", "r", "two"), call("q", "one", "r", "two", id="a")])
def test_a_reply_that_came_back_in_a_copy_is_in_the_same_chat(tmp_path, record):
    data = Project(tmp_path, {"key": {"reply_id": "id"}})
    data.log(record, call("s", "stays", id="b") if "request" in record else chat("b", "s", "stays"))
    for rating in (1, 0, 1):
        data.rate(("a", rating))
        before = data.run()
    data.rate(("a", 1, "better"))
    assert data.run() == ["better", *before[:-1]]


@pytest.mark.slow
def test_the_correction_of_a_trace_that_was_cut_off_spares_its_tool_call(tmp_path):
    data, asked = corrected_trace(tmp_path, "We have 5."), message("user", "Stock?")
    looks = message(
        "assistant", None, tool_calls=[{"id": "c", "function": {"name": "look", "arguments": "{}"}}]
    )
    data.log(traced("g1", asked, looks))
    assert data.run() == ["We have 5."]
    result, cut = message("tool", "5", tool_call_id="c"), message("assistant", "We have")
    data.log(traced("g2", asked, looks, result, cut, metadata={"finish_reason": "length"}), name="b")
    for overwrite in (False, True):
        (reply,) = data.run(overwrite=overwrite)
        assert "look" in reply


def test_a_correction_need_not_repeat_the_reasoning_in_a_reply_s_text(tmp_path):
    data, reply = Project(tmp_path), "<think>Check hours.</think>From nine."
    data.log(chat("a", "q", reply), chat("b", "r", reply))
    data.rate(("a.1", 1, "From nine."), ("b.1", 1, "<think>Look.</think>From nine."))
    assert data.run() == [reply, "<think>Look.</think>From nine."]


def test_a_function_that_fails_on_a_correction_says_so(tmp_path):
    (tmp_path / "clean.py").write_text(
        "def check(chat):\n    assert chat['turns'][-1]['text'] != 'odd'\n    return chat\n"
    )
    data = Project(tmp_path, steps=[{"python": f"{tmp_path}/clean.py:check"}])
    data.log(chat("a", "q", "one"))
    data.rate(("a.1", 0, "odd"))
    with pytest.raises(TurnmillError, match="failed on the feedback's correction of a reply in record 1"):
        data.run()
