import pytest

from tests import reference
from tests.building import SPEAKERS, block_of, random_conversations
from turnmill.cleaning.steps.python import conversation_dicts
from turnmill.cleaning.turns import merge_speaker_turns, turn_texts
from turnmill.episodes.formats import in_format


def texts(*messages):
    return turn_texts(merge_speaker_turns(block_of([{"messages": list(messages)}])).turns).to_pylist()


def says(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize("seed", range(5))
def test_merging_in_text_format_equals_the_reference(seed):
    conversations = random_conversations(seed, 200, speakers=[*SPEAKERS, None])
    block = merge_speaker_turns(
        block_of({"messages": [says(*each) for each in turns]} for turns in conversations)
    )
    block = in_format(block, "text")
    expected = [[text for _, text in reference.merged(turns)] for turns in conversations]
    assert [[turn["text"] for turn in each["turns"]] for each in conversation_dicts(block)] == expected
    counts = block.ledger.counts
    assert counts["utterances"] == sum(map(len, conversations))
    assert counts["turns"] == sum(map(len, expected))
    assert counts["merged"] == counts["utterances"] - counts["empty_utterances"] - counts["turns"] > 0


def test_only_unicode_white_space_is_trimmed():
    assert texts(says("user", "\u3000\ufeff a\x1f \u2028"), says("assistant", "\u200b")) == [
        "a\x1f",
        "\u200b",
    ]


def test_names_and_training_flags_keep_messages_apart():
    assert texts(
        says("user", "a", name="Ann"), says("user", "b", name=" ann"), says("user", "c", name="Bo")
    ) == ["a b", "c"]
    assert texts(says("assistant", "a", weight=0), says("assistant", "b"), says("assistant", "c")) == [
        "a",
        "b c",
    ]


def test_calls_never_merge_and_reasoning_merges_apart():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": "é"}'}}
    assert texts(
        says("assistant", "a", reasoning_content="why"),
        says("assistant", "", reasoning_content="because"),
        says("assistant", None, tool_calls=[call, call]),
        says("assistant", "b"),
    ) == ["why because\na", '{"name":"f","arguments":{"x":"é"}}\n{"name":"f","arguments":{"x":"é"}}', "b"]
