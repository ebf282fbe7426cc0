import pytest

from tests.building import block_of, chat, message_records
from turnmill.cleaning.steps.python import FilterStep
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.dataset.tables import decode_tables, encode_tables
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.columns import episode_table
from turnmill.episodes.filters import filter_episodes


def is_good(episode):
    return "BAD" not in episode["continuation"]


@pytest.mark.parametrize(
    ("texts", "window", "left"),
    [
        (["q", "BAD"], None, ["", ""]),
        (["q", "a", "q2", "BAD"], None, ["q", "a", "q2", ""]),
        (["q", "BAD", "q2", "a"], None, ["q", "BAD", "q2", "a"]),
        (["q", "BAD one", "BAD two", "a", "q3"], 1, ["", "", "BAD two", "a", "q3"]),
    ],
)
def test_filtered_text_stays_only_where_an_episode_needs_it(texts, window, left):
    turns = merge_speaker_turns(block_of(message_records([chat(*texts), chat("Hi", "Hello")])))
    block = accumulate_episodes(turns, EpisodeSettings(max_context_turns=window), SplitSettings())
    filtered = filter_episodes(block, FilterStep.parse({"function": is_good}).function)
    assert filtered.turns["text"].to_pylist() == [*left, "Hi", "Hello"]
    assert episode_table(filtered).to_pylist() == [*filter(is_good, episode_table(block).to_pylist())]
    columns = decode_tables(encode_tables({"turns": filtered.turns}))["turns"].columns
    stored = b"".join(each for column in columns for each in column.chunk(0).buffers() if each)
    assert stored.count(b"BAD") == "".join(left).count("BAD")
