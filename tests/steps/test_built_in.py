"""`replace`, `drop`, `no_loss` and `system_prompt`, and the mistakes in any step's settings."""

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

from tests.building import (
    alternating_rows,
    build,
    chat,
    configure,
    message_records,
    read_pairs,
    write_messages,
    write_rows,
)
from tests.training.samples import write_records
from turnmill import transforms
from turnmill.cleaning.steps import apply_steps
from turnmill.cleaning.steps.python import conversation_dicts
from turnmill.config import Source
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.reading import read_records

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"q": "colour"}'}}]}


def after(steps, records, keep=()):
    (block,) = read_records(records, Source(path="test"), keep, "test")
    return apply_steps(block, configure(["test"], "out", steps=steps).steps)


def said(block):
    return [[(turn["role"], turn["text"]) for turn in each["turns"]] for each in conversation_dicts(block)]


def test_replace_rewrites_a_role_and_the_turns_are_merged_again():
    records = message_records([chat("Hi\n--\nBob", "ok\n--\nShop", "--", "A-1 and A-22")])
    steps = [
        {"replace": {"pattern": r"(?s)(^|\n)--.*", "role": "user"}},
        {"replace": {"pattern": r"A-(\d+)", "with": r"#\1"}},
    ]
    assert said(after(steps, records)) == [[("user", "Hi"), ("assistant", "ok\n--\nShop #1 and #22")]]


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ({"only": {"where": {"reward": 1}}}, ["1", "1.0"]),
        ({"drop": {"where": {"reward": 0}}}, ["1", "1.0", "None"]),
        ({"drop": {"where": {"reward": [0, None]}}}, ["1", "1.0"]),
        ({"only": {"where": {"reward": None}}}, ["None"]),
    ],
)
def test_only_null_matches_a_missing_value(step, kept):
    records = [message_records([chat(str(each), "ok")], reward=each)[0] for each in (0, 1, 1.0, None)]
    assert [turns[0][1] for turns in said(after([step], records, ["reward"]))] == kept


@pytest.mark.parametrize(
    "step",
    [{"only": {"where": {"reward": 1}}}, *({"drop": {"where": {"reward": each}}} for each in (0, False))],
)
def test_zero_and_one_are_false_and_true(step):
    rewards = (0, False, "0.00", -0.0, "FALSE", 1, True)
    records = [message_records([chat(str(each), "ok")], reward=each)[0] for each in rewards]
    assert [turns[0][1] for turns in said(after([step], records, ["reward"]))] == ["1", "True"]


def test_replace_reaches_reasoning_and_leaves_tool_calls():
    messages = [{"role": "user", "content": "colour"}, CALL | {"reasoning_content": "a colour"}]
    block = after([{"replace": {"pattern": "colour", "with": "color"}}], [{"messages": messages}])
    asked, called = next(conversation_dicts(block))["turns"]
    assert (asked["text"], called["reasoning"]) == ("color", "a color")
    assert called["tool_calls"][0]["arguments"] == {"q": "colour"}


@pytest.mark.parametrize(
    ("conditions", "left"),
    [
        ({"matches": "as an AI"}, ["c2"]),
        ({"role": "assistant", "matches": "as an AI"}, ["c1", "c2"]),
        ({"role": "assistant", "matches": "(?i)^as an ai"}, ["c0", "c1"]),
        ({"where": {"stars": 1}}, ["c2"]),
        ({"where": {"stars": [5, "x"]}}, ["c0", "c1"]),
        ({"where": {"spam": True}}, ["c1", "c2"]),
        ({"where": {"spam": None}}, ["c0", "c1"]),
        ({"where": {"stars": 1, "spam": False}, "matches": "Yes"}, ["c0", "c2"]),
    ],
)
def test_drop_takes_a_conversation_in_which_one_turn_meets_every_condition(conditions, left):
    records = message_records(
        [chat("Hi", "Well, as an AI"), chat("as an AI?", "Yes"), chat("Hi", "As an AI")]
    )
    fields = [{"stars": 1, "spam": True}, {"stars": 1, "spam": False}, {"stars": 5}]
    block = after(
        [{"drop": conditions}], [a | b for a, b in zip(records, fields, strict=True)], ("stars", "spam")
    )
    assert block.conversations["id"].to_pylist() == left
    assert block.ledger.counts["dropped by drop"] == len(block.ledger.rejects) == 3 - len(left)


def test_no_loss_counts_words_and_spares_tool_calls():
    (record,) = message_records(
        [chat("a", "OK, thanks!", "b", "It's done", "c", "好的", "d", "好的谢谢", "e")]
    )
    record["messages"].append(CALL)
    block = after([{"no_loss": {"role": "assistant", "shorter_than": 3}}], [record])
    assert block.turns.filter(block.per_turn("masked"))["text"].to_pylist() == ["OK, thanks!", "好的"]


def test_system_prompt_replaces_the_opening_ones_and_has_the_fields():
    own = [("system", "old"), ("developer", "older"), ("user", "a"), ("system", "later"), ("assistant", "b")]
    records = message_records([own, chat("c", "d"), [("system", "alone")]], topic="t")
    block = after([{"system_prompt": "New."}], records, ("topic",))
    assert said(block) == [[("system", "New."), *own[2:]], [("system", "New."), *chat("c", "d")], []]
    assert set(block.turns["field:topic"].to_pylist()) == {"t"}
    assert said(after([{"system_prompt": ""}], records)) == [own[2:], chat("c", "d"), []]


