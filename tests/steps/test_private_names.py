"""What `mask` hides is not recorded as a file's name or a setting either."""

import pytest

from tests.building import (
    build,
    chat,
    configure,
    message_lines,
    read_pairs,
    remove,
    write_messages,
    write_rows,
)
from tests.steps.test_mask import traces_in
from turnmill.config.private_names import is_recorded_as, revealer
from turnmill.core.errors import UsageError
from turnmill.storage.files import Files
from turnmill.transforms import append_to

MASK = {"mask": {"patterns": {"ORDER": r"A-\d+"}}}


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("Chat with +1 415 555 0123.txt", "Chat with <PHONE> #", ".txt"),
        ("zelda@hyrule.org.jsonl.2.gz", "<EMAIL> #", ".jsonl.2.gz"),
        ("zelda.log@hyrule.org", "<EMAIL> #", ""),
        ("A-1234.json", "<ORDER> #", ".json"),
        ("app-2024-05-01.jsonl", "app-2024-05-01", ".jsonl"),
    ],
)
def test_a_name_is_hidden_once_and_found_again(tmp_path, name, start, end):
    (path := tmp_path / "ann@example.com" / name).parent.mkdir()
    path.touch()
    (source,) = configure([path], "out", steps=[MASK]).sources
    (hidden,) = source.hidden_paths([str(path)])
    folder, file = hidden.split("/")[-2:]
    assert (folder[:9], file[: len(start)], file.endswith(end)) == ("<EMAIL> #", start, True)
    assert source.hidden_paths([hidden]) == [hidden]
    assert revealer(Files())(hidden) == str(path)
    assert is_recorded_as(str(path), hidden)
    assert not is_recorded_as(str(path.with_name(f"x{name}")), hidden)


def test_no_file_has_a_name_or_a_role_and_the_dataset_still_grows(tmp_path, out):
    folder = tmp_path / "zelda@hyrule.org"
    folder.mkdir()
    log = write_messages(folder / "A-1234.jsonl", [chat("a", "b")])
    (folder / "WhatsApp Chat with zelda@hyrule.org.txt").write_text(
        "13/05/2024, 10:00 - zelda@hyrule.org: Hello\n13/05/2024, 10:01 - Shop: Good day\n"
    )
    roles = {"zelda@hyrule.org": "user", "Shop": "assistant"}
    sources = [folder / "*.jsonl", {"path": next(folder.glob("*.txt")), "roles": roles}]
    with append_to(out, *sources, steps=[MASK]):
        assert traces_in(out) == []  # as a run that is killed leaves it
    first = build(sources, out, steps=[MASK])
    assert build(sources, out, steps=[MASK]).commit == first.commit
    with log.open("a") as file:
        file.write(message_lines([chat("c", "d")]))
    assert build(sources, out, steps=[MASK]).counts["records"] == first.counts["records"] + 1
    assert read_pairs(out) == [("a", "b"), ("Hello", "Good day"), ("c", "d")]
    with pytest.raises(UsageError, match="roles"):
        build([sources[1] | {"roles": {"zelda2@hyrule.org": "user", "Shop": "assistant"}}], out, steps=[MASK])

    remove(out, shards=[log.name])
    assert traces_in(out) == []
    log.unlink()
    build(sources, out, steps=[MASK], rebuild=True)
    assert (read_pairs(out), traces_in(out)) == ([("Hello", "Good day")], [])


@pytest.mark.slow
def test_a_mask_that_a_rebuild_adds_hides_the_names_that_were_recorded(logs, out):
    log = write_messages(logs / "zelda@hyrule.org.jsonl", [chat("a", "b"), chat("alone")])
    write_rows(logs / "A-1234.csv", [("c", 0, "user", "c"), ("c", 1, "assistant", "d")])
    sources = [logs / "*.jsonl", logs / "*.csv"]
    sources = [{"path": path, "name": path.suffix[1:]} for path in sources]
    build(sources, out)
    with log.open("a") as file:
        file.write(message_lines([chat("e", "f")]))
    rebuilt = build(sources, out, steps=[MASK], rebuild=True)
    assert (sorted(read_pairs(out)), traces_in(out)) == ([("a", "b"), ("c", "d"), ("e", "f")], [])
    assert build(sources, out, steps=[MASK]).commit == rebuilt.commit


def test_a_dataset_grows_although_the_mask_has_learnt_to_hide_its_source_and_speaker(logs, out, monkeypatch):
    log, roles = logs / "%2B14155550103.csv", {"%2B14155550103": "user", "Shop": "assistant"}
    rows = [("c", number, speaker, "abcd"[number]) for number, speaker in enumerate([*roles] * 2)]
    write_rows(log, rows[:2])
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr("turnmill.cleaning.masking.masker.decodings", lambda _: [])
        first = build([{"path": log, "roles": roles}], out, steps=["mask"])
    write_rows(log, rows)
    assert (
        [*build([{"path": log, "roles": roles}], out, steps=["mask"]).sources]
        == [*first.sources]
        == [log.stem]
    )
    assert [reply for _, reply in read_pairs(out)] == ["b", "c", "d"]
