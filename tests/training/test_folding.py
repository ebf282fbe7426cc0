"""Packed rows teach what their episodes teach one by one, for far fewer tokens."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.building import build, chat, read_rows, write_messages
from tests.reading.support import blocks_of
from tests.training.samples import (
    TEMPLATE,
    accumulated,
    accumulated_blocks,
    packed_rows,
    predictions,
    records,
    save_tokenizer,
    sentence,
    write_records,
)
from turnmill import episode_table, open_dataset
from turnmill.cleaning.steps.python import FilterStep
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.config import EpisodeSettings, Source, SplitSettings
from turnmill.core.blocks import with_columns
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.filters import filter_episodes
from turnmill.episodes.tokenizer import load_encoder

MARKS_THE_LAST = TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content }}{{ '!' if loop.last and m.role != 'user' }}"
)
NO_MARKERS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
LOOKS_INSIDE = TEMPLATE.replace(
    "m.content", "m.content.split('the order')[-1] if not loop.last else m.content"
)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer that splits into words first, as real ones do."""
    return save_tokenizer(tmp_path_factory.mktemp("words"), by_words=True)


def long_chat(turns, seed=0):
    rng = random.Random(seed)
    return chat(*(f"{sentence(rng).replace('<|start|>', 'tea')} {number}" for number in range(turns)))


def fed(rows):
    return sum(len(row["input_ids"]) for row in rows)


@pytest.mark.parametrize("limit", [90, 700])
@pytest.mark.parametrize("template", [None, TEMPLATE, MARKS_THE_LAST, NO_MARKERS, LOOKS_INSIDE], ids=range(5))
def test_rows_are_exact_with_and_without_the_shortcuts(tmp_path, tune, tokenizer, words, template, limit):
    tune(ENCODED_BYTES_AT_ONCE=2000)
    shard = write_records(tmp_path / "in.jsonl", [*records(4), *records(5, seed=1, tools=False)])
    settings = {"format": "chat", "chat_template": template} if template else {}
    settings |= {
        "tokenizer": words if limit == 90 else tokenizer,
        "max_tokens": limit,
        "pack": True,
        "overflow": "window",
    }
    [quick], [plain] = (accumulated_blocks(shard, **settings, fast_tokens=each) for each in (True, False))
    assert len(packed_rows(quick)) > 1
    assert (quick.turns, quick.ledger) == (plain.turns, plain.ledger)


@pytest.mark.parametrize("format", ["text", "chat"])
def test_a_conversation_that_fits_is_fed_once(tmp_path, words, format):
    shard = write_messages(tmp_path / "in.jsonl", [long_chat(12)])
    [block] = accumulated_blocks(shard, format=format, tokenizer=words, max_tokens=2000, pack=True)
    assert fed(packed_rows(block)) == episode_table(block)["tokens"][-1].as_py()


def test_episodes_do_not_fold_where_the_template_rewrites_history(tmp_path, words):
    shard = write_messages(tmp_path / "in.jsonl", [long_chat(12)])
    settings = {"format": "chat", "tokenizer": words, "chat_template": MARKS_THE_LAST}
    [block] = accumulated_blocks(shard, **settings, max_tokens=2000, pack=True)
    tokens = episode_table(block)["tokens"].to_pylist()
    assert fed(packed_rows(block)) == sum(tokens)
    assert len(block.turns["token_ids"].combine_chunks().values) < 1.2 * tokens[-1]


@pytest.mark.parametrize("overflow", ["drop", "window"])
def test_a_filtered_episode_keeps_only_the_tokens_that_others_borrow(tmp_path, words, overflow):
    messages = [{"role": role, "content": text} for role, text in long_chat(12)]
    for reply in messages[1::4]:
        reply |= {"reasoning_content": "~"}  # which the template shows only in the last message
    settings = {"format": "chat", "tokenizer": words, "pack": True, "overflow": overflow}
    shard = write_records(tmp_path / "in.jsonl", [{"messages": messages}])
    [block] = accumulated_blocks(shard, **settings, max_tokens=2000 if overflow == "drop" else 120)
    [tilde] = load_encoder(block.settings).tokenizer.encode("~", add_special_tokens=False)
    step = FilterStep.parse({"function": has_no_reasoning})
    filtered = filter_episodes(block, step.function)
    assert len(packed_rows(filtered)) > 0
    stored = [each.turns["token_ids"].combine_chunks().values.to_pylist() for each in (block, filtered)]
    assert [each.count(tilde) for each in stored] == [3, 0]


