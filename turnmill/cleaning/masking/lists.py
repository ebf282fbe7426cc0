"""Finding the values that stand below their label: on the next line, in a list, or in a table's column.

The kinds then read each one as if it came right after the label, so none of them has to know of layouts.
"""
# ruff: noqa: RUF001  (the full-width signs are meant)

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from turnmill.cleaning.masking.kinds import NUMBER_LABEL, SECRET_LABEL, Span

_LABELS = f"{SECRET_LABEL}|{NUMBER_LABEL}"


def _opening(labels: str, repeat: str = "*") -> str:
    """A label whose values come on later lines, within brackets, or after a plural.

    It may go on a little, as in "API keys for the staging server are".
    """
    tail = rf"""(?: (?:for|of|at|on|to)(?: [\w -]{repeat})?| is| are)?[\\"'`*_ ]{repeat}"""
    return (
        rf"(?i:({labels})(?:[ _-]?number)?"
        rf"(?:s?{tail}(?:(?:[:：=][*_ ]{repeat}(?:[|>]-?)?)?\r?(?:\n|$)|[:：=] *\[)|s(?::| are:?) ))"
    )


def _heading(labels: str) -> str:
    return rf"""(?i:({labels})(?:[ _-]?(?:number|no\.?|#))?s?(?:[ _]?[0-9]| \([a-z ]+\))?)["`* ]{{0,4}}"""


def _hint(labels: str) -> str:
    return rf"{_opening(labels)}|{_heading(labels)}(?:[|│\t]|[,;][^ ]|  |\r?(?:\n|$))"


LIST_HINT = _hint(_LABELS)
SECRET_LIST_HINT, NUMBER_LIST_HINT = _hint(SECRET_LABEL), _hint(NUMBER_LABEL)
# Python would take quadratic time over the open repeats that are fastest for RE2.
_OPENING = _opening(_LABELS, "{0,40}")

_IN_BRACKETS = re.compile(r""""[^"\n]*"|'[^'\n]*'|\d+|\]""")
_IN_LINE = re.compile(r"(?!and |or )[^\s,;](?:(?! and | or )[^\n,;])*+")
_LINE = re.compile(
    r"(?m)^[ \t>]*+(?P<bullet>(?:[-*+•]|\d{1,3}[.)]) ++)?"
    r"(?P<name>[*_]*+[^\W\d][\w .@-]{0,40}+[*_]*+:[*_]*+ ++)?(?P<value>[^\r\n]*+)"
)
# Without a colon, a label must be a heading.
_HEADING = re.compile(r'["#*_ ]*+(?=[^a-z])(?:\w+ ){0,2}\w*')
_STATEMENT = re.compile(r"\s*(?:if|elif|while|for|with|case|class|except) ")
# A terminal does not show the password that is typed, so the next line is a prompt or a line of a log.
# Nor is the rule under a heading a value, or the path of the file that holds one.
_NO_VALUE = re.compile(r"[\w.-]++@[\w.-]++:[~/]|\d{4}-\d\d-\d\d[T ]\d\d:|\W*+$|\.\.?/")
# A form lists its complaints under the name of each field.
SENTENCE = re.compile("[A-Za-z]{2} [a-z]{2}")

# What parts the cells of Markdown, a database's shell, TSV, CSV and a printed data frame. In code and in
# prose, a space follows a comma.
_SPACES = re.compile("(  ++)")
_BORDERS = [
    *map(re.compile, (r"\\\||([|│])", r"(\t)")),
    *(re.compile(rf'(?<![^,;\n])"(?:[^"\n]|"")*+"|({sign}(?! ))') for sign in ",;"),
    _SPACES,
]
# A label may end a longer name, as in `work_phone` or `workPhone`, but not a word such as `iPhone`.
_NAME_START = r"\w+_|[A-Z]?[a-z]{2,}(?=[A-Z])|(?i:tele|cell)|[^ -~]*"
_COLUMN_HEADING = re.compile(rf"""["`*]*+(?:\w+[ .-]){{0,2}}(?:{_NAME_START}){_heading(_LABELS)}""")
_LONGEST_HEADING = 100
_ROW = re.compile(r"\r?\n([^\r\n]++)")
_RULE = re.compile(r"[\W_]*+")
# Markdown has a rule below its headings only, and that has bars.
_TOP_RULE = re.compile(r"[^\w|│]*+")


class Item(NamedTuple):
    label: str
    start: int
    stop: int
    is_cell: bool = False  # then it is known to hold nothing but the value


