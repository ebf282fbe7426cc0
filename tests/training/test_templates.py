"""Loss falls on the continuation alone, after the prompt that the model gets in use, or it is refused."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.training.samples import (
    TEMPLATE,
    TOOLS,
    accumulated,
    accumulated_blocks,
    packed_rows,
    save_tokenizer,
    write_records,
)
from turnmill import episode_table
from turnmill.config import EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.episodes.tokenizer import chat_of, load_encoder
from turnmill.episodes.tokens.template import ChatTemplate, Refused

TRL = find_spec("trl")
SHIPPED = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []

PROMPTS = "{{ '<|start|>assistant\n' if add_generation_prompt }}"
PLAIN = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
SYSTEM_ONLY_IN_A_PROMPT = PLAIN.replace(
    "in messages", "in messages if m.role != 'system' or add_generation_prompt"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "SYSTEM"}
CALL = assistant(None, tool_calls=[{"id": "call00001", "function": {"name": "CALL", "arguments": "{}"}}])
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "RESULT"}
CHATS = {
    "plain": [user("U1"), assistant("A1"), user("U2"), assistant("A2")],
    "system": [SYSTEM, user("U1"), assistant("A1"), user("U2"), assistant("A2")],
    "reasoning": [user("U1"), assistant("A1", reasoning_content="T1"), user("U2"), assistant("A2")],
    "only reasoning": [user("U1"), assistant("", reasoning_content="T1")],
    "tools": [user("U1"), CALL, RESULT, assistant("A1")],
}


def write_chats(path, chats):
    listed = ({"id": name, "messages": each, "tools": TOOLS * (CALL in each)} for name, each in chats.items())
    return write_records(path, listed)


def decoded(tokenizer, template, row):
    """What the model reads without loss, and what it is trained to say."""
    encoder = load_encoder(EpisodeSettings(format="chat", tokenizer=tokenizer, chat_template=template))
    example = encoder.example(row)
    ids, start = example["input_ids"], example["labels"].count(-100)
    return encoder.tokenizer.decode(ids[:start]), encoder.tokenizer.decode(ids[start:])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """With a token for each byte, none spans the end of a prompt."""
    return save_tokenizer(tmp_path_factory.mktemp("bytes"), size=0)


@pytest.mark.parametrize(
    "template",
    [SYSTEM_ONLY_IN_A_PROMPT + PROMPTS, PLAIN + "{{ '<|start|>assistant\n' }}"],
    ids=["rewrites", "prompts on"],
)
def test_loss_falls_on_the_answer_after_the_prompt_in_use(tmp_path, tokenizer, template):
    shard = write_chats(tmp_path / "in.jsonl", {"system": CHATS["system"][:3]})
    [row], _ = accumulated([shard], format="chat", tokenizer=tokenizer, chat_template=template)
    prompt = "<|start|>system\nSYSTEM<|end|><|start|>user\nU1<|end|><|start|>assistant\n"
    assert decoded(tokenizer, template, row) == (prompt, "A1<|end|>")


@pytest.mark.parametrize(
    ("template", "chat", "causes"),
    [
        (PLAIN + PROMPTS, "tools", ["it ends in a tool call", "its context has a tool call or result"]),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"), "tools", ["its context has"]),
        (PLAIN + PROMPTS, "only reasoning", ["it ends in nothing but reasoning"]),
        (PLAIN + PROMPTS.replace("\n", "\n<think>"), "plain", ["the template opens this answer"] * 2),
        (PLAIN.replace("m.content", "m.text") + PROMPTS, "plain", ["the template leaves out the text"] * 2),
    ],
    ids=range(5),
)
def test_what_a_template_cannot_show_is_refused_with_its_cause(tmp_path, tokenizer, template, chat, causes):
    shard = write_chats(tmp_path / "in.jsonl", {chat: CHATS[chat]})
    _, rejects = accumulated([shard], format="chat", tokenizer=tokenizer, chat_template=template)
    assert {each.reason for each in rejects} == {"refused by the chat template"}
    assert [each.detail[: len(cause)] for each, cause in zip(rejects, causes, strict=True)] == causes


def test_an_answer_follows_a_prompt_that_closes_an_empty_block_of_reasoning(tmp_path, tokenizer):
    reasons = "{{ '<|c>thought\n' + m.reasoning_content + '<c|>' if m.reasoning_content }}{{ m.content }}"
    template = PLAIN.replace("{{ m.content }}", reasons) + PROMPTS.replace("\n", "\n<|c>thought\n<c|>")
    shard = write_chats(tmp_path / "in.jsonl", {name: CHATS[name][:2] for name in ("plain", "reasoning")})
    [row], [reject] = accumulated([shard], format="chat", tokenizer=tokenizer, chat_template=template)
    prompt = "<|start|>user\nU1<|end|><|start|>assistant\n<|c>thought\n<c|>"
    assert decoded(tokenizer, template, row) == (prompt, "A1<|end|>")
    assert reject.conversation_id == "reasoning"


@pytest.mark.parametrize("how", ["fast", "slow", "sanitized"])
@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|user|>", "<|tool|>"], ["<|user|>", "<|user|>", "<|tool|>", "<|user|>"]),
        ([], ["<|end|>"] * 4),
    ],
    ids=["the next marker", "the end token"],
)
def test_an_answer_that_the_template_leaves_open_is_trained_to_stop(tmp_path, how, markers, ends):
    """As GLM's does, whose models stop at the marker of the next message."""
    from transformers import AutoTokenizer

    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    folder = save_tokenizer(tmp_path / "tokenizer", template, size=0)
    loaded = AutoTokenizer.from_pretrained(folder, sanitize_control_tokens=how == "sanitized")
    loaded.add_tokens(markers, special_tokens=True)
    loaded.save_pretrained(folder)
    shard = write_chats(tmp_path / "in.jsonl", {name: CHATS[name] for name in ("plain", "tools")})
    [block] = accumulated_blocks(
        shard, format="chat", tokenizer=folder, max_tokens=999, pack=True, fast_tokens=how != "slow"
    )
    said = [decoded(folder, None, row)[1] for row in episode_table(block).to_pylist()]
    assert said == [text + end for text, end in zip(["A1", "A2", "CALL", "A1"], ends, strict=True)]
    sequences = sum(row["position_ids"].count(0) for row in packed_rows(block))
    assert sequences == (2 if markers else 4)


