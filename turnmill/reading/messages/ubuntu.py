"""The separators of the Ubuntu corpus, and the `|EOM|` of others that hold a conversation in one string."""

from typing import Any

from turnmill.reading.problems import refuse_too_many
from turnmill.reading.values import trimmed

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
    """Of a pair's side. Markers that end every turn end the text too, unless it only mentions them."""
    ends = (_END_OF_TURN, _END_OF_UTTERANCE)
    return isinstance(value, str) and (
        value.rstrip().endswith(ends) or separator_in(value) not in (None, *ends)
    )
