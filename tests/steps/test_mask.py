"""What `mask` hides is in no file, and the values that it hid are still told apart."""

import json
import random

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that

from tests.building import (
    build,
    chat,
    message_records,
    read_pairs,
    read_rejects,
    read_rows,
    write_messages,
    write_rows,
)
from tests.job.crashing import run_until
from tests.steps.test_built_in import after, said
from tests.streaming.helpers import utterance, whole
from tests.streaming.test_native import new_pipeline, stream_of
from turnmill.cleaning.masking.blocks import mask_rejects
from turnmill.cleaning.masking.documents import mask_documents, mask_texts
from turnmill.cleaning.masking.masker import Masker
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.core.errors import ShardError, UsageError
from turnmill.core.ledger import Reject
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.originals import has_value
from turnmill.dataset.tables import decode_tables
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.transforms import AssembleConversations, Mask, ReadConversations, append_to

CARD = "4111 1111 1111 1111"
TRACES = ("zelda", "hyrule", "4111 1111", "41111111", "A-1234")
STEP = {"mask": {"patterns": {"ORDER": r"\bA-\d{6}"}}}


def traces_in(folder):
    """Every file that holds a part of something private, once decoded."""
    found = []
    for path in (each for each in folder.rglob("*") if each.is_file()):
        tables = [pq.read_table(path)] if path.suffix == ".parquet" else []
        if path.suffix == ".arrow":
            tables = decode_tables(pa.py_buffer(path.read_bytes())).values()
        columns = [chunk for table in tables for column in table.columns for chunk in column.chunks]
        decoded = [getattr(each, "dictionary", each).to_pylist() for each in columns]
        text = path.read_bytes().decode(errors="replace") + str(decoded)
        found += [(str(path.relative_to(folder)), trace) for trace in TRACES if trace in text]
    return found


def masked_record(record, reason="not valid JSON"):
    masker = Masker(patterns=STEP["mask"]["patterns"])
    once = mask_rejects([Reject("a", 1, reason, "", record)], masker)
    assert mask_rejects(once, masker) == once
    return once[0].record


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ('{"n":  1.50, "card": 4111111111111111}', '{"n":  1.50, "card": "<CARD>"}'),
        (r'{"a\u0040example.com": ["x\nb@example.com \"y\""]}', r'{"<EMAIL>": ["x\n<EMAIL> \"y\""]}'),
        (r'{"in": "{\"to\": \"a\\u0040example.com\"}"}', r'{"in": "{\"to\": \"<EMAIL>\"}"}'),
        ('{"phone":4155550123,"order":4155550123}', '{"phone":"<PHONE>","order":4155550123}'),
        ('{"a@b.io": 1, "<EMAIL>": 2, "c@b.io": 3}', '{"<EMAIL> 2": 1, "<EMAIL>": 2, "<EMAIL> 3": 3}'),
        ('{"n":1}\n{"card":4111111111111111}\n', '{"n":1}\n{"card":"<CARD>"}\n'),
        (
            '{"password": "swordfish", "newPassword": "$Hunter22", "password_confirmation": "a\\"b;c d"}',
            '{"password": "<SECRET>", "newPassword": "<SECRET>", "password_confirmation": "<SECRET>"}',
        ),
        ('{"password": "string", "pwd": "/home/app", "password_hint": "my dog"}',) * 2,
        ('{"password": "hunter22", "x": "caf\\u00e9"}', '{"password": "<SECRET>", "x": "caf\\u00e9"}'),
    ],
)
def test_json_is_masked_value_by_value_and_stays_json(document, expected):
    assert mask_documents(pa.array([document, None]), Masker()).to_pylist() == [expected, None]
    assert mask_texts(pa.array([document, "[a@b.io"]), Masker()).to_pylist() == [expected, "[<EMAIL>"]


def test_json_among_other_text_stays_json():
    text = 'Got:\n```json\n{"a@b.io": 4111111111111111, "c@b.io": 1}\n```\n{"cut": "d@b.io'
    expected = 'Got:\n```json\n{"<EMAIL>": "<CARD>", "<EMAIL> 2": 1}\n```\n{"cut": "<EMAIL>'
    spared = 'Got {"phone": "none", "n": 12345678}'
    assert mask_texts(pa.array([text, spared]), Masker()).to_pylist() == [expected, spared]


