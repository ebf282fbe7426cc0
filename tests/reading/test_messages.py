import json

import pytest

from tests.reading.support import chat, lines, read, refusal, write
from turnmill.core.blocks import Kind, Role
from turnmill.reading.problems import Reason

ASK = {"role": "user", "content": "Weather in Zürich?"}
CITY = {"city": "Zürich"}
TOOL = {"name": "weather", "description": "Now", "parameters": {"type": "object"}}
TOOLS_JSON = json.dumps([{"type": "function", "function": TOOL}], separators=(",", ":"))


@pytest.fixture
def one(tmp_path):
    return lambda record, **settings: read(write(tmp_path, "a.jsonl", lines(record)), **settings)


@pytest.mark.parametrize(
    ("call_id", "record"),
    [
        (
            "c1",
            {
                "tools": [{"type": "function", "function": TOOL}],
                "messages": [
                    ASK,
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [
                            {
                                "id": "c1",
                                "type": "function",
                                "function": {"name": "weather", "arguments": json.dumps(CITY)},
                            }
                        ],
                    },
                    {"role": "tool", "tool_call_id": "c1", "content": {"rain": True}},
                ],
            },
        ),
        (
            None,
            {
                "functions": [TOOL],
                "messages": [
                    ASK,
                    {"role": "assistant", "function_call": {"name": "weather", "arguments": CITY}},
                    {"role": "function", "content": '{"rain":true}'},
                ],
            },
        ),
        (
            "c1",
            {
                "tools": [{"type": "function", **TOOL}],
                "messages": [
                    ASK,
                    {
                        "type": "function_call",
                        "call_id": "c1",
                        "name": "weather",
                        "arguments": json.dumps(CITY),
                    },
                    {"type": "function_call_output", "call_id": "c1", "output": '{"rain":true}'},
                ],
            },
        ),
        (
            None,
            {
                "tools": json.dumps([TOOL]),
                "conversations": [
                    {"from": "human", "value": ASK["content"]},
                    {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": CITY})},
                    {"from": "observation", "value": '{"rain":true}'},
                ],
            },
        ),
        (
            "c1",
            {
                "tools": [{"input_schema": {"type": "object"}, "name": "weather", "description": "Now"}],
                "messages": [
                    ASK,
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}],
                    },
                    {
                        "role": "user",
                        "content": [
                            {
                                "type": "tool_result",
                                "tool_use_id": "c1",
                                "content": [{"type": "text", "text": '{"rain":true}'}],
                            }
                        ],
                    },
                ],
            },
        ),
        (
            None,
            {
                "tools": [{"functionDeclarations": [TOOL]}],
                "contents": [
                    {"role": "user", "parts": [{"text": ASK["content"]}]},
                    {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": CITY}}]},
                    {
                        "role": "user",
                        "parts": [{"functionResponse": {"name": "weather", "response": {"rain": True}}}],
                    },
                ],
            },
        ),
    ],
)
def test_each_vendors_tool_use_reads_the_same(one, call_id, record):
    (conversation,) = one(record).conversations
    ask, call, result = conversation["turns"]
    assert conversation["tools"] == TOOLS_JSON
    assert [turn["role"] for turn in (ask, call, result)] == [Role.USER, Role.ASSISTANT, Role.TOOL]
    assert (
        call["calls"] == f'[{{"id":{json.dumps(call_id)},"name":"weather","arguments":{{"city":"Zürich"}}}}]'
    )
    assert (call["text"], result["text"], result["call_id"]) == ("", '{"rain":true}', call_id)


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "A\nB", "reasoning_content": "Hm"},
        {"content": [{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "A\nB"}]},
        {
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "text", "text": "A"},
                {"type": "text", "text": "B"},
            ]
        },
        {"content": [{"text": "Hm", "thought": True}, {"text": "A\n"}, {"text": "B"}]},
    ],
)
def test_reasoning_is_kept_apart(one, reply):
    turn = one({"messages": [ASK, {"role": "assistant", **reply}]}).turns[0][1]
    assert (turn["reasoning"], turn["text"]) == ("Hm", "A\nB")


@pytest.mark.parametrize(
    "record",
    [
        chat([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "x"}}], "A cat"),
        chat([{"type": "input_audio", "input_audio": {}}], "A bell"),
        chat([{"inlineData": {"mimeType": "image/png"}}], "A cat"),
        chat("<image>\nWhat is it?", "A cat", image="cat.jpg"),
        chat("<audio>What is it?", "A bell", audios=["bell.wav"]),
        {"messages": [{**ASK, "images": ["x"]}]},
        {"question": "What is it?", "answer": "A cat", "image": "cat.jpg"},
    ],
)
def test_media_is_rejected_and_not_stripped(one, record):
    found = one({"id": "m1", **record})
    assert (found.turns, found.reasons, found.counts["media"]) == ([], [(1, Reason.MEDIA)], 1)
    assert found.rejects[0].conversation_id == "m1"


