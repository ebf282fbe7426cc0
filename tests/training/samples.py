"""Model-written conversations, and a tokenizer that is small enough to build for each run."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.building import build
from tests.reading.support import blocks_of
from turnmill import episode_table
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.config import EpisodeSettings, Source, SplitSettings
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.packing import TokenRows, row_count, with_rows
from turnmill.episodes.tokenizer import load_encoder

WORDS = [
    "tea",
    "coffee",
    "please",
    "the",
    "order",
    "is",
    "ready",
    "thanks",
    "2024",
    "é漢😀",
    "a\nb",
    "<|start|>",
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "price",
            "description": "The price of a drink.",
            "parameters": {
                "type": "object",
                "properties": {"drink": {"type": "string", "description": "It."}},
            },
        },
    }
]
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if loop.last and 'reasoning_content' in m %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE, size=300, by_words=False, added=()):
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    # With no splitting into words, tokens run across turns, so counts do not add up.
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=by_words)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    rng = random.Random(0)
    # As in real tokenizers, no merge makes a special token of plain text.
    texts = [f"{sentence(rng)}\n{sentence(rng)}".replace("<|start|>", "<|start") for _ in range(200)]
    inner.train_from_iterator(texts, trainer)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="<|end|>")
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in added])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_model(folder, tokenizer, template=None):
    """A tiny model with random weights, and the tokenizer in that folder."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))


def records(count, seed=0, tools=True):
    """Conversations in OpenAI's format. Each answer is unique."""
    rng = random.Random(seed)
    for number in range(count):
        calls = tools and number % 3 == 0
        messages = [{"role": "system", "content": sentence(rng)}] * (number % 2)
        for turn in range(rng.randint(1, 5)):
            tag = f"{seed}.{number}.{turn}"
            messages.append({"role": "user", "content": sentence(rng)})
            if calls and turn % 2 == 0:
                function = {"name": "price", "arguments": json.dumps({"drink": tag})}
                call = {"id": f"call{number:03}{turn:02}", "type": "function", "function": function}
                messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": sentence(rng)})
            thought = {"reasoning_content": sentence(rng)} if tools and turn == 1 else {}
            messages.append({"role": "assistant", "content": f"{sentence(rng)} {tag}", **thought})
        yield {"id": f"c{number}", "topic": rng.choice(["tea", None, "bill"]), "messages": messages} | (
            {"tools": TOOLS} if calls else {}
        )


def write_records(path, listed):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in listed))
    return path


def build_sample(folder, count=24, *, tools=True, size=4, **settings):
    """A dataset in folder/out, of the shards in folder/logs and of two bare statements."""
    if not (folder / "logs").exists():
        write_records(folder / "logs/0.jsonl", records(count, tools=tools))
        write_records(folder / "notes.jsonl", [{"text": "Tea is a drink."}, {"text": "So is coffee."}])
    sources = [{"path": folder / "logs", "keep": ["topic"]}, folder / "notes.jsonl"]
    build(sources, folder / "out", workers=1, **{"batches": {"size": size}} | settings)
    return folder / "out"


def accumulated_blocks(path, **settings):
    for block in blocks_of(Source.parse({"path": str(path), "name": path.stem})):
        yield accumulate_episodes(merge_speaker_turns(block), EpisodeSettings(**settings), SplitSettings())


def accumulated(paths, **settings):
    """The rows and the rejects of these files before dedupe, with no pipeline."""
    rows, rejects = [], []
    for path in paths:
        for episodes in accumulated_blocks(path, **settings):
            rows += episode_table(episodes).to_pylist()
            rejects += episodes.ledger.rejects
    return rows, rejects


def predictions(example):
    """Each label of a row or an episode, with the tokens that the model has read of its sequence by then."""
    ids, labels = example["input_ids"], example["labels"]
    positions = example.get("position_ids", range(len(ids)))
    return [
        (tuple(ids[place - position : place]), label)
        for place, (position, label) in enumerate(zip(positions, labels, strict=True))
        if label != -100
    ]


def packed_rows(block):
    """The block's rows, once each is seen to teach exactly what its episodes do one by one."""
    limit, encoder = block.settings.max_tokens, load_encoder(block.settings)
    block, episodes = with_rows(block, limit), episode_table(block).to_pylist()
    rows = TokenRows.of(block).table(np.arange(row_count(block))).to_pylist()
    assert sorted(place for row in rows for place in row["places"]) == [*range(len(episodes))]
    for row in rows:
        examples = [encoder.example(episodes[place]) for place in row["places"]]
        assert predictions(row) == [each for example in examples for each in predictions(example)]
        assert len(row["input_ids"]) <= limit
    return rows


def read_table(output, folder="episodes/train"):
    return pa.concat_tables(pq.read_table(path) for path in sorted((output / folder).glob("*.parquet")))


def manifest_steps(output):
    """The episode ids of each step."""
    steps = {}
    for row in read_table(output, "manifests").to_pylist():
        steps.setdefault(row["step"], []).append(row["episode_id"])
    return list(steps.values())
