"""`batches.replay` and `share`, through whole commits."""

import json
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from tests.building import build, chat, read_rows, remove, write_messages
from tests.training.samples import save_tokenizer
from turnmill import Exposure, open_dataset
from turnmill.commit.plans import Resume, with_plan
from turnmill.config import BatchSettings, Config
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import BlockRecord, Catalog, SourceCounts, SourceRecord, StoredFile
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import live_rows
from turnmill.planning import segment_for


def day(folder, number, count, answer="yes"):
    folder.mkdir(exist_ok=True)
    chats = [chat(f"{folder.name} {number} {each}", answer) for each in range(count)]
    return write_messages(folder / f"{number}.jsonl", chats)


def planned(output, start=0):
    lines = read_rows(output, "manifests")
    return Counter(line["episode_id"] for line in lines if line["step"] >= start and not line["is_padding"])


def test_a_continued_plan_shows_what_is_new_and_a_little_of_the_old(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"

    def run(**how):
        build([logs], out, workers=1, batches={"size": 4, "replay": 0.25}, **how)
        return open_dataset(out)

    day(logs, 0, 20)
    first, summary = run(), Exposure(out).summary()
    day(logs, 1, 8)
    second = run(from_step=3)
    seen = {each for step in range(3) for each in first.batch(step)["episode_id"].to_pylist()}
    later = planned(out, 3)
    assert set(later) - seen == set(range(28)) - seen
    assert (later.total(), max(later.values())) == (16 + 4, 1)
    assert run().plan_id == run(from_step=3).plan_id == second.plan_id

    remove(out, conversations=["c19"], from_step=5)
    assert set(planned(out)) == set(range(28)) - {19}
    assert Exposure(out, first.plan_id).summary()["pool"] == summary["pool"]
    stored = json.loads((out / "dataset.json").read_text())["plans"]
    assert [(len(each["plan"]["segments"]), "measures" in each) for each in stored] == [
        (1, False),
        (1, False),
        (1, True),
    ]

    # A reader outlasts its dataset, and with it the files of the plan.
    reader = open_dataset(out)
    batches = reader.batches(5)
    run(overwrite=True)
    assert len([*batches]) == reader.total_steps - 5


def test_daily_plans_over_sources_with_repeats_take_the_same_room_each(tmp_path):
    store, repeats = Store(str(tmp_path)), {"a": 2.5, "b": 0.5}
    sources = {name: SourceRecord({"path": name, "repeat": repeat}) for name, repeat in repeats.items()}
    catalog, settings, sizes, segments = Catalog(3, sources=sources), BatchSettings(size=4), [], []
    for today in range(60):
        tallies = tuple(SourceCounts(name, {"kept": 100}, 1, 1, 1) for name in repeats)
        blocks = [*catalog.blocks, BlockRecord("train", today, 1, False, StoredFile("", 0, ""), tallies)]
        # An old source's run shrinks each day, which moves the places of all the later rows.
        first, other = blocks[0].tallies
        blocks[0] = replace(blocks[0], tallies=(replace(first, outcomes={"kept": 100 - today}), other))
        catalog = with_plan(store, replace(catalog, blocks=tuple(blocks)), settings, Resume(today))
        segments.append(segment_for(settings, live_rows(catalog), repeats, today))
        sizes.append(len(msgspec.json.encode(catalog.plans[-1])))
    assert store.decode(msgspec.json.encode(catalog)).plan().plan.segments == tuple(segments)
    assert sizes[-1] < 1.1 * sizes[10]


def test_a_plan_in_which_nothing_is_lacking_ends(turnmill, tmp_path):
    day(tmp_path / "logs", 0, 6)
    config = {"sources": [{"path": "logs"}], "output": "out", "batches": {"size": 4, "replay": 1}}
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    turnmill("run", "job.yaml")
    assert "From step 2, the plan has 0 more steps" in turnmill("run", "job.yaml", "--from-step", 2).out
    assert [*open_dataset("out").batches(2)] == []
    assert Exposure("out").summary()["shown"] == {"1": 4, "2": 2}
    day(tmp_path / "logs", 1, 1)
    assert "From step 2, the plan has 1 more step," in turnmill("run", "job.yaml", "--from-step", 2).out
    batch = [json.loads(line) for line in turnmill("batch", "out", "--step", 2, "--json").out.splitlines()]
    assert len({each["episode_id"] for each in batch}) == 4
    assert [each["is_padding"] for each in batch] == [False, False, True, True]
    assert turnmill("verify", "out").code == 0


@pytest.mark.parametrize("has_tokens", [False, True])
def test_share_is_of_what_gets_loss(turnmill, tmp_path, has_tokens):
    day(tmp_path / "support", 0, 60, answer="yes")
    day(tmp_path / "general", 0, 40, answer="a much longer answer")
    sources = [{"path": "support", "repeat": 2}, {"path": "general", "share": 0.3}]
    episodes = {"tokenizer": save_tokenizer(tmp_path / "bytes", size=0)} if has_tokens else {}
    config = {"sources": sources, "output": "out", "episodes": episodes, "batches": {"size": 1}}
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    closing = " ".join(turnmill("run", "job.yaml").out.split())

    data, taught, fed = open_dataset("out"), Counter(), Counter()
    for step in range(data.total_steps):
        [episode] = data.batch(step).to_pylist()
        taught[episode["source"]] += len(episode["continuation"]) + has_tokens  # the end token
        fed[episode["source"]] += episode.get("tokens", 0)
    part = taught["general"] / taught.total()
    assert part == pytest.approx(0.3, abs=0.015)
    assert f"support 2 {taught['support']} {1 - part:.1%}" in closing
    assert f"{taught['general']} {part:.1%}" in closing
    assert not has_tokens or f"support {fed['support']:,} " in closing


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([{"share": 0.5, "repeat": 2}, {}], "Leave out one of the two"),
        ([{"share": 0.7}, {"share": 0.4}], "add up to 1.1"),
        ([{"share": 1}, {}], "add up to 1\\."),
        ([{"share": 30}, {}], "less than or equal to 1"),
    ],
)
def test_shares_that_cannot_be_met_are_refused(weights, message):
    sources = [{"path": name, **own} for name, own in zip("ab", weights, strict=True)]
    with pytest.raises(UsageError, match=message):
        Config.parse({"sources": sources, "output": "out"})
