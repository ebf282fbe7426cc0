r"""Searching a text by the decoded values of any JSON in it.

JSON spells a line break as `\n`, which joins the word after it, and may spell `é` as `\u00e9`. Results are
often cut short, stand after some prose, or are Python's repr. So the values are scanned for, and no document
needs to parse.
"""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.escapes import unescaped
from turnmill.core.arrays import Flags, changed_where, values
from turnmill.core.strings import matching

_HAS_VALUES = re.compile(r"""^\s*["\[]|[{\[]\s*["']""")
# A string in either kind of quotes, and then whatever shows that it is a key or prose, and no value.
_STRING = re.compile(
    r"""(?:\A|[{\[:,])\s*+(?:"((?:[^"\\\n]++|\\.)*+)["\\]?|'((?:[^'\\\n]++|\\.)*+)['\\]?)"""
    r"""(?=[ \t]*+([^,}\]\s])?)"""
)
# Each level doubles the backslashes, so no real text is encoded more often than this.
_DEEPEST = 8


def matching_decoded(texts: pa.Array, pattern: str) -> Flags:
    """The texts that have a match as they are, or in their decoded values."""
    found = matching(texts, pattern).copy()
    is_escaped = ~found & values(pc.match_substring(texts, "\\").fill_null(False))
    escaped = decoded_values(texts.filter(is_escaped))
    # A text with no values must not match a pattern for the empty text.
    found[is_escaped] = matching(escaped, pattern) & matching(escaped, ".")
    return found


def decoded_values(texts: pa.Array) -> pa.Array:
    """For each text, its string values, each from a new line. Those of a value that is JSON follow it."""

    def decoded(documents: pa.Array) -> pa.Array:
        return pa.array(["\n".join(_values(each)) for each in documents.to_pylist()], documents.type)

    has_values = matching(texts, _HAS_VALUES.pattern)
    return changed_where(pc.if_else(has_values, texts, pa.scalar("", texts.type)), has_values, decoded)


def _values(text: str, depth: int = 1) -> Iterator[str]:
    for double_quoted, single_quoted, follower in _STRING.findall(text):
        if not follower:
            value = unescaped(double_quoted or single_quoted)
            yield value
            if depth < _DEEPEST and ('"' in value or "'" in value) and _HAS_VALUES.search(value):
                yield from _values(value, depth + 1)