def labelled_items(text: str, lines: Sequence[Span]) -> list[Item]:
    """The values that the labels in these lines introduce. A list ends at the next label, at the latest."""
    pattern = re.compile(_OPENING)
    openings = [found for line in lines for found in pattern.finditer(text, *line) if _is_label(found, line)]
    limits = [*(each.start() for each in openings[1:]), len(text)]
    listed = (
        Item(opening[1], *span)
        for opening, limit in zip(openings, limits, strict=False)
        for span in _values(opening, limit)
    )
    return [*listed, *_labelled_cells(text, lines)]


def _is_label(opening: re.Match[str], line: Span) -> bool:
    if opening.end() < line[1] or opening[0].endswith("["):
        return True
    if re.search("[:：=]| is| are", opening[0]):
        return not _STATEMENT.match(opening.string, line[0])
    return bool(_HEADING.fullmatch(opening.string, line[0], opening.end(1)))


def _values(opening: re.Match[str], limit: int) -> Iterator[Span]:
    text, start = opening.string, opening.end()
    if opening[0].endswith("["):
        for found in _IN_BRACKETS.finditer(text, start, limit):
            if found[0] == "]":
                return
            if not SENTENCE.search(found[0]):
                yield found.span()
    elif text.startswith("\n", start):
        is_plural = re.match(r"(?i)(?:[ _-]?number)?s", text[opening.end(1) : start])
        yield from _values_below(text, start + 1, limit, bool(is_plural))
    else:
        end = text.find("\n", start, limit)
        yield from (found.span() for found in _IN_LINE.finditer(text, start, limit if end < 0 else end))


def _values_below(text: str, start: int, limit: int, is_plural: bool) -> Iterator[Span]:
    """All the items of a list with bullets. Without those, the next line, or a plural's next paragraph."""
    has_bullets = None
    for line in _LINE.finditer(text, start, limit):
        if not line["name"] and (not line["value"].strip() or line["value"].startswith("```")):
            if has_bullets is False:
                return
            continue
        if has_bullets and not line["bullet"]:
            return
        has_bullets = bool(line["bullet"])
        # Under a plural, a name says whose the value is. Elsewhere it is the label of something else.
        if (is_plural or not line["name"]) and not _NO_VALUE.match(line["value"]):
            yield line.span("value")
        if not (has_bullets or is_plural):
            return


def _labelled_cells(text: str, lines: Sequence[Span]) -> Iterator[Item]:
    """The cells below those headings that are labels. A table ends at a line with no border."""
    end = 0
    for line in lines:
        for border in _BORDERS if line[0] >= end else ():
            labels, at = _column_labels(text, line, border), line[1]
            while any(labels) and (row := _ROW.match(text, at)):
                cells, at = _cells(text, row.span(1), border), row.end()
                if not _RULE.fullmatch(row[1]):
                    if len(cells) == 1:
                        break
                    yield from _below(labels, cells, border)
                end = at


def _column_labels(text: str, line: Span, border: re.Pattern[str]) -> list[str]:
    """The label that each cell ends in, if the line heads a table. Within one, `password` is only a name."""
    cells = [text[start:stop].strip() for start, stop in _cells(text, line, border)]
    found = (len(each) < _LONGEST_HEADING and _COLUMN_HEADING.fullmatch(each) for each in cells)
    labels = [each[1] if each else "" for each in found]
    # Aligned declarations and listings of settings start with a name.
    if sum(map(bool, cells)) < 2 or not any(labels) or (border is _SPACES and labels[not cells[0]]):
        return []
    above = text.rfind("\n", 0, max(line[0] - 1, 0)) + 1, max(line[0] - 1, 0)
    is_first = _TOP_RULE.fullmatch(text, *above) or len(_cells(text, above, border)) != len(cells)
    return labels if is_first else []


def _below(labels: Sequence[str], cells: Sequence[Span], border: re.Pattern[str]) -> Iterator[Item]:
    """Where a row has too few or too many cells, its columns may count from either end."""
    if border is _SPACES and len(cells) > len(labels):
        cells = cells[-len(labels) :]  # a data frame's index has no heading
    is_regular = len(cells) == len(labels)
    for step in (1,) if is_regular else (1, -1):
        pairs = zip(labels[::step], cells[::step], strict=False)
        yield from (Item(label, *cell, is_regular) for label, cell in pairs if label)


def _cells(text: str, line: Span, border: re.Pattern[str]) -> list[Span]:
    borders = (found.span() for found in border.finditer(text, *line) if found[1])
    edges = [line[0], *chain.from_iterable(borders), line[1]]
    return list(zip(edges[::2], edges[1::2], strict=True))
