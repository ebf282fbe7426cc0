"""Deciding how a source is read, once and before any worker reads it.

Where that takes a setting, each one that the message would suggest is tried first.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice
from typing import Any

import yaml

from turnmill.config import Fields, Reading, Source
from turnmill.core.blocks import Role
from turnmill.core.errors import ShardError, TurnmillError
from turnmill.core.terminal import excerpt
from turnmill.reading.detection.decision import SAMPLE_RECORDS, Attempt, Decision
from turnmill.reading.detection.sample import Sample, is_scalar
from turnmill.reading.formats.batches import Format
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.layouts.building import Conversation
from turnmill.reading.layouts.checks import refuse_html
from turnmill.reading.names import LANGUAGES
from turnmill.reading.opening import OpenShard, SideFile, format_of, is_plain_text, open_with, records_of
from turnmill.reading.preset_reader import PresetFile, layout_of_preset, record_preset
from turnmill.reading.problems import AmbiguityError, FileError, LeftOut, Reason, RecordError, blaming
from turnmill.reading.settings import refuse_unused_settings
from turnmill.reading.shards import Shard
from turnmill.reading.user_records import batch_of, converted
from turnmill.reading.values import spelled
from turnmill.storage.files import Files

_SAMPLED_FILES = 32
# A file of a preset's own format is read whole.
_SAMPLED_PRESET_FILES = 4
_SEARCHED_FOR_FIELDS = 2_000
# How far to look for a day above 12, or for a third class.
_SEARCHED_RECORDS = 500_000


def decided(
    source: Source,
    shards: Sequence[Shard],
    files: Files,
    wanted: Sequence[str] = (),
    stored: Sequence[Reading] | None = None,
) -> Source:
    """The source with its stored readings, and any more that these new shards need. Raises ShardError.

    Its first records decide, whichever files they are in. The starts of some other files may add shapes.
    `stored` is None for a source that has never been read.
    """
    source = source.with_decision(stored or ())
    if source.pubsub:
        return source
    return _trying_suggestions(source, lambda each: _decided(each, shards, files, wanted, stored is None))


def _decided(
    source: Source, shards: Sequence[Shard], files: Files, wanted: Sequence[str], is_new: bool
) -> tuple[Source, list[Attempt]]:
    """The source with its readings, and what those make of its first records."""
    decision = Decision(source, wanted)
    by_extension = {posixpath.splitext(shard.name)[1]: shard for shard in reversed(shards)}
    chosen = {*by_extension.values(), *shards[:8], *shards[:: len(shards) // _SAMPLED_FILES + 1]}
    sampled = list(_opened([shard for shard in shards if shard in chosen], decision, files))
    # An export's preset comes first, since it says which of the files hold no conversations.
    for file, found in sampled:
        preset = record_preset(list(islice(_records(file, found, source), 1)), source)
        if preset and preset.side_files:
            decision.add(layout_of_preset(preset.name, decision.placeholder))
    has_records = not all(is_plain_text(*each) for each in sampled)
    first = _opened(shards[:SAMPLE_RECORDS], decision, files)
    tried = _decide_by((each for each in first if not (has_records and is_plain_text(*each))), decision)
    for file, _ in sorted(sampled, key=lambda each: is_plain_text(*each)):
        try:
            open_with(decision, file.shard, files, checks_order=True)
        except ShardError as error:  # reading the file will report any other problem
            if isinstance(error.__cause__, AmbiguityError):
                raise
    for file, found in [each for each in sampled if isinstance(each[1], PresetFile)][:_SAMPLED_PRESET_FILES]:
        with suppress(FileError, ShardError):
            attempts = map(decision.attempt, records_of(file, found, source))
            tried += [
                (file.shard.path, each) for each in islice(filter(_has_turns, attempts), SAMPLE_RECORDS)
            ]
    _refuse_unsettled(tried, 0 if is_new else source.max_rejected)
    if source.layout == "auto" and not has_records and [each.name for each in decision.layouts] == ["text"]:
        _refuse_translations([file for file, _ in sampled])
    if is_new and sampled:
        with blaming(sampled[0][0].shard.path):
            refuse_unused_settings(source, decision.layouts)
            _refuse_html([each for _, each in tried])
    return source.with_decision(decision.readings), [each for _, each in tried]


def decided_by_records(source: Source, records: Sequence[Any], name: str) -> Source:
    """The source with the readings that these records, which a pipeline holds in memory, need."""
    return _trying_suggestions(source, lambda each: _decided_by_records(each, records, name))


def _decided_by_records(source: Source, records: Sequence[Any], name: str) -> tuple[Source, list[Attempt]]:
    decision = Decision(source, source.wanted, in_files=False)
    with blaming(name):
        records = list(converted(batch_of(records, name), source.reader).values())
        tried = decision.attempts(records)
        if not source.decided:
            refuse_unused_settings(source, decision.layouts)
            _refuse_html([] if decision.is_stream else tried)
    if not decision.is_stream:
        _refuse_unsettled([(name, each) for each in tried], source.max_rejected if source.decided else 0)
    return source.with_decision(decision.readings), tried


def field_names(opened: OpenShard, decision: Decision) -> list[str]:
    """The fields with one value in a file's first records and their messages, as `keep` names them."""
    records = islice(records_of(opened.file, opened.format, decision.source), _SEARCHED_FOR_FIELDS)
    holders: list[Any] = []
    for record in records:
        layout, found = decision.attempt(record)
        for each in () if isinstance(found, RecordError | FileError) else islice(found, SAMPLE_RECORDS):
            if isinstance(each, Conversation):
                holders += [
                    each.record if layout.preset else record,
                    *(turn.message for turn in each.turns[:9]),
                ]
        if len(holders) > _SEARCHED_FOR_FIELDS:
            break
    sample = Sample([each for each in holders if isinstance(each, dict)], decision.source)
    said = {
        path for each in decision.layouts for path in (each.text, each.continuation, *(each.context or ()))
    }
    paths = (path for path, found in sample.fields.items() if any(map(is_scalar, found)) and path not in said)
    return [spelled(path) for path in sorted(paths, key=len)]


