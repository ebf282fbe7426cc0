"""What is not marked as a removed person's goes too, where it belongs with something that is."""

import pytest

from tests.building import build, read_pairs, remove
from tests.job.test_calls import CHAT, call, calls_of, trained
from tests.reading.support import lines, write
from tests.removal.searching import files_with
from tests.removal.test_returning import write_rows_of
from turnmill import open_dataset
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store

pytestmark = pytest.mark.slow

IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}


@pytest.fixture
def append(logs, out):
    def appended(day, *records, **settings):
        write(logs, f"{day}.jsonl", lines(*records))
        source = {"path": logs, "keep": ["customer"], "max_rejected": 1}
        catalog = build([source], out, workers=1, episodes=CHAT, **settings)
        assert find_damage(Store(str(out)), catalog) == []

    return appended


@pytest.mark.parametrize("steps", [[], ["mask"]])
def test_a_later_reject_does_not_quote_a_removed_chat(append, out, steps):
    asked = "é@mail.example has\nmy rash"
    append(1, call("r1", asked, "Show me"), call("r3", *"ab", customer="bob"), steps=steps)
    remove(out, conversations=["r1"])
    later = (call(name, text, "Show me", IMAGE, "Oh") for name, text in (("r2", asked), ("r4", "my cat")))
    append(2, *later, call("r5", *"cd"), steps=steps)
    assert files_with(out, "my rash") == [] != files_with(out, "my cat")


def test_a_customer_takes_along_the_calls_of_a_chat_that_name_nobody(append, out):
    chat = calls_of("r", "Hi", "Hello", "my rash", "See a doctor", "When", "Today", "Where", "In town", *"ab")
    chat[2]["customer"] = "mia"
    for record in chat:
        del record["request_id"]
    others = [
        *calls_of("other", "Hi", "Hello", "Open?", "Yes"),
        call("greets", "Hi", "Hello", customer="mia"),
    ]
    append(1, *others, *chat[:2])
    append(2, chat[2], call("bob", *"ef", customer="bob"))
    append(3, chat[3])
    remove(out, where=["customer=mia"])
    assert files_with(out, "my rash") == []
    for how in ({}, {"overwrite": True}):
        append(4, chat[4], call("new", "Hi", "Hello", "Late?", "A bit"), **how)
        assert [reply for _, reply in trained(out) if reply != "Hello"] == ["f", "A bit", "Yes"]
        assert files_with(out, "my rash") == []


def test_a_masked_customer_takes_along_the_anonymous_calls_of_a_session(append, out):
    records = [
        call("r1", "my rash", "See a doctor", session_id="s", customer="mia@mail.example"),
        call("r2", "Give a title: my rash", "Skin", session_id="s"),
        call("r3", *"ab", session_id="s", customer="bob@mail.example"),
        call("r4", *"cd"),
    ]
    append(1, *records, steps=["mask"])
    remove(out, where=["customer=mia@mail.example"])
    append(2, steps=["mask"], overwrite=True)
    assert (trained(out), files_with(out, "my rash")) == ([("r4", "d"), ("s", "b")], [])


def test_a_later_call_of_a_removed_customer_takes_its_chat_along(append, out):
    chat = calls_of("r", "Hi", "Hello", "my rash", "See a doctor", "When", "Today", "Where", "In town", *"ab")
    chat[2]["customer"] = "mia"
    others = calls_of("other", "Hi", "Hello", "Open?", "Yes")
    append(1, *others, *chat[:2], call("first", *"ef", customer="mia"))
    remove(out, where=["customer=mia"])
    unstored = (
        call("u1", "my rash again", "Show me", customer="mia"),
        call("u2", "my rash again", "Show me", IMAGE, "Oh"),
    )
    append(2, *chat[2:4], *unstored, call("greets", "Hi", "Hello", customer="mia"))
    append(3, chat[4], call("new", "Hi", "Hello", "Late?", "A bit"))
    assert [reply for _, reply in trained(out) if reply != "Hello"] == ["A bit", "Yes"]
    assert files_with(out, "my rash") == []


@pytest.mark.parametrize(("is_later", "steps"), [(False, []), (True, []), (False, ["mask"])])
def test_a_rejected_row_that_names_a_customer_takes_its_conversation_along(logs, out, is_later, steps):
    def add(day, *rows):
        header = "conversation_id,turn,role,text,customer"
        write(logs, f"{day}.csv", "\n".join([header, *rows, ""]))
        build([{"path": logs, "keep": ["customer"], "max_rejected": 1}], out, workers=1, steps=steps)

    stays = ["b,0,user,Is mia in?,bob", "b,1,assistant,Yes,", "b,,user,mia@mail.example,bob"]
    named = "c,,user,Elm Road,mia@mail.example"
    first = [
        "a,0,user,Hi,mia@mail.example",
        "a,1,assistant,Hello,",
        "c,0,user,Elm Road 0,",
        "c,1,assistant,Elm Road 1,",
    ]
    add(1, *first, *stays, *[named] * (not is_later))
    remove(out, where=["customer=mia@mail.example"])
    add(2, "c,2,user,Elm Road 2,", *[named] * is_later)
    add(3, "c,3,assistant,Elm Road 3,", "c,,user,Elm Road 4,")
    assert (read_pairs(out), files_with(out, "Elm Road")) == ([("Is mia in?", "Yes")], [])


def test_a_run_that_erases_clears_the_readers_cache(tmp_path, logs, out, monkeypatch):
    monkeypatch.setenv("TURNMILL_CACHE", str(cache := tmp_path / "cache"))
    sources = [{"path": logs, "keep": ["customer"]}]
    owners = {"a": "mia", "b": "bob", "c": ""}
    rows = (
        (name, turn, f"text of {name} {turn}", owner) for name, owner in owners.items() for turn in (0, 1)
    )
    write_rows_of(logs / "1.jsonl", *rows)
    build(sources, out, workers=1)
    remove(out, where=["customer=mia"])

    def cached():
        return [path for path in cache.rglob("*.arrow") if b"text of c" in path.read_bytes()]

    open_dataset(out).batch(0)
    assert cached() != []
    write_rows_of(logs / "2.jsonl", ("c", 2, "It is me", "mia"))
    build(sources, out, workers=1)
    assert cached() == []
