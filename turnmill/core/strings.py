"""What counts as white space, and users' regular expressions.

Arrow runs those with RE2, whose time is linear, so none can run away.
"""

import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Flags, values

# Unicode's White_Space property, and the byte order mark.
WHITE_SPACE = (
    "\t\n\v\f\r \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u2028\u2029\u202f\u205f\u3000\ufeff"
)


def trim(strings: pa.Array) -> pa.Array:
    return pc.utf8_trim(strings, WHITE_SPACE)


def checked_pattern(pattern: str) -> str:
    """The pattern, or a ValueError that says what is wrong with it."""
    if not pattern:
        raise ValueError("should not be empty")
    if "\b" in pattern:
        raise ValueError(
            f"{pattern!r:.80} holds a backspace, which is what \\b means in double quotes. "
            "In YAML, put a pattern in single quotes."
        )
    try:
        matching(pa.array([""]), pattern)
    except pa.ArrowInvalid as error:
        problem = str(error).removeprefix("Invalid regular expression: ")
        raise ValueError(
            f"'{pattern:.80}' is not a regular expression ({problem:.120}). The syntax is RE2's, which has "
            "no lookaround or backreferences. Put \\ before a sign to mean the sign itself."
        ) from None
    return pattern


def matching(strings: pa.Array | pa.ChunkedArray, pattern: str, *, ignore_case: bool = False) -> Flags:
    """The strings that have a match somewhere. Null has none."""
    return values(pc.match_substring_regex(strings, pattern, ignore_case=ignore_case).fill_null(False))
