"""Words, candidates and protected items on plain blocks, against brute force."""

import json
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from tests.building import block_of, chat, message_records
from tests.overlap import brute
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.cleaning.words import conversation_words, words_of
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.core.arrays import offsets_of
from turnmill.core.fingerprints import contents_of
from turnmill.dedupe.protected import ItemIndex
from turnmill.dedupe.similarity import (
    Thresholds,
    bands_of,
    confirm,
    find_candidates,
    likeliest,
    shingle_sets,
    sketches_of,
)
from turnmill.episodes.accumulate import accumulate_episodes

LANGUAGES = pytest.mark.parametrize("language", brute.ALPHABETS)


def hashed(text):
    return words_of(pa.array([text])).hashes.tolist()


def episodes(conversations):
    block = merge_speaker_turns(block_of(message_records(conversations)))
    return accumulate_episodes(block, EpisodeSettings(), SplitSettings())


def candidates_of(block, threshold=0.8):
    sketches = sketches_of(block, conversation_words(block))
    bands = bands_of(sketches, np.arange(len(block)), Thresholds.of(threshold), is_new=True)
    return likeliest(np.concatenate([*find_candidates(bands, Thresholds.of(threshold))]))


def near_duplicates(conversations, threshold=0.8):
    """For each one, the conversation that it is like, and how much."""
    block = episodes(conversations)
    sets = shingle_sets(block, np.arange(len(block), dtype=np.uint64))
    matches = confirm(candidates_of(block, threshold), sets, Thresholds.of(threshold))
    contents = contents_of(block).tolist()
    return {place: (contents.index(like), similarity) for place, like, similarity, _ in matches.tolist()}


def held(conversations, items):
    turns = [[item] if isinstance(item, str) else item for item in items]
    words = words_of(pa.array([text for item in turns for text in item]))
    index = ItemIndex.of(words, offsets_of([len(item) for item in turns]))
    block = episodes(conversations)
    holdings = index.holdings(index.passages(block, conversation_words(block)))
    return {(int(one), int(item)) for each in holdings for one in each.conversations for item in each.items}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't  STOP_me-now, 42!", ["don", "t", "stop_me", "now", "42"]),
        ("ÉCOLE—Straße…ПРИВЕТ ❤️", ["école", "strasse", "привет"]),
        (unicodedata.normalize("NFD", "café が"), ["café", "が"]),
        ("我用iPhone。ラーメン", ["我", "用", "iphone", "ラ", "ー", "メ", "ン"]),
        ("한국어 문장 हिन्दी", ["한국어", "문장", "हिन्दी"]),
        (" \0?", []),
    ],
)
def test_words(text, words):
    assert hashed(text) == [hashed(word)[0] for word in words]
    assert all(len(hashed(word)) == 1 for word in words)


def test_every_byte_of_a_word_counts():
    words = ["a" * at + "b" + "a" * (size - at - 1) for size in range(1, 35) for at in range(size)]
    assert len(set(hashed(" ".join(words)))) == len(words)


def test_stored_sketches_never_change():
    block = episodes([chat("Where is my order, 请问?", "It left our warehouse yesterday.")])
    assert sketches_of(block, conversation_words(block))["signature"][0, :4].tolist() == [
        24691,
        54016,
        62506,
        45929,
    ]


@LANGUAGES
@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.9])
def test_near_duplicates_are_those_of_brute_force(language, threshold):
    conversations = brute.Writer(language, seed=1).conversations(250)
    pairs = {
        pair: similarity
        for pair, similarity in brute.alike_pairs(conversations, threshold).items()
        if not brute.extends(*(conversations[each] for each in pair))
    }
    found = near_duplicates(conversations, threshold)
    for later, (earlier, similarity) in found.items():
        assert similarity == pytest.approx(pairs[earlier, later])
    assert len(found) >= 0.97 * len({later for _, later in pairs}) > 20


def test_boilerplate_bounds_the_candidates_and_hides_no_copy():
    writer = brute.Writer("en", seed=2)
    notice = writer.text(writer.pieces(100))
    conversations = [chat(writer.text(writer.pieces(18)), notice) for _ in range(1500)]
    copies = [chat(turns[0][1] + " please", notice) for turns in conversations[-200:]]
    block = episodes(conversations + copies)
    assert max(Counter(candidates_of(block)["place"].tolist()).values()) <= 12
    found = near_duplicates(conversations + copies)
    assert len(found) >= 190
    assert all(later - earlier == 200 for later, (earlier, _) in found.items())