def has_no_reasoning(episode):
    return episode["completion"][0]["reasoning_content"] is None


@pytest.mark.parametrize("format", ["text", "chat"])
def test_windows_jump_and_do_so_at_the_same_turns_after_an_append(tmp_path, words, format):
    shard, limit = write_messages(tmp_path / "in.jsonl", [[("system", "Serve tea."), *long_chat(200)]]), 600
    settings = EpisodeSettings(format=format, tokenizer=words, max_tokens=limit, pack=True, overflow="window")
    [turns] = map(merge_speaker_turns, blocks_of(Source.parse({"path": str(shard), "name": "in"})))
    block = accumulate_episodes(turns, settings, SplitSettings())
    once = accumulated([shard], format=format, tokenizer=words)[0][-1]["tokens"]
    assert 4 * limit < once < fed(packed_rows(block)) < 2.2 * once
    contexts = (block.per_turn("tokens") - block.per_turn("loss_tokens"))[block.per_turn("skipped") > 0]
    assert contexts.min() > 0.45 * limit

    extended = replace(turns, turns=with_columns(turns.turns, committed=np.arange(201) < 77))
    appended = accumulate_episodes(extended, settings, SplitSettings())
    assert appended.turns["skipped"][77:] == block.turns["skipped"][77:]
    assert packed_rows(appended)


def test_a_template_that_the_shortcuts_get_wrong_stops_the_run(tmp_path, words):
    shard = write_messages(tmp_path / "in.jsonl", [chat("tea " * 100, "coffee")])
    template = TEMPLATE.replace("m.content", "m.content[:200]")
    settings = {"format": "chat", "tokenizer": words, "chat_template": template}
    with pytest.raises(TurnmillError, match="fast_tokens: false"):
        accumulated([shard], **settings)
    assert len(accumulated([shard], **settings, fast_tokens=False)[0]) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pack": True}, "pack needs a tokenizer"),
        ({"pack": True, "tokenizer": "a"}, "pack needs max_tokens"),
        ({"chat_template": "a.jinja", "tokenizer": "a"}, "no use in text format"),
    ],
)
def test_settings_that_lack_another_say_which(settings, message):
    with pytest.raises(UsageError, match=message):
        EpisodeSettings.parse(settings)


def test_a_packed_dataset_shows_each_episode_once_a_pass_and_keeps_its_rows_through_appends(
    tmp_path, tune, words
):
    tune(SMALL_FILES=2)
    template = tmp_path / "template.jinja"
    template.write_text("\ufeff" + TEMPLATE.replace("\n", "\r\n"))
    episodes = {"format": "chat", "tokenizer": words, "max_tokens": 400, "pack": True}
    settings = {"episodes": episodes | {"chat_template": str(template)}, "split": {"validation": 0.2}}
    earlier = set()
    for commit in range(3):
        # Each shard repeats a conversation of the last, whose turns are then read and get no loss.
        write_messages(
            tmp_path / f"logs/{commit}.jsonl", [long_chat(4 + 2 * commit, 3 * commit + n) for n in range(6)]
        )
        catalog = build([tmp_path / "logs"], tmp_path / "out", workers=1, batches={"size": 2}, **settings)
        data, rows = open_dataset(tmp_path / "out"), read_rows(tmp_path / "out")
        batches = (data.token_batch(step).to_pylist() for step in range(catalog.plan().plan.total_steps))
        shown = [row for batch in batches for row in batch if not row["is_padding"]]
        examples = [*map(load_encoder(catalog.settings).example, rows)]
        assert Counter(each for row in shown for each in row["episode_ids"]) == Counter(range(len(rows)))
        for row in shown:
            assert predictions(row) == [each for n in row["episode_ids"] for each in predictions(examples[n])]
        assert earlier < (earlier := {tuple(row["episode_ids"]) for row in shown})
    assert catalog.counts["duplicate"]
    assert len(catalog.blocks_of("train")) == 2  # the first two were joined
    assert catalog.settings.chat_template == TEMPLATE
