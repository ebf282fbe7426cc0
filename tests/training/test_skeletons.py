"""Episodes that are pieced together have the tokens of those that are rendered whole, for far less work."""

import json
import random
import re

import pytest

from tests.training.samples import TEMPLATE, TOOLS, accumulated_blocks, save_tokenizer, write_records
from tests.training.test_templates import SHIPPED
from turnmill.episodes.tokens import fitting
from turnmill.episodes.tokens.messages import _remembered
from turnmill.episodes.tokens.template import ChatTemplate

# Like Qwen3's: it shows the reasoning since the last request, and joins results that follow each other.
REWRITES = (
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}"
    "{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role != 'tool' or loop.previtem.role != 'tool' %}<|start|>{{ m.role }}\n{% endif %}"
    "{% if loop.index > ns.asked and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.name }}{{ m.content.split('</think>')[-1] | trim }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPELLS_ARGUMENTS = REWRITES.replace(
    "{{ call.function.arguments | tojson }}",
    "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}",
)
SORTS_ARGUMENTS = SPELLS_ARGUMENTS.replace("arguments.items()", "arguments | dictsort")
MATCHES_IDS = REWRITES.replace(
    "{{ m.name }}",
    "{{ m.name or m.role == 'tool' and m.tool_call_id == (loop.previtem.tool_calls or [{}])[0].id }}",
)
KNOWS_NO_TOOLS = TEMPLATE.replace("'tool_calls' in m", "false")
REFUSES_ALL = TEMPLATE.replace("<|start|>assistant\n", "<|start|>assistant\n<think>")
NUMBERS = TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ '!' if loop.index > 42 }}")
# Like DeepSeek V3's, which opens only the first call of a whole chat.
MARKS_THE_FIRST_CALL = REWRITES.replace(
    "{{ call.function.name }}", "{{ '!' if not ns.called }}{% set ns.called = true %}{{ call.function.name }}"
)
PROMPTS_TO_THINK = REWRITES.replace("assistant\n{% endif", "assistant\n({% endif")  # refuses some
# Like Llama 3.1's, which writes a result as a JSON string.
QUOTES_RESULTS = REWRITES.replace("{{ m.name }}", "{{ m.content | tojson if m.role == 'tool' }}")
# Like LFM2.5's, which shows the reasoning of the last answer, even in the prompt for the next.
SHOWS_THE_LAST_REASONING = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% set ns.last = loop.index %}{% endif %}{% endfor %}"
) + TEMPLATE.replace("loop.last", "loop.index == ns.last")
LOCAL = [
    TEMPLATE,
    REWRITES,
    PROMPTS_TO_THINK,
    SPELLS_ARGUMENTS,
    MATCHES_IDS,
    QUOTES_RESULTS,
    MARKS_THE_FIRST_CALL,
    SHOWS_THE_LAST_REASONING,
    SORTS_ARGUMENTS,
    KNOWS_NO_TOOLS,
    REFUSES_ALL,
]

STOCK = [path for path in SHIPPED if not path.stem.endswith("_training")]

ODD = [
    "<think>T</think>A",
    "<tool_response>R</tool_response>",
    "/no_think",
    'a\n\n"b"\r\n<c>',
    "<|end|>",
    "user",
]


def agent_run(seed, size, odd=0.0):
    """A run of about this many messages. The share `odd` of its texts is awkward, and parts come and go."""
    rng, messages = random.Random(seed), []

    def text():
        return rng.choice(ODD) if rng.random() < odd else f"tea {seed}.{len(messages)}"

    def sometimes(key, value):
        return {key: value} if rng.random() < 2 * odd else {}

    messages += [{"role": "system", "content": text()}] * (seed % 2)
    while len(messages) < size:
        messages.append({"role": "user", "content": text(), **sometimes("name", "Ann")})
        for _ in range(rng.choice([0, 1, 2, 5])):
            arguments = {"drink": text(), "at": "home", **sometimes("cups", [2, None])}
            function = {
                "name": "price",
                "arguments": json.dumps(sometimes("arguments", {}).get("arguments", arguments)),
            }
            ids = [f"call{len(messages):04}{n}" for n in range(rng.choice([1, 3]) if odd and seed % 3 else 1)]
            calls = [{"id": each, "type": "function", "function": function} for each in ids]
            thought = {"reasoning_content": text()} if rng.random() < 0.7 or not odd else {}
            messages.append(
                {"role": "assistant", "tool_calls": calls, **thought, **sometimes("content", text())}
            )
            for each in ids:
                result = {
                    "content": text(),
                    **sometimes("content", f"\n {text()}\n"),
                    **sometimes("name", "price"),
                }
                messages.append({"role": "tool", "tool_call_id": each, **result})
        messages.append({"role": "assistant", "content": text(), **sometimes("reasoning_content", text())})
    return {"messages": messages, "tools": TOOLS}


def with_odd_ids(record, seed):
    """Some of its ids recur, answer no call or an older one, have spaces, or are missing."""
    rng, seen = random.Random(seed), ["call00000"]
    for message in record["messages"]:
        holders = [(call, "id") for call in message.get("tool_calls", ())]
        for holder, key in [*holders, (message, "tool_call_id")] if message["role"] == "tool" else holders:
            seen.append(holder[key])
            if rng.random() < 0.25:
                holder[key] = rng.choice([*seen[-3:], f" {holder[key]}", "stray", None])
    return record


