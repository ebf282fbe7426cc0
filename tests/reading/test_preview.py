import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.reading.support import Read, blocks_of, chat, lines, write
from turnmill.config import load_config
from turnmill.core.errors import TurnmillError
from turnmill.pipelines.commands.preview import preview

CONFIGS = Path(__file__).parents[2] / "configs"
LOG = """\
ticket_id,sent_at,sender,body
7,14/03/2024 09:04,agent,It ships today.
7,14/03/2024 09:02,customer,Hello.
7,14/03/2024 09:03,customer,Where is it?\x1b[2J
8,14/03/2024 09:05,customer
"""


def test_preview_shows_the_reading_and_a_config(tmp_path, capsys):
    path = write(tmp_path, "log.csv", LOG)
    preview([str(path)])
    shown, config = capsys.readouterr().out.split("Config to save\n")
    found = [" ".join(line.split()) for line in shown.splitlines()]
    expected = [
        "format CSV",
        "layout rows",
        "order sent_at",
        "Fields that `keep` can name",
        "ticket_id, sent_at, sender",
        "customer user 2",
        "customer: Hello. Where is it?\\x1b[2J",
        "continuation It ships today.",
        "5: row does not fit the columns: it has 3 cells, and the table 4 columns",
    ]
    assert [line for line in expected if line not in found] == []
    fields = {"id": "ticket_id", "speaker": "sender", "text": "body", "order": "sent_at"}
    source = {"path": str(path), "name": "input", "layout": "rows", "fields": fields, "dates": "day_first"}
    assert yaml.safe_load(config)["sources"] == [source]
    preview([str(write(tmp_path, "saved.yaml", config))])
    assert capsys.readouterr().out == f"{shown}Config to save\n{config}"


def shown_in_chat_format(tmp_path, capsys, *records):
    path = write(tmp_path, "a.jsonl", lines(*records))
    config = {"sources": [{"path": str(path)}], "output": "out", "episodes": {"format": "chat"}}
    preview([str(write(tmp_path, "job.yaml", yaml.safe_dump(config)))])
    return capsys.readouterr().out


def test_preview_of_calls_shows_the_chat_that_began_first_and_its_episodes_as_messages(tmp_path, capsys):
    def call(*texts):
        *asked, reply = (
            {"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)
        )
        return {"request": {"model": "m", "messages": asked}, "response": {"choices": [{"message": reply}]}}

    calls = call("Tea?", "Yes."), call("Coffee?", "No."), call("Tea?", "Yes.", "Milk?", "A drop.")
    expected = """
First conversation, merged
  user: Tea?
  assistant: Yes.
  user: Milk?
  assistant: A drop.

Its first episodes
  prompt        user: Tea?
  completion    assistant: Yes.

  prompt        (2 messages, and then)
                user: Milk?
  completion    assistant: A drop.
"""
    assert expected in shown_in_chat_format(tmp_path, capsys, *calls)


def test_preview_in_chat_format_of_speakers_without_roles_says_why_there_is_no_episode(tmp_path, capsys):
    turns = [{"speaker": "Ann", "text": "Tea?"}, {"speaker": "Bob", "text": "Yes."}]
    shown = shown_in_chat_format(tmp_path, capsys, {"turns": turns})
    assert "Its first episodes\n  none\n" in shown
    assert "A run would stop." in shown


def test_preview_of_nothing(tmp_path):
    with pytest.raises(TurnmillError, match="matches no data file"):
        preview([str(tmp_path / "a.jsonl")])
    with pytest.raises(TurnmillError, match="only empty files"):
        preview([str(write(tmp_path, "a.jsonl", ""))])


def test_preview_does_not_import_beam(tmp_path):
    code = (
        "import sys; from turnmill.pipelines.commands.preview import preview; "
        "preview(sys.argv[1:]); assert 'apache_beam' not in sys.modules"
    )
    path = write(tmp_path, "a.jsonl", lines(chat("a", "b")))
    subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("config", "folder", "conversations"),
    [
        ("taskmaster", "taskmaster1_sample", 1),
        ("taskmaster", "taskmaster123_excerpts", 15),
        ("taskmaster", "taskmaster4/data_07.json.gz", 210),
        ("soda", "soda_excerpt", 5),
        ("oasst2", "oasst_trees", 200),
        ("oasst2", "oasst_flat", 74),
        ("sharegpt", "sharegpt_toolcalls", 600),
    ],
)
def test_shipped_config_reads_its_corpus(corpora, config, folder, conversations):
    (source,) = load_config(str(CONFIGS / f"{config}.yaml"), input=str(corpora / folder)).sources
    found = Read.of(blocks_of(source))
    assert (len(found.conversations), found.rejects) == (conversations, [])


def test_support_log_config(tmp_path):
    (source,) = load_config(
        str(CONFIGS / "support-log.yaml"), input=str(write(tmp_path, "a.csv", LOG))
    ).sources
    assert Read.of(blocks_of(source)).script[0][::2] == [
        "customer/user: Hello.",
        "agent/assistant: It ships today.",
    ]
