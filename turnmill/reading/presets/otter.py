"""Transcripts as Otter and Teams save them as text: a line with a name and a time, then the words."""

import re

from turnmill.reading.presets.preset import Chat, FilePreset, LeftOut, Numbered, ShardFile
from turnmill.reading.presets.shared.files import head_lines, text_lines
from turnmill.reading.problems import FileError

_HEADING = re.compile(r"(?:(\S[^\t:]{0,59}?) {2,9})?(?:\d\d?:)?\d{1,3}:\d\d\s*")
_NOTICE = re.compile(r"Transcribed by https://otter\.ai\s*|.{1,60} (started|stopped) transcription\s*")
# The title, the keywords and the list of speakers.
_MOST_LINES_ABOVE = 8


def _fits(file: ShardFile) -> bool:
    lines = head_lines(file)
    places = [at for at, line in enumerate(lines) if (found := _HEADING.fullmatch(line)) and found[1]]
    if len(places) < 2 or places[0] > _MOST_LINES_ABOVE or places[1] == places[0] + 1:
        return False
    return 6 * len(places) >= len(lines) - places[0]


def _read(file: ShardFile) -> Numbered:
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


PRESET = FilePreset("otter", "an Otter transcript", _fits, _read)
