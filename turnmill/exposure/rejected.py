"""Looking among the records that never became conversations."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import compress, islice

import msgspec
import pyarrow as pa

from turnmill.core.fingerprints import text_digests
from turnmill.core.ledger import REFUSED, TOO_LONG
from turnmill.core.originals import original_id
from turnmill.core.patterns import matching
from turnmill.exposure.view import LISTED, Answer, View

# The rejects of single turns, which lookups find in their stored conversations.
_STORED = (TOO_LONG, REFUSED)
_UNLISTED = ("record", "turn_hashes", "original_id", "marks")
_WORD = re.compile(r"[A-Za-z0-9]+")


def rejects_of_conversation(view: View, conversation_id: str) -> tuple[int, list[Answer]]:
    """A record too broken to give its id is found if it has that value anywhere."""
    holds, masked = _holding(conversation_id), original_id(conversation_id)

    def fits(reject: Answer) -> bool:
        known = reject["conversation_id"]
        if known is None:
            return holds(reject["record"])
        return bool(known == conversation_id or reject.get("original_id") == masked)

    return _counted(filter(fits, _rejects(view, conversation_id, masked)))


def rejects_with_text(view: View, text: str) -> tuple[int, list[Answer]]:
    holds, digest = _holding(text), f"{text_digests([text])[0]:016x}"
    found = _rejects(view, text, digest)
    return _counted(each for each in found if holds(each["record"]) or digest in each.get("turn_hashes", ""))


def rejects_matching(view: View, pattern: str) -> tuple[int, list[Answer]]:
    def found() -> Iterator[Answer]:
        for stored in view.catalog.all_rejects():
            rejects = msgspec.json.Decoder().decode_lines(view.store.get(stored))
            records = pa.array([each["record"] or None for each in rejects], pa.large_string())
            yield from compress(rejects, matching(records, pattern))

    return _counted(found())


def _rejects(view: View, *values: str) -> Iterator[Answer]:
    """At least those that have a value. Escaping leaves ASCII words alone, so the others are not parsed."""
    words = [max(_WORD.findall(value), key=len, default="").encode() for value in values]
    for stored in view.catalog.all_rejects():
        for line in view.store.get(stored).split(b"\n")[:-1]:
            if any(word in line for word in words):
                yield msgspec.json.decode(line)


def _holding(value: str) -> Callable[[str], bool]:
    """Whether a record, as its file has it, holds the value whole: quoted, or as a cell of a table."""
    spellings = {json.dumps(value, ensure_ascii=escapes)[1:-1] for escapes in (False, True)}
    quoted = "|".join(map(re.escape, {*spellings, value.replace('"', '""')}))
    in_quotes = re.compile(rf'"\s*(?:{quoted})\s*"(?!\s*:)')
    bare = re.compile(rf"(?:^|[\t,;|:]) *{re.escape(value)} *(?:$|[\t,;|])", re.MULTILINE)
    return lambda record: bool(in_quotes.search(record) or (record[:1] not in "{[" and bare.search(record)))


def _counted(rejects: Iterator[Answer]) -> tuple[int, list[Answer]]:
    """How many there are, and the first few."""
    rejects = (each for each in rejects if each["reason"] not in _STORED)
    listed = [{key: each[key] for key in each if key not in _UNLISTED} for each in islice(rejects, LISTED)]
    return len(listed) + sum(1 for _ in rejects), listed