@LANGUAGES
def test_holders_are_those_of_brute_force(language):
    writer = brute.Writer(language, seed=3)
    rng, instruction = writer.rng, writer.pieces(14)
    items = [instruction * (n % 2) + writer.pieces(rng.randint(1, 30)) for n in range(70)]
    conversations = []
    for item in rng.choices(items, k=120):
        quoted = [piece if rng.random() < 0.95 else "x " for piece in item[rng.choice([0, 0, 3, 14]) :]]
        cut = rng.choice([len(quoted), rng.randint(0, len(quoted))])
        conversations.append(chat(writer.text(quoted[:cut]), writer.text(quoted[cut:] + writer.pieces(2))))
    texts = [writer.text(item) for item in items]
    expected = {
        (number, item)
        for number, turns in enumerate(conversations)
        for item, text in enumerate(texts)
        if brute.holds(turns, text)
    }
    assert held(conversations, texts) == expected
    assert 30 < len({number for number, _ in expected}) < 115


def test_a_short_item_must_equal_a_turn():
    conversations = [
        chat("what is LOVE", "Hard."),
        chat("So what is love?", "Hard."),
        chat("What is", "love"),
    ]
    assert held(conversations, ["What is love?"]) == {(0, 0)}


@pytest.mark.parametrize(
    ("turn", "items"),
    [
        ("Hi! What is love? Thanks.", {0}),
        ('Here is my question\nWhat is love?" Thanks', {0}),
        ("Hi! I see. Go on. Bye", {1}),
        ("I see. Go on and on.", set()),
        ("Hi! So what is love? I see.", set()),
        ("What is love.com?", set()),
        ('"What is love" is a song.', set()),
        ("你好。什么是爱？谢谢", {2}),  # noqa: RUF001
        ('{"a": [1, "What is love?"], "I see. Go on.": 2}', {0}),
        (json.dumps({"q": json.dumps(["你好。什么是爱"])}), {2}),
    ],
)
def test_a_short_item_may_be_whole_sentences_of_a_turn_or_of_a_value(turn, items):
    found = held([chat(turn, "Go on.")], ["What is love?", "I see. Go on.", "什么是爱"])
    assert {item for _, item in found} == items


LINES = 'It\'s "één"\nline 😀 of\tthree\nwords, and/or\nthen C:\\new\nsome more\nlike it'


@pytest.mark.parametrize(
    "turn",
    [
        json.dumps(LINES),
        json.dumps({"a": [{"b": LINES}]}, indent=2).replace("/", "\\/"),
        json.dumps({"a": json.dumps({"b": json.dumps([0, LINES])})}, ensure_ascii=False),
        "Okay, 'tis a 5\" nail:\nOutput: " + json.dumps({"a": LINES}),
        json.dumps({"a": LINES + "é"})[:-5],
        json.dumps({"a": "\ud83d " + LINES + "\n"})[:-3],
        repr({"a": LINES}),
    ],
    ids=["bare", "nested", "encoded thrice", "after prose", "cut short", "half a pair", "Python's repr"],
)
def test_an_item_is_found_however_its_value_is_spelled(turn):
    assert held([chat("a", "b"), chat("Hi", turn)], [LINES]) == {(1, 0)}


def test_short_turns_of_an_item_count_where_they_equal_a_turn():
    item = ["A latte, please.", "With oat milk.", "No, that is all."]
    whole = chat(item[0], "Which milk?", item[1], "Anything else?", item[2], "Coming up.")
    assert held([whole, chat("A mocha.", "Anything else?", item[2], "Fine.")], [item]) == {(0, 0)}


def test_words_beyond_ascii_do_not_depend_on_the_texts_beside_them():
    texts = ["“a”漢字b", "", "É😀e\u0301", "\u1100\u1161 가", "…", "\U00020000\U00020001x"]
    together = words_of(pa.array(texts))
    assert together.sizes.tolist() == [4, 0, 2, 2, 0, 3]
    assert together.hashes.tolist() == hashed("a 漢 字 b é é 가 가 \U00020000 \U00020001 x")