def test_system_prompt_opens_a_pair_and_leaves_a_statement():
    (pair,) = said(after([{"system_prompt": "New."}], [{"question": "q", "answer": "a"}]))
    assert [text for _, text in pair] == ["New.", "q", "a"]
    assert [len(each) for each in said(after([{"system_prompt": "New."}], [{"text": "A fact."}]))] == [1]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            {"drop": {"matches": "a("}},
            r"steps\[0\]: drop: matches: 'a\(' is not a regular expression \(missing \)",
        ),
        ({"drop": {"matches": "(?<!a)b"}}, "no lookaround"),
        ({"drop": {"matches": "\bAI\b"}}, "single quotes"),
        ({"drop": {"matches": ""}}, "should not be empty"),
        ("drop", "needs a condition"),
        ({"no_loss": {"role": "bot"}}, "'user', 'assistant', 'system' or 'tool'"),
        ({"replace": {"pattern": "a", "with": r"\1"}}, "groups that the pattern has"),
        ({"replace": {"pattern": "a", "wiht": ""}}, "Did you mean 'with'"),
        ({"mask": {"kinds": ["emails"]}}, "'email', 'phone', 'card', 'ip' or 'secret'"),
        ({"mask": {"kinds": []}}, "nothing to hide"),
        ({"mask": {"patterns": {"N": r"\d*"}}}, "where there is nothing"),
        ({"mask": {"patterns": {"N": "["}}}, "patterns.N: .* not a regular expression"),
        ({"mask": {"patterns": {'a"b': "x"}}}, "such as ORDER"),
        ("system_prompt", "text: is required"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_config(step, words, capfd):
    with pytest.raises(UsageError, match=words):
        configure(["logs"], "out", steps=[step])
    assert capfd.readouterr().err == ""


def test_a_field_that_only_dropped_records_have_is_no_misspelling(tmp_path):
    records = [*message_records([chat("a", "b")]), *message_records([chat("c", "d")], flagged=True)]
    logs, out = write_records(tmp_path / "logs.jsonl", records), tmp_path / "out"
    for how in ({}, {"rebuild": True}):
        build([logs], out, steps=[{"drop": {"where": {"flagged": True}}}], **how)
        assert read_pairs(out) == [("a", "b")]
    with pytest.raises(UsageError, match="has a value for 'flaged'"):
        build([logs], out, steps=[{"drop": {"where": {"flaged": True}}}], overwrite=True)


def test_a_step_that_drops_everything_publishes_nothing(tmp_path):
    log = write_messages(tmp_path / "a.jsonl", [chat("a", "b"), chat("c", "d")])
    with pytest.raises(TurnmillError, match="2 dropped by junk"):
        build([log], tmp_path / "out", steps=[{"drop": {"matches": "."}, "name": "junk"}])
    assert not (tmp_path / "out/dataset.json").exists()


@pytest.mark.slow
def test_appended_rows_give_what_one_run_does(tmp_path):
    steps = [{"system_prompt": "Be kind."}, {"no_loss": {"matches": r"\.3"}}, {"replace": {"pattern": "^1"}}]
    for name, turns in (("a", range(3)), ("b", range(3, 6))):
        write_rows(tmp_path / f"logs/{name}.csv", alternating_rows(range(2), turns))
        build([tmp_path / "logs"], tmp_path / "grown", steps=steps)
    build([tmp_path / "logs"], tmp_path / "whole", steps=steps)
    pairs = sorted(read_pairs(tmp_path / "grown"))
    assert pairs == sorted(read_pairs(tmp_path / "whole"))
    assert len(pairs) == 8
    assert ("Be kind.\n.0\n.1\n.2\n.3", ".4") in pairs


CHAIN = """
type: chain
transforms:
  - {type: Mask, config: {kinds: [email]}}
  - {type: Replace, config: {pattern: colour, with: color}}
  - {type: Drop, config: {matches: spam}}
  - {type: Only, config: {matches: color}}
  - {type: NoLoss, config: {shorter_than: 2}}
  - {type: SystemPrompt, config: {text: Be kind.}}
"""


@pytest.mark.parametrize("in_yaml", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_step_is_a_transform(in_yaml):
    records = message_records(
        [
            chat("I am a@example.com", "ok", "colour?", "Any colour"),
            chat("spam", "color"),
            chat("so", "no way"),
        ]
    )
    with beam.Pipeline("FnApiRunner") as pipeline:
        blocks = pipeline | beam.Create(records) | transforms.ReadConversations()
        if in_yaml:
            from apache_beam.yaml.yaml_transform import YamlTransform  # which takes a second

            names = ("Mask", "Replace", "Drop", "Only", "NoLoss", "SystemPrompt")
            blocks |= YamlTransform(CHAIN, providers={name: getattr(transforms, name) for name in names})
        else:
            blocks |= (
                transforms.Mask(kinds=["email"])
                | transforms.Replace("colour", "color")
                | transforms.Drop(matches="spam")
                | transforms.Only(matches="color")
                | transforms.NoLoss(shorter_than=2)
                | transforms.SystemPrompt("Be kind.")
            )
        rows = blocks | transforms.AccumulateEpisodes() | transforms.EpisodeRows()
        pairs = rows | beam.Map(lambda row: (row["context"], row["continuation"]))
        assert_that(pairs, equal_to([("Be kind.\nI am <EMAIL>\nok\ncolor?", "Any color")]))
