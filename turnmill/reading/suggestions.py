"""Trying the settings that a message suggests, so that it has only those that work, and what each gives."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import yaml

from turnmill.config import Fields, Source
from turnmill.core.blocks import Role
from turnmill.core.errors import ShardError, TurnmillError
from turnmill.core.terminal import excerpt
from turnmill.reading.detection.decision import Attempt
from turnmill.reading.layouts.building import Conversation
from turnmill.reading.problems import AmbiguityError, FileError, Reason, RecordError

# As `problems.setting` writes them. Settings that are joined by "and" go together.
_SETTING = r"`(fields\.\w+|layout|preset|ignore|skip|dates|history|html): ([^`]+)`"
_SUGGESTION = re.compile(rf"{_SETTING}(?: and {_SETTING})*")
_CLAUSE = re.compile(r"(?:`[^`]*`|'[^'\n]{0,80}'|.)+?(?:\.(?= [A-Z])|$)", re.DOTALL)
_FAILED = "\0"
_SHOWN_REPLIES, _SHOWN_CHARACTERS = 2, 48


def with_suggestions_tried(
    stop: ShardError, source: Source, read_sample: Callable[[Source], Sequence[Attempt]]
) -> ShardError:
    """`read_sample` reads the source's first records under other settings, or raises ShardError."""
    blamed = stop.__cause__.place if isinstance(stop.__cause__, AmbiguityError) else 0

    def tried(suggestion: re.Match[str]) -> str:
        try:
            attempts = read_sample(_with_settings(source, suggestion[0]))
        except ShardError as other:  # a second question does not make the answer to the first one wrong
            is_next = isinstance(other.__cause__, AmbiguityError) and other.problem != stop.problem
            return suggestion[0] if is_next else _FAILED
        except (TurnmillError, yaml.YAMLError):
            return _FAILED
        errors = [each.found for each in attempts if isinstance(each.found, RecordError)]
        if 2 * sum(error.reason != Reason.MEDIA for error in errors) > len(attempts):
            return _FAILED
        if "`fields.order:" in suggestion[0]:  # rows are only sorted once they are gathered
            return suggestion[0]
        shown = _example([*attempts[blamed:], *attempts[:blamed]], source)
        return f"{suggestion[0]} (which trains on {shown})" if shown else suggestion[0]

    first, *others = [_SUGGESTION.sub(tried, each) for each in _CLAUSE.findall(stop.problem)] or [""]
    kept = [first, *(each for each in others if _FAILED not in each or "`" in each)]
    return ShardError(stop.path, "".join(map(_without_failures, kept)))


def _with_settings(source: Source, suggestion: str) -> Source:
    fields, others = source.fields.model_dump(exclude_none=True), dict[str, Any]()
    for name, value in re.findall(_SETTING, suggestion):
        (fields if "." in name else others)[name.removeprefix("fields.")] = yaml.safe_load(value)
    given = Source.parse({"path": "sample", **others})
    added = {"ignore": (*source.ignore, *given.ignore), "skip": source.skip | given.skip}
    update = {name: getattr(given, name) for name in others} | added | {"fields": Fields.parse(fields)}
    return source.model_copy(update=update)


def _without_failures(sentence: str) -> str:
    """Each goes with the words that lead up to it or follow from it."""
    if _FAILED not in sentence:
        return sentence
    head, *rest = re.split(r"(?=, or |(?<!,) or )", sentence.removesuffix("."))
    choices = [each for each in rest if _FAILED not in each]
    if _FAILED in head and choices:
        head, choices[0] = head.partition(_FAILED)[0], choices[0].partition(" or ")[2].removeprefix("set ")
    return "".join([head.replace(_FAILED, "a setting"), *choices, "."])


def _example(attempts: Sequence[Attempt], source: Source) -> str:
    """The last replies of the first conversation that has any, masked as the source's steps would."""
    found = (each.turns for each in _conversations(attempts))
    spoken = [[turn for turn in turns if turn.text and not turn.masked] for turns in found]
    replies = [[turn for turn in turns if turn.role == Role.ASSISTANT] for turns in spoken]
    others = [[turn for turn in turns[len(turns) > 1 :] if turn.role == Role.UNKNOWN] for turns in spoken]
    texts: Sequence[str] = [turn.text for turn in next(filter(None, replies + others), [])[-_SHOWN_REPLIES:]]
    for step in source.masks if texts else ():
        texts = step.masked(texts, False)
    quoted = (excerpt(text.strip().replace("`", "'"), _SHOWN_CHARACTERS) for text in texts)
    return " and ".join(f'"{text}"' for text in quoted)


def _conversations(attempts: Sequence[Attempt]) -> Iterator[Conversation]:
    for _, found in attempts:
        if not isinstance(found, RecordError | FileError):
            yield from islice((each for each in found if isinstance(each, Conversation)), 1)
