"""Masking rejects, whose records may be broken, escaped or cut short, so that patterns would miss."""

import re
from collections.abc import Sequence

import pyarrow as pa

from turnmill.cleaning.masking.documents import is_valid_json, mask_texts
from turnmill.cleaning.masking.escapes import without_backslashes
from turnmill.cleaning.masking.masker import Masker
from turnmill.core.ledger import Reject
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.originals import original_id

# What may be the start of something private: the last word, with any groups of digits before it.
_OPEN_END = r"""(?:[+(]?\d[\d ().-]{0,40})?[^\s"'<>]{0,200}\s{0,8}\Z"""
# A detail quotes a value as Python writes it, and cuts one of 40 characters or more.
_LONG_QUOTE = re.compile(r"""(?<!\S)(?:(['"])(?:(?!\1).){39,59}|[\[{].{39,59})""")
# Cutting a record may also leave the start of what a user's own pattern or function would have found.
_UNSURE_CHARACTERS = 100


def mask_rejects(rejects: Sequence[Reject], masker: Masker) -> tuple[Reject, ...]:
    if not rejects:
        return ()
    records = _masked([_readable(each.record) for each in rejects], masker)
    details = _masked([_LONG_QUOTE.sub("…", each.detail) for each in rejects], masker)
    ids = _masked([each.conversation_id for each in rejects], masker)
    return tuple(
        _with_id(reject, new_id)._replace(record=_closed(record, reject), detail=detail)
        for reject, record, detail, new_id in zip(rejects, records, details, ids, strict=True)
    )


def _masked(texts: Sequence[str | None], masker: Masker) -> list[str]:
    masked: list[str] = mask_texts(pa.array(texts, pa.string()), masker).to_pylist()
    return masked


def _readable(record: str) -> str:
    """JSON as it is, and any other record with its escapes spelled out."""
    if record[:1] in "{[" and is_valid_json(record):
        return record
    # NUL stands between the letters of UTF-16 that was read as UTF-8.
    return without_backslashes(record).replace("\0", "")


def _closed(masked: str, reject: Reject) -> str:
    """The record without its end, if it was cut there: by the log's writer, or to fit a reject."""
    if not masked or masked.endswith("…") or is_valid_json(masked):
        return masked
    if len(reject.record.encode()) >= REJECT_CHARACTERS - len("\ufeff".encode()):
        masked = masked[:-_UNSURE_CHARACTERS]
    elif masked.rstrip().endswith(("}", "]")):
        return masked
    return _without_open_end(masked)


def _without_open_end(text: str) -> str:
    return text[:-256] + re.sub(_OPEN_END, "…", text[-256:], count=1)


def _with_id(reject: Reject, masked: str | None) -> Reject:
    if reject.conversation_id is None or masked == reject.conversation_id:
        return reject
    return reject._replace(
        conversation_id=masked, original_id=reject.original_id or original_id(reject.conversation_id)
    )
