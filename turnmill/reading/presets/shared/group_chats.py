"""Channels and message threads, which run for years and have to be cut into conversations."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from turnmill.core.limits import MAX_CHAT_MESSAGES
from turnmill.reading.presets.preset import LeftOut, Numbered, Object, Row
from turnmill.reading.problems import Reason, RecordError

# So that a pause near the start does not cut off a piece too short to be of use.
_SHORTEST_PIECE = 10


class Post(NamedTuple):
    time: int  # in microseconds
    speaker: str | None
    text: str | LeftOut
    thread: str | None = None  # a conversation of its own
    channel: str | None = None  # where the message names it, and its file may mix several
    has_media: bool = False
    is_bot: bool = False
    number: int = 0
    record: Any = None


def pieces_of(posts: Iterable[Post]) -> Iterator[tuple[list[Post], bool]]:
    """A long chat cut at its longest pauses, each piece with whether there was a cut."""
    held: list[Post] = []
    is_cut = False
    for post in posts:
        held.append(post)
        if len(held) > MAX_CHAT_MESSAGES:
            places = reversed(range(_SHORTEST_PIECE, len(held)))
            cut = max(places, key=lambda at: abs(held[at].time - held[at - 1].time))
            yield held[:cut], True
            held, is_cut = held[cut:], True
    if held:
        yield held, is_cut


def read_channel(
    messages: Iterable[tuple[int, Any]], channel: str, post_of: Callable[[Object], Post]
) -> Numbered:
    """A row for each message, so that the files of one channel or thread come together."""
    errors: list[tuple[int, RecordError]] = []

    def posts() -> Iterator[Post]:
        for number, message in messages:
            try:
                if isinstance(message, RecordError):
                    raise message
                if not isinstance(message, dict):
                    raise RecordError(Reason.WRONG_TYPE, "a message is not an object")
                yield post_of(Object(message))._replace(number=number, record=message)
            except RecordError as error:
                errors.append((number, error))

    for piece, is_cut in pieces_of(posts()):
        blind = _answers_to_media(piece)
        for post in piece:
            name = post.thread or (post.channel or channel) + f"/{piece[0].time}" * is_cut
            said = LeftOut.AFTER_MEDIA if post.number in blind else post.text
            row = Row(id=name, order=post.time, speaker=post.speaker, content=said, record=post.record)
            yield post.number, [said if isinstance(said, LeftOut) else row]
    yield from errors


def _answers_to_media(posts: list[Post]) -> set[int]:
    """The numbers of what bots say straight after someone's image or file."""
    found: set[int] = set()
    follows_media: dict[str | None, bool] = {}
    for post in sorted(posts, key=lambda post: post.time):
        if post.is_bot and follows_media.get(post.thread):
            found.add(post.number)
        elif not post.is_bot and post.text is not LeftOut.NOTICE:
            follows_media[post.thread] = post.has_media
    return found
