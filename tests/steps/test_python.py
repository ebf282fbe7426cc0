"""Users' own functions as steps."""

import pickle
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from tests.building import (
    block_of,
    build,
    chat,
    message_records,
    read_pairs,
    read_rejects,
    snapshot,
    write_messages,
    write_rows,
)
from turnmill import Exposure
from turnmill.cleaning.steps import apply_steps
from turnmill.cleaning.steps.python import conversation_dicts
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.config import Config, load_config
from turnmill.core.errors import ShardError, UsageError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.folder import Store
from turnmill.dataset.funnel import funnel_sums

CLEAN = """
from words import SECRET

def tidy(conversation):
    if any("spam" in turn["text"] for turn in conversation["turns"]):
        return None
    for turn in conversation["turns"]:
        turn["text"] = turn["text"].replace(SECRET, "")
    return conversation
"""


def steps_of(*steps):
    return Config.parse({"sources": [{"path": "a"}], "output": "out", "steps": steps}).steps


def applied(records, *steps):
    return apply_steps(block_of(records), steps_of(*steps))


def texts(block):
    return [[turn["text"] for turn in each["turns"]] for each in conversation_dicts(block)]


def assert_sums(counts):
    for each in funnel_sums(counts):
        assert counts[each.whole[0]] == sum(counts[name] for name in (*each.dropped, *each.remaining))


@pytest.fixture
def tidy(tmp_path):
    (tmp_path / "words.py").write_text("SECRET = 'hunter2'")
    (tmp_path / "clean.py").write_text(CLEAN)
    return {"python": f"{tmp_path}/clean.py:tidy"}


def test_a_conversation_that_is_returned_unchanged_keeps_all_that_it_had():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1.5, "é": [null]}'}}
    messages = [
        {"role": "user", "name": "ann", "content": "a"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "42"},
        {"role": "assistant", "content": "b", "weight": 0},
    ]
    records = [{"id": "x", "messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}]
    before, after = (
        merge_speaker_turns(block_of(records)),
        applied(records, lambda conversation: conversation),
    )
    assert (
        after.conversations.drop_columns(["mark", "text_mark"]).to_pylist()
        == before.conversations.to_pylist()
    )
    assert list(conversation_dicts(after)) == list(conversation_dicts(before))
    assert next(conversation_dicts(after))["turns"][1]["tool_calls"] == [
        {"id": "c1", "name": "f", "arguments": {"x": 1.5, "é": [None]}}
    ]


def test_the_rules_on_turns_hold_again_after_a_step_and_the_counts_add_up():
    def edit(conversation):
        first, second, third, fourth, _ = conversation["turns"]
        return conversation | {"turns": [first, second | {"text": " "}, third | {"text": " c\n"}, fourth]}

    block = applied(message_records([chat("a", "b", "c", "d", "e")]), edit)
    assert texts(block) == [["a c", "d"]]
    names = ("utterances", "empty_utterances", "merged", "turns dropped by edit", "turns")
    assert [block.ledger.counts[name] for name in names] == [5, 1, 1, 1, 2]


def test_steps_of_one_name_are_numbered():
    def drop_first(conversation):
        return None if conversation["id"] == "c0" else conversation | {"id": "c0"}

    block = applied(
        message_records([chat("a", "b")] * 3), drop_first, drop_first, {"python": dict, "name": "copy"}
    )
    assert [step.name for step in block.steps] == ["drop_first", "drop_first 2", "copy"]
    assert [block.ledger.counts[f"dropped by drop_first{end}"] for end in ("", " 2")] == [1, 2]


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda conversation: conversation["text"], r"KeyError: 'text' \(.*, line \d+\)"),
        (lambda conversation: True, "it returned True, and should return the conversation's dict"),
        (lambda conversation: {"turns": [{"text": None}]}, "it returned a turn that is not a dict with"),
        (lambda conversation: {"turns": [{"text": "", "role": "bot"}]}, "it returned the role 'bot'"),
    ],
)
def test_a_failure_names_the_step_and_the_record(function, problem):
    with pytest.raises(ShardError, match=rf"the step mine failed on record 1 \(conversation c0\): {problem}"):
        applied(message_records([chat("a", "b")]), {"python": function, "name": "mine"})


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("pyton: a.py:f", "unknown step 'pyton'. Did you mean 'python'"),
        ("python: clean.py", "should read FILE:FUNCTION"),
        ("python: gone.py:f", "there is no file .*gone.py"),
        ("python: clean.py:other", "clean.py has no function other"),
        ("python: broken.py:f", "broken.py is not valid Python"),
        ("python: failing.py:f", r"failing.py failed as it was imported: ModuleNotFoundError.*line 1\)"),
        ("python: no.such.module:f", "cannot import f from no.such.module"),
    ],
)
def test_a_wrong_step_is_refused_with_the_config(tmp_path, tidy, step, problem):
    (tmp_path / "broken.py").write_text("def f(:")
    (tmp_path / "failing.py").write_text("import nothing_of_this_name")
    (tmp_path / "c.yaml").write_text(f"sources: [{{path: a}}]\noutput: out\nsteps:\n  - {step}\n")
    with pytest.raises(UsageError, match=rf"steps\[0\]: .*{problem}"):
        load_config(str(tmp_path / "c.yaml"))


