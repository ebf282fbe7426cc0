"""The replies that a chat's later requests send again as history.

Only a reply's own request shows that it was cut off or rated bad, so a reply is a target there alone. The
exception is a log that shows that it lacks those requests. There, history is the only copy.
"""

from collections.abc import Iterable, Iterator, Sequence

from turnmill.config.source import History
from turnmill.reading.presets.preset import Message, Request
from turnmill.reading.presets.shared.api_messages import text_in

# Some chats were under way when the log began.
_MISSING_SHARE = 0.1


def history_of(batches: Iterable[Sequence[Request]]) -> History | None:
    """What a log's first requests show, if they resend any reply. It reads on while that is in doubt."""
    logged, resent, has_bad_replies = set[int](), set[int](), False
    for requests in batches:
        for request in requests:
            keys = _keys([*request.messages, *request.replies])
            logged.update(keys[len(request.messages) :])
            resent.update(keys[place] for place in resent_places(request))
            has_bad_replies |= not request.is_whole
        if not resent:
            return None
        # A busy log opens with the middle of many chats. One reply that comes back shows that bad ones will.
        if len(resent - logged) <= _MISSING_SHARE * len(resent) or (has_bad_replies and resent & logged):
            return "context"
        if not (has_bad_replies or resent & logged):
            break
    return "targets" if resent else None


def resent_places(request: Request) -> Iterator[int]:
    """A greeting answers no request, and a last message of the assistant's is the start of the new reply."""
    is_asked = False
    for place, message in enumerate(request.messages[:-1]):
        is_asked = is_asked or message["role"] == "user"
        if is_asked and message["role"] == "assistant":
            yield place


def _keys(messages: Sequence[Message]) -> list[int]:
    """Of each message and what it answers. A chat may change its system prompt, and drop reasoning."""
    keys, asked = [], 0
    for message in messages:
        keys.append(hash((asked, text_in(message.get("content")).rpartition("</think>")[2].strip())))
        asked = keys[-1] if message["role"] == "user" else asked
    return keys
