"""Transcripts of meetings and recordings: subtitles, and the text files of Otter and Teams."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from turnmill.reading import names
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.names import plain_name
from turnmill.reading.presets.preset import Chat, FilePreset, Numbered, head_lines, text_lines
from turnmill.reading.problems import FileError, LeftOut

# WebVTT and SRT, as Zoom, Teams and transcription tools write them. A file is one conversation.

_TIMING = re.compile(r"\s*(?:(\d{1,4}):)?(\d\d?):(\d\d?)(?:[.,](\d{1,3}))?\s*-->\s*\d")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]+)>")
_TAG = re.compile(r"</?(?:[biuvc]|font|ruby|rt|lang)\b[^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")
_CHANGE = re.compile(r"(>>|[-\u2013](?!\d))>*\s*")
_LABEL = re.compile(
    r"\[([^\[\]]{1,60})\]:\s*|\[(?i:(speaker[ _]?\w+))\]\s*|([^:\[\]]{1,60})[:\uff1a](?:\s+|$|(?<=\uff1a))"
)
_SOUND = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|[♪♫].*")
_SENTENCE_END = tuple(".?!\"'…。\uff1f\uff01")


class _Caption(NamedTuple):
    voice: str | None
    change: str  # the mark for another speaker, if it has one
    text: str


def _is_subtitles(file: ShardFile) -> bool:
    lines = head_lines(file, 2) or [""]
    is_numbered = lines[0].strip().isdecimal()
    return lines[0].startswith("WEBVTT") or any(map(_TIMING.match, lines[is_numbered : is_numbered + 1]))


def _read_subtitles(file: ShardFile) -> Numbered:
    if not _is_subtitles(file) and file.head.strip():
        raise FileError("starts with neither WEBVTT nor the times of a cue, as subtitles do.")
    cues = [[*_captions(text)] for _, text in sorted(_cues(file), key=lambda cue: cue[0])]
    speakers = _speakers(cues)
    has_names = bool(speakers) or any(line.voice for lines in cues for line in lines)
    changes = {line.change for lines in cues for line in lines} - {""}
    if cues and not has_names and not changes:
        raise FileError(
            "is a subtitle file that names no speakers and marks no change of speaker, so it has no turns. "
            "Export it with speakers' names, or leave it out of `path`."
        )
    # A film has dashes only where two people share a cue. Elsewhere, each sentence may be another's.
    is_film = not has_names and ">>" not in changes
    turns: list[tuple[str | None, list[str]]] = []
    left_out: list[LeftOut] = []
    for lines in cues:
        for at, (voice, change, text) in enumerate(lines):
            if not voice and (label := _LABEL.match(text)) and _name(label) in speakers:
                voice, text = _name(label), text[label.end() :]
            is_new = is_film and not at and turns and "".join(turns[-1][1][-1:]).endswith(_SENTENCE_END)
            if voice or change or is_new or not turns:
                turns.append((voice, []))
            if _SOUND.fullmatch(text):
                left_out.append(LeftOut.NOTICE)
            elif text:
                turns[-1][1].append(text)
    messages = [{"speaker": speaker, "content": " ".join(texts)} for speaker, texts in turns if texts]
    yield 1, [Chat(messages=messages, id=file.shard.name), *left_out]


def _cues(file: ShardFile) -> Iterator[tuple[float, list[str]]]:
    """Each cue's start and text. What lies between cues is a cue's number, a note or a style."""
    text: list[str] | None = None
    start, shown = 0.0, ""
    for _, line in chain(text_lines(file), [(0, "")]):
        timing = _TIMING.match(line)
        if text is not None and (timing or not (line.strip() or (line and not text))):
            yield start, text[:-1] if timing and text and text[-1].strip().isdecimal() else text
            text = None
        if timing:
            hours, minutes, seconds, fraction = timing.groups("0")
            start, text = (int(hours) * 60 + int(minutes)) * 60 + float(f"{seconds}.{fraction}"), []
        elif text is not None and line != shown:
            text.append(line)
            # Captions that appear word by word repeat each line in the next cues.
            shown = _TAG.sub("", line) if "<c>" in line else shown


def _captions(text: list[str]) -> Iterator[_Caption]:
    for line in text:
        first, *others = _VOICE.split(line)
        for voice, tagged in [(None, first), *zip(others[::2], others[1::2], strict=True)]:
            words = html.unescape(_TAG.sub("", tagged)).strip()
            if voice:
                yield _Caption(html.unescape(voice), "", words)
            elif change := _CHANGE.match(words):
                yield _Caption(None, change[1], words[change.end() :])
            elif words:
                yield _Caption(None, "", words)


def _speakers(cues: list[list[_Caption]]) -> set[str]:
    """The words before a colon that are names, and not the start of a sentence such as `One thing:`."""
    if any(line.voice for lines in cues for line in lines):
        return set()
    openers = [label for lines in cues if lines and (label := _LABEL.match(lines[0].text))]
    counts = Counter(_name(label) for label in openers)
    # Zoom labels every cue, with whatever name a person has typed.
    found = set(counts) if len(openers) == len(cues) else {name for name in counts if counts[name] > 1}
    for name in (_name(label) for lines in cues for line in lines if (label := _LABEL.match(line.text))):
        words = [word for word in name.split() if word not in names.NAME_PARTICLES]
        if 0 < len(words) <= 4 and name[0].isalpha() and not any(word[0].islower() for word in words):
            found.add(name)
    return {name for name in found if plain_name(name) not in names.NOT_LABELS}


def _name(label: re.Match[str]) -> str:
    return (label[1] or label[2] or label[3]).strip()


SUBTITLES = FilePreset("subtitles", "subtitles", _is_subtitles, _read_subtitles)


# Transcripts as Otter and Teams save them as text: a line with a name and a time, then the words.

_HEADING = re.compile(r"(?:(\S[^\t:]{0,59}?) {2,9})?(?:\d\d?:)?\d{1,3}:\d\d\s*")
_NOTICE = re.compile(r"Transcribed by https://otter\.ai\s*|.{1,60} (started|stopped) transcription\s*")
# The title, the keywords and the list of speakers.
_MOST_LINES_ABOVE = 8


def _is_otter(file: ShardFile) -> bool:
    lines = head_lines(file)
    places = [at for at, line in enumerate(lines) if (found := _HEADING.fullmatch(line)) and found[1]]
    if len(places) < 2 or places[0] > _MOST_LINES_ABOVE or places[1] == places[0] + 1:
        return False
    return 6 * len(places) >= len(lines) - places[0]


def _read_otter(file: ShardFile) -> Numbered:
    turns: list[tuple[str | None, list[str]]] = []
    left_out = []
    for _, line in text_lines(file):
        if heading := _HEADING.fullmatch(line):
            turns.append((None if heading[1] == "Unknown Speaker" else heading[1], []))
        elif turns and not _NOTICE.fullmatch(line):
            turns[-1][1].append(line)
        elif line.strip():
            left_out.append(LeftOut.NOTICE)
    if left_out and not turns:
        raise FileError("has no line with a name and a time, such as `Ana  0:07`.")
    messages = [{"speaker": speaker, "content": "\n".join(lines)} for speaker, lines in turns]
    yield 1, [Chat(messages=messages, id=file.shard.name), *left_out]


OTTER = FilePreset("otter", "an Otter transcript", _is_otter, _read_otter)
