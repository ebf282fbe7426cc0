"""Zendesk's tickets with their comments, from its JSON export or its API."""

import re
from collections.abc import Iterator

from turnmill.reading.presets.preset import Found, LeftOut, Message, Object, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, chat_until_media
from turnmill.reading.presets.shared.html_text import html_text
from turnmill.reading.values import as_key

_SYSTEM = "-1"
# A live chat is stored as one comment, with a time at the start of each message.
_CHAT_TIME = re.compile(r"^\(\d\d?:\d\d:\d\d(?:\s[AP]M)?\) ", re.MULTILINE)
_CHAT_START = re.compile(rf"(Chat started: .*\s+)?{_CHAT_TIME.pattern}", re.MULTILINE)
_VISITOR = re.compile(r"(Visitor|Web User) \w+")
# Zendesk's own description of a ticket that a chat opened, and its default name for a trigger's greeting.
_CHAT_TITLE = re.compile(r"(?:Conversation|Chat) with (.{1,80})(\s+URL: \S*)?\s*")
_TRIGGER = "Customer Service"


def _fits(record: Object) -> bool:
    return {"public", "author_id"} <= record.first("comments").keys()


def _read(record: Object) -> Found:
    ticket, comments = Object(record | record.object("ticket")), record.messages("comments")
    customers = _customers(ticket, comments)
    if comments and comments[0].key("author_id") not in customers:
        comments[:0] = _opening(ticket, comments)
    said = (each for comment in comments for each in _messages(comment, customers, ticket))
    return chat_until_media(said, ticket.key("id", "ticket_id"))


def _opening(ticket: Object, comments: list[Object]) -> list[Object]:
    """The description is a copy of the first comment, so it is needed only where that is missing."""
    text, requester = ticket.text("description"), ticket.key("requester_id", "requester.id")
    bodies = (each.text("body", "plain_body", "html_body") for each in comments)
    is_listed = any(all(word in body for word in text.split()[:3]) for body in bodies)
    return [Object(author_id=requester, body=text)] if requester and not is_listed else []


def _customers(ticket: Object, comments: list[Object]) -> set[str | None]:
    """Comments name only their author's id. Without the ticket, its opener is taken for the customer."""
    people = [*ticket.objects("users"), *ticket.objects("collaborator"), ticket.object("submitter")]
    known = {each.key("id") for each in people if each.get("role") == "end-user"}
    known |= {ticket.key("requester_id"), ticket.key("requester.id")}
    opener = [comment.key("author_id") for comment in comments if comment.get("public")][:1]
    return {*(known - {None} or opener), *map(as_key, ticket.array("email_cc_ids"))}


def _messages(comment: Object, customers: set[str | None], ticket: Object) -> Iterator[Message | LeftOut]:
    author = comment.key("author_id")
    # The plain body keeps this one entity.
    text = comment.text("plain_body").replace("&nbsp;", " ") or comment.text("body")
    text = text or html_text(comment.text("html_body"))
    is_automatic = author == _SYSTEM or comment.value("via.channel") in ("rule", "system")
    is_event = comment.value("via.source.rel") == "merge" or "Voice" in str(comment.get("type"))
    if comment.get("public") in (False, "false"):
        yield LeftOut.PRIVATE
    elif _CHAT_START.match(text):
        yield from _chat(text, ticket)
    elif is_automatic or is_event or (_CHAT_TITLE.fullmatch(text) and text == ticket.get("description")):
        yield LeftOut.NOTICE
    elif author in customers and (comment.get("attachments") or "![" in comment.text("body")):
        yield MEDIA
    else:
        yield {"role": "user" if author in customers else "assistant", "speaker": author, "content": text}


def _chat(transcript: str, ticket: Object) -> Iterator[Message | LeftOut]:
    lines = [line.partition(": ") for line in _CHAT_TIME.split(transcript)[1:]]
    names = [name for name, colon, _ in lines if colon and not name.startswith(("***", _TRIGGER))]
    title = _CHAT_TITLE.fullmatch(ticket.text("description"))
    known = (ticket.key("requester.name"), title and title[1].strip())
    visitors = {name for name in names if name in known or _VISITOR.fullmatch(name)} or set(names[:1])
    for name, colon, text in lines:
        if not colon or name.startswith("***"):
            yield LeftOut.NOTICE
        elif name.endswith(" uploaded"):
            yield MEDIA if name.removesuffix(" uploaded") in visitors else LeftOut.ATTACHMENT
        else:
            yield {"role": "user" if name in visitors else "assistant", "speaker": name, "content": text}


PRESET = RecordPreset("zendesk", "Zendesk tickets", _fits, _read)
