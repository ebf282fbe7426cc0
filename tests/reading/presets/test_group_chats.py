"""Slack, Discord, Messenger and WhatsApp."""

import json

import pytest

from turnmill.core.limits import MAX_CHAT_MESSAGES
from turnmill.reading.problems import Reason

SIDE = "file without conversations"


def post(second, user, text, thread=None, **more):
    threaded = {"thread_ts": f"{1700000000 + thread}.000100"} if thread else {}
    return {
        "type": "message",
        "user": user,
        "text": text,
        "ts": f"{1700000000 + second}.000100",
        **threaded,
        **more,
    }


def test_slack_export_by_thread_across_days(said):
    files = {
        "channels.json": [{"id": "C1", "name": "kiln"}],
        "users.json": [{"id": "U2", "name": "bo", "profile": {"display_name": "Bo"}}],
        "kiln/2023-11-14.json": [
            post(0, "U3", "<@U3> has joined the channel", subtype="channel_join"),
            post(1, "U1", "<@U2> free on Friday?", thread=1),
            post(2, "U3", "Cups &amp; bowls: <https://a.example/?a&amp;b|prices>, <!here>"),
            post(3, "U1", "See <#C1|kiln> or <http://a.example|a.example>"),
        ],
        "kiln/2023-11-15.json": [
            post(90001, "U2", "Yes.", thread=1, subtype="thread_broadcast"),
            post(90002, "USLACKBOT", "This message was deleted.", subtype="tombstone"),
            post(90003, "U1", "What is this?", thread=90003, files=[{"name": "a.png"}]),
            post(90004, "U9", "A crack.", thread=90003, bot_id="B1"),
            post(90005, "U1", "Late.") | {"ts": "soon"},
        ],
        "shop/2023-11-14.json": [post(4, "U1", "Any glaze?")],
    }
    found = said("slack", files=files)
    assert sorted(found.chats) == [
        ["U1: @Bo free on Friday?", "U2: Yes."],
        ["U1: Any glaze?"],
        ["U1: What is this?"],
        ["U3: Cups & bowls: prices (https://a.example/?a&b), @here", "U1: See #kiln or a.example"],
    ]
    assert found.left_out == {"system notice": 1, "deleted message": 1, "follows missing media": 1, SIDE: 2}
    assert found.rejects == [Reason.BAD_ORDER]


def test_discord_parts_of_one_channel_come_together(said):
    def part(minute, kind, name, text):
        message = {
            "type": kind,
            "timestamp": f"2025-03-01T10:0{minute}:00.5+01:00",
            "content": text,
            "author": {"name": name},
        }
        return {"guild": {"id": "1"}, "channel": {"id": "9"}, "messages": [message], "messageCount": 1}

    files = {
        "a.json": part(1, "Default", "ana", "Free?"),
        "a [part 2].json": part(2, "Reply", "bo", "Yes."),
        "a [part 3].json": part(3, "ThreadCreated", "bo", "Started a thread."),
        "a.json_Files/notes.txt": "Fire at noon.",
    }
    assert said("discord", files=files)[:2] == ([["ana: Free?", "bo: Yes."]], {"system notice": 1, SIDE: 1})


def test_discord_api_lists_the_newest_first(said):
    def message(minute, name, text, **more):
        return {
            "type": 0,
            "channel_id": "9",
            "timestamp": f"2025-03-01T10:0{minute}:00Z",
            "content": text,
            "author": {"username": name},
            **more,
        }

    listed = [
        message(2, "bo", "Yes <:kiln:12>"),
        message(1, "ana", "<@7> free?", mentions=[{"id": "7", "username": "bo"}]),
    ]
    assert said("discord", files={"a.json": listed}).chats == [["ana: @bo free?", "bo: Yes :kiln:"]]


