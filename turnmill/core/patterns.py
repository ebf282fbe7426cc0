"""Users' regular expressions. Arrow runs them with RE2, whose time is linear, so none can run away."""

import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import Flags, values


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