def test_the_checksum_covers_the_code_that_the_function_reaches(tmp_path, tidy):
    def checksum(clean=CLEAN, words="SECRET = 'hunter2'"):
        (tmp_path / "clean.py").write_bytes(clean.encode())
        (tmp_path / "words.py").write_text(words)
        return steps_of(tidy)[0].checksum

    unrelated = CLEAN + "\nimport os\ndef other(): ...\nif __name__ == '__main__': other()\n"
    assert checksum() == checksum(unrelated) == checksum("\ufeff" + CLEAN.replace("\n", "\r\n"))
    assert len({checksum(), checksum(CLEAN.replace("spam", "ham")), checksum(words="SECRET = 'x'")}) == 3

    def bound(word):
        return steps_of(lambda conversation: word and conversation)[0].checksum

    assert bound("a") == bound("a") != bound("b")


def test_a_step_carries_its_files_to_a_worker(tmp_path, tidy):
    sent = tmp_path / "step.pickle"
    sent.write_bytes(pickle.dumps(steps_of(tidy)[0].function))
    for name in ("clean.py", "words.py"):
        (tmp_path / name).unlink()
    work = f"import pickle; tidy = pickle.load(open({str(sent)!r}, 'rb')).load()"
    work += "; print(tidy({'turns': [{'text': 'a hunter2'}]}))"
    assert subprocess.check_output([sys.executable, "-c", work], text=True) == "{'turns': [{'text': 'a '}]}\n"


def test_a_file_imports_the_packages_beside_it_before_installed_ones(tmp_path):
    files = {
        "email.py": "import email.utils, yaml.loose\nfrom lib import deep\n"
        "def f(_): return email.utils.quote(yaml.loose.A + deep.B + deep.later())",
        "yaml/loose.py": "A = 'a'",
        "lib/__init__.py": "",
        "lib/deep/__init__.py": "from ..b import B\ndef later():\n from . import c\n return c.C",
        "lib/deep/c.py": "C = 'c'",
        "lib/b.py": "B = 'b'",
    }

    def function(changes):
        for name, text in (files | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return steps_of({"python": f"{tmp_path}/email.py:f"})[0].function

    first, second = function({}), function({"lib/deep/c.py": "C = 'x'"})
    shutil.rmtree(tmp_path / "lib")
    assert (first.load()(None), second.load()(None)) == ("abc", "abx")
    assert first.checksum != second.checksum


def test_drops_are_counted_and_found_and_nothing_dropped_or_rewritten_is_stored(tmp_path, logs, out, tidy):
    write_messages(
        logs / "a.jsonl", [chat("buy spam", "no"), chat("it is hunter2", "ok"), chat("hunter2", "x")]
    )
    catalog = build([logs], out, steps=[tidy])
    assert read_pairs(out) == [("it is", "ok")]
    assert (catalog.counts["dropped by tidy"], catalog.counts["short"]) == (1, 1)
    assert_sums(Counter(catalog.counts))
    stored = [load_block(Store(str(out)), each).turns.to_pylist() for each in catalog.blocks]
    for word in ("spam", "hunter2"):
        assert word not in str([stored, snapshot(out)])
    assert "dropped by tidy" in (out / "report.html").read_text()
    for found in (Exposure(out).conversation("c0"), Exposure(out).text("buy spam")):
        assert [(each["line"], each["reason"]) for each in found["rejects"]] == [(1, "dropped by tidy")]

    with pytest.raises(UsageError, match=r"steps \(were \[tidy\], are none\)"):
        build([{"path": write_messages(tmp_path / "b.jsonl", [chat("a", "b")]), "name": "new"}], out)
    (tmp_path / "clean.py").write_text(CLEAN.replace("spam", "ham"))
    with pytest.raises(UsageError, match="the settings or code of tidy"):
        build([logs], out, steps=[tidy])


def test_own_steps_come_first_and_a_dropped_conversation_may_return_when_it_grows(tmp_path, logs, out):
    def finished(conversation):
        return conversation if conversation["turns"][-1]["text"] == "bye" else None

    def shout(conversation):
        return conversation | {
            "turns": [each | {"text": each["text"].upper()} for each in conversation["turns"]]
        }

    sources = [{"path": logs, "steps": [finished]}, write_messages(tmp_path / "a.jsonl", [chat("x", "y")])]
    write_rows(logs / "0.csv", [("c", 0, "user", "hi"), ("c", 1, "assistant", "hello")])
    assert build(sources, out, steps=[shout]).counts["dropped by finished"] == 1
    write_rows(logs / "1.csv", [("c", 2, "user", "bye")])
    counts = Counter(build(sources, out, steps=[shout]).counts)
    assert read_pairs(out) == [("X", "Y"), ("HI", "HELLO"), ("HI\nHELLO", "BYE")]
    assert (counts["conversations"], counts["dropped by finished"], read_rejects(out)) == (2, 0, [])
    assert_sums(counts)