def test_a_pattern_that_spans_a_key_and_its_value_hides_the_value():
    masker = Masker(patterns={"SSN": r'"ssn": "?\d+'})
    masked = mask_texts(pa.array(['[{"ssn": "123", "n": 4}, {"ssn": 567}]']), masker)
    assert masked.to_pylist() == ['[{"ssn": "<SSN>", "n": 4}, {"ssn": "<SSN>"}]']


def test_json_that_holds_nothing_private_is_not_taken_apart(monkeypatch):
    monkeypatch.setattr("turnmill.cleaning.masking.documents._VALUE", None)
    texts = pa.array([json.dumps({"id": "r_1234567abc", "day": "2024-05-01", "note": '"Zo\u2019s"\nnote'})])
    assert mask_texts(texts, Masker()) == mask_documents(texts, Masker()) == texts


@pytest.mark.parametrize("style", ["label", "fake"])
def test_each_call_keeps_an_id_of_its_own_and_its_result(style):
    ids = ["function-call-1234567890", "function-call-2234567891", "plain"]
    calls = [{"id": each, "function": {"name": "f", "arguments": '{"id": "a@b.io"}'}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "ok"} for each in ids]
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": calls}, *results]
    once, twice = (after([{"mask": {"style": style}}] * n, [{"messages": messages}]).turns for n in (1, 2))
    masked = [call["id"] for call in json.loads(once["calls"][1].as_py())]
    assert masked == once["call_id"].to_pylist()[2:]
    assert (len(set(masked)), set(masked) & set(ids), once) == (3, {"plain"}, twice)


def test_rows_get_the_fakes_that_whole_records_get_and_the_run_advises_only_on_labels(tmp_path):
    texts = ["I am zelda@hyrule.org, 020 7946 0111", "I wrote to zelda@hyrule.org from help@shop.example"]
    sources = [write_messages(tmp_path / "a.jsonl", [chat(*texts)]), tmp_path / "b.csv"]
    write_rows(sources[1], [("c", 0, "user", texts[0]), ("c", 1, "assistant", texts[1] + "!")])
    build(sources, tmp_path / "fake", steps=[{"mask": {"style": "fake", "allow": "help@shop.example"}}])
    (asked, answered), from_rows = sorted(read_pairs(tmp_path / "fake"))
    assert from_rows == (asked, answered + "!")
    assert answered == f"I wrote to {asked.split()[2][:-1]} from help@shop.example"
    assert traces_in(tmp_path / "fake") == []
    assert "The model will" not in (tmp_path / "fake/report.html").read_text()

    build(sources[:1], tmp_path / "label", steps=["mask"])
    page = (tmp_path / "label/report.html").read_text()
    assert "The model will learn to write 2 placeholders" in page
    assert "style: fake" in page


def test_any_json_stays_json_and_masking_it_again_changes_nothing():
    rng = random.Random(0)
    parts = [
        "zelda@hyrule.org",
        CARD,
        "A-123456",
        "415-555-0123",
        "10.0.0.7",
        "token",
        "é",
        "\\",
        '"',
        "{",
        "[1]",
    ]

    def value(depth):
        text = "".join(rng.choice(parts) + rng.choice(" \n\t,") for _ in range(rng.randrange(4)))
        inner = [value(depth - 1) for _ in range(2 * bool(depth))]
        return rng.choice([text, 4111111111111111, inner, {text: inner}, json.dumps(inner)])

    documents = [json.dumps([value(3)], ensure_ascii=rng.random() < 0.5) for _ in range(300)]
    masker = Masker(patterns=STEP["mask"]["patterns"])
    masked = mask_documents(pa.array(documents), masker)
    text = str([json.loads(each) for each in masked.to_pylist()])
    assert [trace for trace in (*TRACES, "555", "10.0") if trace in text] == []
    assert mask_documents(masked, masker) == masked


