"""The tokens, separators and labels that mark the turns of a conversation that is held in one string."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from turnmill.core.limits import MAX_UTTERANCES
from turnmill.reading.problems import refuse_too_many
from turnmill.reading.values import trimmed

# Chats that a model's template has rendered into one string, taken apart again.


class _Template(NamedTuple):
    opens: re.Pattern[str]
    closes: re.Pattern[str]


# DeepSeek writes its tokens with wide bars, and low blocks for spaces.
_BEGIN = r"<s>|<bos>|<\|(?:begin_of_text|startoftext)\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>"
_END = r"</s>|<eos>|<\|(?:end|endoftext|end_of_text)\|>|<\uff5cend\u2581of\u2581sentence\uff5c>"
# What a server or a template may leave at the end of a reply.
_END_OF_REPLY = rf"{_END}|<\|(?:im_end|eo[tm]_id|return|END_OF_TURN_TOKEN)\|>|<end_of_turn>|<pad>"
END_TOKEN = rf"(?:(?:{_END_OF_REPLY})\s*){{1,20}}$"
# What opens a turn, with its speaker in a group, and what closes one.
_TOKENS = (
    (r"<\|im_start\|> ?(\w+)(?:<\|im_sep\|>)?", r"<\|im_end\|>"),  # ChatML
    (r"<\|(?:start_header_id|header_start)\|>(\w+)<\|\w+\|>", r"<\|eo[tm](?:_id)?\|>"),  # Llama 3 and 4
    (r"<start_of_turn>(\w+)", r"<end_of_turn>"),  # Gemma
    (r"(?:\[|<<)(/?INST|SYS|SYSTEM_PROMPT)(?:\]|>>)|<<(/SYS)>>", r"\[/SYSTEM_PROMPT\]"),  # Llama 2, Mistral
    (r"<[|\uff5c]((?i:system|user|prompter|assistant|observation))[|\uff5c]>", _END),  # Zephyr, Phi, DeepSeek
    (r"(?=(Below) is an instruction that describes a task)|(?m:^)### (Instruction|Input|Response):", _END),
)
_SPEAKERS = {
    **dict.fromkeys(("SYS", "SYSTEM_PROMPT", "Below"), "system"),
    **dict.fromkeys(("INST", "/SYS", "Instruction", "Input"), "user"),
    **dict.fromkeys(("/INST", "Response"), "assistant"),
}
# For Arrow, which need show Python only the texts that start like this.
MAY_BE_RENDERED = r"^[\s\pZ]*(<|\[|### |Below is)"
_START = re.compile(rf"(?:\s|{_BEGIN})*+")
_TEMPLATES = [
    _Template(re.compile(opens), re.compile(f"{closes}|{_BEGIN}|{_END}")) for opens, closes in _TOKENS
]
_END_TOKEN = re.compile(END_TOKEN)
_ANY_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]{2,40}[|\uff5c]>")
_CHARACTERS_JUDGED = 20_000


def rendered_turns(text: str) -> list[tuple[str, str]]:
    """The speaker and the words of each turn. There are none unless the text starts with a turn's token."""
    return _turns(text, template) if (template := _template_of(text)) else []


def rendered_pair(prompt: str, reply: str) -> list[tuple[str, str]]:
    """The turns of a rendered prompt and its reply. The prompt must stop where a turn starts or ends."""
    if (template := _template_of(prompt)) is None:
        return []
    turns = _turns(prompt, template)
    speaker, words = turns[-1]
    if _template_of(reply) == template and words.strip():
        return turns + _turns(reply, template)
    reply = _without_closers(reply, template.closes)
    if not words.strip():
        return [*turns[:-1], (speaker, reply)] if len(turns) > 1 else []
    is_closed = _without_closers(prompt, template.closes) != prompt
    return [*turns, ("assistant", reply)] if is_closed else []


def without_end_token(text: str) -> str:
    """After `<s>`, `</s>` is HTML."""
    return text if "<s>" in text else _END_TOKEN.sub("", text)


