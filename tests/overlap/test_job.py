"""Near-duplicates, near leaks and protected sets in whole runs, appends and users' pipelines."""

import json

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from msgspec.structs import replace

from tests.building import build, chat, read_pairs, read_rows, snapshot, write_messages, write_rows
from tests.overlap import brute
from turnmill import Exposure, transforms
from turnmill.commit.verify import find_damage, unscreened_leaks
from turnmill.config.overlap import OverlapSettings, Screening
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.dedupe.protected import read_items
from turnmill.pipelines.commands.exposure import exposure
from turnmill.storage.files import Files

WRITER = brute.Writer("en", seed=4)
QUESTION, OTHER, LONG = (WRITER.text(WRITER.pieces(count)) for count in (20, 20, 80))


def kept(out, split="train"):
    return {row["conversation_id"] for row in read_rows(out, f"episodes/{split}")}


def write_items(path, *texts):
    path.write_text("".join(json.dumps({"question": text, "answer": "4"}) + "\n" for text in texts))
    return {"path": str(path), "fields": {"text": "question"}}


def overlap_of(out, conversation_id):
    (conversation,) = Exposure(out).conversation(conversation_id)["conversations"]
    return conversation["turns"][-1]["status"], conversation["turns"][-1]["overlap"]


@pytest.mark.parametrize("language", ["en", pytest.param("ja", marks=pytest.mark.slow)])
def test_appends_keep_what_one_run_does(tmp_path, logs, out, tune, language):
    tune(SMALL_FILES=2)
    conversations = brute.Writer(language, seed=5).conversations(150)
    items = [turns[-1][1] for turns in conversations[::25]]
    protect = write_items(tmp_path / "eval.jsonl", *items)
    settings = {"near_duplicates": 0.7, "protect": [protect], "split": {"validation": 0.3}}
    for number in range(3):
        write_messages(logs / f"{number}.jsonl", conversations[50 * number : 50 * number + 50])
        appended = build([logs], out, **settings)
    whole = build([logs], tmp_path / "whole", workers=1, **settings)

    for split in ("train", "validation"):
        assert read_pairs(out, split) == read_pairs(tmp_path / "whole", split)
    assert appended.counts == whole.counts
    assert appended.screening == whole.screening
    assert min(whole.counts[name] for name in ("near_duplicate", "protected", "leak")) > 5
    assert find_damage(Store(str(out)), appended) == []

    def numbers(split):
        rows = read_rows(out, f"episodes/{split}")
        return {50 * int(row["shard"][0]) + row["record"] - 1 for row in rows}

    train, validation = numbers("train"), numbers("validation")
    assert not any(brute.holds(conversations[n], item) for n in train | validation for item in items)
    for pair in brute.alike_pairs(conversations, 0.7):
        if set(pair) <= train | validation:
            assert set(pair) <= train or set(pair) <= validation
            assert brute.extends(*(conversations[each] for each in pair))


def test_lookups_and_the_report_name_the_survivor_and_the_item(tmp_path, logs, out, capsys):
    words = LONG.split()
    drifting = [chat("Hi", " ".join(words[start : start + 64])) for start in (0, 5, 10)]
    write_messages(logs / "a.jsonl", [*drifting, chat("Hi", "Hello", f"Solve: {QUESTION}", "<b>4</b>")])
    protect = write_items(tmp_path / "eval.jsonl", OTHER, QUESTION)
    build([logs], out, near_duplicates=0.8, protect=[protect])

    assert kept(out) == {"c0"}
    status, overlap = overlap_of(out, "c2")
    assert (status, overlap["similarity"]) == ("near_duplicate", round(55 / 67, 3))
    assert [overlap[name]["conversation_id"] for name in ("like", "survivor")] == ["c1", "c0"]
    assert overlap_of(out, "c3") == ("protected", {"holds": {"set": "eval", "item": 2}})
    exposure(str(out), conversation="c2")
    assert "c0" in capsys.readouterr().out
    page = (out / "report.html").read_text()
    assert all(words in page for words in ("Item <b>2</b> of", "<span>50.0%</span>", "itself dropped for"))
    assert not any(OTHER.encode() in data for data in snapshot(out).values())


