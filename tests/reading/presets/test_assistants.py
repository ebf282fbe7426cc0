"""The exports of ChatGPT and Claude, and Claude Code's sessions."""

from tests.reading.presets.calls import EXCHANGE, FRIDAY
from turnmill.reading.problems import Reason

USE = {"type": "tool_use", "id": "c1", "name": "slots", "input": {"day": "Friday"}}


def node(role, *parts, kind="text", content=None, **more):
    return {
        "author": {"role": role},
        "content": {"content_type": kind, **(content or {"parts": [*parts]})},
        **more,
    }


def chatgpt(*messages):
    mapping = {str(at): {"parent": str(at - 1), "message": each} for at, each in enumerate([None, *messages])}
    return {"mapping": mapping, "current_node": str(len(messages))}


ASKED, YES = node("user", "Free on Friday?"), node("assistant", "Yes.")


def test_chatgpt_keeps_instructions_reasoning_and_calls_apart_from_the_reply(said):
    hidden = {"is_visually_hidden_from_conversation": True}
    record = chatgpt(
        node("system", "", metadata=hidden),
        node(
            "user", kind="user_editable_context", content={"user_instructions": "Be brief."}, metadata=hidden
        ),
        ASKED,
        node("assistant", kind="thoughts", content={"thoughts": [{"summary": "Hm", "content": "Look."}]}),
        node("assistant", kind="code", content={"text": '{"day": "Friday"}'}, recipient="slots"),
        node("tool", kind="execution_output", content={"text": "noon"}),
        node("assistant", kind="reasoning_recap", content={"content": "Thought for 2s"}),
        node(
            "assistant", 'Yes, in \ue200entity\ue202["city","Oslo"]\ue201. \ue200cite\ue202turn0search0\ue201'
        ),
    )
    steps = [f"assistant: (thinks: Look.) {FRIDAY}", "tool: noon", "assistant: Yes, in Oslo."]
    assert said("chatgpt", record)[:2] == ([["system: Be brief.", EXCHANGE[0], *steps]], {"system notice": 1})


def test_chatgpt_call_whose_result_is_not_exported_is_left_out(said):
    search = node("assistant", kind="code", content={"text": 'search("kiln")'}, recipient="web")
    found = said("chatgpt", chatgpt(ASKED, search, node("tool", ""), YES))
    assert found[:2] == ([[EXCHANGE[0], "assistant: (no loss) Yes."]], {"step of a hosted tool": 1})


def test_chatgpt_follows_the_current_node_and_not_the_latest(said):
    record = chatgpt(ASKED, YES)
    record["mapping"]["late"] = {"parent": "1", "message": node("assistant", "No.")}
    assert said("chatgpt", record)[:2] == ([EXCHANGE], {"discarded branch": 1})


def test_chatgpt_reply_that_was_stopped_gets_no_loss(said):
    stopped = node("assistant", "Ye", metadata={"finish_details": {"type": "interrupted"}})
    assert said("chatgpt", chatgpt(ASKED, stopped))[:2] == (
        [[EXCHANGE[0], "assistant: (no loss) Ye"]],
        {"reply cut off": 1},
    )


def test_chatgpt_stops_at_an_image_and_reads_speech(said):
    shown = node("user", {"content_type": "image_asset_pointer"}, "And this?", kind="multimodal_text")
    heard = [
        {"content_type": "audio_transcription", "text": "Free on Friday?"},
        {"content_type": "audio_asset_pointer"},
    ]
    found = said(
        "chatgpt", chatgpt(node("user", *heard, kind="multimodal_text"), YES, shown, YES), chatgpt(shown, YES)
    )
    assert found[:3] == ([EXCHANGE], {"follows missing media": 2}, [Reason.MEDIA])


def claude(*messages, **more):
    listed = [
        {"uuid": f"m{at}", "sender": sender, "text": text, **rest}
        for at, (sender, text, rest) in enumerate(messages)
    ]
    return {"uuid": "k", "chat_messages": listed, **more}


def test_claude_follows_the_named_leaf(said):
    reply = {"parent_message_uuid": "m0"}
    messages = [("human", "Free on Friday?", {}), ("assistant", "Yes.", reply), ("assistant", "No.", reply)]
    assert said("claude", claude(*messages, current_leaf_message_uuid="m1"))[:2] == (
        [EXCHANGE],
        {"discarded branch": 1},
    )


def test_claude_without_links_keeps_the_last_regeneration(said):
    record = claude(("human", "Free on Friday?", {}), ("assistant", "No.", {}), ("assistant", "Yes.", {}))
    assert said("claude", record, claude()).chats[0] == EXCHANGE


def test_claude_reads_pasted_text_and_stops_at_other_files(said):
    pasted = {
        "attachments": [{"file_name": "a.txt", "extracted_content": "Rota"}],
        "files": [{"file_name": "a.txt"}],
    }
    reply = ("assistant", "Yes.", {"content": [{"type": "token_budget"}, {"type": "text", "text": "Yes."}]})
    record = claude(
        ("human", "Free?", pasted), reply, ("human", "And this?", {"files": [{"file_name": "a.png"}]}), reply
    )
    assert said("claude", record)[:2] == (
        [["user: Rota\n\nFree?", EXCHANGE[1]]],
        {"follows missing media": 2},
    )


def test_claude_text_loses_the_placeholders_of_its_tools(said):
    unshown = "\n```\nThis block is not supported on your current device yet.\n```\n"
    record = claude(("human", "Free on Friday?", {}), ("assistant", f"Let me look.{unshown}\nYes.", {}))
    assert said("claude", record)[:2] == (
        [[EXCHANGE[0], "assistant: (no loss) Let me look.\n\nYes."]],
        {"step of a hosted tool": 1},
    )
