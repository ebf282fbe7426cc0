import pytest

from tests import reference
from tests.building import block_of, chat, message_records, random_conversations
from turnmill import episode_table
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.outcomes import Outcome


def accumulated(records, validation=0.0, **settings):
    block = merge_speaker_turns(block_of(records))
    return accumulate_episodes(block, EpisodeSettings(**settings), SplitSettings(validation=validation))


def fingerprints(block):
    rows = block.turns_with(Outcome.KEPT)
    return list(
        zip(block.per_turn("key")[rows].tolist(), block.per_turn("check")[rows].tolist(), strict=True)
    )


@pytest.mark.parametrize("window", [None, 1, 2, 4])
def test_episodes_equal_the_reference_and_fingerprints_are_equal_where_they_are(window, tune):
    tune(SUMMED_TERMS_AT_ONCE=50, HASHED_BYTES_AT_ONCE=50)
    conversations = random_conversations(window or 0, 1500)
    block = accumulated(message_records(conversations), max_context_turns=window)
    expected = [
        each for turns in conversations for each in reference.episodes(reference.merged(turns), window)
    ]
    assert [
        (row["turn"], row["context"], row["continuation"]) for row in episode_table(block).to_pylist()
    ] == expected

    sides, keys = [each[1:] for each in expected], fingerprints(block)
    assert len(set(sides)) == len(set(keys)) == len(set(zip(sides, keys, strict=True))) < len(sides)


def test_a_fingerprint_follows_the_text_and_not_the_turns():
    block = accumulated(message_records([chat("a\nb", "c"), chat("a", "b\nc"), chat("a", "b", "c")]))
    joined, moved, _, apart = fingerprints(block)
    assert joined == apart != moved


def test_chat_fingerprints_compare_roles_and_tools_but_not_call_ids():
    def record(first_role="user", call_id="1", **more):
        call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        return {
            "messages": [{"role": first_role, "content": "a"}, {"role": "assistant", "tool_calls": [call]}],
            **more,
        }

    records = [record(), record(call_id="2"), record("system"), record(tools=[{"name": "f"}])]
    plain, other_id, other_role, with_tools = fingerprints(accumulated(records, format="chat"))
    assert plain == other_id
    assert len({plain, other_role, with_tools}) == 3
    assert len(set(fingerprints(accumulated(records)))) == 1


def test_flagged_turns_and_other_speakers_are_context_only():
    (record,) = message_records([chat("a", "b", "c", "d")])
    record["messages"][1]["weight"] = 0
    assert episode_table(accumulated([record]))["continuation"].to_pylist() == ["c", "d"]
    assert episode_table(accumulated([record], targets="assistant"))["context"].to_pylist() == ["a\nb\nc"]


def test_the_split_follows_content_alone():
    conversations = [chat(f"q{n}", "r") for n in range(4000)]
    forwards = accumulated(message_records(conversations), 0.25).per_conversation("validation")
    backwards = accumulated(message_records(conversations[::-1]), 0.25).per_conversation("validation")
    assert forwards.tolist() == backwards[::-1].tolist()
    assert 900 < forwards.sum() < 1100


def test_long_conversations_take_memory_in_proportion():
    block = accumulated(message_records([chat(*(f"turn {n} of a long meeting" for n in range(2000)))]))
    assert block.sizes(block.windows(block.turns_with(Outcome.KEPT))).sum() > 40_000_000
    assert block.turns.nbytes < 400_000
