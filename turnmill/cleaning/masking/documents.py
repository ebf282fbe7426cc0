"""Masking JSON value by value, so that it stays JSON and keeps all its keys."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.escapes import unescaped
from turnmill.cleaning.masking.kinds import PASSWORD_NAME, could_be_password
from turnmill.cleaning.masking.masker import Masker
from turnmill.core.arrays import Flags, changed_where, values
from turnmill.core.strings import matching

# In valid JSON, these are its keys, strings and numbers.
_VALUE = re.compile(r'("(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+)')
# In `"phone": 4155550123`, only the name says what the value is.
_TELLING_NAME = r"(?i)phone|mobile|fax|tel$|pass|secret|token|key|authorization|card|ip$|ip_|host"
_OBJECT_START = r'\{\s*"'
# Each failure to parse takes time in proportion to the text before it.
_MOST_FAILURES = 100


class _Token(NamedTuple):
    """A key, string or number as JSON spells it."""

    spelling: str
    key: str  # what names it, if anything does
    is_key: bool


def mask_texts(texts: pa.Array, masker: Masker) -> pa.Array:
    """Mask texts, of which some may be JSON or JSON Lines, as tool results often are."""
    return changed_where(texts, _may_change(texts, masker), _mask_texts, masker)


def mask_named(strings: pa.Array, names: pa.Array | str, masker: Masker) -> pa.Array:
    """Mask the values of fields, each also as it reads after its field's name."""
    names = pa.repeat(names, len(strings)) if isinstance(names, str) else names
    is_set = values(strings.is_valid())
    if "secret" in masker.kinds:
        strings = changed_where(strings, matching(names, PASSWORD_NAME) & is_set, _without_passwords, masker)
    telling = matching(names, _TELLING_NAME) & is_set
    return mask_texts(changed_where(strings, telling, _after_names, names.filter(telling), masker), masker)


def mask_documents(documents: pa.Array, masker: Masker, spared: frozenset[str] = frozenset()) -> pa.Array:
    """Mask valid JSON, but for the `spared` keys. A masked number becomes a string."""
    return changed_where(documents, _may_change(documents, masker), _mask_documents, masker, spared)


def is_valid_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _may_change(texts: pa.Array, masker: Masker) -> Flags:
    """Only these texts are taken apart in Python. A user's own rules have no hints to tell them by."""
    if masker.patterns or masker.function or texts.null_count == len(texts):
        return values(texts.is_valid())
    return masker.suspects(texts)


def _mask_texts(texts: pa.Array, masker: Masker) -> pa.Array:
    is_json = matching(texts, rf"^\s*(?:{_OBJECT_START}|\[)").copy()
    is_json[is_json] = [_is_json_or_lines(text) for text in texts.filter(is_json).to_pylist()]
    texts = changed_where(texts, is_json, _mask_documents, masker, frozenset())
    for name, pattern in masker.patterns.items():
        texts = changed_where(
            texts, is_json & matching(texts, pattern), _without_spanned_values, masker, name
        )
    return changed_where(texts, ~is_json, _mask_prose, masker)


def _is_json_or_lines(text: str) -> bool:
    return is_valid_json(text) or all(is_valid_json(line) for line in text.split("\n") if line.strip())


def _mask_prose(texts: pa.Array, masker: Masker) -> pa.Array:
    """A user's function and patterns see each text whole. The kinds see the JSON that it quotes as JSON."""
    texts, built_in = Masker((), function=masker.function)(texts), replace(masker, patterns={}, function=None)
    has_object = matching(texts, _OBJECT_START)
    texts = changed_where(texts, has_object, _mask_around_objects, built_in)
    texts = changed_where(texts, ~has_object, built_in)
    return replace(masker, kinds=(), function=None)(texts)


def _mask_around_objects(texts: pa.Array, masker: Masker) -> pa.Array:
    pieces, is_object, offsets = [], [], [0]
    for text in texts.to_pylist():
        edges = [0, *chain.from_iterable(_object_spans(text)), len(text)]
        pieces += [text[start:stop] for start, stop in pairwise(edges)]
        is_object += [index % 2 == 1 for index in range(len(edges) - 1)]
        offsets.append(len(pieces))
    masked = changed_where(pa.array(pieces, pa.string()), np.array(is_object), mask_documents, masker)
    masked = changed_where(masked, ~np.array(is_object), masker)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, masked), "")


def _object_spans(text: str) -> Iterator[tuple[int, int]]:
    opening, decoder, end, failures = re.compile(_OBJECT_START), json.JSONDecoder(), 0, 0
    while failures < _MOST_FAILURES and (found := opening.search(text, end)):
        try:
            end = decoder.raw_decode(text, found.start())[1]
        except (ValueError, RecursionError):
            end, failures = found.end(), failures + 1
        else:
            yield found.start(), end