def _refuse_unsettled(tried: Sequence[tuple[str, Attempt]], tolerated: float) -> None:
    """Stop if more than this share of the first records need a setting. Workers only reject such records."""
    found = [(place, path, each.found) for place, (path, each) in enumerate(tried)]
    unsettled = [(place, path, error) for place, path, error in found if isinstance(error, AmbiguityError)]
    if len(unsettled) > tolerated * len(tried):
        place, path, error = unsettled[0]
        error.place, before = place, sum(path == other for other, _ in tried[:place])
        raise ShardError(path, f"{error} See record {before + 1}.") from error


def _refuse_html(tried: Sequence[Attempt]) -> None:
    """How messages are stored is true of a whole source, so no single record can show it."""
    read = [each for each in tried if isinstance(each.found, list) and each.layout.name != "text"]
    if read and read[0].layout.is_trained_on:
        refuse_html((turn for each in _conversations(read) for turn in each.turns), read[0].layout)


def _has_turns(tried: Attempt) -> bool:
    return not (isinstance(tried.found, list) and all(isinstance(each, LeftOut) for each in tried.found))


def _opened(shards: Iterable[Shard], decision: Decision, files: Files) -> Iterator[tuple[ShardFile, Format]]:
    for shard in shards:
        with suppress(FileError, ShardError):
            file = ShardFile(shard, files, decision.source.encoding)
            if (found := format_of(file, decision)) and not isinstance(found, SideFile):
                yield file, found


def _records(file: ShardFile, found: Format, source: Source) -> Iterator[Any]:
    """Reading the file will say what is wrong with it, unless it proves to be no data."""
    with suppress(FileError, ShardError):
        yield from () if isinstance(found, PresetFile) else records_of(file, found, source)


