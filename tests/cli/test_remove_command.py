import io

from tests.building import chat, read_pairs, read_rows, snapshot, write_messages


def test_it_shows_what_matches_and_asks(turnmill, tmp_path, monkeypatch):
    write_messages(tmp_path / "a.jsonl", [chat("\x1b[2JHi", "Hello"), chat("Open?", "Yes")])
    turnmill("run", "a.jsonl", "--output", "out")
    before = snapshot(tmp_path / "out")
    for answer, code in (("n\n", 1), ("", 2)):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        refused = turnmill("remove", "out", "--conversation", "c0")
        assert (refused.code, snapshot(tmp_path / "out")) == (code, before)
    assert "1 conversation, with 1 training" in refused.out
    assert "(current)" in refused.out
    assert "\x1b" not in refused.out

    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "cannot reach the logs" in turnmill("remove", "out", "--conversation", "c0").out
    assert read_pairs(tmp_path / "out") == [("Open?", "Yes")]


def test_it_says_how_to_fill_a_budget_again(turnmill, tmp_path):
    write_messages(tmp_path / "a.jsonl", [chat(f"q{n}", "Yes") for n in range(5)])
    (tmp_path / "job.yaml").write_text("{sources: [{path: a.jsonl, max_conversations: 3}], output: out}")
    turnmill("run", "job.yaml")
    gone = read_rows(tmp_path / "out")[0]
    said = turnmill("remove", "out", "--conversation", gone["conversation_id"], "--yes").out
    assert "1 short of its max_conversations" in " ".join(said.split())
    turnmill("run", "job.yaml", "--rebuild")
    pairs = read_pairs(tmp_path / "out")
    assert (len(pairs), (gone["context"], "Yes") in pairs) == (3, False)


def test_it_names_what_it_could_not_search_and_where_the_text_remains(turnmill, tmp_path):
    said = chat("My rash is back", "See a doctor")
    write_messages(tmp_path / "shop.jsonl", [said], customer="mia")
    write_messages(tmp_path / "archive.jsonl", [chat("Open?", "Yes"), [*said, ("user", "Thanks " * 9)]])
    (tmp_path / "job.yaml").write_text(
        "{sources: [{path: shop.jsonl, keep: [customer]}, {path: archive.jsonl}], output: out}"
    )
    turnmill("run", "job.yaml")
    printed = turnmill("remove", "out", "--where", "customer=mia", "--yes").out
    result = " ".join(printed.partition("Removed from the sources that have customer.")[2].split())
    assert "could not be searched: archive." in result
    assert "remains in 1 other conversation" in result
    assert "c1 archive archive.jsonl 2" in result
