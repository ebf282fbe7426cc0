"""The tickets and conversations of help desks: Zendesk, Intercom and Chatwoot."""

import re
from collections.abc import Iterable, Iterator

from turnmill.reading.messages.html_text import html_text
from turnmill.reading.presets.preset import (
    DELETED,
    MEDIA,
    Found,
    Message,
    Object,
    RecordPreset,
    Row,
    as_context,
    chat_until_media,
    gap_at,
)
from turnmill.reading.problems import LeftOut
from turnmill.reading.values import as_key, as_text, is_prose


def _with_subject(said: Iterable[Message | LeftOut], subject: str) -> Iterator[Message | LeftOut]:
    """An email may ask its question in the subject. A mere title, or the start of the text, is left out."""
    start = " ".join(subject.removesuffix("...").split()) if is_prose(subject) else ""
    for each in said:
        if start and isinstance(each, dict):
            is_question = each["role"] == "user" and isinstance(each["content"], str)
            is_new = is_question and start not in " ".join(each["content"].split())
            yield each | {"content": f"{subject}\n\n{each['content']}"} if is_new else each
            start = ""
        else:
            yield each


# Zendesk's tickets with their comments, from its JSON export or its API.

_SYSTEM = "-1"
# A live chat is stored as one comment, with a time at the start of each message.
_CHAT_TIME = re.compile(r"^\(\d\d?:\d\d:\d\d(?:\s[AP]M)?\) ", re.MULTILINE)
_CHAT_START = re.compile(rf"(Chat started: .*\s+)?{_CHAT_TIME.pattern}", re.MULTILINE)
_VISITOR = re.compile(r"(Visitor|Web User) \w+")
# Zendesk's own description of a ticket that a chat opened, and its default name for a trigger's greeting.
_CHAT_TITLE = re.compile(r"(?:Conversation|Chat) with (.{1,80})(\s+URL: \S*)?\s*")
_TRIGGER = "Customer Service"
_REDACTED = "▇"


def _is_zendesk(record: Object) -> bool:
    return {"public", "author_id"} <= record.first("comments").keys()


def _read_zendesk(record: Object) -> Found:
    ticket, comments = Object(record | record.object("ticket")), record.messages("comments")
    if _lacks_earlier_comments(record):
        return [LeftOut.NO_HISTORY]
    customers = _customers(ticket, comments)
    if comments and comments[0].key("author_id") not in customers:
        comments[:0] = _opening(ticket, comments)
    said = (each for comment in comments for each in _zendesk_messages(comment, customers, ticket))
    subject = "" if _CHAT_TITLE.fullmatch(subject := ticket.text("subject")) else subject
    return chat_until_media(_with_subject(said, subject), ticket.key("id", "ticket_id"))


def _lacks_earlier_comments(page: Object) -> bool:
    """The API gives a long ticket in pages, which do not name it. They may start with the newest comment."""
    times = [each.time("created_at") for each in page.objects("comments") if each.key("created_at")]
    if times and times[0] > times[-1]:
        return bool(page.value("next_page", "meta.has_more"))
    return bool(page.value("previous_page"))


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
    elif author in customers:
        is_gone = _REDACTED in text and not text.replace(_REDACTED, "").strip()
        yield DELETED if is_gone else {"role": "user", "speaker": author, "content": text}
    else:
        reply = {"role": "assistant", "speaker": author, "content": text}
        yield from as_context(reply, LeftOut.NO_HISTORY) if _REDACTED in text else [reply]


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
    # The API gives only the latest 500 parts.
    if isinstance(count := record.value("conversation_parts.total_count"), int) and count > len(parts) >= 500:
        return [LeftOut.NO_HISTORY]
    opening = record.object(*_OPENING)
    subject = html_text(opening.text("subject"))
    if not opening.get("body"):
        opening["body"] = subject
    return chat_until_media(
        _with_subject(map(_intercom_message, [opening, *parts]), subject), record.key("id")
    )


def _intercom_message(part: Object) -> Message | LeftOut:
    body, is_customer = part.text("body"), part.value("author.type") in _CUSTOMERS
    has_media = bool(part.get("attachments")) or "<img" in body
    if part.get("redacted"):
        return DELETED if is_customer else LeftOut.DELETED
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
        return DELETED if role == "user" else LeftOut.DELETED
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
    messages = record.messages("messages", "payload")
    subject = record.text("additional_attributes.mail_subject") or _email_subject(messages)
    return chat_until_media(_with_subject(map(_chatwoot_message, messages), subject), chat_id)


def _email_subject(messages: list[Object]) -> str:
    """The first message's, unless it shows that the message answers an earlier one."""
    subject = messages[0].text("content_attributes.email.subject") if messages else ""
    return "" if subject.lower().startswith("re:") else subject


CHATWOOT = RecordPreset("chatwoot", "Chatwoot conversations", _is_chatwoot, _read_chatwoot)


# Chatwoot's messages one by one: in its database's table, or in the pages that its API cuts them into.


def _is_chatwoot_table(record: Object) -> bool:
    message = record.first("payload") or record
    return {"conversation_id", "created_at", "private"} <= message.keys() and _is_chatwoot_message(message)


def _read_chatwoot_table(record: Object) -> Found:
    is_page = "payload" in record
    messages = record.messages("payload") if is_page else [record]
    said = [*_with_subject(map(_chatwoot_message, messages), _email_subject(messages))]
    gap = None
    for message, each in zip(messages, said, strict=True):
        gap = gap or gap_at(each)
        if isinstance(each, LeftOut):
            yield each
            continue
        if gap:
            yield LeftOut.DELETED if each is DELETED else gap
            continue
        # A page has its times in whole seconds, so only the ids give the order.
        yield Row(
            id=message.key("conversation_id"),
            order=message.value("id" if is_page else "created_at", "created_at"),
            speaker=message.key("sender_type") or ("Contact" if each["role"] == "user" else "User"),
            role=each["role"],
            content=each["content"],
            record=message,
        )


CHATWOOT_MESSAGES = RecordPreset(
    "chatwoot_messages", "Chatwoot messages", _is_chatwoot_table, _read_chatwoot_table, gives="rows"
)
