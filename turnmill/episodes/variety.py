"""A few chat episodes that stand for all, so that a template can be tried without rendering each one.

A template refuses an episode for the forms of its messages: a tool result, two user turns in a row, an
answer without reasoning. However large a dataset is, it has few of those.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Hashes, Ints, values, whole
from turnmill.core.fingerprints import combine
from turnmill.episodes.columns import EpisodeColumns


def varied_episodes(columns: EpisodeColumns, places: Ints) -> Ints:
    """Among these places, the first of each way to open and end, and one with each pair of neighbours."""
    forms, (start, lead, first, target) = _forms(columns.tables["messages"]), columns.windows(places)
    pairs = combine(np.roll(forms, 1), forms)  # of each message and the one before it
    has_tools = values(columns.tables["conversations"]["tools"].is_valid())
    owner = values(columns.tables["episodes"]["owner"])[places]
    counts = (each.astype(np.uint64) for each in (has_tools[owner], lead - start, first == target))
    by_ends = np.unique(combine(*counts, forms[first], pairs[target]), return_index=True)[1]

    messages = np.arange(target.max(initial=0))
    readers = np.searchsorted(target, messages)  # the first episode that may have each in its context
    is_read = messages > first[readers]
    by_pairs = readers[is_read][np.unique(pairs[messages[is_read]], return_index=True)[1]]
    return places[np.union1d(by_ends, by_pairs)]


def _forms(messages: pa.Table) -> Hashes:
    """For each message, a hash of what a template asks about it."""
    text = whole(messages["content"])

    def is_before(other: str) -> pa.Array:
        return pc.less(text, pa.scalar(other, text.type))

    # Whether it is empty, and whether it opens with <think>. Arrow can only compare string views.
    traits = [messages["role"], is_before("\0"), pc.xor(is_before("<think>"), is_before("<think?"))]
    traits += [messages[name].is_valid() for name in messages.column_names if name not in ("role", "content")]
    if "tool_calls" in messages.column_names:
        traits.append(pc.greater(pc.list_value_length(messages["tool_calls"]).fill_null(0), 1))
    if "tool_call_id" in messages.column_names:
        traits.append(pc.binary_length(messages["tool_call_id"]).fill_null(0))  # Mistral's wants nine
    return combine(*(values(each).astype(np.uint64) for each in traits))
