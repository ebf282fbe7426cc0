"""report.html: what it says, and that no data can break or swell it."""

import re
from html import escape

import numpy as np
import pytest
from msgspec.structs import replace

from tests.building import build, chat, message_lines, random_conversations, read_rows, write_messages
from tests.report.reading import Page, number
from tests.report.samples import HOSTILE, build_hostile
from tests.training.samples import save_tokenizer
from turnmill import Exposure
from turnmill.config import BatchSettings, ExposureSettings
from turnmill.core.terminal import excerpt
from turnmill.dataset.folder import Draft, Store
from turnmill.exposure.report.page import coverage, write_report
from turnmill.exposure.sample import sample_tasks, text_sample
from turnmill.exposure.statistics import FIELD_VALUES, DuplicateGroup, HeavyHitters, Statistics, Totals
from turnmill.planning import Plan, segment_for


def report_of(out):
    return (out / "report.html").read_bytes()


def test_it_opens_with_findings_and_their_settings(tmp_path):
    talks = [chat(f"favour {n}", "thanks") for n in range(40)]
    logs = write_messages(tmp_path / "logs.jsonl", [*talks, talks[0], chat("alone")])
    logs.write_text(logs.read_text() + "{broken\n")
    copy = write_messages(tmp_path / "copy.jsonl", talks[3:6])
    build([{"path": logs, "repeat": 0.5}, copy], tmp_path / "out", batches={"size": 4})
    page = Page(tmp_path / "out")

    assert next(name for name in page.text if name) == "findings"
    assert re.fullmatch(
        r".*1 of 46 records could not be read.*sources\[\].fields.*never shows 20 training episodes"
        r".*batches.epochs.*target of 40 episodes thanks.*max_per_continuation.*overlap in 3 episodes.*",
        page.text["findings"],
    )
    assert "3 in copy, also in logs Afterfavour 3Examplethanks 1 within logs" in page.text["duplicates"]
    assert page.tables["sources"][0][1:] == [["logs", "43", "83", "0", "0%"], ["copy", "3", "6", "0", "0%"]]
    assert page.tables["coverage"][0][1:] == [["never", "20", "50.0%"], ["once", "20", "50.0%"]]
    assert [row[1] for row in page.tables["unseen"][0]] == ["20 episodes", "1 conversation", "1 record"]
    assert [row[0].split("in logs")[0] for row in page.tables["rejects"][0]] == [
        "not valid JSON",
        "too short",
    ]
    assert "p50 6, p90 6, p99 6, max 6Tallest bar: 40 episodes" in page.text["lengths"]


def test_every_kind_of_loss_is_a_finding(tmp_path):
    talks = [chat("q", "a"), [("assistant", "Hello"), ("user", "Bye")]]
    logs = write_messages(tmp_path / "logs.jsonl", talks)
    logs.write_text(logs.read_text() + message_lines([chat("What is it?", "A cat")], image="cat.jpg"))
    held = write_messages(tmp_path / "held.jsonl", [chat(f"q{n}", "b") for n in range(7)])
    (tmp_path / "rows").mkdir()
    sources = [logs, {"path": held, "split": "validation"}, tmp_path / "rows"]
    for day, rows in enumerate(["c,2,user,Hi\nc,3,assistant,Hello\n", "c,1,user,Anyone?\n"]):
        (tmp_path / f"rows/{day}.csv").write_text("conversation_id,turn_id,speaker,text\n" + rows)
        build(sources, tmp_path / "out", episodes={"targets": "assistant"})
    assert re.search(
        "1 record needed an image.*9.1% of conversations have no turn to train on"
        ".*77.8% of the episodes are held out",
        Page(tmp_path / "out").text["findings"],
    )


def test_it_depends_on_neither_workers_nor_blocks_nor_place(tmp_path, tune):
    def report(name, workers):
        for shard in range(4):
            write_messages(
                tmp_path / name / f"logs/{shard}.jsonl", random_conversations(shard, 80), topic="x"
            )
        build(
            [{"path": tmp_path / name / "logs", "keep": ["topic"]}], tmp_path / name / "out", workers=workers
        )
        return report_of(tmp_path / name / "out")

    whole = report("whole", 1)
    tune(PART_BYTES=10_000, PARTITION_KEYS=100)
    assert report("cut", 3) == whole
    assert len(Store(str(tmp_path / "cut/out")).catalog().blocks) > 2


