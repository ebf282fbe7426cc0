"""A turn as one text."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import whole


def turn_texts(turns: pa.Table) -> pa.Array:
    """Each turn in text format: its reasoning, its text, and a line of JSON for each tool call."""
    text, reasoning, calls = (whole(turns[name]) for name in ("text", "reasoning", "calls"))
    if reasoning.null_count == calls.null_count == len(text):
        return text
    lines = pa.array([each and _call_lines(each) for each in calls.to_pylist()], pa.string())
    # Joining skips nulls, and needs one part that is not.
    said = pc.if_else(pc.and_(pc.equal(text, ""), pc.or_(reasoning.is_valid(), calls.is_valid())), None, text)
    return pc.binary_join_element_wise(reasoning, said, lines, "\n", null_handling="skip")


def _call_lines(calls: str) -> str:
    # Ids are left out: they are random, and would make equal calls differ.
    shown = ({"name": call["name"], "arguments": call["arguments"]} for call in msgspec.json.decode(calls))
    return "\n".join(msgspec.json.encode(call).decode() for call in shown)
