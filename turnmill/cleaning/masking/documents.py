"""Masking JSON value by value, so that it stays JSON and keeps all its keys."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.escapes import unescaped
from turnmill.cleaning.masking.kinds import PASSWORD_NAME, could_be_password
from turnmill.cleaning.masking.lists import SENTENCE
from turnmill.cleaning.masking.masker import Masker
from turnmill.core.arrays import Flags, changed_where, offsets_of, run_any, values
from turnmill.core.blocks import labels
from turnmill.core.strings import matching

# In valid JSON, these are its keys, strings and numbers.
_VALUE = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+"|-[0-9][0-9.eE+-]*+|[0-9][0-9.eE+-]*+)')
# In `"phone": 4155550123`, only the name says what the value is.
_TELLING_NAME = r"(?i)phone|mobile|fax|tel$|pass|secret|token|key|authorization|card|ip$|ip_|host"
_VAGUE_KEYS = frozenset({"value", "Value", "VALUE", "number"})
# Every item of a list gets a copy of its name, and no kind looks further back than this.
_NAME_CHARACTERS = 100
_OBJECT_START = r'\{\s*"'
# Each failure to parse takes time in proportion to the text before it.
_MOST_FAILURES = 100


class _JsonTokens(NamedTuple):
    """The keys, strings and numbers of some documents, end to end."""

    texts: pa.Array  # decoded
    names: pa.Array  # the key or option that names each, if any does
    is_key: Flags


def mask_texts(texts: pa.Array, masker: Masker) -> pa.Array:
    """Mask texts, of which some may be JSON or JSON Lines, as tool results often are."""
    return changed_where(
        texts, _may_change(texts, masker), each_distinct, partial(_mask_texts, masker=masker)
    )


def mask_named(strings: pa.Array, names: pa.Array | str, masker: Masker) -> pa.Array:
    """Mask the values of fields, each also as it reads after its field's name."""
    names = labels(np.zeros(len(strings)), [names]) if isinstance(names, str) else names.dictionary_encode()

    def named(pattern: str) -> Flags:
        found: Flags = matching(names.dictionary, pattern)[values(names.indices)] & values(strings.is_valid())
        return found

    if "secret" in masker.kinds:
        strings = changed_where(strings, named(PASSWORD_NAME), _without_passwords, masker)
    telling = named(_TELLING_NAME)
    strings = changed_where(strings, telling, _after_names, names.filter(telling).dictionary_decode(), masker)
    return mask_texts(strings, masker)


def mask_documents(documents: pa.Array, masker: Masker, spared: frozenset[str] = frozenset()) -> pa.Array:
    """Mask valid JSON, but for the `spared` keys. A masked number becomes a string."""
    mask = partial(_mask_documents, masker=masker, spared=spared)
    return changed_where(documents, _may_change(documents, masker), each_distinct, mask)