def test_discord_api_markup_thread_starters_and_deleted_crossposts(said):
    def message(minute, name, text, **more):
        sent = {"channel_id": "9", "timestamp": f"2025-03-01T10:0{minute}:00Z", "type": 0}
        return {**sent, "content": text, "author": {"username": name}, **more}

    asked = message(0, "ana", "<@&4> free at <t:1740823200:t>?", channel_id="8")
    listed = [
        message(3, "news", "[Original Message Deleted]", flags=10),
        message(2, "bo", "</book kiln:12> in <#5>", mention_channels=[{"id": "5", "name": "shop"}]),
        message(1, "bo", "", type=21, referenced_message=asked),
    ]
    assert said("discord", files={"a.json": listed})[:2] == (
        [["ana: @4 free at 2025-03-01 10:00 UTC?", "bo: /book kiln in #shop"]],
        {"deleted message": 1},
    )


def test_messenger_notices_in_another_language(said):
    typed = [
        ("Ana Ruiz", "Ana ici, merci pour le groupe.", {}),
        ("Studio Desk", "Studio Desk a bien reçu votre message.", {}),
        ("Studio Desk", "Studio group classes are on Monday.", {}),
        ("Studio Desk", "Studio Desk est fermé le dimanche.", {}),
        ("Bo Li", "Du hast meine Nachricht nicht gelesen.", {}),
        ("Bo Li", "Il a mal réagi à ton message 😂", {}),
        ("Bo Li", "Regarde le groupe four.example.", {"share": {"link": "http://four.example/"}}),
    ]
    notices = [
        ("Ana Ruiz", "Ana a changé le thème en Océan.", {}),
        ("Bo Li", "Bo Li a changé le nom du groupe.", {}),
        ("Bo Li", "A réagi 👍 à votre message ", {}),
        ("Ana Ruiz", "Hat mit ❤️ auf deine Nachricht reagiert", {}),
        ("Ana Ruiz", "Reagiu com 😂 à sua mensagem ", {}),
        ("Ana Ruiz", "Curtiu uma mensagem", {}),
        ("Bo Li", "Bo hat einen Anhang gesendet.", {}),
        ("Ana Ruiz", "Vous avez envoyé une pièce jointe.", {"share": {"link": "u"}}),
    ]
    messages = [
        {"sender_name": name, "timestamp_ms": at, "content": text, **more}
        for at, (name, text, more) in enumerate(typed + notices)
    ]
    saved = json.dumps({"messages": messages[::-1]}, ensure_ascii=False).encode().decode("latin-1")
    assert said("messenger", files={"message_1.json": json.loads(saved)})[:2] == (
        [[f"{name}: {text}" for name, text, _ in typed]],
        {"system notice": len(notices)},
    )


@pytest.mark.parametrize(
    ("text", "more"),
    [
        ("Will do.", {}),
        ("You have to read this one.", {"share": {"link": "u"}}),
        ("Sounds good 👍 ", {"reactions": [{"reaction": "👍", "actor": "Will Ruiz"}]}),
    ],
)
def test_typed_message_with_the_shape_of_a_notice_stays(said, text, more):
    thread = {"messages": [{"sender_name": "Will Ruiz", "timestamp_ms": 1, "content": text, **more}]}
    assert said("messenger", files={"message_1.json": thread})[:2] == ([[f"Will Ruiz: {text.strip()}"]], {})


def test_messenger_thread_in_two_files(said):
    def thread(*messages):
        return {
            "messages": [{"sender_name": name, "timestamp_ms": time, **rest} for time, name, rest in messages]
        }

    files = {
        "inbox/bo_1/message_1.json": thread(
            (7, "Bo Li", {"content": "Bo left the group. Sad"}),
            (6, "Bo Li", {"content": "Bo sent an attachment.", "share": {"link": "u"}}),
            (5, "Ana", {"content": "Reacted \xf0\x9f\x91\x8d to your message "}),
            (4, "Ana", {"content": "You called Bo.", "call_duration": 0}),
            (3, "Ana", {"photos": [{"uri": "a.jpg"}]}),
        ),
        "inbox/bo_1/message_2.json": thread(
            (1, "Bo Li", {"content": "Oui."}), (1, "Ana", {"content": "Caf\xc3\xa9?"})
        ),
        "inbox/bo_1/files/notes.txt": "Fire at noon.",
    }
    found = said("messenger", files=files)
    assert found.chats == [["Ana: Café?", "Bo Li: Oui.", "Bo Li: Bo left the group. Sad"]]
    assert found.left_out == {"system notice": 3, "attachment": 1, SIDE: 1}