def is_rendered(text: object) -> bool:
    return isinstance(text, str) and len(rendered_turns(text)) > 1


def looks_rendered(text: object) -> bool:
    """Whether a template rendered the text, even a template that is not known."""
    if not isinstance(text, str):
        return False
    start = text[:_CHARACTERS_JUDGED].lstrip()
    return is_rendered(text) or bool(_ANY_TOKEN.search(start[:60]) and len(_ANY_TOKEN.findall(start)) > 3)


def _template_of(text: str) -> _Template | None:
    start = _start(text)
    return next((each for each in _TEMPLATES if each.opens.match(text, start)), None)


def _start(text: str) -> int:
    return len(match[0]) if (match := _START.match(text)) else 0


def _turns(text: str, template: _Template) -> list[tuple[str, str]]:
    found = _without_stray_inputs(template.opens.finditer(text, _start(text)))
    marks = list(islice(found, MAX_UTTERANCES + 1))
    refuse_too_many(len(marks), "a rendered chat")
    stops = [*(mark.start() for mark in marks[1:]), len(text)]
    return [
        (_speaker(mark), _without_closers(text[mark.end() : stop], template.closes))
        for mark, stop in zip(marks, stops, strict=True)
    ]


def _without_stray_inputs(marks: Iterable[re.Match[str]]) -> Iterator[re.Match[str]]:
    """Once there is an instruction, `### Input:` anywhere but straight after one is a heading in the text."""
    last, is_instructed = "", False
    for mark in marks:
        name = mark[mark.lastindex or 0]
        if name != "Input" or last == "Instruction" or not is_instructed:
            last, is_instructed = name, is_instructed or name == "Instruction"
            yield mark


def _speaker(mark: re.Match[str]) -> str:
    name = mark[mark.lastindex or 0]
    return _SPEAKERS.get(name, name)


def _without_closers(words: str, closes: re.Pattern[str]) -> str:
    """The words without the closing tokens at their end. `</s>` within a turn may be HTML."""
    stop = len(words)
    for token in reversed(list(closes.finditer(words))):
        if words[token.end() : stop].strip():
            break
        stop = token.start()
    return words[:stop]


# The separators of the Ubuntu corpus, and the `|EOM|` of others that hold a conversation in one string.

# A turn has one or more utterances.
_END_OF_TURN, _END_OF_UTTERANCE = "__eot__", "__eou__"
_SEPARATORS = ("|EOM|", _END_OF_TURN, _END_OF_UTTERANCE)
# For Arrow, which need show Python only the texts that have one.
MAY_BE_SEPARATED = r"__eo[tu]__|\|EOM\|"
# Plain names of fields that answer only where they end in a separator.
NEXT_UTTERANCE = ("utterance", "groundtruthutterance")


def pieces_of(text: str, separator: str) -> list[str]:
    """The turns between the separators, less the empty ones."""
    if separator == _END_OF_UTTERANCE and _END_OF_TURN in text:
        separator = _END_OF_TURN
    refuse_too_many(text.count(separator), "a transcript")
    pieces = text.split(separator)
    if separator == _END_OF_TURN:
        pieces = [" ".join(map(trimmed, pieces_of(piece, _END_OF_UTTERANCE))) for piece in pieces]
    return [piece for piece in pieces if trimmed(piece)]


def separator_in(text: str) -> str | None:
    return next((each for each in _SEPARATORS if each in text), None)


def is_separated(value: Any) -> bool:
    """Whether a pair's side has separators. One that ends every turn must also end the text."""
    ends = (_END_OF_TURN, _END_OF_UTTERANCE)
    return isinstance(value, str) and (
        value.rstrip().endswith(ends) or separator_in(value) not in (None, *ends)
    )


# Anthropic's hh-rlhf, in which only a label after a blank line starts a turn.

HH_RLHF_OPENING = "\n\nHuman:"
HH_RLHF_LABEL = re.compile(r"(?:\A\s*|\n\n)(?P<colon>Human|Assistant):")