def assert_exact(shard, monkeypatch=None, **settings):
    """With `monkeypatch`, no check of a sample comes to the rescue."""
    if monkeypatch:
        monkeypatch.setattr(fitting, "_sample_agrees", lambda *_: True)
    settings = {"format": "chat", "max_tokens": 99_999, "pack": True} | settings
    [quick], [plain] = (accumulated_blocks(shard, **settings, fast_tokens=each) for each in (True, False))
    assert (quick.turns, quick.ledger) == (plain.turns, plain.ledger)


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        *((each, {}) for each in LOCAL),
        *((each, {"max_tokens": 600, "overflow": "window"}) for each in LOCAL[2:5]),
    ],
    ids=range(len(LOCAL) + 3),
)
def test_agent_runs_are_exact(tmp_path, tokenizer, monkeypatch, template, limit):
    shard = write_records(tmp_path / "in.jsonl", [agent_run(seed, 24, odd=0.15) for seed in range(3)])
    assert_exact(shard, monkeypatch, tokenizer=tokenizer, chat_template=template, **limit)


def test_a_block_that_outgrows_its_memory_is_exact(tmp_path, tokenizer, monkeypatch, tune):
    tune(PIECE_BYTES_KEPT=3000, ENCODED_BYTES_AT_ONCE=2000)
    shard = write_records(tmp_path / "in.jsonl", [agent_run(1, 40, odd=0.15)])
    assert_exact(shard, monkeypatch, tokenizer=tokenizer, chat_template=REWRITES)


@pytest.mark.parametrize("shown", ["m.tool_call_id", "'?'"])
def test_ids_that_are_equal_stay_equal(tmp_path, tokenizer, monkeypatch, shown):
    runs = [with_odd_ids(agent_run(1 + seed % 2, 16, odd=0.05), seed) for seed in range(4)]
    template = MATCHES_IDS.replace("{{ m.role }}", f"{{{{ m.role }}}}{{{{ {shown} }}}}")
    shard = write_records(tmp_path / "in.jsonl", runs)
    assert_exact(shard, monkeypatch, tokenizer=tokenizer, chat_template=template)


def test_a_late_result_is_matched_with_its_call(tmp_path, tokenizer, monkeypatch):
    record = agent_run(1, 30)
    messages = record["messages"]
    first = next(place for place, each in enumerate(messages) if each["role"] == "tool")
    messages.insert(-2, messages.pop(first))
    template = TEMPLATE.replace(
        "{{ m.content }}",
        "{% for other in messages if m.tool_call_id %}{% for call in other.tool_calls %}"
        "{{ call.function.name if call.id == m.tool_call_id }}{% endfor %}{% endfor %}{{ m.content }}",
    )
    shard = write_records(tmp_path / "in.jsonl", [record])
    assert_exact(shard, monkeypatch, tokenizer=tokenizer, chat_template=template)


def test_a_template_that_counts_messages_sees_whole_episodes(tmp_path, tokenizer):
    shard = write_records(tmp_path / "in.jsonl", [agent_run(1, 50)])
    assert_exact(shard, tokenizer=tokenizer, chat_template=NUMBERS)


@pytest.mark.parametrize("where", ["messages", "tools"])
def test_a_text_that_spells_a_placeholder_stays_text(tmp_path, tokenizer, monkeypatch, where):
    record, forged = agent_run(1, 12), "Zq9slot1x0x0 \"'\\<&>é\t  \r\n\n\n.,:_-Zq9end"
    record[where] = [record[where][0] | {"content": forged}, *record[where][1:]]
    shard = write_records(tmp_path / "in.jsonl", [record])
    template = TEMPLATE.replace("tools | tojson", "tools[0].content")
    assert_exact(shard, monkeypatch, tokenizer=tokenizer, chat_template=template)


@pytest.mark.parametrize("template", LOCAL, ids=range(len(LOCAL)))
def test_work_grows_with_the_conversation(tmp_path, tokenizer, monkeypatch, template):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: sizes.append(len(given[1])) or render(*given))
    shard = write_records(tmp_path / "in.jsonl", [agent_run(1, 300)])
    for _ in range(2):  # the first also probes the template
        sizes.clear()
        _remembered.cache_clear()
        list(accumulated_blocks(shard, format="chat", tokenizer=tokenizer, chat_template=template))
    assert sum(sizes) < 300 * (4 if template in LOCAL[:7] else 15)  # each episode whole: 75 times


@pytest.mark.torch  # that suite has TRL
@pytest.mark.parametrize("path", STOCK, ids=lambda path: path.stem)
def test_agent_runs_are_exact_under_every_template_of_trl(tmp_path, monkeypatch, path):
    template = path.read_text()
    markers = sorted({*re.findall(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]", template)})
    folder = save_tokenizer(tmp_path / "tokenizer", template, by_words=True, added=markers)
    runs = [agent_run(0, 20, odd=0.1), with_odd_ids(agent_run(1, 24, odd=0.1), 0), agent_run(3, 20)]
    assert_exact(write_records(tmp_path / "in.jsonl", runs), monkeypatch, tokenizer=folder)
