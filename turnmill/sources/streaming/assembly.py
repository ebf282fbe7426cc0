"""Messages as blocks, for a pipeline that makes episodes itself and so has no dataset to look back on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from turnmill.cleaning.calls import join_alone
from turnmill.cleaning.gather import HISTORY, assemble_conversations, reconcile_rows, stamp_rows
from turnmill.config import Source
from turnmill.core.arrays import runs_of, values
from turnmill.core.blocks import Conversations, Earlier, Place, Rows, stacked, with_columns
from turnmill.core.ledger import Ledger
from turnmill.sources.streaming.messages import Message, read_messages, unusable
from turnmill.sources.streaming.release import MAX_HELD_BYTES


def read_whole_messages(messages: Sequence[Message], source: Source) -> Iterator[Conversations]:
    """The blocks of messages that wait for no other. Unusable ones are rejects in their ledgers."""
    for block in read_messages(messages, source):
        if isinstance(block, Conversations):
            yield join_alone(replace(block, origin=source))


def new_in(release: Sequence[Message], earlier: Sequence[Sequence[Message]]) -> list[Message]:
    known = {message.line for messages in earlier for message in messages}
    return [message for message in release if message.line not in known]


def refused(release: Sequence[Message], earlier: Sequence[Sequence[Message]]) -> list[Message]:
    """All of the release as rejects, if its conversation has outgrown a runner's state."""
    if sum(len(message.line) for messages in earlier for message in messages) <= MAX_HELD_BYTES:
        return []
    problem = f"its conversation has more than {MAX_HELD_BYTES >> 20} MB, the limit for AssembleConversations"
    return [unusable(message.line, problem) for message in release]


def assemble_release(releases: Sequence[Sequence[Message]], source: Source) -> Conversations:
    """What the last of a conversation's releases adds, after the turns of the earlier ones.

    Each release stands for a commit, so repeated and late utterances fare as they do in a dataset.
    """
    tables, ledger = [], Ledger()
    for number, messages in enumerate(releases):
        ledger = Ledger()
        for place, block in enumerate(read_messages(messages, source)):
            ledger += block.ledger
            if isinstance(block, Rows) and len(block.table):
                tables.append(stamp_rows(replace(block, place=Place(block=place)), source, number))
    if tables:
        rows = stacked(tables)
        history = np.zeros(1, HISTORY)
        history["identity"], history["earlier"] = values(rows["identity"])[0], Earlier.ADMITTED
        reconciled = reconcile_rows(rows, history, source, len(releases) - 1, is_stream=True)
        for home, ordered in runs_of(*reconciled):
            block = assemble_conversations(home, ordered, source)
            return replace(_split_by_id(block), ledger=ledger + block.ledger)
    return Conversations.empty(source=source.name, ledger=ledger, origin=source)


def _split_by_id(block: Conversations) -> Conversations:
    """A hash of its content would move a conversation to another split as it grows."""
    table = block.conversations
    undecided = pa.nulls(len(table), pa.bool_())
    return replace(block, conversations=with_columns(table, family=table["id"], validation=undecided))