def test_messenger_encrypted_chat(said):
    messages = [
        {"senderName": name, "text": "Café", "timestamp": at, "isUnsent": at == 2}
        for at, name in enumerate("ABA")
    ]
    found = said("messenger", files={"a.json": {"threadName": "B_1", "messages": messages}})
    assert found[:2] == ([["A: Café", "B: Café"]], {"deleted message": 1})


@pytest.mark.parametrize(
    "stamp",
    [
        "3/1/25, 9:05\u202fPM - ",
        "01.03.25, 21:05 - ",
        "1/3/25, 9:05 p.\xa0m. - ",
        "01/03/2025 21:05 - ",
        "01-03-2025 21.05 - ",
        "2025-03-01 21:05 - ",
        "01/03/2025, 21:05:00 - ",
        "2025/3/1 下午9:05 - ",
        "2025. 3. 1. 오후 9:05 - ",
        "01/03/2025 à 21:05 - ",
        "[3/1/25, 9:05:00\u202fPM] ",
        "[1.3.2025 klo 21.05.00] ",
        "[2025-03-01, 21:05:00] ",
        "01/03/2025, 21:05:00: ",
    ],
)
def test_whatsapp_locales(said, stamp):
    entries = ['Ana named it "Kiln: two"', "Ana: Free?\r\n\r\nNote: at 9:05", "+44 20 7946 0000: Yes."]
    text = "".join(f"{stamp}{entry}\r\n" for entry in entries)
    found = said("whatsapp", files={"a.txt": text})
    assert found[:2] == ([["Ana: Free?\n\nNote: at 9:05", "+44 20 7946 0000: Yes."]], {"system notice": 1})


@pytest.mark.parametrize(
    ("line", "kept", "reason"),
    [
        ("1/3/25, 9:06 - Bo: <Medien ausgeschlossen>", None, "attachment"),
        ("1/3/25, 9:06 - Bo: IMG-20250301-WA0001.jpg (file attached)\nMy cup", "My cup", None),
        ("1/3/25, 9:06 - Bo: Se eliminó este mensaje.", None, "deleted message"),
        ("1/3/25, 9:06 - Bo: Yes. <This message was edited>", "Yes.", None),
        ("1/3/25, 9:06 - Bo: POLL:\nWhen?\nOPTION: Noon (1 vote)", None, "system notice"),
        ("1/3/25, 9:06 - Bo: Type <your name>", "Type <your name>", None),
        ("1/3/25, 9:06 - Bo: See kiln.com (the new one)", "See kiln.com (the new one)", None),
        ("[1/3/25, 9:06:00] Kiln: \u200eBo a quitté le groupe", None, "system notice"),
        ("[1/3/25, 9:06:00] ~\u202fBo: Yes. \u200e<Ce message a été modifié>", "Yes.", None),
        ("\u200e[1/3/25, 9:06:00] Bo: My cup \u200e<attached: 01-PHOTO.jpg>", "My cup", None),
        ("\u200e[1/3/25, 9:06:00] Bo: a.pdf • \u200e2 pages \u200edocument omitted", None, "attachment"),
    ],
)
def test_whatsapp_placeholders(said, line, kept, reason):
    first = "[1/3/25, 9:05:00] " if "[" in line else "1/3/25, 9:05 - "
    found = said("whatsapp", files={"a.txt": f"{first}Ana: Free?\n{line}\n"})
    assert found[:2] == ([["Ana: Free?", *[f"Bo: {kept}"] * bool(kept)]], {reason: 1} if reason else {})


def test_long_chat_is_cut_at_its_longest_pause(said):
    times = (
        ["1/3/25, 11:59 AM"] * 50 + ["1/3/25, 12:01 PM"] * 50 + ["2/3/25, 9:00 AM"] * (MAX_CHAT_MESSAGES - 50)
    )
    text = "".join(f"{time} - {'AB'[at % 2]}: Line {at}\n" for at, time in enumerate(times))
    assert [len(chat) for chat in said("whatsapp", files={"a.txt": text}).chats] == [
        100,
        MAX_CHAT_MESSAGES - 50,
    ]
