"""Every count equals a replay of the files that users get: the episodes and the manifests."""

import json
import random
import re
from collections import Counter
from typing import NamedTuple

import pytest

from tests import reference
from tests.building import build, message_lines, random_conversations, read_rows, read_summary
from tests.report.reading import Page, number
from turnmill import Exposure

# No text has a line break, so a context splits back into its turns.
TEXTS = ["a", "b", "c", "é漢😀", "dd", *(f"rare {n}" for n in range(4))]
SPEAKERS = ["user", "assistant"] * 4 + ["system", "tool"]


class Replay(NamedTuple):
    exposure: Exposure
    episodes: list  # as the dataset now stands
    manifest: list  # of this plan
    batch_size: int

    def steps(self):
        total = self.manifest[-1]["step"] + 1
        return [0, total // 3, total - 1, total]

    def slots(self, step, fits=lambda episode: True):
        return [row for row in self.manifest if row["step"] < step and fits(self.episodes[row["episode_id"]])]

    def check_schedule(self, answer, slots):
        assert answer["steps"] == [row["step"] for row in slots]
        assert answer["ranks"] == [row["slot"] // (self.batch_size // 2) for row in slots]
        assert answer["is_padding"] == [row["is_padding"] for row in slots]


class Case(NamedTuple):
    out: object
    replays: list
    conversations: dict
    settings: dict


def write(path, conversations, rng):
    path.parent.mkdir(exist_ok=True)
    records = (json.loads(line) for line in message_lines(conversations).splitlines())
    topics = ["x", "y", None]
    path.write_text("".join(json.dumps(each | {"topic": rng.choice(topics)}) + "\n" for each in records))


@pytest.fixture(scope="module", params=[1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 3))])
def case(request, tmp_path_factory):
    """Two commits, of which the second goes on from the middle of the first plan or starts again."""
    seed, folder = request.param, tmp_path_factory.mktemp("replay")
    rng, out = random.Random(seed), folder / "out"
    sources = [
        {"path": folder / "one", "keep": ["topic"], "repeat": [1, 2.5, 0.25][seed % 3]},
        {"path": folder / "two", "repeat": [1, 1, 0.6, 3][seed % 4]},
        {"path": folder / "held", "split": "validation"},
    ]
    episodes = {"max_context_turns": [None, 2, 3][seed % 3], "max_per_continuation": [None, 9][seed % 2]}
    batches = {"size": rng.choice([4, 6, 14]), "epochs": 2, "seed": seed}
    conversations, plans, from_step = {"one": [], "two": [], "held": []}, [], None
    for commit in range(2):
        for name, read in conversations.items():
            new = random_conversations(rng.random(), 15, TEXTS, SPEAKERS)
            new = [[("system", rng.choice(TEXTS))] * (rng.random() < 0.3) + turns for turns in new]
            write(folder / name / f"{commit}.jsonl", new, rng)
            read += new
        catalog = build(sources, out, episodes=episodes, batches=batches, from_step=from_step)
        plans.append((catalog.plan().id, read_rows(out, "manifests"), batches["size"]))
        from_step = catalog.plan().plan.total_steps // 3 if seed != 2 else None
    replays = [Replay(Exposure(out, plan), read_rows(out), *rest) for plan, *rest in plans]
    return Case(out, replays, conversations, episodes)


def context_turns(episode):
    return episode["context"].split("\n")


def test_an_episode_has_its_steps_and_ranks(case):
    for replay in case.replays:
        for step in replay.steps()[1::2]:
            for episode in replay.episodes[::9]:
                answer = replay.exposure.episode(episode["episode_id"], step, world_size=2)
                slots = replay.slots(step, lambda each, episode=episode: each is episode)
                assert (answer["times"], answer["text"]) == (len(slots), episode["continuation"])
                assert (answer["why"] is None) == bool(slots)
                replay.check_schedule(answer, slots)


