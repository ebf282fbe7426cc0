"""Exports of good and bad replies, and what LLaMA-Factory must not be taught."""

import json
from collections import Counter

import pytest

from tests.building import build, read_pairs, remove
from tests.training.samples import TOOLS, save_tokenizer, write_records
from turnmill.core.errors import UsageError
from turnmill.training.export import ExportFormat, export_dataset
from turnmill.training.export.preferences import JudgedReply, Judgement, labels_of, pairs_of

CHAT = {"format": "chat"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(drink, **more):
    function = {"name": "price", "arguments": json.dumps({"drink": drink})}
    return assistant("", tool_calls=[{"type": "function", "function": function, **more}])


def talk(*texts, **fields):
    said = [(user, assistant)[n % 2](each) if isinstance(each, str) else each for n, each in enumerate(texts)]
    return {"messages": said, **fields}


def export(folder, format):
    """The lines of each split, and what was left out."""
    exported = export_dataset(str(folder / "out"), ExportFormat(format), str(folder / "to"), overwrite=True)
    files = {path.stem: path.read_bytes().splitlines() for path in (folder / "to").glob("*")}
    return {name: [*map(json.loads, each)] for name, each in files.items()}, +exported.left_out


def brief(lines):
    """Each line as the texts of its prompt and its replies, and its label."""
    texts = lambda value: "|".join(each["content"] for each in value) if isinstance(value, list) else value  # noqa: E731
    return sorted(tuple(texts(value) for key, value in line.items() if key != "tools") for line in lines)


def run(folder, sources=None, **settings):
    return build(sources or [folder / "logs"], folder / "out", workers=1, **settings)


def test_rated_replies_meet_across_commits_and_follow_late_feedback(tmp_path):
    source = {
        "path": tmp_path / "logs",
        "feedback": {"path": f"{tmp_path}/ratings", "key": "id", "score": "score", "correction": "better"},
    }
    cut_off = assistant("It i", finish_reason="length")
    first = [talk("Tea?", "No.", id="a"), talk("Tea?", "Regenerated.", id="b"), talk("Tea?", cut_off, id="c")]
    write_records(
        tmp_path / "logs/0.jsonl", [*first, talk("Cake?", "Lie.", id="d"), talk("Jam?", "Eh.", id="e")]
    )
    scores = [{"id": name, "score": False, "better": "Truth." if name == "d" else None} for name in "acde"]
    write_records(tmp_path / "ratings/0.jsonl", scores)
    run(tmp_path, [source], episodes=CHAT)
    later = [
        talk("Tea?", "Yes.", id="f"),
        talk("Tea?", "Yes.", id="g"),
        talk("Jam?", "Yum.", id="h", tools=TOOLS),
    ]
    write_records(tmp_path / "logs/1.jsonl", later)
    write_records(tmp_path / "ratings/1.jsonl", [{"id": name, "score": True} for name in "gh"])
    run(tmp_path, [source], episodes=CHAT)

    pairs, left_out = export(tmp_path, "preference")
    assert brief(pairs["train"]) == [("Cake?", "Truth.", "Lie."), ("Tea?", "Yes.", "No.")]
    assert left_out == {"unused": 2}  # other tools make another context
    labelled = brief(export(tmp_path, "kto")[0]["train"])
    assert {reply: label for _, reply, label in labelled} == {
        "Truth.": True, "Lie.": False, "Yes.": True, "No.": False, "Yum.": True, "Eh.": False,
    }  # fmt: skip

    write_records(tmp_path / "ratings/2.jsonl", [{"id": "a", "score": True}, {"id": "g", "score": False}])
    run(tmp_path, [source], episodes=CHAT)
    remove(tmp_path / "out", conversations=["d"])
    assert brief(export(tmp_path, "preference")[0]["train"]) == [("Tea?", "No.", "Yes.")]


def test_rated_replies_that_are_too_long_are_counted(tmp_path):
    rated = [
        {"prompt": prompt, "completion": str(label), "label": label}
        for prompt in ("A?", "x" * 200)
        for label in (True, False)
    ]
    write_records(tmp_path / "logs/0.jsonl", rated)
    run(tmp_path, episodes=CHAT | {"tokenizer": save_tokenizer(tmp_path / "tokenizer"), "max_tokens": 80})
    pairs, left_out = export(tmp_path, "preference")
    assert (brief(pairs["train"]), left_out) == ([("A?", "True", "False")], {"unfit": 2})


def test_a_context_is_in_one_split(tmp_path):
    def rated(prompt, reply, is_good):
        return {"prompt": prompt, "completion": reply, "label": is_good}

    write_records(tmp_path / "logs/0.jsonl", [rated("A?", "a", True), rated("A?", "b", False)])
    write_records(tmp_path / "plain.jsonl", [talk("B?", "unrated")])
    held = [
        rated(prompt, prompt + str(label), label) for prompt in ("A?", "B?", "C?") for label in (True, False)
    ]
    held = {"path": write_records(tmp_path / "held.jsonl", held), "split": "validation"}
    run(tmp_path, [tmp_path / "logs", tmp_path / "plain.jsonl", held], episodes=CHAT)
    pairs, left_out = export(tmp_path, "preference")
    assert brief(pairs["train"]) == [("A?", "a", "b")]
    assert brief(pairs["validation"]) == [("C?", "C?True", "C?False")]
    assert left_out == {"leaks": 4}


Q, GOOD, BAD = "Is the kiln free?", "Yes, from noon.", "Ask ann@example.com about it."
FORMS = {
    "texts": {"prompt": Q, "chosen": GOOD, "rejected": BAD},
    "messages": {"prompt": [user(Q)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]},
    "chats": {"chosen": [user(Q), assistant(GOOD)], "rejected": [user(Q), assistant(BAD)]},
    "prompt and chats": {
        "prompt": Q,
        "chosen": [user(Q), assistant(GOOD)],
        "rejected": [user(Q), assistant(BAD)],
    },
    "transcripts": {
        side: f"\n\nHuman: {Q}\n\nAssistant: {said}" for side, said in (("chosen", GOOD), ("rejected", BAD))
    },
    "openai": {
        "input": {"messages": [user(Q)]},
        "preferred_output": [assistant(GOOD)],
        "non_preferred_output": [assistant(BAD)],
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": Q}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "a second response": {"query": Q, "response": GOOD, "rejected_response": BAD},
    "beside a chat": {"messages": [user(Q), assistant(GOOD)], "rejected_response": BAD},
    "rows of a session": {"session_id": "s", "turn": 1, "prompt": Q, "chosen": GOOD, "rejected": BAD},
}


def test_each_form_of_preference_file_keeps_its_rejected_side_masked(tmp_path):
    paths = [
        write_records(tmp_path / f"{n}.jsonl", [json.loads(json.dumps(form).replace(Q, f"{name}?"))])
        for n, (name, form) in enumerate(FORMS.items())
    ]
    run(tmp_path, paths, steps=["mask"], episodes={"targets": "assistant"})
    expected = sorted((f"{name}?", GOOD, "Ask <EMAIL> about it.") for name in FORMS)
    assert brief(export(tmp_path, "preference")[0]["train"]) == expected
    assert sorted(map(tuple, read_pairs(tmp_path / "out"))) == [each[:2] for each in expected]
    assert not any(b"ann@" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


def shout(conversation):
    turns = [{"role": turn["role"], "text": turn["text"].upper()} for turn in conversation["turns"]]
    return conversation | {"turns": turns}


@pytest.mark.slow
def test_rejected_sides_are_cleaned_screened_and_erased(tmp_path):
    item = "how many pots fit into the large kiln if each shelf holds nine of them"
    sides = {
        "a": "Secret no.",
        "b": "Rude no.",
        "c": f"You ask {item}.",
        "d": "Private no.",
        "e": "Secret Yes.",
    }
    records = [
        {"id": name, "prompt": f"{name}?", "chosen": "Yes.", "rejected": each} for name, each in sides.items()
    ]
    write_records(tmp_path / "logs/0.jsonl", [*records, records[0] | {"rejected": "Never."}])
    protect = [{"path": write_records(tmp_path / "eval.jsonl", [{"text": item}])}]
    steps = [{"replace": {"pattern": "Secret "}}, {"drop": {"matches": "Rude"}}, {"system_prompt": "S"}]
    run(tmp_path, steps=steps, protect=protect, episodes=CHAT)
    remove(tmp_path / "out", conversations=["d"])
    assert brief(export(tmp_path, "preference")[0]["train"]) == [
        ("S|a?", "Yes.", "Never."),
        ("S|a?", "Yes.", "no."),
    ]

    (tmp_path / "logs/0.jsonl").unlink()
    run(tmp_path, steps=[*steps, {"python": f"{__file__}:shout"}], protect=protect, rebuild=True)
    assert brief(export(tmp_path, "preference")[0]["train"]) == [
        ("S|A?", "YES.", "NEVER."),
        ("S|A?", "YES.", "NO."),
    ]


@pytest.mark.parametrize("format", ["chat", "text"])
def test_a_side_is_the_whole_answer_with_its_calls(tmp_path, format):
    before = [
        user("Tea?"),
        calling("tea"),
        {"role": "tool", "content": "2"},
        assistant("Two."),
        user("Both?"),
    ]
    chosen = [assistant("Wait."), calling("cake"), {"role": "tool", "content": "3"}, assistant("Five.")]
    records = [
        {"chosen": before + chosen, "rejected": [*before, calling("jam")], "tools": TOOLS},
        {
            "chosen": talk("a", "b")["messages"],
            "rejected": talk("a", assistant("c", finish_reason="length"))["messages"],
        },
        {"chosen": talk("d", "e", "f", "g")["messages"], "rejected": talk("d", "x", "y", "z")["messages"]},
    ]
    write_records(tmp_path / "logs/0.jsonl", records)
    run(tmp_path, episodes={"format": format})

    def called(drink, number):
        function = {"name": "price", "arguments": {"drink": drink}}
        return {"tool_calls": [{"id": f"call0000{number}", "type": "function", "function": function}]}

    pairs, left_out = export(tmp_path, "preference")
    assert left_out == {"records": 2}
    (line,) = pairs["train"]
    assert json.loads(line.pop("tools")) == TOOLS
    assert line == {
        "prompt": [
            before[0],
            assistant("", **called("tea", 1)),
            before[2] | {"tool_call_id": "call00001"},
            *before[3:],
        ],
        "chosen": [
            assistant("Wait.", **called("cake", 3)),
            chosen[2] | {"tool_call_id": "call00003"},
            chosen[3],
        ],
        "rejected": [assistant("", **called("jam", 3))],
    }


def test_pairs_grow_with_the_replies_and_not_with_their_product():
    good = [JudgedReply(b"g%d" % n, Judgement.GOOD, b"") for n in range(3)]
    bad = [JudgedReply(b"b%d" % n, Judgement.BAD, b"") for n in range(50)]
    correction = JudgedReply(b"c", Judgement.GOOD, b"b7")
    pairs = pairs_of([*good, *bad, correction])
    assert sorted(rejected for _, rejected in pairs) == sorted(bad)
    assert Counter(chosen for chosen, _ in pairs) == {correction: 1, good[0]: 17, good[1]: 16, good[2]: 16}


def test_the_middle_of_a_ranking_is_in_two_pairs_and_has_no_label():
    replies = [
        JudgedReply(b"a", Judgement.CHOSEN, b"b"), JudgedReply(b"b", Judgement.REJECTED, b""),
        JudgedReply(b"b", Judgement.CHOSEN, b"c"), JudgedReply(b"c", Judgement.REJECTED, b""),
    ]  # fmt: skip
    assert [one.hash + other.hash for one, other in pairs_of(replies)] == [b"ab", b"bc"]
    assert [(reply.hash, label) for reply, label in labels_of(replies)] == [(b"a", True), (b"c", False)]


def test_an_export_whose_rated_replies_are_all_too_long_says_so(tmp_path):
    rated = [{"prompt": "x" * 200, "completion": str(label), "label": label} for label in (True, False)]
    write_records(tmp_path / "logs/0.jsonl", rated)
    write_records(tmp_path / "logs/1.jsonl", [talk("a", "b")])
    run(tmp_path, episodes=CHAT | {"tokenizer": save_tokenizer(tmp_path / "tokenizer"), "max_tokens": 80})
    with pytest.raises(UsageError, match="too long"):
        export(tmp_path, "kto")


def test_a_dataset_without_ratings_says_so(tmp_path):
    write_records(tmp_path / "logs/0.jsonl", [talk("a", "b", rejected="2024-01-01")])
    run(tmp_path)
    with pytest.raises(UsageError, match="no rated replies"):
        export(tmp_path, "kto")


def test_sharegpt_ends_a_line_before_a_reply_that_must_not_be_taught(turnmill, tmp_path):
    source = {
        "path": tmp_path / "logs",
        "feedback": {"path": f"{tmp_path}/ratings", "key": "request_id", "score": "score"},
    }
    records = [
        talk("a", "fine", "b", assistant("flagged", weight=0), "c", "lost"),
        talk("d", assistant("late", request_id="r"), "e", "lost too"),
        talk("d", assistant("late", weight=0), "f", "lost as well"),
        # A history that is flagged because another record trains on it is only a repeat.
        *(talk(f"q{n}", "first") for n in range(3)),
        *(talk(f"q{n}", assistant("first", weight=0), "more", "second") for n in range(3)),
    ]
    write_records(tmp_path / "logs/0.jsonl", records)
    write_records(tmp_path / "ratings/0.jsonl", [{"request_id": "other", "score": True}])
    run(tmp_path, [source], episodes=CHAT)
    write_records(tmp_path / "ratings/1.jsonl", [{"request_id": "r", "score": False}])
    run(tmp_path, [source], episodes=CHAT)
    said = " ".join(turnmill("export", "out", "--format", "sharegpt", "--output", "to").out.split())
    assert "leaves out 3 episodes after a reply" in said
    assert "3 turns twice or more" in said
    messages = [each for line in export(tmp_path, "sharegpt")[0]["train"] for each in line["conversations"]]
    assert Counter(each["value"] for each in messages if each["from"] == "gpt") == {
        "fine": 1,
        "first": 6,
        "second": 3,
    }


@pytest.mark.parametrize("format", ["chat", "text"])
def test_sharegpt_has_results_in_the_order_of_their_calls_and_the_same_keys_throughout(tmp_path, format):
    results = [{"role": "tool", "content": f"of {name}", "tool_call_id": name} for name in "ba"]
    unnamed = [{"role": "tool", "content": f"of {name}"} for name in "ab"]
    records = [
        {
            "messages": [
                assistant("Welcome."),
                user("Hi") | {"name": "Ann"},
                assistant("Yes?", reasoning="Hm."),
            ]
        },
        {
            "messages": [
                user("With ids"),
                calling("a", id="a"),
                calling("b", id="b"),
                *results,
                assistant("Done."),
            ]
        },
        {"messages": [user("Without"), calling("a"), calling("b"), *unnamed, assistant("Done.")]},
    ]
    write_records(tmp_path / "logs/0.jsonl", records)
    run(tmp_path, episodes={"format": format, "targets": "assistant"})
    lines = [line["conversations"] for line in export(tmp_path, "sharegpt")[0]["train"]]
    assert (
        len({tuple((key, type(value)) for key, value in each.items()) for line in lines for each in line})
        == 1
    )
    for _, called, observed, _ in lines[1:]:
        assert [call["arguments"]["drink"] for call in json.loads(called["value"])] == ["a", "b"]
        assert observed["value"] == "of a\n</tool_response>\n<tool_response>\nof b"