def test_a_copy_is_a_leak_by_default_but_the_users_evaluation_is_spared_protection(tmp_path, logs, out):
    train = write_messages(logs / "train.jsonl", [chat("Hi", LONG), chat(QUESTION, "4")])
    copies = [chat("Hi!", LONG), [("system", OTHER), *chat("Hi", LONG)], chat(QUESTION, "4")]
    held_out = {"path": write_messages(logs / "held.jsonl", copies), "split": "validation"}
    catalog = build([train, held_out], out, protect=[write_items(tmp_path / "eval.jsonl", QUESTION)])
    assert (kept(out), kept(out, "validation"), catalog.counts["leak"]) == ({"c0"}, {"c2"}, 2)
    assert overlap_of_leak(out)["like"]["split"] == "train"


def overlap_of_leak(out):
    return Exposure(out).conversation("c1")["conversations"][-1]["turns"][-1]["overlap"]


@pytest.mark.slow
def test_branches_and_stages_are_no_near_duplicates(logs, out):
    reply = {"role": "assistant", "replies": []}
    tree = {"role": "prompter", "text": LONG, "replies": [reply | {"text": text} for text in ("Yes", "No")]}
    (logs / "tree.jsonl").write_text(json.dumps({"message_tree_id": "t", "prompt": tree}) + "\n")
    sources = [{"path": logs / "tree.jsonl", "branches": "all"}, logs / "rows"]
    write_rows(logs / "rows/1.csv", [("r", 0, "user", f"{QUESTION} {OTHER}"), ("r", 1, "assistant", "Your")])
    build(sources, out, near_duplicates=0.8)
    write_rows(logs / "rows/2.csv", [("r", 2, "assistant", "refund"), ("r", 3, "user", "Thanks")])
    catalog = build(sources, out, near_duplicates=0.8)
    assert {"Yes", "No", "Thanks"} <= {continuation for _, continuation in read_pairs(out)}
    assert "near_duplicate" not in catalog.funnel()


def test_an_append_sketches_only_what_is_new(logs, out):
    write_messages(logs / "1.jsonl", [chat("Hi", LONG)])
    (first,) = build([logs], out, near_duplicates=0.8).blocks
    stored = out / first.sketches.path
    written = stored.stat().st_mtime_ns
    write_messages(logs / "2.jsonl", [chat("Hi!", LONG), chat(QUESTION, "4")])
    assert build([logs], out, near_duplicates=0.8).counts["near_duplicate"] == 1
    assert stored.stat().st_mtime_ns == written
    write_messages(logs / "3.jsonl", [chat(OTHER, "4")])
    with pytest.raises(UsageError, match="can only be lowered"):
        build([logs], out)


def test_a_stricter_rule_retires_what_it_finds(tmp_path, logs, out):
    opening = ("Hi", "Hello")
    conversations = [chat(*opening, QUESTION, "4"), chat(*opening, LONG), chat("Hi!", "Hello", LONG)]
    write_messages(logs / "a.jsonl", conversations)
    before = build([logs], out)
    settings = {"near_duplicates": 0.8, "protect": [write_items(tmp_path / "eval.jsonl", QUESTION)]}
    after = build([logs], out, **settings)

    assert sorted(read_pairs(out)) == [("Hi", "Hello"), ("Hi\nHello", LONG)]
    assert [row["episode_id"] for row in read_rows(out)] == [3, 6]
    assert overlap_of(out, "c0") == ("retired", {"holds": {"set": "eval", "item": 1}})
    assert find_damage(Store(str(out)), after) == []
    assert "Item <b>1</b> of" in (out / "report.html").read_text()
    assert build([logs], out, **settings) == after
    plans = (before.plan().id, after.plan().id)
    assert [Exposure(out, plan).evaluation(tmp_path / "eval.jsonl")["found"] for plan in plans] == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "matches no data file"),
        (b"", "is empty"),
        (b'{"question": "?"}\n', "is empty"),
        (b'{"question": "a b"}\n{"question": \n{"question": "c"}\n', "line 2"),
        (b'{"problem": "a b"}\n', "question"),
        (b"\x00\xff\x00\xfe" * 9, "cannot be read"),
    ],
)
def test_a_bad_protected_file_is_one_error(tmp_path, logs, out, content, message):
    write_messages(logs / "a.jsonl", [chat("Hi", "Hello")])
    if content is not None:
        (tmp_path / "eval.jsonl").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        build([logs], out, protect=[{"path": str(tmp_path / "eval.jsonl"), "fields": {"text": "question"}}])
    assert not (out / "dataset.json").exists()