def test_a_text_is_counted_as_continuation_and_as_context(case):
    for replay in case.replays:
        for step, text in zip(replay.steps() * 2, [*TEXTS[:6], "a b", "absent"], strict=True):
            answer = replay.exposure.text(text, step, world_size=2)
            ending = replay.slots(step, lambda each, text=text: each["continuation"] == text)
            holding = replay.slots(step, lambda each, text=text: text in context_turns(each))
            assert (answer["as_continuation"], answer["as_context"]) == (len(ending), len(holding))
            replay.check_schedule(answer["continuation"], ending[:100])
            replay.check_schedule(answer["context"], holding[:100])


def test_a_repeated_id_counts_all_its_conversations(case):
    for replay in case.replays:
        for step, name in zip(replay.steps(), ["c0", "c3", "c7", "c14"], strict=True):
            answer = replay.exposure.conversation(name, step, world_size=2)
            slots = replay.slots(step, lambda each, name=name: each["conversation_id"] == name)
            assert answer["times"] == len(slots) == sum(each["times"] for each in answer["conversations"])
            assert answer["matches"] + answer["statuses"].get("rejected", 0) == 6
            replay.check_schedule(answer, slots[:100])
            for turn in (turn for each in answer["conversations"] for turn in each["turns"]):
                assert turn["status"] != "duplicate" or turn["kept"]["text"] == turn["text"]


def test_totals(case):
    def role(episode):
        read = case.conversations[episode["source"]]
        turns = read[15 * int(episode["shard"][0]) + episode["record"] - 1]
        return reference.merged(turns)[episode["turn"]][0]

    for replay in case.replays:
        for step in replay.steps():
            answer = replay.exposure.totals(step)
            times = Counter(row["episode_id"] for row in replay.slots(step))
            for rows, value_of in (
                (answer["source"], lambda each: each["source"]),
                (answer["role"], role),
                (answer["fields"]["topic"], lambda each: each["topic"]),
            ):
                expected = {}
                for each in replay.episodes:
                    n, size = times[each["episode_id"]], each["bytes"]
                    amounts = {
                        "episodes": 1,
                        "seen": int(n > 0),
                        "showings": n,
                        "bytes": size,
                        "bytes_shown": n * size,
                    }
                    expected.setdefault(value_of(each), Counter()).update(amounts)
                assert {row.pop("value"): row for row in rows} == {k: dict(v) for k, v in expected.items()}


def test_the_summary(case):
    for replay in case.replays:
        for step in replay.steps():
            summary = replay.exposure.summary(step)
            times = Counter(row["episode_id"] for row in replay.slots(step))
            assert summary["shown"] == Counter(str(times[n]) for n in range(summary["episodes"]))
    assert read_summary(case.out) == replay.exposure.summary()


def test_the_pool_counts_held_out_and_capped_candidates(case):
    read = case.conversations
    train, validation, _ = reference.dataset(
        read["one"] + read["two"], read["held"], case.settings["max_context_turns"]
    )
    pairs = Counter({(context.split("\n")[-1], text): 0 for context, text in train + validation})
    pairs.update((context_turns(each)[-1], each["continuation"]) for each in case.replays[-1].episodes)
    assert read_summary(case.out)["pool"]["histogram"] == reference.pool_histogram(pairs)


def test_the_report_lists_the_most_shown_texts(case):
    replay, page = case.replays[-1], Page(case.out)
    shown = [replay.episodes[row["episode_id"]] for row in replay.manifest]
    repeated = Counter(each["continuation"] for each in replay.episodes)
    ending = Counter(each["continuation"] for each in shown if repeated[each["continuation"]] > 1)
    holding = Counter(text for each in shown for text in set(context_turns(each)))
    ceilings = re.findall(r"more than (?:([\d,]+) showing|once)", page.text["repeated"])
    for (_, *rows), expected, ceiling in zip(
        page.tables["repeated"], (ending, holding), ceilings, strict=True
    ):
        listed = {row[0]: number(row[-1]) for row in rows}
        assert listed == {text: expected[text] for text in listed}
        assert [*listed.values()] == sorted(expected.values(), reverse=True)[:10]
        assert all(times <= number(ceiling or "1") for text, times in expected.items() if text not in listed)