def _mask_documents(documents: pa.Array, masker: Masker, spared: frozenset[str]) -> pa.Array:
    distinct = documents.dictionary_encode()
    pieces = [_VALUE.split(each) for each in distinct.dictionary.to_pylist()]
    tokens = [_tokens(each) for each in pieces]
    found = list(dict.fromkeys(chain.from_iterable(tokens)))
    texts = [_text_of(each.spelling) for each in found]
    names = pa.array([each.key[1:-1] for each in found], pa.string())
    masked = mask_named(pa.array(texts, pa.string()), names, masker).to_pylist()
    changed = {
        each: new
        for each, old, new in zip(found, texts, masked, strict=True)
        if new != old and not (each.is_key and old in spared)
    }
    if not changed:
        return documents
    for own_pieces, own in zip(pieces, tokens, strict=True):
        own_pieces[1::2] = _spellings(own, changed)
    return pa.array(["".join(each) for each in pieces], pa.string()).take(distinct.indices)


def _tokens(pieces: Sequence[str]) -> list[_Token]:
    """The tokens of a document that `_VALUE` has split."""
    spellings, gaps = pieces[1::2], [each.strip() for each in pieces[::2]]
    return [
        _Token(spelling, _key_of(index, spellings, gaps), gaps[index + 1][:1] == ":")
        for index, spelling in enumerate(spellings)
    ]


def _key_of(index: int, spellings: Sequence[str], gaps: Sequence[str]) -> str:
    """A value's key, the option before it in a list of arguments, or the X of {"name": X, "value": ...}."""
    if gaps[index] == ":":
        is_named = gaps[index - 1] == "," and spellings[index - 1].lower() == '"value"'
        return spellings[index - 2 if is_named else index - 1]
    is_item = gaps[index] == "," and gaps[index + 1][:1] != ":"
    return spellings[index - 1] if is_item and spellings[index - 1].startswith('"--') else ""


def _spellings(tokens: Sequence[_Token], changed: Mapping[_Token, str]) -> list[str]:
    """A document's tokens once masked. Keys that would read the same are numbered: <EMAIL>, <EMAIL> 2."""
    own = {each: changed[each] for each in tokens if each in changed}
    if keys := [each for each in own if each.is_key]:
        taken = {_text_of(each.spelling) for each in tokens if each.is_key and each not in own}
        numbered = {own[key]: _numbered(own[key]) for key in keys}
        for key in keys:
            own[key] = next(each for each in numbered[own[key]] if each not in taken)
            taken.add(own[key])
    return [json.dumps(own[each], ensure_ascii=False) if each in own else each.spelling for each in tokens]


def _numbered(key: str) -> Iterator[str]:
    return chain([key], (f"{key} {number}" for number in count(2)))


def _text_of(spelling: str) -> str:
    return unescaped(spelling[1:-1]) if spelling[0] == '"' else spelling


def _without_spanned_values(documents: pa.Array, masker: Masker, name: str) -> pa.Array:
    """Where a user's pattern spans a key and its value, the value is hidden and the key stays."""
    masked = []
    for text, hits in zip(documents.to_pylist(), masker.pattern_hits(documents, name), strict=True):
        pieces = _VALUE.split(text)
        edges, tokens = list(accumulate(map(len, pieces))), _tokens(pieces)
        starts, stops = edges[:-1:2], edges[1::2]
        for hit in hits:
            for index in range(bisect_right(stops, hit.start), bisect_right(starts, hit.stop - 1)):
                is_inside = starts[index] < hit.start and hit.stop < stops[index]  # so it was judged decoded
                value = _text_of(tokens[index].spelling)
                if not (tokens[index].is_key or is_inside) and (new := masker.replacement(hit.name, value)):
                    pieces[2 * index + 1] = json.dumps(new)
        masked.append("".join(pieces))
    return pa.array(masked, pa.string())


def _without_passwords(strings: pa.Array, masker: Masker) -> pa.Array:
    masked = [
        (could_be_password(text) and masker.replacement("secret", text)) or text
        for text in strings.to_pylist()
    ]
    return pa.array(masked, pa.string())


def _after_names(strings: pa.Array, names: pa.Array, masker: Masker) -> pa.Array:
    labels = pc.replace_substring_regex(names, "[^A-Za-z]+", " ")
    # A value that holds JSON is taken apart afterwards, and masking it whole could break it.
    is_plain = ~matching(strings, _OBJECT_START)
    labelled = pc.binary_join_element_wise(labels, strings, ": ")
    masked = changed_where(labelled, is_plain, replace(masker, patterns={}, function=None))
    return pc.replace_substring_regex(masked, "^[^:]*: ", "")