def test_only_a_token_ends_an_answer(tmp_path, tokenizer):
    from transformers import AutoTokenizer

    template = PLAIN.replace("<|end|>", "\n---\n") + PROMPTS
    shard = write_chats(tmp_path / "in.jsonl", {"plain": CHATS["plain"][:2]})
    [row], _ = accumulated([shard], format="chat", tokenizer=tokenizer, chat_template=template)
    assert decoded(tokenizer, template, row)[1] == "A1\n---\n<|end|>"

    AutoTokenizer.from_pretrained(tokenizer, eos_token=None).save_pretrained(tmp_path / "endless")
    settings = {"format": "chat", "tokenizer": str(tmp_path / "endless"), "chat_template": template}
    rows, [reject] = accumulated([shard], **settings)
    assert not rows
    assert "would never learn to stop" in reject.detail


def test_a_template_that_cannot_be_used_says_why(tmp_path, tokenizer):
    (tmp_path / "broken.jinja").write_text("{{ messages }}\n{% for %}")
    (tmp_path / "empty.jinja").touch()
    for name, message in [
        ("broken", "Jinja, at line 2"),
        ("empty", "not a Jinja"),
        ("absent", "Cannot read"),
    ]:
        template = str(tmp_path / f"{name}.jinja")
        with pytest.raises(UsageError, match=message):
            load_encoder(EpisodeSettings(format="chat", tokenizer=tokenizer, chat_template=template))


def test_a_template_gets_the_same_date_on_any_day(tmp_path, tokenizer):
    template = "{{ strftime_now('%Y-%m-%d') }}" + PLAIN + PROMPTS
    [row, _], _ = accumulated([write_chats(tmp_path / "in.jsonl", {"plain": CHATS["plain"]})], format="chat")
    assert decoded(tokenizer, template, row)[0].startswith("2026-01-01")


@pytest.mark.torch  # that suite has TRL
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_template_of_trl(tmp_path, tokenizer, path):
    template = path.read_text()
    settings = {"format": "chat", "tokenizer": tokenizer, "chat_template": template}
    # Texts that a template may look into, which a skeleton does not suit.
    tricky = ["<think>T</think>A2", "<tool_response>R</tool_response>", "/no_think", 'a\n\n"b"\r\n<c>']
    chats = CHATS | {
        text: [user(text), assistant(f"{text} A1"), user(text), assistant("A2")] for text in tricky
    }
    [block] = accumulated_blocks(
        write_chats(tmp_path / "in.jsonl", chats), **settings, max_tokens=9000, pack=True
    )
    packed_rows(block)

    rows, encoder = episode_table(block).to_pylist(), load_encoder(block.settings)
    assert len(rows) + len(block.ledger.rejects) == 17
    for row in (row for row in rows if row["conversation_id"] in CHATS):
        (*asked, answer), tools = chat_of(row)
        read, said = decoded(tokenizer, template, row)
        assert read == encoder.template.apply(asked, tools, prompts=True)
        own = "CALL" if "tool_calls" in answer else answer["content"] or answer["reasoning_content"]
        words = set(re.findall(r"SYSTEM|RESULT|CALL|[UAT][12]", said))
        assert own in words
        assert said.rpartition(own)[2].strip()  # something ends the answer
        assert words <= {own, answer.get("reasoning_content")}
        if any(each["role"] == "tool" for each in asked):
            assert "CALL" in read
            assert "RESULT" in read
    if path.stem in ("mistral_7b_v0_3", "mistral_nemo", "lfm2_2_5_v4", "lfm2_2_5_vl_v2"):
        assert not {each.conversation_id for each in block.ledger.rejects} & {"system", "reasoning"}


@pytest.mark.torch
@pytest.mark.skipif(not TRL, reason="needs TRL")
def test_the_way_out_of_a_prompt_for_reasoning_works_for_every_template_of_trl(tokenizer):
    loaded, mended = load_encoder(EpisodeSettings(tokenizer=tokenizer)).tokenizer, 0
    for source in (path.read_text() for path in SHIPPED if "llava" not in path.name):  # it takes no strings
        try:
            ChatTemplate(loaded, source).render(CHATS["plain"], None)
        except Refused as refusal:
            if "enable_thinking" in source:
                copy = re.search(r"\{%.*%\}", str(refusal))[0] + source
            else:
                copy = re.sub(r"(?s)<think>(\\n|\n)?(?!.*<think>)", "", source)
            prompt, text = ChatTemplate(loaded, copy).render(CHATS["plain"], None)
            assert text.removeprefix(prompt).startswith("A2")
            mended += 1
    assert mended