def test_gathered_rows_are_masked_again_only_where_they_were_joined(tmp_path, monkeypatch):
    seen, said = [], [("user", "Pay with 4111 1111"), ("user", "1111 1111"), ("assistant", "Paid")]

    def watching(texts, masker):
        seen.extend(texts.to_pylist())
        return mask_texts(texts, masker)

    monkeypatch.setattr("turnmill.cleaning.masking.blocks.mask_texts", watching)
    write_rows(tmp_path / "a.csv", [("c", number, *each) for number, each in enumerate(said)])
    build([tmp_path / "a.csv"], tmp_path / "out", workers=1, steps=[{"drop": {"matches": "junk"}}, "mask"])
    assert read_pairs(tmp_path / "out") == [("Pay with <CARD>", "Paid")]
    assert seen == [*(text for _, text in said), f"Pay with {CARD}"]


def test_a_tool_call_keeps_its_form_whatever_a_function_does():
    call = {"id": "x", "function": {"name": "send", "arguments": '{"to": "bob"}'}}
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}]
    block = after([{"mask": {"python": lambda text: text.upper() + '"'}}], [{"messages": messages}])
    (masked,) = json.loads(block.turns["calls"][1].as_py())
    assert masked.pop("id").startswith("call_")
    assert masked == {"name": 'SEND"', "arguments": {'TO"': 'BOB"'}}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (r'{"a": "x\nA-123456 zelda\u0040hyrule.org",}', '{"a": "x\n<ORDER> <EMAIL>",}'),
        (r'{"a": "{\"b\": \"\\n4111111111111111\"}" "c"}', '{"a": "{"b": "\n<CARD>"}" "c"}'),
        (r'{"a": "z\xe9lda@hyrule.org"}', '{"a": "<EMAIL>"}'),
        ('{"a": "write to zelda@hyr', '{"a": "write to …'),
        ('{"a": "card 4111 1111 1111 11', '{"a": "card …'),
        ("7,user,zelda@hyrule.org", "7,user,<EMAIL>…"),
    ],
)
def test_a_broken_record_hides_nothing_behind_escapes_or_a_cut(record, expected):
    assert masked_record(record) == expected


def test_no_cut_of_a_long_record_leaves_a_trace():
    private = f"zelda@hyrule.org, {CARD}, A-123456 "
    for shift in range(len(private)):
        for padding in ("word ", "é"):
            record = json.dumps(
                {"text": "x" * shift + " " + padding * 40 + " " + private * 60}, ensure_ascii=False
            )
            masked = masked_record(record[:REJECT_CHARACTERS])
            assert "<EMAIL>, <CARD>, <ORDER>" in masked
            assert not any(trace in masked for trace in ("zel", "411", "A-1"))


def test_a_detail_loses_a_quote_that_was_cut():
    details = [f"{text + 'zelda@hyrule.org'!r:.60} in 'time' is not a time" for text in ("", "word " * 10)]
    masked = mask_rejects([Reject("a", 1, "", detail, "") for detail in details], Masker())
    assert [each.detail for each in masked] == [
        f"{text} in 'time' is not a time" for text in ("'<EMAIL>'", "…")
    ]


def test_people_who_now_read_the_same_do_not_merge():
    turns = [("a@example.com", "one"), ("b@example.com", "two"), ("B@example.com ", "three")]
    by_speaker = {"utterances": [{"speaker": who, "text": text} for who, text in turns]}
    by_name = {"messages": [{"role": "user", "name": who, "content": text} for who, text in turns]}
    for record in (by_speaker, by_name):
        block = after(["mask"], [record])
        assert [text for _, text in said(block)[0]] == ["one", "two three"]
        assert "example" not in str(block.turns.to_pylist())


def test_a_value_is_found_by_its_original_also_after_a_python_step():
    records = [each | {"user": f"{each['id']}@example.com"} for each in message_records([chat("a", "b")] * 3)]
    steps = ["mask", lambda each: each | {"turns": [{**turn} for turn in each["turns"][::-1]]}, "mask"]
    block = after([*steps, {"drop": {"where": {"user": "c0@example.com"}}}], records, ("user",))
    assert block.turns["field:user"].to_pylist() == ["<EMAIL>"] * 4
    assert has_value(block.turns, "field:user", "c2@example.com").tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda text: str(1 / (text != "d")), "ZeroDivisionError"),
        (lambda text: None if text == "d" else text, "NoneType"),
    ],
)
def test_a_failing_function_names_the_step_and_the_record(function, words):
    with pytest.raises(ShardError, match=f"the step mask failed on record 2: .*{words}"):
        after([{"mask": {"python": function}}], message_records([chat("a", "b"), chat("c", "d")]))


