"""ParlAI's two text formats, in which a line is a prompt with its reply and a conversation spans lines."""

import re
from itertools import pairwise
from typing import NamedTuple

from turnmill.core.limits import MAX_RECORD_BYTES
from turnmill.reading.formats.plain_text import TextLines
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.names import KNOWN, plain_name
from turnmill.reading.presets.preset import Chat, FilePreset, Found, Message, Numbered, head_lines, numbered
from turnmill.reading.problems import AmbiguityError, Reason, RecordError, refuse_too_many, too_large

_LINES_JUDGED = 2000
_NUMBERED = re.compile(r"(\d{1,9}) ([^\t]*)\t?([^\t]*)")
_KEYED = re.compile(r"(?:^|\t)(text|labels|episode_done):([^\t]*)")
_PERSONAS = ("your persona:", "partner's persona:")
_ESCAPES = {r"\n": "\n", r"\t": "\t", "__PIPE__": "|", "__SILENCE__": ""}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


class _Line(NamedTuple):
    messages: list[Message | RecordError]
    opens: bool = False
    closes: bool = False


def _fits(file: ShardFile) -> bool:
    """A numbered list never starts again, and dates or sums that open a table's rows seldom count up."""
    lines = [line.strip() for line in head_lines(file, _LINES_JUDGED)] if b"\t" in file.head else []
    if any(len({plain_name(cell) for cell in line.split("\t")} & KNOWN) > 1 for line in lines[:1]):
        return False  # a table's header
    counted = [found for line in lines if (found := _NUMBERED.match(line))]
    if 2 * len(counted) <= len(lines):
        return 2 * sum({"text", "labels"} <= dict(_KEYED.findall(line)).keys() for line in lines) > len(lines)
    numbers = [int(found[1]) for found in counted]
    starts_again = 1 in numbers[1:]
    if not any(found[3] for found in counted) or not (starts_again or counted[0][2].startswith(_PERSONAS)):
        return False
    if steps := [after - before for before, after in pairwise(numbers) if after != 1]:
        return 2 * steps.count(1) > len(steps)
    raise AmbiguityError(
        "has lines that all start with 1. Set `layout: turns` if that numbers them, as in ParlAI text, "
        "or `delimiter: tab` if it is part of a table's first column."
    )


def _read(file: ShardFile) -> Numbered:
    said: list[Message | RecordError] = []
    first, size, is_closed = 0, 0, False
    for number, text in numbered(TextLines(file), file):
        line = _parsed(text)
        if said and (line.opens or is_closed):
            yield first, _chat(said)
            said, first, size = [], 0, 0
        said += line.messages
        first, size, is_closed = first or number, size + len(str(text)), line.closes
        refuse_too_many(len(said), f"the conversation on line {first}")
        if size > MAX_RECORD_BYTES:
            raise too_large(f"the conversation on line {first}")
    if said:
        yield first, _chat(said)


def _chat(said: list[Message | RecordError]) -> Found | RecordError:
    error = next((each for each in said if isinstance(each, RecordError)), None)
    return error or [Chat(messages=[each for each in said if isinstance(each, dict)])]


def _parsed(line: str | RecordError) -> _Line:
    if isinstance(line, RecordError):
        return _Line([line])
    if counted := _NUMBERED.match(line):
        return _Line(_messages(counted[2], counted[3]), opens=counted[1] == "1")
    if fields := dict(_KEYED.findall(line)):
        is_done = fields.get("episode_done", "").lower() in ("true", "1")
        return _Line(_messages(fields.get("text", ""), fields.get("labels", "")), closes=is_done)
    return _Line([RecordError(Reason.MISSING_FIELD, "a line has neither a number nor `text:`")])


def _messages(prompt: str, replies: str) -> list[Message | RecordError]:
    """Bars separate replies that are equally good, of which the first is taken."""
    texts = (prompt, replies.split("|")[0])
    prompt, reply = (_ESCAPE.sub(lambda found: _ESCAPES[found[0]], each) for each in texts)
    lines = prompt.split("\n")
    persona = [line for line in lines if line.startswith(_PERSONAS)]
    asked = [line for line in lines if not line.startswith(_PERSONAS)]
    said = {"system": persona, "user": asked, "assistant": [reply]}
    return [{"role": role, "content": "\n".join(parts)} for role, parts in said.items() if any(parts)]


PARLAI = FilePreset("parlai", "ParlAI text", _fits, _read)
