"""Zendesk's tickets with their comments, from its JSON export or its API."""

import re
from collections.abc import Iterator

from turnmill.reading.presets.preset import Found, LeftOut, Message, RecordPreset
from turnmill.reading.presets.shared.assisted import MEDIA, chat_until_media
from turnmill.reading.presets.shared.fields import (
    Object,
    filled,
    first_object,
    in_order,
    list_in,
    object_in,
    required,
    string_in,
)
from turnmill.reading.presets.shared.html_text import html_text
from turnmill.reading.values import as_key, at

_SYSTEM = "-1"
# A live chat is stored as one comment, with a time at the start of each message.
_CHAT_TIME = re.compile(r"^\(\d\d?:\d\d:\d\d(?:\s[AP]M)?\) ", re.MULTILINE)
_CHAT_START = re.compile(rf"(Chat started: .*\s+)?{_CHAT_TIME.pattern}", re.MULTILINE)
_VISITOR = re.compile(r"(Visitor|Web User) \w+")
# Zendesk's own description of a ticket that a chat opened, and its default name for a trigger's greeting.
_CHAT_TITLE = re.compile(r"(?:Conversation|Chat) with (.{1,80})(\s+URL: \S*)?\s*")
_TRIGGER = "Customer Service"


def _fits(record: Object) -> bool:
    return {"public", "author_id"} <= first_object(record.get("comments")).keys()


def _read(record: Object) -> Found:
    ticket = record | object_in(record.get("ticket"))
    comments = in_order(required(record, "comments"), "`comments`")
    customers = _customers(ticket, comments)
    said = (
        each
        for comment in [*_opening(ticket, comments, customers), *comments]
        for each in _messages(comment, customers, ticket)
    )
    return chat_until_media(said, filled(ticket, "id", "ticket_id"))


def _opening(ticket: Object, comments: list[Object], customers: set[str | None]) -> list[Object]:
    """The description is a copy of the first comment, so it is needed only where that is missing."""
    words = string_in(ticket.get("description")).split()[:3]
    requester = ticket.get("requester_id") or at(ticket, ("requester", "id"))
    if not (words and comments and requester) or as_key(comments[0].get("author_id")) in customers:
        return []
    bodies = [string_in(filled(each, "body", "plain_body", "html_body")) for each in comments]
    is_listed = any(all(word in body for word in words) for body in bodies)
    return [] if is_listed else [{"author_id": requester, "body": ticket["description"]}]


def _customers(ticket: Object, comments: list[Object]) -> set[str | None]:
    """Comments name only their author's id. Without the ticket, its opener is taken for the customer."""
    people = [*list_in(ticket.get("users")), *list_in(ticket.get("collaborator")), ticket.get("submitter")]
    known = [at(each, ("id",)) for each in people if at(each, ("role",)) == "end-user"]
    known += [ticket.get("requester_id"), at(ticket, ("requester", "id"))]
    opener = [comment.get("author_id") for comment in comments if comment.get("public")][:1]
    return {
        *map(as_key, [*(filter(None, known) if any(known) else opener), *list_in(ticket.get("email_cc_ids"))])
    }


def _messages(comment: Object, customers: set[str | None], ticket: Object) -> Iterator[Message | LeftOut]:
    author = as_key(comment.get("author_id"))
    # The plain body keeps this one entity.
    text = string_in(comment.get("plain_body")).replace("&nbsp;", " ") or string_in(comment.get("body"))
    text = text or html_text(string_in(comment.get("html_body")))
    is_automatic = author == _SYSTEM or at(comment, ("via", "channel")) in ("rule", "system")
    is_event = at(comment, ("via", "source", "rel")) == "merge" or "Voice" in str(comment.get("type"))
    if comment.get("public") in (False, "false"):
        yield LeftOut.PRIVATE
    elif _CHAT_START.match(text):
        yield from _chat(text, ticket)
    elif is_automatic or is_event or (_CHAT_TITLE.fullmatch(text) and text == ticket.get("description")):
        yield LeftOut.NOTICE
    elif author in customers and (comment.get("attachments") or "![" in string_in(comment.get("body"))):
        yield MEDIA
    else:
        yield {"role": "user" if author in customers else "assistant", "speaker": author, "content": text}


def _chat(transcript: str, ticket: Object) -> Iterator[Message | LeftOut]:
    lines = [line.partition(": ") for line in _CHAT_TIME.split(transcript)[1:]]
    names = [name for name, colon, _ in lines if colon and not name.startswith(("***", _TRIGGER))]
    title = _CHAT_TITLE.fullmatch(string_in(ticket.get("description")))
    known = (as_key(at(ticket, ("requester", "name"))), title and title[1].strip())
    visitors = {name for name in names if name in known or _VISITOR.fullmatch(name)} or set(names[:1])
    for name, colon, text in lines:
        if not colon or name.startswith("***"):
            yield LeftOut.NOTICE
        elif name.endswith(" uploaded"):
            yield MEDIA if name.removesuffix(" uploaded") in visitors else LeftOut.ATTACHMENT
        else:
            yield {"role": "user" if name in visitors else "assistant", "speaker": name, "content": text}


PRESET = RecordPreset(name="zendesk", title="Zendesk tickets", fits=_fits, read=_read)