def each_distinct(column: pa.Array, mask: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The column after `mask` has seen each of its values once. It is the very same if none changes."""
    encoded = column.dictionary_encode()
    masked = mask(encoded.dictionary)
    if masked.equals(encoded.dictionary):
        return column
    spread = masked.take(encoded.indices)
    return spread.dictionary_encode() if pa.types.is_dictionary(column.type) else spread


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
    is_json = matching(texts, rf'^\s*(?:{_OBJECT_START}|\[|"[\[{{])').copy()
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
    if not (masker.patterns or masker.function):
        return _mask_around_objects(texts, masker)
    texts, built_in = Masker((), function=masker.function)(texts), replace(masker, patterns={}, function=None)
    texts = changed_where(texts, built_in.suspects(texts), _mask_around_objects, built_in)
    return replace(masker, kinds=(), function=None)(texts)


def _mask_around_objects(texts: pa.Array, masker: Masker) -> pa.Array:
    pieces, is_object, offsets = [], [], [0]
    for text in texts.to_pylist():
        edges = [0, *chain.from_iterable(_object_spans(text)), len(text)]
        pieces += [text[start:stop] for start, stop in pairwise(edges)]
        is_object += [index % 2 == 1 for index in range(len(edges) - 1)]
        offsets.append(len(pieces))
    masked = changed_where(pa.array(pieces, pa.string()), np.array(is_object), mask_documents, masker)
    masked = changed_where(masked, ~np.array(is_object), masker.without_kinds)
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
    texts = documents.to_pylist()
    pieces = [_VALUE.split(each) for each in texts]
    tokens = _tokens(pieces)
    before, is_key = tokens.texts, tokens.is_key
    after = mask_named(before, tokens.names, masker)
    is_spared = is_key & values(pc.is_in(before, pa.array(spared, pa.string())))
    is_changed = values(pc.not_equal(before, after)) & ~is_spared
    offsets = offsets_of(np.array([len(each) // 2 for each in pieces]))
    for number in np.flatnonzero(run_any(is_changed, offsets)).tolist():
        own = slice(offsets[number], offsets[number + 1])
        for index, new in _new_texts(before[own], after[own], is_changed[own], is_key[own]).items():
            pieces[number][2 * index + 1] = json.dumps(new, ensure_ascii=False)
        texts[number] = "".join(pieces[number])
    return pa.array(texts, pa.string())


def _tokens(documents: Iterable[Sequence[str]]) -> _JsonTokens:
    """The tokens of documents that `_VALUE` has split."""
    texts: list[str] = []
    names: list[str | None] = []
    for pieces in documents:
        own = [each[1:-1] if each[0] == '"' else each for each in pieces[1::2]]
        names += _names(own, [each.strip() for each in pieces[::2]])
        texts += [unescaped(each) if "\\" in each else each for each in own]
    named = pa.array(names, pa.string())
    return _JsonTokens(pa.array(texts, pa.string()), named.fill_null(""), values(named.is_null()))


def _names(texts: Sequence[str], gaps: Sequence[str]) -> Iterator[str | None]:
    """For each token of a document, None if it is a key, and else the key or option that it is the value of.

    The items of a list have its key, in the singular.
    """
    name, previous, enclosing = "", "", []
    for text, before, after in zip(texts, gaps, gaps[1:], strict=False):
        for sign in before:
            if sign in "[{":
                enclosing.append(name)
                name = name.removesuffix("s") if sign == "[" and not name.endswith("ss") else name
            elif sign in "]}":
                name = enclosing.pop()
        if after[:1] == ":":
            name = text
            if text in _VAGUE_KEYS:  # as in {"phone": {"number": ...}}, or {"name": "TOKEN", "value": ...}
                name = f"{enclosing[-1]} {previous}" if before == "," and text != "number" else enclosing[-1]
            name = name[-_NAME_CHARACTERS:]
            yield None
        elif before == ":":
            yield name
        elif before == "," and previous.startswith("--"):
            yield previous
        else:
            yield "" if SENTENCE.search(text) else name
        previous = text


def _new_texts(before: pa.Array, after: pa.Array, is_changed: Flags, is_key: Flags) -> dict[int, str]:
    """A document's changed tokens. Keys that would read the same are numbered: <EMAIL>, <EMAIL> 2."""
    new = dict(zip(np.flatnonzero(is_changed).tolist(), after.filter(is_changed).to_pylist(), strict=True))
    if keys := np.flatnonzero(is_changed & is_key).tolist():
        taken, given = set(before.filter(is_key & ~is_changed).to_pylist()), {}
        numbered = {new[index]: _numbered(new[index]) for index in keys}
        for index in keys:
            if (old := before[index].as_py()) not in given:
                given[old] = next(each for each in numbered[new[index]] if each not in taken)
                taken.add(given[old])
            new[index] = given[old]
    return new


def _numbered(key: str) -> Iterator[str]:
    return chain([key], (f"{key} {number}" for number in count(2)))


def _without_spanned_values(documents: pa.Array, masker: Masker, name: str) -> pa.Array:
    """Where a user's pattern spans a key and its value, the value is hidden and the key stays."""
    masked = []
    for text, hits in zip(documents.to_pylist(), masker.pattern_hits(documents, name), strict=True):
        pieces = _VALUE.split(text)
        edges, tokens = list(accumulate(map(len, pieces))), _tokens([pieces])
        starts, stops = edges[:-1:2], edges[1::2]
        for hit in hits:
            for index in range(bisect_right(stops, hit.start), bisect_right(starts, hit.stop - 1)):
                is_inside = starts[index] < hit.start and hit.stop < stops[index]  # so it was judged decoded
                value = tokens.texts[index].as_py()
                if not (tokens.is_key[index] or is_inside) and (new := masker.replacement(hit.name, value)):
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
    # A name that was masked, such as <PHONE>, says nothing of its value.
    words = pc.replace_substring_regex(names, r"(?:<\w+>|[^A-Za-z])+", " ")
    # A value that holds JSON is taken apart afterwards, and masking it whole could break it.
    is_plain = ~matching(strings, _OBJECT_START)
    labelled = pc.binary_join_element_wise(words, strings, ": ")
    masked = changed_where(labelled, is_plain, replace(masker, patterns={}, function=None))
    return pc.replace_substring_regex(masked, "^[^:]*: ", "")