def test_items_of_sets_that_are_named_alike(tmp_path):
    pairs = [{"question": "Why?", "answer": ""}, {"question": "How?", "answer": "So."}]
    (tmp_path / "test.json").write_text(json.dumps(pairs))
    write_messages(tmp_path / "test.jsonl", [[("system", "Be brief."), *chat("Hi", "Hello", "Bye")]])
    sets = OverlapSettings.parse({"protect": [tmp_path / "test.json", tmp_path / "test.jsonl"]}).protect
    items = {each.name: read_items(each, Files()).texts.to_pylist() for each in sets}
    assert items == {"test": [["Why?"], ["How?"]], "test-2": [["Hi", "Bye"]]}
    for key, value in {"repeat": 2, "share": 0.5, "feedback": "ratings.csv"}.items():
        with pytest.raises(UsageError, match=f"takes no `{key}`"):
            OverlapSettings.parse({"protect": {"path": "a", key: value}})


def test_own_pipeline_and_verify(tmp_path, logs, out):
    train = write_messages(logs / "a.jsonl", [chat("Hi", LONG), chat("Hi!", LONG), chat(QUESTION, "4")])
    held_out = write_messages(logs / "b.jsonl", [chat("Hi?", LONG)])
    protect = write_items(tmp_path / "eval.jsonl", QUESTION)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        both = [{"path": str(train)}, {"path": str(held_out), "split": "validation"}]
        read = [pipeline | str(n) >> transforms.ReadConversations(**each) for n, each in enumerate(both)]
        blocks = read | beam.Flatten() | transforms.MergeSpeakerTurns() | transforms.AccumulateEpisodes()
        deduped = blocks | transforms.DedupeEpisodes(near_duplicates=0.8, protect=[protect])
        deduped | transforms.WriteEpisodes(str(out))
        blocks | "As they are" >> transforms.WriteEpisodes(str(tmp_path / "leaky"))
    catalog = Store(str(out)).catalog()
    assert [catalog.counts[name] for name in ("train", "near_duplicate", "protected", "leak")] == [1] * 4
    assert catalog.screening.protected[0].is_found.tolist() == [True]

    store = Store(str(tmp_path / "leaky"))
    leaky = store.catalog()
    assert (find_damage(store, leaky), unscreened_leaks(store, leaky)) == ([], 1)
    (problem,) = find_damage(store, replace(leaky, screening=Screening(near_leaks=True)))
    assert "nearly the same as training" in problem


def test_eval_counts_the_episodes_that_hold_an_item(tmp_path, logs, out):
    write_messages(
        logs / "a.jsonl", [chat("Hi", "Hello", QUESTION, "4", "Why?", "So.", "Bye"), chat("a", "b")]
    )
    build([logs], out, episodes={"max_context_turns": 2}, batches={"size": 1, "epochs": 2})
    write_items(tmp_path / "eval.jsonl", OTHER, QUESTION.upper())
    ids = [row["episode_id"] for row in read_rows(out) if QUESTION in row["context"] + row["continuation"]]
    steps = [row["step"] for row in read_rows(out, "manifests") if row["episode_id"] in ids]

    answer = Exposure(out).evaluation(tmp_path / "eval.jsonl")
    (match,) = answer["matches"]
    assert (answer["items"], answer["found"], len(ids)) == (2, 1, 3)
    assert (match["item"], match["times"], match["steps"]) == (2, 6, steps)
    early = Exposure(out).evaluation(tmp_path / "eval.jsonl", steps[0], field="question")
    assert (early["found"], early["not_shown"]) == (0, 1)


