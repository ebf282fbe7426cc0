"""Zendesk, Intercom and Chatwoot."""

import pytest

from tests.reading.presets.calls import EXCHANGE
from tests.reading.support import lines, read, write
from turnmill.reading.presets.help_desks import html_text
from turnmill.reading.problems import Reason


def comment(minute, author, text, **more):
    return {
        "author_id": author,
        "body": text,
        "public": True,
        "created_at": f"2025-03-01T10:0{minute}:00Z",
        **more,
    }


def test_zendesk_in_the_order_of_its_times(said):
    comments = [
        comment(4, -1, "This request was closed."),
        comment(3, 9, "**Yes.**", plain_body="Yes.&nbsp;"),
        comment(2, 9, "Pays late.", public=False),
        comment(1, 5, "Free on Friday?"),
    ]
    found = said("zendesk", {"id": 1, "requester": {"id": 5}, "comments": comments}, {"comments": comments})
    assert found[:2] == ([EXCHANGE] * 2, {"system notice": 2, "private note": 2})


def test_zendesk_ticket_that_an_agent_opens(said):
    comments = [comment(1, 9, "It is fired."), comment(2, 5, "Thanks."), comment(3, 6, "Mine too?")]
    found = said("zendesk", {"requester_id": 5, "email_cc_ids": [6], "comments": comments})
    assert found.chats == [["assistant: It is fired.", "user: Thanks.", "user: Mine too?"]]


def test_zendesk_description_is_read_only_where_no_comment_has_it(said):
    ticket = {"requester_id": 5, "description": "Free on Friday?", "comments": [comment(2, 9, "Yes.")]}
    private = ticket | {"comments": [comment(1, 9, "Free on Friday?", public=False), comment(2, 9, "Yes.")]}
    assert said("zendesk", ticket, private).chats == [EXCHANGE, EXCHANGE[1:]]


def test_zendesk_chat_is_taken_out_of_its_comment(said):
    text = (
        "(10:00:00) *** Bo joined the chat ***\n(10:00:01) Visitor 12: Free on Friday?\n(10:00:09) Bo: Yes."
    )
    assert said("zendesk", {"comments": [comment(1, -1, text)]})[:2] == ([EXCHANGE], {"system notice": 1})


@pytest.mark.parametrize(
    ("ticket", "opening"),
    [
        ({}, "Chat started: 2025-03-01 10:00 AM UTC\n\n(10:00:00 AM) Customer Service: Hi!\n"),
        (
            {"requester_id": 5, "description": "Conversation with Li, Ana\n\nURL: https://a.example"},
            "(10:00:00 AM) Kiln Bot: Hi!\n",
        ),
    ],
)
def test_zendesk_chat_that_a_trigger_opens(said, ticket, opening):
    text = f"{opening}(10:00:01 AM) Li, Ana: Free on Friday?\n(10:00:09 AM) Bo: Yes."
    assert said("zendesk", ticket | {"comments": [comment(1, -1, text)]}).chats == [
        ["assistant: Hi!", *EXCHANGE]
    ]


def test_zendesk_title_of_a_chat_is_no_message(said):
    title = "Conversation with Web User 12"
    chat = comment(2, -1, "(10:00:01) Web User 12: Free on Friday?\n(10:00:09) Bo: Yes.")
    ticket = {"requester_id": 5, "description": title, "comments": [comment(1, 5, title), chat]}
    assert said("zendesk", ticket)[:2] == ([EXCHANGE], {"system notice": 1})


def test_zendesk_answer_about_a_photo_is_rejected(said):
    comments = [
        comment(1, 5, "Why the crack?", attachments=[{"file_name": "a.png"}]),
        comment(2, 9, "Too hot."),
    ]
    assert said("zendesk", {"comments": comments})[::2] == ([], [Reason.MEDIA])


def test_intercom(said):
    def part(kind, author, body, **more):
        return {"part_type": kind, "author": {"type": author, "id": author}, "body": body, **more}

    parts = [
        part("note_and_reopen", "admin", "<p>Pays late.</p>"),
        part("assignment", "admin", "<p>Yes.</p>"),
        part("comment", "admin", "<p>This message was deleted</p>", redacted=True),
        part("close", "admin", None),
        part("comment", "lead", '<div><img src="a.png"></div>'),
        part("comment", "bot", "<p>That is a crack.</p>"),
    ]
    source = {"body": "<p>Free on Friday?</p>", "author": {"type": "lead", "id": "lead"}}
    found = said(
        "intercom", {"id": "1", "source": source, "conversation_parts": {"conversation_parts": parts}}
    )
    assert found.chats == [EXCHANGE]
    assert found.left_out == {
        "private note": 1,
        "deleted message": 1,
        "system notice": 1,
        "follows missing media": 2,
    }


CHATWOOT_TABLE = """\
id,content,conversation_id,message_type,created_at,private,content_attributes,sender_type
5,Yes.,7,{1},2025-03-01 10:00:05,f,{{}},User
1,Free on Friday?,7,{0},2025-03-01 10:00:01,f,{{}},Contact
2,Assigned to Bo,7,{2},2025-03-01 10:00:02,f,{{}},
3,Pays late.,7,{1},2025-03-01 10:00:03,t,{{}},User
4,This message was deleted,7,{1},2025-03-01 10:00:04,f,{deleted},User
6,Rate this chat.,7,{3},2025-03-01 10:00:06,f,{{}},
"""