@pytest.mark.slow
def test_a_plan_that_returns_gets_its_report_back(tmp_path):
    logs, reports = write_messages(tmp_path / "logs.jsonl", random_conversations(0, 20)), []
    for epochs in (1, 2, 1):
        build([logs], tmp_path / "out", batches={"epochs": epochs})
        reports.append(report_of(tmp_path / "out"))
    assert reports[0] == reports[2] != reports[1]


def test_tokens_are_totalled_where_they_are_counted(tmp_path):
    logs = write_messages(tmp_path / "logs.jsonl", [chat(f"question {n}", "an answer") for n in range(5)])
    episodes = {"tokenizer": str(save_tokenizer(tmp_path))}
    build([logs], tmp_path / "out", episodes=episodes, batches={"size": 5, "epochs": 3})
    tokens = sum(row["tokens"] for row in read_rows(tmp_path / "out"))
    (row,) = Exposure(tmp_path / "out").totals()["source"]
    assert (row["tokens"], row["tokens_shown"]) == (tokens, 3 * tokens)
    assert [*map(number, Page(tmp_path / "out").tables["totals"][0][1][-2:])] == [tokens, 3 * tokens]


def test_text_stays_text(tmp_path):
    out = build_hostile(tmp_path)
    html, tags = report_of(out).decode(), Page(out).tags
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in tags}
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in tags)
    assert not re.search("[\x00-\x09\x0b-\x1f\u202a-\u202e]|https?://", html)
    assert all(escape(excerpt(text, 200), quote=False) in html for text in HOSTILE)
    assert len(html) < 100_000


@pytest.mark.slow
def test_a_field_with_a_value_for_each_conversation_is_not_listed(tmp_path):
    lines = (message_lines([chat(f"q{n}", "a")], ticket=n, team=n % 3000) for n in range(FIELD_VALUES + 1))
    (tmp_path / "logs.jsonl").write_text("".join(lines))
    build([{"path": tmp_path / "logs.jsonl", "keep": ["ticket", "team"]}], tmp_path / "out")
    page = Page(tmp_path / "out")
    assert "ticket has too many values" in page.text["totals"]
    _, *teams = page.tables["totals"][-1]
    assert (teams[-1][0], sum(number(row[1]) for row in teams)) == ("2,989 other values", FIELD_VALUES + 1)


def test_thousands_of_sources_and_fields_leave_it_small(tmp_path):
    build([write_messages(tmp_path / "logs.jsonl", [chat("a", "b")])], tmp_path / "out")
    store, names = Store(str(tmp_path / "out")), [f"{n}" + '\u202e"' * 200 for n in range(3000)]
    catalog, totals = store.catalog(), dict.fromkeys(names, np.ones(5, np.int64))
    source = replace(catalog.sources["logs"], reasons={"not valid JSON": 1})
    catalog = replace(catalog, sources=dict.fromkeys(names, source), kept=tuple(names))
    columns = dict.fromkeys(("source", *(f"field:{each}" for each in names)), totals)
    statistics = Statistics(
        totals=Totals(columns | {"role": {"user": totals[names[0]]}}),
        duplicates={(name, names[0]): DuplicateGroup(1, 0, 1) for name in names},
    )
    measures = replace(catalog.plan().measures, shown=dict.fromkeys(range(3000), 1))
    heavy = HeavyHitters(np.zeros(0, np.bool_), (0, 0))
    sample = text_sample(catalog, [task.sample() for task in sample_tasks(store, catalog)])
    report = write_report(Draft(store, catalog), ExposureSettings(), measures, statistics, heavy, sample)
    assert report.size < 400_000


def test_the_coverage_of_a_large_mixture_is_drawn_closely(tune):
    runs = [("often", 30_000), ("seldom", 90_000)]
    plan = Plan((segment_for(BatchSettings(epochs=3), runs, {"often": 2.5, "seldom": 0.25}),))
    exact = coverage(plan)
    tune(EXACTLY_CHARTED_EPISODES=1000)
    sampled = coverage(plan)
    assert (exact.is_estimate, sampled.is_estimate) == (False, True)
    exact_points, points = ([*map(float, re.split("[ ,]", each.points))] for each in (exact, sampled))
    assert points == pytest.approx(exact_points, abs=1.5)
    assert exact_points[-1] == pytest.approx(100 - 100 * (30_000 + 67_500) / 120_000, abs=0.2)
