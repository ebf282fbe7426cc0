"""Masking JSON value by value, so that it stays JSON and no escape hides anything."""

import json
import re
from itertools import chain, pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.masking.masker import Masker
from turnmill.core.arrays import changed_where
from turnmill.core.patterns import matching

# In valid JSON, these are its keys, strings and numbers.
_VALUE = re.compile(r'("(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+)')
# In `"phone": 4155550123`, only the name says what the value is.
_TELLING_NAME = r"(?i)phone|mobile|fax|tel$|pass|secret|token|key|authorization|ip$|ip_|host"


def mask_texts(texts: pa.Array, masker: Masker) -> pa.Array:
    """Mask texts, of which some may be JSON, as tool results often are."""
    if texts.null_count == len(texts):
        return texts
    is_json = matching(texts, r'^\s*(?:\{\s*"|\[)')
    if not is_json.any():
        return masker(texts)
    is_json = is_json.copy()
    is_json[is_json] = [is_valid_json(text) for text in texts.filter(is_json).to_pylist()]
    texts = changed_where(texts, is_json, mask_documents, masker)
    # A user's pattern may span a key and its value.
    texts = changed_where(texts, is_json, Masker((), masker.patterns))
    return changed_where(texts, ~is_json, masker)


def mask_named(values: pa.Array, names: pa.Array | str, masker: Masker) -> pa.Array:
    """Mask the values of fields, each also as it reads after its field's name."""
    names = pa.repeat(names, len(values)) if isinstance(names, str) else names
    telling = matching(names, _TELLING_NAME) & np.asarray(values.is_valid())
    return mask_texts(changed_where(values, telling, _after_names, names.filter(telling), masker), masker)


def mask_documents(documents: pa.Array, masker: Masker, spared: frozenset[str] = frozenset()) -> pa.Array:
    """Mask valid JSON. A number that is masked becomes a string, and all else keeps its spelling."""
    if documents.null_count == len(documents):
        return documents
    distinct = documents.dictionary_encode()
    pieces = [_VALUE.split(each) for each in distinct.dictionary.to_pylist()]
    named = [list(_named_values(each)) for each in pieces]
    found = list(dict.fromkeys(chain.from_iterable(named)))
    texts = [_text_of(value) for _, value in found]
    names = pa.array([name[1:-1] for name, _ in found], pa.string())
    masked = mask_named(pa.array(texts, pa.string()), names, masker).to_pylist()
    written = {
        each: json.dumps(new, ensure_ascii=False)
        for each, old, new in zip(found, texts, masked, strict=True)
        if new != old and not (old in spared and not each[0])
    }
    if not written:
        return documents
    for own, values in zip(pieces, named, strict=True):
        own[1::2] = [written.get(each, each[1]) for each in values]
    return pa.array(["".join(each) for each in pieces], pa.string()).take(distinct.indices)


def is_valid_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _named_values(pieces: list[str]) -> list[tuple[str, str]]:
    """Each value as it is spelled, after the key that stands right before it, if one does."""
    return [
        (before if between.strip() == ":" else "", value)
        for (before, value), between in zip(pairwise(["", *pieces[1::2]]), pieces[::2], strict=False)
    ]


def _text_of(value: str) -> str:
    if value[0] != '"':
        return value
    # JSON can spell half of a surrogate pair, which Arrow cannot hold.
    return json.loads(value).encode(errors="replace").decode() if "\\" in value else value[1:-1]


def _after_names(values: pa.Array, names: pa.Array, masker: Masker) -> pa.Array:
    labels = pc.replace_substring_regex(names, "[^A-Za-z]+", " ")
    masked = Masker(masker.kinds)(pc.binary_join_element_wise(labels, values, ": "))
    return pc.replace_substring_regex(masked, "^[^:]*: ", "")