CODE = 'def größe(xs):\n    """Count the\n    bells in\n    a list."""\n    print("a\\nb")\n    return xs'


def write_agent_runs(path):
    """Four of them hold an item where the words of their JSON are not its words."""

    def run(name, said, arguments, result):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}
        messages = [
            *({"role": "user", "content": text} for text in said),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": json.dumps(result)},
            {"role": "assistant", "content": "Done."},
        ]
        return json.dumps({"id": name, "messages": messages}) + "\n"

    path.write_text(
        run("call", ["one"], {"files": [{"text": CODE}]}, "ok")
        + run("result", ["two"], {}, {"body": json.dumps({"text": CODE})})
        + run("query", ["three"], {"q": "Who wrote Emma?"}, "ok")
        + run("merged", ["Hi!", "Who wrote Emma?"], {}, "ok")
        + run("clean", ["So who wrote Emma?"], {"Who wrote Emma?": 1}, "ok")
    )


@pytest.mark.parametrize("form", ["chat", "text"])
def test_items_are_found_in_calls_results_and_merged_turns(tmp_path, logs, out, form):
    write_agent_runs(logs / "a.jsonl")
    protect = write_items(tmp_path / "eval.jsonl", CODE, "Who wrote Emma?")
    plan = build([logs], out, episodes={"format": form}).plan().id
    seen = Exposure(out, plan)
    assert seen.evaluation(tmp_path / "eval.jsonl", field="question")["found"] == 2
    assert len(seen.contains('list."""\n    print("a\\nb")')["turns"]) == 2
    assert len(seen.contains("GRÖßE")["turns"]) == 2
    build([logs], out, episodes={"format": form}, protect=[protect])
    assert kept(out) == {"clean"}


def test_what_an_earlier_rule_let_through_is_screened_again(tmp_path, logs, out, monkeypatch):
    write_agent_runs(logs / "a.jsonl")
    write_messages(logs / "b.jsonl", [chat(QUESTION, "4")])
    protect = [write_items(tmp_path / "eval.jsonl", CODE, QUESTION)]
    with monkeypatch.context() as patch:
        patch.setattr("turnmill.commit.screening.RULE_VERSION", 1)
        patch.setattr("turnmill.cleaning.escapes._values", lambda text: [])
        build([logs], out, protect=protect)
    assert "rule" not in json.loads((out / "dataset.json").read_text())["screening"]["protected"][0]
    assert {"call", "result"} < kept(out)
    after = build([logs], out, protect=protect)
    assert kept(out) == {"query", "merged", "clean"}
    assert after.screening.protected[0].is_found.tolist() == [True, True]
    assert build([logs], out, protect=protect) == after


@pytest.mark.slow
def test_mathdial_holds_45_questions_of_gsm8k(tmp_path, out, corpora):
    source = {"path": corpora / "mathdial", "fields": {"context": "question", "continuation": "ground_truth"}}
    gsm8k = corpora / "qa_gsm8k/test.jsonl"
    catalog = build([source], out, protect=[{"path": gsm8k, "fields": {"text": "question"}}])
    assert [catalog.counts[name] for name in ("records", "protected", "train")] == [599, 200, 349]
    assert catalog.screening.protected[0].is_found.sum() == 45
    build([source], tmp_path / "open")
    assert Exposure(tmp_path / "open").evaluation(gsm8k, field="question")["found"] == 45


@pytest.mark.slow
def test_fastchat_loses_its_near_duplicates(out, corpora):
    path = corpora / "sharegpt_fastchat/dummy_conversation.json"
    records = json.loads(path.read_text())
    pairs = brute.alike_pairs([[(t["from"], t["value"]) for t in r["conversations"]] for r in records], 0.8)
    build([path], out, near_duplicates=0.8)
    ids = kept(out)
    assert len(pairs) == 45
    assert sum(all(records[each]["id"] in ids for each in pair) for pair in pairs) <= 2
    assert len(ids) >= 461
