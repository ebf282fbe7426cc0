"""What the report finds in the text: private data, and sentences that recur."""

import numpy as np
import pyarrow as pa
import pytest

from tests.building import build, chat, write_messages
from turnmill.dataset.folder import Store
from turnmill.exposure.sample import Sentence, recurring_sentences, sample_tasks, text_sample
from turnmill.pipelines.commands.run import print_outcome
from turnmill.pipelines.commit import RunResult

SIGN_OFF = "Your satisfaction is our top priority."


def test_a_sentence_counts_once_in_each_reply():
    replies = [
        f"Ticket 1. {SIGN_OFF} {SIGN_OFF}",
        f"#2 - {SIGN_OFF}\nOK then.",
        "OK then.",
        "感谢您的耐心等待。1",
    ]
    found = recurring_sentences(pa.array([*replies, "好。感谢您的耐心等待。"]), np.array([1, 2, 4, 8, 16]))
    assert recurring_sentences(pa.array([], pa.string()), np.zeros(0, np.int64)) == []
    assert found == [Sentence(SIGN_OFF, 2, 3), Sentence("感谢您的耐心等待。", 2, 24)]


def test_the_report_counts_what_is_trained_on_and_a_sample_comes_close(tmp_path, tune, capsys):
    chats = [chat(f"I am u{n}@example.com, not <EMAIL>", f"Ticket {n}. {SIGN_OFF}") for n in range(600)]
    rare = [chat("4111 1111 1111 1111, 020 7946 0111", "Thanks", "never shown: a@example.com")]
    tune(PART_BYTES=8000, SHARD_PAGE_BYTES=2000)
    sources = [write_messages(tmp_path / "a.jsonl", chats), write_messages(tmp_path / "b.jsonl", rare)]
    catalog = build(sources, tmp_path / "out", episodes={"targets": "assistant"})
    page = (tmp_path / "out/report.html").read_text()
    assert "The model will train on 600 e-mail addresses, 1 phone number and 1 card number" in page
    assert "One sentence recurs in 600 different replies<" in page
    print_outcome(RunResult(None, catalog, []), "out", overwritten=False)
    assert "will train on 600 e-mail addresses, 1 phone number and 1 card number." in capsys.readouterr().out

    tune(SAMPLED_BLOCK_BYTES=20_000, SAMPLED_TEXT_BYTES=4000)
    sample = text_sample(
        catalog, [task.sample() for task in sample_tasks(Store(str(tmp_path / "out")), catalog)]
    )
    assert sample.private == {"email": pytest.approx(600, rel=0.05), "phone": 1, "card": 1}
    assert sample.is_estimate
    assert sample.share < 0.2
    assert sample.sentences[0].text == SIGN_OFF
