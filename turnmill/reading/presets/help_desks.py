"""The tickets and conversations of help desks: Zendesk, Intercom and Chatwoot."""

import re
from collections.abc import Iterator

from turnmill.reading.messages.html_text import html_text
from turnmill.reading.presets.preset import (
    MEDIA,
    Found,
    LeftOut,
    Message,
    Object,
    RecordPreset,
    Row,
    chat_until_media,
)
from turnmill.reading.values import as_key, as_text

# Zendesk's tickets with their comments, from its JSON export or its API.

_SYSTEM = "-1"
# A live chat is stored as one comment, with a time at the start of each message.
_CHAT_TIME = re.compile(r"^\(\d\d?:\d\d:\d\d(?:\s[AP]M)?\) ", re.MULTILINE)
_CHAT_START = re.compile(rf"(Chat started: .*\s+)?{_CHAT_TIME.pattern}", re.MULTILINE)
_VISITOR = re.compile(r"(Visitor|Web User) \w+")
# Zendesk's own description of a ticket that a chat opened, and its default name for a trigger's greeting.
_CHAT_TITLE = re.compile(r"(?:Conversation|Chat) with (.{1,80})(\s+URL: \S*)?\s*")
_TRIGGER = "Customer Service"


def _is_zendesk(record: Object) -> bool:
    return {"public", "author_id"} <= record.first("comments").keys()


def _read_zendesk(record: Object) -> Found:
    ticket, comments = Object(record | record.object("ticket")), record.messages("comments")
    customers = _customers(ticket, comments)
    if comments and comments[0].key("author_id") not in customers:
        comments[:0] = _opening(ticket, comments)
    said = (each for comment in comments for each in _zendesk_messages(comment, customers, ticket))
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


def _zendesk_messages(
    comment: Object, customers: set[str | None], ticket: Object
) -> Iterator[Message | LeftOut]:
    author = comment.key("author_id")
    # The plain body keeps this one entity.
    text = comment.text("plain_body").replace("&nbsp;", " ") or comment.text("body")
    text = text or html_text(comment.text("html_body"))
    is_automatic = author == _SYSTEM or comment.value("via.channel") in ("rule", "system")
    is_event = comment.value("via.source.rel") == "merge" or "Voice" in str(comment.get("type"))
    if comment.get("public") in (False, "false"):
        yield LeftOut.PRIVATE
    elif _CHAT_START.match(text):
        yield from _live_chat(text, ticket)
    elif is_automatic or is_event or (_CHAT_TITLE.fullmatch(text) and text == ticket.get("description")):
        yield LeftOut.NOTICE
    elif author in customers and (comment.get("attachments") or "![" in comment.text("body")):
        yield MEDIA
    else:
        yield {"role": "user" if author in customers else "assistant", "speaker": author, "content": text}


def _live_chat(transcript: str, ticket: Object) -> Iterator[Message | LeftOut]:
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


ZENDESK = RecordPreset("zendesk", "Zendesk tickets", _is_zendesk, _read_zendesk)


# Intercom's conversations, as its API returns them one by one.

_OPENING = ("source", "conversation_message")
_CUSTOMERS = ("user", "lead", "contact")
# A reply that also assigns, opens or closes the conversation is filed under that action.
_SENT = ("comment", "quick_reply", "open", "close", "assignment", "assign_and_reopen", "assign_and_unsnooze")


def _is_intercom(record: Object) -> bool:
    return "conversation_parts" in record and "author" in record.object(*_OPENING)


def _read_intercom(record: Object) -> Found:
    parts = (record.object("conversation_parts") or record).messages("conversation_parts")
    return chat_until_media(map(_intercom_message, [record.object(*_OPENING), *parts]), record.key("id"))


def _intercom_message(part: Object) -> Message | LeftOut:
    body, is_customer = part.text("body"), part.value("author.type") in _CUSTOMERS
    has_media = bool(part.get("attachments")) or "<img" in body
    if part.get("redacted"):
        return LeftOut.DELETED
    if not body and not has_media:
        return LeftOut.NOTICE
    if not is_customer and part.get("part_type", "comment") not in _SENT:
        return LeftOut.PRIVATE
    if is_customer and has_media:
        return MEDIA
    role, speaker = "user" if is_customer else "assistant", part.key("author.name", "author.id")
    text = html_text(body)
    return {"role": role, "speaker": speaker, "content": text} if text else LeftOut.ATTACHMENT


INTERCOM = RecordPreset("intercom", "Intercom conversations", _is_intercom, _read_intercom)


# Chatwoot's conversations with their messages, as its API returns them.

# The API gives a message's type as a number, and a webhook as a word. A sender of type `user` is an agent.
_ROLES = {"0": "user", "incoming": "user", "1": "assistant", "outgoing": "assistant"}
_TYPES = (*_ROLES, "2", "activity", "3", "template")
# The database keeps a message's attributes as a string of JSON, within JSON.
_DELETED = re.compile(r'"deleted\\?": ?true')


def _is_chatwoot_message(message: Object) -> bool:
    return "content" in message and message.key("message_type") in _TYPES


def _chatwoot_message(message: Object) -> Message | LeftOut:
    role, text = _ROLES.get(message.key("message_type") or ""), message.text("content")
    if str(message.get("private")).lower() in ("true", "t", "1"):
        return LeftOut.PRIVATE
    if _DELETED.search(as_text(message.get("content_attributes")) or ""):
        return LeftOut.DELETED
    if role is None:
        return LeftOut.NOTICE
    if role == "user" and message.get("attachments"):
        return MEDIA
    return (
        {"role": role, "speaker": message.key("sender.name"), "content": text} if text else LeftOut.ATTACHMENT
    )


def _is_chatwoot(record: Object) -> bool:
    message = record.first("messages", "payload")
    return _is_chatwoot_message(message) and (
        "private" in message or "inbox_id" in message or "inbox_id" in record
    )


def _read_chatwoot(record: Object) -> Found:
    chat_id = record.key("id") or record.first("messages", "payload").key("conversation_id")
    return chat_until_media(map(_chatwoot_message, record.messages("messages", "payload")), chat_id)


CHATWOOT = RecordPreset("chatwoot", "Chatwoot conversations", _is_chatwoot, _read_chatwoot)


# Chatwoot's table of messages, as its database exports it.


def _is_chatwoot_table(record: Object) -> bool:
    return {"conversation_id", "created_at", "private"} <= record.keys() and _is_chatwoot_message(record)


def _read_chatwoot_table(record: Object) -> Found:
    if isinstance(said := _chatwoot_message(record), LeftOut):
        return [said]
    speaker = record.key("sender_type") or ("Contact" if said["role"] == "user" else "User")
    chat_id, time = record.key("conversation_id"), record.get("created_at")
    return [Row(id=chat_id, order=time, speaker=speaker, role=said["role"], content=record.text("content"))]


CHATWOOT_MESSAGES = RecordPreset(
    "chatwoot_messages", "Chatwoot messages", _is_chatwoot_table, _read_chatwoot_table, gives="rows"
)