def _decide_by(opened: Iterable[tuple[ShardFile, Format]], decision: Decision) -> list[tuple[str, Attempt]]:
    """Gives what becomes of each of the first records, after the path of its file."""
    later = ((file.shard, each) for file, found in opened for each in _records(file, found, decision.source))
    sample, given = list(islice(later, SAMPLE_RECORDS)), [*decision.layouts]
    try:
        searched = (record for _, record in islice(later, _SEARCHED_RECORDS))
        tried = decision.attempts([record for _, record in sample], searched)
    except FileError as error:
        unfit = (shard for shard, each in sample if not decision.attempt(each).is_fit)
        raise ShardError(next(unfit, sample[0][0]).path, str(error)) from error
    if sample and sample[0][0] != sample[-1][0]:
        # Only a single file can show that rows have no order but its own, so the first one is asked again.
        decision.layouts = [
            each for each in decision.layouts if each.preset or each.order != () or each in given
        ]
    return [(shard.path, each) for (shard, _), each in zip(sample, tried, strict=True)]


def _refuse_translations(texts: Sequence[ShardFile]) -> None:
    """Refuse two texts with as many lines whose names differ only in a language: they are a translation."""
    for one, other in combinations(texts, 2):
        words = [set(re.split(r"[\W_]+", each.shard.name.lower())) for each in (one, other)]
        differing = words[0] ^ words[1]
        if differing and differing <= {*LANGUAGES} and _lines(one) == _lines(other):
            raise ShardError(
                one.shard.path,
                f"and {other.shard.name} look like the two sides of a translation. Join them into pairs with "
                "`paste SOURCE TARGET > pairs.tsv`, or set `layout: text` to read each line as a statement.",
            )


def _lines(file: ShardFile) -> int:
    with blaming(file.shard.path):
        return sum(chunk.count(b"\n") for chunk in file.lines(0, file.shard.size))


# A message offers only the settings that work, each with what it would train on.


# As `problems.setting` writes them. Settings that are joined by "and" go together.
_SETTING = r"`(fields\.\w+|layout|preset|ignore|skip|dates|history|html): ([^`]+)`"
_SUGGESTION = re.compile(rf"{_SETTING}(?: and {_SETTING})*")
_CLAUSE = re.compile(r"(?:`[^`]*`|'[^'\n]{0,80}'|.)+?(?:\.(?= [A-Z])|$)", re.DOTALL)
_FAILED = "\0"
_SHOWN_REPLIES, _SHOWN_CHARACTERS = 2, 48


# Gives the source with its readings, and what those make of its first records. Raises ShardError.
_Decide = Callable[[Source], tuple[Source, list[Attempt]]]


def _trying_suggestions(source: Source, decide: _Decide) -> Source:
    try:
        return decide(source)[0]
    except ShardError as stop:
        raise _with_suggestions_tried(stop, source, decide) from stop.__cause__


def _with_suggestions_tried(stop: ShardError, source: Source, decide: _Decide) -> ShardError:
    blamed = stop.__cause__.place if isinstance(stop.__cause__, AmbiguityError) else 0

    def tried(suggestion: re.Match[str]) -> str:
        try:
            _, attempts = decide(_with_settings(source, suggestion[0]))
        except ShardError as other:  # a second question does not make the answer to the first one wrong
            is_next = isinstance(other.__cause__, AmbiguityError) and other.problem != stop.problem
            return suggestion[0] if is_next else _FAILED
        except (TurnmillError, yaml.YAMLError):
            return _FAILED
        errors = [each.found for each in attempts if isinstance(each.found, RecordError)]
        if 2 * sum(error.reason != Reason.MEDIA for error in errors) > len(attempts):
            return _FAILED
        # Rows are only sorted once they are gathered.
        if "`fields.order:" in suggestion[0] or not source.is_trained_on:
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
