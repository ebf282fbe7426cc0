"""Retiring leaves ids, earlier plans and earlier segments as they were, for the episodes that are left."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from tests.building import build, chat, read_rows, read_summary, write_messages
from tests.cli.conftest import turnmill  # noqa: F401
from tests.training.samples import records, save_tokenizer, write_records
from tests.training.test_token_batches import assert_rows_hold_their_episodes
from turnmill import Exposure, TurnmillError, open_dataset
from turnmill.commit.plans import with_plan
from turnmill.commit.publish import publish
from turnmill.commit.verify import find_damage
from turnmill.config import BatchSettings
from turnmill.dataset import history
from turnmill.dataset.blocks import load_block
from turnmill.dataset.folder import CATALOG, Draft, Store, checksum
from turnmill.dataset.parquet import numbered_blocks, write_episodes
from turnmill.episodes.outcomes import Outcome

BATCHES = {"size": 4, "epochs": 2}


def commit_without(out, ids, *, erase):
    """Retire these training episodes, and plan as a removal does."""
    store = Store(str(out))
    catalog, blocks = store.catalog(), []
    for record in catalog.blocks:
        if record.split == "train":
            block = load_block(store, record, settings=catalog.settings)
            turns = np.zeros(record.turns, np.bool_)
            turns[block.turns_with(Outcome.KEPT)] = np.isin(record.ids(), ids)
            if erase:
                # The text stays, since these single episodes are the context of others.
                with mock.patch.object(history, "erased", lambda block, _: block):
                    record = history.erase(store, record, catalog.commit + 1, block, turns)[0].record
            else:
                now = block.with_outcomes(
                    np.where(turns, np.uint8(Outcome.REMOVED), block.per_turn("outcome"))
                )
                record = history.revise(store, record, catalog.commit + 1, block, now).record
            if record.kept:
                record = write_episodes(store, record, catalog.settings, catalog.kept)
        blocks.append(record)
    catalog = replace(catalog, commit=catalog.commit + 1, blocks=tuple(blocks))
    catalog = with_plan(
        store,
        replace(catalog, blocks=tuple(numbered_blocks(catalog))),
        BatchSettings(**BATCHES),
        is_automatic=True,
    )
    publish(Draft(store, catalog, checksum(store.find(CATALOG))))


class Case:
    """A plan, a retirement that it is continued after, and a second segment with more data."""

    def __init__(self, folder, episodes, erase):
        self.folder, self.out, self.settings, self.erase = folder, folder / "out", episodes, erase
        self.first = self.grow(0).plan().id
        self.before, self.planned = read_rows(self.out), read_rows(self.out, "manifests")
        data = self.open()
        self.batches = [*data.batches()]
        self.tokens = [data.token_batch(step) for step in range(data.total_steps)]
        # Single episodes, and all of one row.
        row = [line["episode_id"] for line in self.planned if (line["step"], line["slot"]) == (1, 2)]
        self.gone = {*row, *range(1, len(self.before), 5), len(self.before) - 1}
        commit_without(self.out, sorted(self.gone), erase=erase)
        self.step = len(self.batches) // 2 + 1
        self.catalog = self.grow(1, from_step=self.step)
        self.episodes, self.manifest = read_rows(self.out), read_rows(self.out, "manifests")

    def grow(self, seed, **options):
        for number, name in enumerate(("one", "two")):
            write_records(self.folder / f"{name}/{seed}.jsonl", records(8, 2 * seed + number, tools=False))
        sources = [self.folder / "one", {"path": self.folder / "two", "repeat": 1.5}]
        settings = {"episodes": self.settings, "batches": BATCHES, "split": {"validation": 0.2}}
        return build(sources, self.out, workers=1, **settings, **options)

    def open(self, **options):
        return open_dataset(self.out, cache=self.folder / "cache", **options)

    def shown(self, plan, step):
        """What a trainer was given before the step, less what has been erased."""
        later = [line for line in self.manifest if line["step"] >= self.step]
        earlier = [line for line in self.planned if plan or line["step"] < self.step]
        lines = [line for line in (earlier if plan else earlier + later) if line["step"] < step]
        return self.left(lines) if self.erase else lines

    def left(self, lines):
        return [line for line in lines if line["episode_id"] not in self.gone]


@pytest.fixture(
    scope="module",
    params=[
        "plain erased",
        "packed retired",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("plain retired", "packed erased")),
    ],
)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retired")
    episodes = {"format": "chat", "tokenizer": save_tokenizer(folder / "tokenizer"), "max_tokens": 400}
    return Case(folder, episodes | {"pack": "packed" in request.param}, "erased" in request.param)


def test_ids_stay_and_are_not_used_again(case):
    left = case.left(case.before)
    assert case.episodes[: len(left)] == left
    assert case.episodes[len(left)]["episode_id"] == len(case.before)
    assert find_damage(Store(str(case.out)), case.catalog) == []
    if case.erase:
        with pytest.raises(TurnmillError, match="Episode 1 has been retired and its text erased"):
            Exposure(case.out).episode(1)


def test_from_step_continues_the_plan_from_before_the_removal(case):
    earlier, later = (
        [each for each in case.manifest if (each["step"] < case.step) == was] for was in (True, False)
    )
    assert earlier == case.left(line for line in case.planned if line["step"] < case.step)
    assert {line["episode_id"] for line in later} == {each["episode_id"] for each in case.episodes}
    assert {line["slot"] for line in later if line["step"] == later[-1]["step"]} == {0, 1, 2, 3}


def test_exposure_is_exact_for_what_is_left(case):
    plans = [
        (case.first, case.left(case.planned), case.left(case.before)),
        (None, case.manifest, case.episodes),
    ]
    for plan, manifest, episodes in plans:
        exposure = Exposure(case.out, plan)
        for step in (1, case.step + 1, manifest[-1]["step"] + 1):
            lines = [line for line in manifest if line["step"] < step]
            times = Counter(line["episode_id"] for line in lines)
            summary = exposure.summary(step)
            assert summary["episodes"] == len(episodes)
            assert summary["shown"] == Counter(str(times[each["episode_id"]]) for each in episodes)
            totals, given = exposure.totals(step)["source"], case.shown(plan, step)
            assert sum(each["showings"] for each in totals) == len(given)
            assert sum(each["seen"] for each in totals) == len({line["episode_id"] for line in given})
            retired = summary.get("retired", {"episodes": 0, "showings": 0})
            assert len(lines) + retired["showings"] == len(given)
            assert len(times) + retired["episodes"] == len({line["episode_id"] for line in given})
            for episode in case.episodes[::11]:
                own = [line for line in lines if line["episode_id"] == episode["episode_id"]]
                answer = exposure.episode(episode["episode_id"], step, world_size=2)
                assert answer["steps"] == [line["step"] for line in own]
                assert answer["ranks"] == [line["slot"] // 2 for line in own]
            ids = {each["episode_id"] for each in case.before + episodes if each["conversation_id"] == "c3"}
            assert exposure.conversation("c3", step)["episode_ids"] == [
                line["episode_id"] for line in case.shown(plan, step) if line["episode_id"] in ids
            ]
    assert read_summary(case.out) == exposure.summary()


def test_lookups_count_the_showings_of_retired_episodes(case):
    episodes = {each["episode_id"]: each for each in case.before + case.episodes}
    findable = [] if case.erase else sorted(case.gone)
    for plan in (case.first, None):
        exposure = Exposure(case.out, plan)
        end = exposure.summary()["total_steps"]
        for step in (0, case.step + 1, end):
            lines = case.shown(plan, step)
            for number in findable:
                steps = [line["step"] for line in case.shown(plan, end) if line["episode_id"] == number]
                answer = exposure.episode(number, step)
                assert answer["steps"] == [each for each in steps if each < step]
                assert answer["next_step"] == next((each for each in steps if each >= step), None)
                assert answer["is_retired"]
                assert answer["status"] == ("not_reached" if steps and steps[0] >= step else "retired")
            everything = exposure.regex(".", step)
            assert everything["as_continuation"] == len(lines)
            assert everything["continuation"]["episode_ids"] == [line["episode_id"] for line in lines][:100]
            for number in findable[::3]:
                text = episodes[number]["completion"][0]["content"]
                answer = exposure.text(text, step)
                for use, side in (("as_continuation", "completion"), ("as_context", "prompt")):
                    shown = (episodes[line["episode_id"]][side] for line in lines)
                    assert answer[use] == sum(text in [each["content"] for each in own] for own in shown)


def test_the_commands_say_that_a_shown_episode_has_been_retired(turnmill, logs, out, tmp_path):  # noqa: F811
    question = "A baker has twelve trays of buns and sells seven of them before noon"
    write_messages(logs / "1.jsonl", [chat(question, "Five"), chat("Open", "Yes")])
    write_records(tmp_path / "bench.jsonl", [{"question": question}])
    first = build([logs], out, workers=1, batches={"size": 2}).plan().id
    protect = [{"path": str(tmp_path / "bench.jsonl"), "fields": {"text": "question"}}]
    build([logs], out, workers=1, batches={"size": 2}, protect=protect, from_step=1)

    def said(*words):
        result = turnmill(*words)
        assert result.code == 0
        return " ".join((result.out + result.err).split())

    for plan in ([], ["--plan", first]):
        for lookup in (["--episode", 0], ["--conversation", "c0"], ["--text", "Five"], ["--contains", "bun"]):
            answer = said("exposure", out, *lookup, *plan)
            assert "once at step 0" in answer
            assert "been retired" in answer
        assert "1 of them in episodes that have since been retired" in said(
            "exposure", out, "--eval", "bench.jsonl", "--field", "question", *plan
        )
        assert "Retired since 1 episode more, with 1 showing" in said("exposure", out, *plan)
        batch = said("batch", out, "--step", 0, *plan)
        assert "→ Five" in batch
        assert "retired after this step was planned: 0." in batch
    assert "Five" not in said("batch", out, "--step", 1)
    assert "⟦Five⟧ This episode has been retired" in said("show", out, "--episode", 0)


def test_a_trainer_gets_the_planned_batch_or_is_refused(case):
    for plan, steps in ((case.first, len(case.batches)), (None, case.step)):
        data = case.open(plan=plan)
        for step, planned in enumerate(case.batches[:steps]):
            if case.erase and case.gone & {*planned["episode_id"].to_pylist()}:
                for read in (data.batch, data.token_batch):
                    with pytest.raises(TurnmillError, match=f"Step {step} .* --from-step {step}"):
                        read(step)
            else:
                assert data.batch(step) == planned
                assert data.token_batch(step) == case.tokens[step]
        if case.erase:
            with pytest.raises(TurnmillError, match="--from-step 0"):
                data.batches()


def test_a_trainer_goes_on_from_its_step(case):
    data = case.open(plan=case.catalog.plan().id, state={"plan": case.first, "step": case.step})
    by_id = {each["episode_id"]: each for each in case.episodes}
    assert [each for table in data.batches() for each in table.to_pylist()] == [
        by_id[line["episode_id"]] | {"is_padding": line["is_padding"]}
        for line in case.manifest
        if line["step"] >= case.step
    ]


def test_later_rows_have_the_tokens_of_live_episodes_alone(case):
    data = case.open()
    for step in range(case.step, data.total_steps):
        assert_rows_hold_their_episodes(data, step, [line for line in case.manifest if line["step"] == step])


def test_a_plan_that_is_no_longer_the_current_one_can_be_continued(tmp_path):
    def grow(seed, **options):
        write_records(tmp_path / f"logs/{seed}.jsonl", records(4, seed, tools=False))
        return build([tmp_path / "logs"], tmp_path / "out", workers=1, batches=BATCHES, **options).plan().id

    def moved(plan):
        return open_dataset(
            tmp_path / "out", plan=plan, state={"plan": first, "step": 2}, cache=tmp_path / "cache"
        )

    first, planned = grow(0), read_rows(tmp_path / "out", "manifests")
    with pytest.raises(TurnmillError, match=f"--from-step 2 --plan {first}"):
        moved(grow(1))
    assert moved(grow(1, from_step=2, from_plan=first)).start_step == 2
    assert read_rows(tmp_path / "out", "manifests")[:8] == planned[:8]
