import numpy as np
import pytest

from tests.building import chat, message_records, random_conversations
from tests.episodes.test_accumulate import accumulated
from turnmill.dataset.blocks import load_block, save_block
from turnmill.dataset.folder import Store
from turnmill.dataset.tables import reduced
from turnmill.episodes.erasing import erased

ONE_LINE = [chat("Hi", f"Hello {number}", "Bye", f"Bye {number % 3}") for number in range(20)]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
# Its two replies are one text in text format, though only the first has that as its `text`.
SAME_DIGEST = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", **reply}]}
    for reply in ({"content": '{"name":"f","arguments":{}}'}, {"tool_calls": [CALL]})
]


def last_turns_erased(block):
    return erased(block, np.isin(np.arange(block.turns.num_rows), block.offsets[1:4] - 1))


BLOCKS = {
    "single lines": lambda: accumulated(message_records(ONE_LINE)),
    "a few turns of two lines": lambda: accumulated(message_records([chat("a", "b\nc", "d"), *ONE_LINE])),
    "random": lambda: accumulated(message_records(random_conversations(0, 200))),
    "chat format": lambda: accumulated(message_records(ONE_LINE), format="chat"),
    "a short window": lambda: accumulated(message_records(ONE_LINE), max_context_turns=1),
    "other texts of one digest": lambda: accumulated(SAME_DIGEST),
    "erased turns": lambda: last_turns_erased(accumulated(message_records(ONE_LINE))),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_loads_as_it_was_saved(name, tmp_path):
    store, block = Store(str(tmp_path)), BLOCKS[name]()
    record, turns = save_block(store, block, "train", 1), block.turns.drop_columns("digest_check").to_pydict()
    loaded = load_block(store, record)
    assert {column: loaded.turns[column].to_pylist() for column in turns} == turns
    for column in ("text", "length", "digest", "key", "check"):
        assert load_block(store, record, [column]).turns.to_pydict() == {
            each: turns[each] for each in (column, "outcome")
        }
    assert save_block(store, loaded, "train", 1) == record


def test_equal_turns_are_stored_once_and_implied_fingerprints_as_zero():
    block = BLOCKS["a few turns of two lines"]()
    tables = reduced(block.conversations, block.turns)
    assert tables["distinct"]["text"].to_pylist() == list(dict.fromkeys(block.turns["text"].to_pylist()))
    assert not {"text", "key", "check"} & set(tables["turns"].column_names)
    for column in ("key_difference", "check_difference"):
        assert np.flatnonzero(tables["turns"][column]).tolist() == [2]


def test_a_block_weighs_what_its_repeated_text_takes_once_loaded(tmp_path):
    block = accumulated(message_records([chat("word " * 2000, str(number)) for number in range(100)]))
    record = save_block(Store(str(tmp_path)), block, "train", 1)
    assert record.conversations.size < 20_000 < 400_000 < record.weight
