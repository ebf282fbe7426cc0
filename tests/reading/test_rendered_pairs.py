"""Pairs whose prompt a chat template has already rendered."""

import pytest

from tests.reading.support import lines, read, refusal, write
from turnmill.core.blocks import Kind, Role

USER = "<|im_start|>user\nHi<|im_end|>\n"
OPEN = "<|im_start|>assistant\n"


def pairs(folder, prompt, reply, before=0):
    plain = [{"prompt": "a", "completion": "b"}] * before
    return write(folder, "a.jsonl", lines(*plain, {"prompt": prompt, "completion": reply}))


@pytest.mark.parametrize("before", [0, 150])
@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (USER + OPEN, "Hello<|im_end|>"),
        (USER + OPEN.strip(), "Hello"),
        (USER, "Hello<|im_end|>\n"),
        (USER, OPEN + "Hello<|im_end|>"),
        ("<s>[INST] Hi [/INST]", " Hello </s>"),
        ("<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n", "Hello<end_of_turn>"),
        ("### Instruction:\nHi\n\n### Response:\n", "Hello"),
    ],
)
def test_pair_loses_its_tokens(tmp_path, prompt, reply, before):
    found = read(pairs(tmp_path, prompt, reply, before))
    assert found.texts[-1] == ["Hi", "Hello"]
    assert [turn["role"] for turn in found.turns[-1]] == [Role.USER, Role.ASSISTANT]
    assert found.conversations[-1]["kind"] == Kind.FACT


def test_earlier_turns_make_a_dialogue(tmp_path):
    prompt = f"<|im_start|>system\nBe brief.<|im_end|>\n{USER}{OPEN}Yes?<|im_end|>\n{USER}{OPEN}"
    found = read(pairs(tmp_path, prompt, "Hello<|im_end|>"))
    assert found.script == [
        ["system: Be brief.", "user: Hi", "assistant: Yes?", "user: Hi", "assistant: Hello"]
    ]
    assert found.conversations[0]["kind"] == Kind.DIALOGUE


def test_reply_has_the_speaker_that_the_prompt_opens(tmp_path):
    found = read(pairs(tmp_path, f"{USER}{OPEN}Yes?<|im_end|>\n<|im_start|>user\n", "Bye"))
    assert found.script == [["user: Hi", "assistant: Yes?", "user: Bye"]]


def test_reply_is_never_cut(tmp_path):
    reply = "### Instruction:\nWhat to do\n### Response:\nWhat was done"
    assert read(pairs(tmp_path, "### Instruction:\nA form\n### Response:", reply)).texts == [
        ["A form", reply]
    ]


@pytest.mark.parametrize(
    "prompt", ["[INST] is whose token?", "What is <|im_start|>user for?", "<s>Old</s> means?"]
)
def test_prompt_that_mentions_a_token_is_kept(tmp_path, prompt):
    assert read(pairs(tmp_path, prompt, "It is </s>")).texts == [[prompt, "It is </s>"]]


@pytest.mark.parametrize(
    "prompt", ["<|start|>user<|message|>Hi<|end|><|start|>assistant", USER + OPEN + "Hel"]
)
def test_tokens_that_cannot_be_taken_out_name_the_setting(tmp_path, prompt):
    path = pairs(tmp_path, prompt, "lo")
    assert "`layout: pairs`" in refusal(path)
    assert read(path, layout="pairs").texts == [[prompt, "lo"]]