@pytest.mark.parametrize("kinds", ["0123", ("incoming", "outgoing", "activity", "template")])
@pytest.mark.parametrize(
    "settings", [{}, {"roles": {"User": "assistant"}}, {"fields": {"id": "conversation_id"}}]
)
def test_chatwoot_table_calls_its_agents_users(said, kinds, settings):
    table = CHATWOOT_TABLE.format(*kinds, deleted=r'''"""{\""deleted\"":true}"""''')
    found = said("chatwoot_messages", files={"messages.csv": table}, **settings)
    assert found[:2] == ([EXCHANGE], {"system notice": 2, "private note": 1, "deleted message": 1})


def test_chatwoot_rows_join_those_that_were_read_without_the_preset(tmp_path):
    row = {"conversation_id": 7, "private": False, "created_at": "2025-03-01 10:00:01"}
    asked = row | {"message_type": "incoming", "sender_type": "Contact", "content": "Free on Friday?"}
    answer = asked | {"message_type": "outgoing", "sender_type": "User"}
    path = write(tmp_path, "a.jsonl", lines(asked, answer))
    new, old = (read(path, **settings).rows for settings in ({}, {"preset": "none"}))
    for key in ("identity", "order", "speaker", "text"):
        assert [row[key] for row in new] == [row[key] for row in old]


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<p>Cups &amp; <b>bowls</b></p>\n<p>One<br>two</p>", "Cups & bowls\nOne\ntwo"),
        ("<style>p {}</style><ul><li><p>Clay</p></li><li>Glaze</li></ul>", "- Clay\n- Glaze"),
        ("<pre>a\n  b</pre>", "a\n  b"),
        ("1 < 2\n3 > 2", "1 < 2\n3 > 2"),
    ],
)
def test_html_text(html, text):
    assert html_text(html) == text


@pytest.mark.parametrize(
    ("subject", "asked"),
    [
        ("Is the kiln free?", "Is the kiln free?\n\nOn Friday, I mean."),
        ("On Friday, I...", "On Friday, I mean."),
        ("Kiln", "On Friday, I mean."),
    ],
)
@pytest.mark.parametrize("desk", ["zendesk", "intercom", "chatwoot", "chatwoot_messages"])
def test_a_subject_that_says_something_opens_the_question(said, desk, subject, asked):
    body, email = "On Friday, I mean.", {"content_attributes": {"email": {"subject": subject}}}
    messages = [chatwoot(1, body) | email, chatwoot(2, "Yes.")]
    record = {
        "zendesk": {"subject": subject, "comments": [comment(1, 5, body), comment(2, 9, "Yes.")]},
        "intercom": intercom({"body": body, "subject": f"<p>{subject}</p>"}, ("admin", "Yes.", {})),
        "chatwoot": {"messages": messages},
        "chatwoot_messages": {"payload": messages},
    }[desk]
    assert said(desk, record).chats == [[f"user: {asked}", EXCHANGE[1]]]


def chatwoot(number, text):
    """The customer writes the odd ones."""
    kind = {"message_type": 1 - number % 2, "private": False}
    return {"id": number, "conversation_id": 7, "created_at": 1700000000, "content": text, **kind}


def intercom(opening, *parts, **about):
    listed = [{"author": {"type": who}, "body": body, **more} for who, body, more in parts]
    source = opening | {"author": {"type": "user"}}
    return {"source": source, "conversation_parts": {"conversation_parts": listed, **about}}


@pytest.mark.parametrize("desk", ["zendesk", "intercom", "chatwoot", "chatwoot_messages"])
def test_no_reply_is_kept_whose_question_was_deleted(said, desk):
    texts = ["Free on Friday?", "Yes.", "▇▇▇ ▇▇", "Cancelled."]
    messages = [chatwoot(at, text) for at, text in enumerate(texts, 1)]
    messages[2]["content_attributes"] = {"deleted": True}
    parts = [("admin", "Yes.", {}), ("user", "Gone", {"redacted": True}), ("admin", "Cancelled.", {})]
    record = {
        "zendesk": {"comments": [comment(at, at % 2, text) for at, text in enumerate(texts)]},
        "intercom": intercom({"body": texts[0]}, *parts),
        "chatwoot": {"messages": messages},
        "chatwoot_messages": {"payload": messages},
    }[desk]
    assert said(desk, record)[:2] == ([EXCHANGE], {"deleted message": 1, "follows a deleted message": 1})


def test_zendesk_reply_with_a_redaction_is_only_context(said):
    found = said("zendesk", {"comments": [comment(1, 5, "Free on Friday?"), comment(2, 9, "Call ▇▇▇.")]})
    assert found.chats == [[EXCHANGE[0], "assistant: (no loss) Call ▇▇▇."]]


def test_chatwoot_pages_join_across_files(said):
    pages = {
        "a.json": {"payload": [chatwoot(2, "Yes.")]},
        "b.json": {"payload": [chatwoot(1, "Free on Friday?")]},
    }
    assert said("chatwoot_messages", files=pages).chats == [EXCHANGE]


def test_a_page_without_the_start_of_its_conversation_is_left_out(said):
    comments = [comment(1, 5, "Free on Friday?"), comment(2, 9, "Yes.")]
    pages = [
        {"comments": comments, "next_page": "?page=2"},
        {"comments": comments, "previous_page": "?page=1"},
        {"comments": comments[::-1], "next_page": "?page=2"},
    ]
    assert said("zendesk", *pages)[:2] == ([EXCHANGE], {"text missing from the log": 2})
    long = intercom({"body": "Hello"}, *[("admin", "Yes.", {})] * 500, total_count=640)
    assert said("intercom", long)[:2] == ([], {"text missing from the log": 1})
