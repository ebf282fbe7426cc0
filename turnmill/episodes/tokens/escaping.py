"""Keeping users' text from becoming a control token, such as the one that ends a turn.

Before a template sees the text, `BREAK` is put inside each control token that the text spells. The tokenizer
then finds only the tokens that the template wrote, and takes the breaks out before it reads the rest.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import whole

# Letters and digits pass through any escaping that a template does.
BREAK = "Zq7split"
_NEVER_CHOSEN = -1e9  # the score of a word in a Unigram model


class Escaper:
    """Escapes these control tokens of a tokenizer from `transformers`, and tokenizes what it has escaped."""

    def __init__(self, tokenizer: Any, control_tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._tokens = {each for each in control_tokens if len(each.strip()) > 1}
        # A text that happens to spell the break has that broken too, and so keeps it.
        spelled = sorted({*self._tokens, BREAK})
        self._anywhere = "|".join(map(arrow_literal, spelled))
        self._first_letters = re.compile(
            "|".join(
                f"{re.escape(letter)}(?={'|'.join(re.escape(each[1:]) for each in tokens)})"
                for letter, tokens in groupby(spelled, lambda each: each[0])
            )
        )

    def escape(self, value: Any) -> Any:
        """A text, or a JSON value with all its keys and texts, in which no control token is whole."""
        if isinstance(value, str):
            return self._first_letters.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list) else value

    def escape_all(self, texts: pa.Array) -> pa.Array:
        spells = pc.match_substring_regex(texts, self._anywhere)
        if not spells.true_count:
            return texts
        escaped = pa.array(self.escape(texts.filter(spells).to_pylist()), texts.type)
        return whole(pc.replace_with_mask(texts, spells, escaped))

    def ids(self, text: str, special: bool) -> list[int]:
        """The tokens of a text that has breaks. With `special`, the tokenizer adds its own around them."""
        tokenizer = self._tokenizer
        if tokenizer.is_fast:
            return list(self._without_breaks.encode(text, add_special_tokens=special).ids)
        # A tokenizer in Python has no normalizer, so the text between control tokens is given to it alone.
        longest_first = sorted(self._tokens, key=len, reverse=True)
        ids: list[int] = []
        for number, part in enumerate(re.split(f"({'|'.join(map(re.escape, longest_first))})", text)):
            ids += tokenizer.encode(
                part.replace(BREAK, ""), add_special_tokens=False, split_special_tokens=number % 2 == 0
            )
        return list(tokenizer.build_inputs_with_special_tokens(ids)) if special else ids

    @cached_property
    def _without_breaks(self) -> Any:
        """A copy of the tokenizer whose normalizer deletes breaks, after control tokens have been found."""
        backend = self._tokenizer.backend_tokenizer
        parts = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        deleting = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        parts["normalizer"] = {
            "type": "Sequence",
            "normalizers": [deleting, *filter(None, [parts["normalizer"]])],
        }
        for token in parts["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tokens
        # The model may hold a control token as a word too, and would then make it of plain text.
        if (model := parts["model"])["type"] == "Unigram":
            model["vocab"] = [
                [word, _NEVER_CHOSEN if word in self._tokens else score] for word, score in model["vocab"]
            ]
        elif model["type"] == "BPE":
            model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in self._tokens]
        return type(backend).from_str(json.dumps(parts))


def arrow_literal(text: str) -> str:
    """A pattern for Arrow that matches the text. Its escapes are not Python's."""
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
