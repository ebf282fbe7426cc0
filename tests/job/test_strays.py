"""A program's own output, lying among its logs, is no training data."""

from tests.building import build, chat, read_pairs, write_messages
from turnmill.pipelines.commands.run import print_funnel

OUTPUT = (
    b"nohup: ignoring input\nServing on port 8000\nWARNING: the cache is cold, and this is slow\nEpoch 1: 4"
)


def test_stray_files_give_no_rows_are_named_and_may_change_in_any_way(logs, out, capsys):
    write_messages(logs / "chats.jsonl", [chat("Hi", "Hello")])
    strays = {
        "app.log": OUTPUT,
        "nohup.out": OUTPUT + b"\n\x1b[31mcaf\xe9\x1b[0m\n",
        "server.log.1": b"Started\n",
    }
    for name, data in strays.items():
        (logs / name).write_bytes(data)
    first = build([logs], out)
    assert read_pairs(out) == [("Hi", "Hello")]
    print_funnel(first)
    printed = capsys.readouterr().out
    assert [name for name in strays if f"stray file {name}" not in printed] == []

    (logs / "app.log").write_bytes(OUTPUT + b"0%\n")
    (logs / "nohup.out").write_bytes(b"Started again\n")
    (logs / "server.log.1").unlink()
    assert build([logs], out).counts == first.counts
    build([logs], out, overwrite=True)
    assert read_pairs(out) == [("Hi", "Hello")]


def test_a_log_that_starts_with_a_banner_is_read_once_it_has_records(logs, out):
    write_messages(logs / "a.jsonl", [chat("Hi", "Hello")])
    (logs / "b.log").write_text("Serving on port 8000\n")
    build([logs], out)
    records = write_messages(logs / "b.log", [chat(f"q{n}", "a") for n in range(40)]).read_text()
    (logs / "b.log").write_text("Serving on port 8000\n" + records)
    assert build([logs], out).episodes("train") == 41
