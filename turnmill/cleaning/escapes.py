r"""Reading text through the escapes of JSON, URLs and HTML, so that no rule has to know them.

JSON spells a line break as `\n`, which joins the word after it, and may spell `é` as `\u00e9`. A search reads
the `decoded_values` of any JSON in a text. Masking reads a text's `decodings`, which keep its positions.
"""

import html
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Flags, changed_where, values
from turnmill.core.strings import matching

_HEX = "[0-9a-fA-F]"
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
# JSON spells a character beyond 16 bits as two halves, and a byte that is not UTF-8 is shown as \xNN.
_HIGH_HALF, _LOW_HALF = f"u[dD][89abAB]{_HEX}{{2}}", f"u[dD][c-fC-F]{_HEX}{{2}}"
_CODE = f"u{_HEX}{{4}}|x{_HEX}{{2}}"
_IN_STRING = re.compile(rf"\\(?:{_HIGH_HALF}\\{_LOW_HALF}|{_CODE}|.)")
# Where it is not known how often a text was encoded, an escape may have any number of backslashes.
_BACKSLASHED = re.compile(rf"""\\(?<!\\\\)\\*+(?:{_HIGH_HALF}\\++{_LOW_HALF}|{_CODE}|[nrt"'/])""")
_ENTITY = rf"&(?:#[0-9]{{1,7}}|#[xX]{_HEX}{{1,6}}|[a-zA-Z]{{2,8}});"
_WEB_ESCAPE = re.compile(rf"%[0-7]{_HEX}|%[c-fC-F]{_HEX}(?:%[89abAB]{_HEX}){{1,3}}|{_ENTITY}")
# In a query, a plus sign between the groups of a number is a space.
_QUERY_NUMBER = re.compile(r"[?&][\w.-]{1,40}=[\d+(%][\d+().%B-]{8,60}+(?![\w@])")
# A link within a link is encoded twice, and a page that shows it escapes it once more.
_MOST_LAYERS = 3

# These escapes can spell what a hint looks for: ASCII, é and ñ, East Asian words and other digits.
# RE2 leaps to a pattern's first character if it has just one, so three passes are faster than their union.
_SPELL_A_HINT = (
    f"%{_HEX}{{2}}",
    _ENTITY,
    r"\\(?:x[2-7]|u(?:00[0-7eEfF]|0[69eE][56eEfF]|[fF]{2}|[3-9a-cA-C]))",
)
_SPELLS_A_SIGN = rf"\\\\*(?:[nrt]|{_CODE})"
ANY_ESCAPE = "|".join([*_SPELL_A_HINT[:2], rf"\\(?:[nrt]|{_CODE})"])

_HAS_VALUES = re.compile(r"""^\s*["\[]|[{\[]\s*["']""")
# A string in either kind of quotes, and then whatever shows that it is a key or prose, and no value.
_STRING = re.compile(
    r"""(?:\A|[{\[:,])\s*+(?:"((?:[^"\\\n]++|\\.)*+)["\\]?|'((?:[^'\\\n]++|\\.)*+)['\\]?)"""
    r"""(?=[ \t]*+([^,}\]\s])?)"""
)
# Each level doubles the backslashes, so no real text is encoded more often than this.
_DEEPEST = 8


class Decoded(NamedTuple):
    """A text with some escapes decoded, and the way back to the text as it was written."""

    text: str
    # Each layer, outermost last, has where its escapes end once decoded, and how much shorter it is by then.
    layers: tuple[tuple[list[int], list[int]], ...] = ()

    def written_at(self, position: int) -> int:
        for ends, shifts in self.layers:
            position += shifts[bisect_right(ends, position) - 1]
        return position

    def without(self, escapes: re.Pattern[str]) -> "Decoded":
        ends, shifts = [0], [0]

        def decode(found: re.Match[str]) -> str:
            character = _character(found[0])
            shifts.append(shifts[-1] + len(found[0]) - len(character))
            ends.append(found.end() - shifts[-1])
            return character

        text = escapes.sub(decode, self.text)
        return self if text == self.text else Decoded(text, ((ends, shifts), *self.layers))


def decodings(text: str) -> list[Decoded]:
    """The text wholly decoded, and also with its % and & left alone, since those may mean themselves."""
    literal = decoded = Decoded(text).without(_BACKSLASHED)
    for _ in range(_MOST_LAYERS if any(sign in literal.text for sign in "%&=") else 0):
        spaced = decoded._replace(text=_QUERY_NUMBER.sub(_with_spaces, decoded.text))
        if (decoded := spaced.without(_WEB_ESCAPE)) is spaced:
            break
        decoded = decoded.without(_BACKSLASHED)
    return [literal] if decoded.text == literal.text else [decoded, literal]


def unescaped(spelling: str) -> str:
    """The value of a string that JSON or Python spells like this, between its quotes."""
    return _IN_STRING.sub(lambda found: _character(found[0]), spelling) if "\\" in spelling else spelling


def without_backslashes(text: str) -> str:
    """The text with its backslash escapes decoded, however often it was encoded."""
    return Decoded(text).without(_BACKSLASHED).text


def decoded_for_hints(strings: pa.Array) -> pa.Array:
    """Strings in which a hint finds all that it would in their `decodings`. Most stay within Arrow."""
    spells_a_hint: Flags = np.any([matching(strings, each) for each in _SPELL_A_HINT], axis=0)
    strings = changed_where(strings, spells_a_hint, _all_decodings)
    return changed_where(
        strings, matching(strings, _SPELLS_A_SIGN), pc.replace_substring_regex, _SPELLS_A_SIGN, "\n"
    )


def _all_decodings(strings: pa.Array) -> pa.Array:
    joined = ["\n".join(each.text for each in decodings(text)) for text in strings.to_pylist()]
    return pa.array(joined, pa.string())


def matching_decoded(texts: pa.Array, pattern: str) -> Flags:
    """The texts that have a match as they are, or in their decoded values."""
    found = matching(texts, pattern).copy()
    is_escaped = ~found & values(pc.match_substring(texts, "\\").fill_null(False))
    escaped = decoded_values(texts.filter(is_escaped))
    # A text with no values must not match a pattern for the empty text.
    found[is_escaped] = matching(escaped, pattern) & matching(escaped, ".")
    return found


def decoded_values(texts: pa.Array) -> pa.Array:
    """For each text, its string values, each from a new line. Those of a value that is JSON follow it.

    Results are often cut short, stand after some prose, or are Python's repr. So the values are scanned for,
    and no document needs to parse.
    """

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


@lru_cache(maxsize=8192)
def _character(escape: str) -> str:
    if escape[0] == "%":
        return unquote(escape)
    if escape[0] == "&":
        return html.unescape(escape)
    if codes := re.findall(rf"[ux]({_HEX}+)", escape):
        # This joins the halves of a surrogate pair. A lone half, which Arrow cannot hold, is replaced.
        return bytes.fromhex("".join(code.zfill(4) for code in codes)).decode("utf-16-be", "replace")
    return _CONTROLS.get(escape[-1], escape[-1])


def _with_spaces(found: re.Match[str]) -> str:
    return re.sub(r"(?<!=)\+", " ", found[0])