def test_a_tree_keeps_its_split_and_its_first_turn_is_not_stored_for_that():
    reply = [{"role": "assistant", "text": "Hello"}]
    trees = [
        {"prompt": {"role": "prompter", "text": f"zelda{n}@hyrule.org", "replies": reply}} for n in range(40)
    ]
    blocks = [after(steps, trees) for steps in ([], ["mask"])]
    halves = SplitSettings(validation=0.5)
    plain, masked = (accumulate_episodes(each, EpisodeSettings(), halves).conversations for each in blocks)
    assert "zelda" in str(plain["family"])
    assert "zelda" not in str(masked.to_pylist())
    assert plain["validation"] == masked["validation"]


def write_private_logs(folder, number):
    """Whole records and ordered rows, with private data in every place, and in every kind of reject."""
    folder.mkdir(exist_ok=True)
    who = [f"zelda{n}@hyrule.org" for n in range(30)]
    call = {"id": "call A-123456", "function": {"name": "pay", "arguments": '{"card": 4111111111111111}'}}
    tools = [{"type": "function", "function": {"name": "pay", "description": f"Ask {who[0]}"}}]
    records = [
        {
            "id": user,
            "user": user,
            "tools": tools,
            "messages": [
                {"role": "user", "name": user, "content": f"Order A-123456, day {number}.{n}"},
                {"role": "assistant", "reasoning_content": f"Mail {user}", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"to": f"x\n{user}"})},
                {"role": "assistant", "content": "junk" if n == 1 else f"Paid with {CARD}"},
            ][: 1 if n == 2 else 4],
        }
        for n, user in enumerate(who)
    ]
    broken = (
        '{"id": "x", "messages": "zelda\\u0040hyrule.org\n{"id": "y", "messages": [{"content": "zelda@hyr'
    )
    (folder / f"{number}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records) + broken)
    rows = [
        f"{user},{turn},{(user, 'zelda@hyrule.org')[turn % 2]},{user},{n}.{turn} with {CARD}\n"
        for n, user in enumerate(who)
        for turn in range(2 * number, 2 * number + 2)
    ]
    random.Random(number).shuffle(rows)
    bad = f"{who[3]},{'x' * 45} zelda@hyrule.org,{who[3]},{who[3]},text\n"
    (folder / f"{number}.csv").write_text("conversation_id,turn_id,speaker,user,text\n" + "".join(rows) + bad)


def test_no_file_has_a_trace_and_nothing_else_changes(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    sources = [
        {"path": logs / f"*.{name}", "name": name, "keep": "user", "max_rejected": 0.5}
        for name in ("jsonl", "csv")
    ]
    drops = [{"drop": {"matches": "junk"}}, {"drop": {"where": {"user": "zelda5@hyrule.org"}}}]
    split = {"validation": 0.3, "by": "user"}
    for number in range(2):
        write_private_logs(logs, number)
        build(sources, out, steps=[drops[0], STEP, drops[1]], split=split)
    build(sources, tmp_path / "plain", steps=drops, split=split)

    assert {path.split("/")[0] for path, _ in traces_in(tmp_path / "plain")} >= {
        "episodes",
        "store",
        "rejects",
    }
    assert traces_in(out) == []
    assert {(row["conversation_id"], row["user"]) for row in read_rows(out)} == {("<EMAIL>", "<EMAIL>")}
    reasons = [
        sorted(each["reason"] for each in read_rejects(folder)) for folder in (out, tmp_path / "plain")
    ]
    assert set(reasons[0]) == set(reasons[1]) >= {"unfinished line", "unreadable order", "too short"}
    for name in ("train", "validation"):
        own, plain = (
            sorted(text for _, text in read_pairs(each, name) if " with " in text)
            for each in (out, tmp_path / "plain")
        )
        assert own == [text.replace(CARD, "<CARD>") for text in plain] != []


def test_the_tools_that_a_source_names_are_masked_also_in_an_append_and_a_rebuild(tmp_path):
    tools = [{"type": "function", "function": {"name": "pay", "description": "Ask zelda@hyrule.org"}}]
    (logs := tmp_path / "logs").mkdir()
    for number, how in enumerate([{}, {}, {"rebuild": True}]):
        write_messages(logs / f"{number}.jsonl", [chat(f"Hi {number}", "Hello")])
        build(
            [{"path": logs, "tools": tools}],
            tmp_path / "out",
            steps=["mask"],
            episodes={"format": "chat"},
            **how,
        )
        assert traces_in(tmp_path / "out") == []
    assert ["Ask <EMAIL>" in str(row["tools"]) for row in read_rows(tmp_path / "out")] == [True] * 3


@pytest.mark.slow
def test_a_killed_run_leaves_no_trace(tmp_path):
    write_private_logs(tmp_path / "logs", 0)
    sources = [
        {"path": tmp_path / f"logs/*.{name}", "name": name, "max_rejected": 0.5} for name in ("jsonl", "csv")
    ]
    _, changes = run_until(-1, "kill", sources, tmp_path / "whole", steps=[STEP])
    left = set()
    for point in range(2, changes // 2, 4):
        out = tmp_path / str(point)
        assert run_until(point, "kill", sources, out, steps=[STEP])[0] != 0
        left |= {path.parent.name for path in out.rglob("*") if path.is_file()}
        assert traces_in(out) == []
    assert left >= {"staging", "rows", "blocks"}


@pytest.mark.slow
def test_a_stream_is_masked_with_its_rejects():
    first, second = "zelda@hyrule.org", "zelda2@hyrule.org"
    messages = [
        utterance(who, turn, f"I am {who}", end=turn == 1) for turn in (0, 1) for who in (first, second)
    ]
    messages += [whole(CARD, "Thanks"), b'{"text": "zelda\\u0040hyrule.org']

    def check(blocks):
        texts = sorted([text for _, text in turns] for block in blocks for turns in said(block))
        assert texts == [["<CARD>", "Thanks"], *[["I am <EMAIL>"] * 2] * 2]
        assert sum(len(block.ledger.rejects) for block in blocks) == 1
        assert not any("zelda" in f"{block.ledger}{block.conversations.to_pylist()}" for block in blocks)

    with new_pipeline() as pipeline:
        assert_that(pipeline | stream_of(messages, 1000, 1000) | AssembleConversations() | Mask(), check)


def test_a_mask_that_the_reader_of_a_dataset_does_not_know_of_is_refused(tmp_path):
    write_private_logs(tmp_path / "logs", 0)
    with (
        pytest.raises(UsageError, match="comes too late"),
        append_to(tmp_path / "out", tmp_path / "logs/*.csv") as job,
    ):
        beam.Pipeline("FnApiRunner") | ReadConversations(job) | Mask()
    assert traces_in(tmp_path / "out") == []


@pytest.mark.parametrize(
    "text",
    [
        "*Password:* {}",
        "_Password:_ {}",
        "*Password*: {}",
        "<login><password>{}</password></login>",
        "<ApiKey>{}</ApiKey>",
        '{{"command": ["mysql", "--password", "{}"]}}',
        '["deploy", "--api-key", "{}"]',
        "run(['mysql', '--password', '{}'])",
        '{{"env": [{{"name": "DB_PASSWORD", "value": "{}"}}]}}',
        '[{{"Key": "Authorization", "Value": "Token {}"}}]',
    ],
)
def test_a_secret_is_found_after_a_label_in_any_markup(text):
    masked = mask_texts(pa.array([text.format("9944b09199c62bcf9418")]), Masker())
    assert masked.to_pylist() == [text.format("<SECRET>")]


@pytest.mark.parametrize(
    "text",
    [
        '{"required": ["password", "address1"]}',
        '["mysql", "--password", "--host", "db"]',
        '{"flag": "--password", "position": 1}',
        '{"name": "password_hint", "value": "my dog"}',
        '{"name": "password", "type": "varchar(64)"}',
        "usage: login <password> server01",
        "<password>${DB_PASSWORD}</password>",
    ],
)
def test_what_only_stands_near_a_label_stays(text):
    assert mask_texts(pa.array([text]), Masker()).to_pylist() == [text]


FILLINGS = {
    "phone": ("4155550123", "555-0124", "<PHONE>"),
    "card": ("7000000000000005", "7000000000000013", "<CARD>"),
    "password": ("Hunter22", "s3cret!x", "<SECRET>"),
    "api_key": ("9944b09199c62bcf9418", "0a1b2c3d4e5f6a7b8c9d", "<SECRET>"),
}


LISTINGS = [
    "Your {label} is:\n\n{0}\n\nThanks",
    "**{Label}:**\r\n`{0}`",
    "## {Label}\n{0}",
    "Here is the {label} for the staging server:\n```text\n{0}\n```",
    "db:\n  {label}: |\n    {0}\n  port: 5432",
    "{Label}s:\n- {0}\n- {1}\n\nOrder 1234567",
    "The {label}s are:\n\n1. {0} (old)\n\n2. {1}",
    "{Label}s:\n  * Ann: {0}\n  * **Bo:** {1}",
    "{Label}s:\n{0}\n{1}",
    "{Label}s: {0}, {1}",
    "Got {{'{label}s': ['{0}', '{1}'], 'order': ['1234567']}}",
    '{label}s = [\n    "{0}",\n    "{1}",\n]',
    '{{"{label}s": ["{0}", null, ["{1}"]], "n": ["1234567"]}}',
    '{{"{label}s": [{{"type": "home", "ok": true}}, {{"value": "{0}"}}, "{1}"], "value": "1234567"}}',
    '{{"{label}": {{"value": "{0}"}}}}',
    "| Id | **{Label}** | Order |\n|---|:--|---|\n| 1 | {0} | 1234567 |\n| 2 | `{1}` | 1234567 |\n\n1234567",
    " id | {label}\n----+------\n  1 | {0}\n  2 | {1}\n(2 rows)",
    "+---+---+\n| id | home_{label} |\n+---+---+\n| 1 | {0} |\n+---+---+\n| 2 | {1} |",
    'name,{label},order\r\n"Lee, Ann","{0}",1234567\r\nBo,,1234567\r\nCy,{1},\r\n',
    "order;work{Label}\n1;{0}\n2;{1}",
    "{Label}\tOrder\n{0}\t1234567\n{1}\t1234567",
    "   name   {label}     order\n0   Ann   {0}   1234567\n1    Bo   {1}   1234567",
]


@pytest.mark.parametrize("label", FILLINGS)
def test_a_value_is_found_below_its_label_in_a_list_and_in_a_column(label):
    first, second, hidden = FILLINGS[label]

    def texts(*values):
        plain = [each.format(*values, label=label, Label=label.capitalize()) for each in LISTINGS]
        return [*plain, *map(json.dumps, plain), *(json.dumps({"result": each}) for each in plain)]

    once = mask_texts(pa.array(texts(first, second)), Masker())
    assert once.to_pylist() == texts(hidden, hidden)
    assert mask_texts(once, Masker()) == once


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Phone numbers:\n- 4155550123\n- Work: 4155550124", "Phone numbers:\n- <PHONE>\n- Work: <PHONE>"),
        (
            '{"phoneNumbers": [{"type": "home", "number": 4155550123, "id": 4155550124}]}',
            '{"phoneNumbers": [{"type": "home", "number": "<PHONE>", "id": 4155550124}]}',
        ),
        ('{"password": ["swordfish"]}', '{"password": ["<SECRET>"]}'),
        ('{"db_pass": ["swordfish"]}', '{"db_pass": ["<SECRET>"]}'),
        ("class Token:\n    MAX_LENGTH_OF_TOKEN_V2",) * 2,
        ("except InvalidToken:\n    self.counter_v2_failures",) * 2,
        ("[sudo] password for ann:\nroot@box:/srv# ",) * 2,
        ("Password:\nroot@box:/#",) * 2,
        ("Password:\n2024-01-05T10:00:00Z",) * 2,
        ("Password\n########",) * 2,
        ("secrets:\n  db:\n    file: ./secrets/db_v1.txt",) * 2,
        ("if password:\n    sha256.update(password)",) * 2,
        ("    return password\n\nbase64x",) * 2,
        ("Password:\n- 8-character minimum\n- no spaces",) * 2,
        ("password:\n  secretKeyRef:\n    name: db-pass-01",) * 2,
        ("password:\nhost01a: x",) * 2,
        ('{"password": ["This field may not be blank."]}',) * 2,
        ("Got {'password': ['This field may not be blank.']}",) * 2,
        ('{"phones": [{"price": 1299900, "sku": "4155550123"}]}',) * 2,
        ("Phones:\n- 2024-05-01\n- none\n\nWe sold 1234567",) * 2,
        ("| Id | Phone no. |\n| 1 | 5550123 |", "| Id | Phone no. |\n| 1 | <PHONE> |"),
        ("| Id | Phone price |\n| 1 | 1299900 |",) * 2,
        ("| Id | Phone |\n| 1 | none |\n\n| Id | Order |\n| 1 | 1234567 |",) * 2,
        (
            "name,city,Phone 1\nAnn,Rome,,5550123\nBo,5550124\nCy,Oslo,5550125",
            "name,city,Phone 1\nAnn,Rome,,<PHONE>\nBo,<PHONE>\nCy,Oslo,<PHONE>",
        ),
        (
            '| TV | Password (old) | Box |\n| 55" a\\|b | sunshine | 20" |\n| 1 | Kennwört{1}+ | 2 |',
            '| TV | Password (old) | Box |\n| 55" a\\|b | <SECRET> | 20" |\n| 1 | <SECRET> | 2 |',
        ),
        ("name  password\n0  Bobby  sunshine", "name  password\n0  Bobby  <SECRET>"),
        ("| Name | Use |\n|---|---|\n| `DB_PASSWORD` | Login |\n| `S3_BUCKET` | Files |",) * 2,
        ("type User struct {\n\tPassword  string\n\tAddress1  string\n}",) * 2,
        ("    self.password  = password\n    self.retries3  = retries",) * 2,
        ("| Year | headphones | iPhone |\n| 1 | 1299900 | 1299901 |",) * 2,
        ("\u0648\u0660\u0665\u0665\u0667\u0666\u0665\u0664\u0663\u0662\u0661", "\u0648<PHONE>"),
        ("\u0660\u066b\u0660\u0661\u0667\u0664\u0665\u0663\u0662\u0669\u0662\u0665",) * 2,
        ("f(\n\tpassword,\n\taddress1,\n)\n\tpassword\n\taddress1",) * 2,
        ("01-02-2567 10.30",) * 2,
        ("connect(\n    user, password, db,\n    host, port_8080, x,\n)",) * 2,
    ],
)
def test_only_the_values_of_a_list_take_its_label(text, expected):
    assert mask_texts(pa.array([text]), Masker()).to_pylist() == [expected]


@pytest.mark.parametrize("zero", "0\u0660\u06f0\u0966\u09e6\u0e50\uff10")
def test_numbers_are_found_in_the_digits_of_each_script(zero):
    digits = {ord("0") + number: ord(zero) + number for number in range(10)}
    texts = ["شماره من 09123456789 است", f"कार्ड {CARD}", "phone: 5550123", "+44 20 7946 0958", "订单 1234567"]
    texts = [each.translate(digits) for each in texts]
    expected = ["شماره من <PHONE> است", "कार्ड <CARD>", "phone: <PHONE>", "<PHONE>", texts[-1]]
    assert mask_texts(pa.array(texts), Masker()).to_pylist() == expected
    escaped = mask_texts(pa.array(map(json.dumps, texts)), Masker()).to_pylist()
    assert [*map(json.loads, escaped)] == expected


def test_a_masked_key_is_no_cue_for_its_value():
    once = mask_texts(pa.array(['{"415-555-0123": 1234567}']), Masker())
    assert once.to_pylist() == mask_texts(once, Masker()).to_pylist() == ['{"<PHONE>": 1234567}']


def test_utterances_that_are_masked_before_they_merge_read_as_their_message_does():
    utterances = ["415-555-0123 is mine,", "for 1234567. Or call 5550124", "or 5550125"]
    rows = " ".join(mask_texts(pa.array(utterances), Masker()).to_pylist())
    found = mask_texts(pa.array([rows, " ".join(utterances)]), Masker()).to_pylist()
    assert found == ["<PHONE> is mine, for 1234567. Or call <PHONE> or <PHONE>"] * 2