def test_link_to_a_recording_and_empty_lists_are_no_media(one):
    found = one(chat("a", "b", audio="call.wav", images=[], tools="[]"))
    assert (found.texts, found.conversations[0]["tools"]) == ([["a", "b"]], None)


def test_training_flags(one):
    flags = [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"weight": 1}, {"loss": True}, {}]
    found = one({"messages": [{**ASK, **flag} for flag in flags]})
    assert [turn["masked"] for turn in found.turns[0]] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("field", "roles", "expected"),
    [
        ("role", {}, Role.SYSTEM),
        ("from", {}, Role.SYSTEM),
        ("speaker", {}, Role.ASSISTANT),
        ("role", {"system": "assistant"}, Role.ASSISTANT),
        ("speaker", {" System ": "system"}, Role.SYSTEM),
    ],
)
def test_what_system_means(one, field, roles, expected):
    assert one({"turns": [{field: "SYSTEM ", "text": "a"}]}, roles=roles).turns[0][0]["role"] == expected


def test_people_of_one_role_are_told_apart(one):
    for key in ("name", "speaker"):
        found = one({"messages": [{**ASK, key: "Ana"}, {**ASK, key: "Bo"}]})
        assert [(turn["speaker"], turn["name"]) for turn in found.turns[0]] == [
            ("user", "Ana"),
            ("user", "Bo"),
        ]


def test_kept_field_is_the_turns_own_or_else_the_records(one):
    record = {"Lang": "en", "meta": {"n": 1.5}, "messages": [ASK, {**ASK, "lang": "de"}]}
    found = one(record, keep=["lang", "meta.n", "meta", "absent"])
    assert [found.field(name)[0] for name in ("lang", "meta.n", "meta", "absent")] == [
        ["en", "de"], ["1.5"] * 2, ['{"n":1.5}'] * 2, [None] * 2,
    ]  # fmt: skip


def test_kinds(one):
    alpaca = {"instruction": "a", "output": "b"}
    records = [chat("a", "b"), {**alpaca, "history": []}, {**alpaca, "history": [["c", "d"]]}, {"text": "a"}]
    kinds = [one(record).conversations[0]["kind"] for record in records]
    assert kinds == [Kind.DIALOGUE, Kind.FACT, Kind.DIALOGUE, Kind.EXPERIENCE]


def test_words_under_another_key_are_not_dropped(tmp_path):
    odd = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "said": "Hello there."}]}
    assert "text in 'said'" in refusal(write(tmp_path, "a.jsonl", lines(chat("a", "b"), odd)))

    row = {"chat_id": 1, "speaker": "a"}
    found = read(write(tmp_path, "b.jsonl", lines(*[row | {"text": "Hi"}] * 2, row | {"content": "Hello."})))
    assert (found.texts, found.reasons) == ([["Hi", "Hi"]], [(3, "missing field")])


def test_bedrock_call_and_result(tmp_path):
    call = {"toolUse": {"toolUseId": "7", "name": "f", "input": {"a": 1}}}
    result = {"toolResult": {"toolUseId": "7", "content": "ok"}}
    _, called, answered = read(write(tmp_path, "a.jsonl", lines(chat("Hi", [call], [result])))).turns[0]
    assert called["calls"] == '[{"id":"7","name":"f","arguments":{"a":1}}]'
    assert (answered["text"], answered["call_id"]) == ("ok", "7")


def test_linked_image_counts_where_an_assistant_could_answer_about_it(tmp_path):
    path = write(tmp_path, "a.jsonl", lines(chat("What is this?", "A cat.", image_url="a.png")))
    assert read(path).counts["media"] == 1
    assert read(path, ignore=["image_url"]).texts == [["What is this?", "A cat."]]
    assert read(write(tmp_path, "b.jsonl", lines({"dialogue": ["a", "b"], "image_url": "a.png"}))).texts


def test_flag_in_a_column_with_a_capital(tmp_path):
    found = read(write(tmp_path, "a.csv", "chat_id,Role,Content,Weight\n1,user,a,1\n1,assistant,b,0\n"))
    assert [turn["masked"] for turn in found.turns[0]] == [False, True]


@pytest.mark.parametrize("number", ["1.50", "1e3", "3.14159265358979323846", "2.5", "42"])
@pytest.mark.parametrize("beside", ["0.50", "NaN"])
def test_number_as_text_keeps_its_spelling(tmp_path, number, beside):
    text = f'{{"question": "a", "answer": {number}, "meta": {{"score": {beside}}}}}\n'
    found = read(write(tmp_path, "a.jsonl", text), keep=["meta"])
    assert found.texts == [["a", number]]
    assert found.field("meta")[0][0] == ('{"score":0.5}' if beside == "0.50" else '{"score":null}')


def test_arguments_keep_the_order_of_their_keys(one):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"b": 1, "a": 2}'}]}
    assert '{"b":1,"a":2}' in one({"messages": [ASK, call]}).turns[0][1]["calls"]
