"""One dataset's whole life: seeded operations in any order, each followed by every check."""

import json
import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from tests.building import build, chat, message_records, read_rows, remove
from tests.lives.checks import Replay, check_split, conversation_of, key_of
from tests.lives.logs import CUSTOMERS, LIVE_LOG, PROTECTED, Logs, is_private
from tests.lives.model import Model
from tests.removal.searching import files_with
from tests.training.samples import write_records
from turnmill.commit.verify import find_damage
from turnmill.core import tuning
from turnmill.dataset.folder import Store

BY_CUSTOMER = {"validation": 0.3, "by": ["customer"]}
EPISODE_SETTINGS = [
    {},
    {"targets": "assistant"},
    {"max_context_turns": 1},
    {"max_per_continuation": 3},
    {"format": "chat"},
    {"format": "chat", "max_per_continuation": 3},
]


class NothingLeft(Exception):
    """A dataset needs a training episode, so a life ends before its last one goes."""


def live(folder, seed, tokenizer, operations=6):
    """Raises at the first broken rule, with a note of what led to it."""
    life = Life(folder, seed, tokenizer)
    # Small files are joined within so short a life, too, and so small a block has several Parquet files.
    with mock.patch.multiple(tuning, SMALL_FILES=3, EPISODE_FILE_BYTES=100):
        try:
            for number in range(operations):
                weights = OPERATIONS | (WITH_FEEDBACK if life.has_feedback else {})
                operation = life.rng.choices([*weights], weights.values())[0] if number else Life.append
                life.story.append(operation.__name__)
                operation(life)
        except NothingLeft:
            return
        except Exception as error:
            error.add_note(f"Seed {seed}: {', '.join(life.story)}\n{life.sources} {life.settings}")
            raise


@cache
def held_out_customers():
    """Which side a hash gives each customer is the one thing that the model learns from a build."""
    with TemporaryDirectory() as folder:
        records = [message_records([chat(each, "Hi")], customer=each)[0] for each in CUSTOMERS]
        logs, output = write_records(Path(folder, "logs.jsonl"), records), Path(folder, "out")
        build([logs], output, workers=1, split=BY_CUSTOMER)
        return {row["context"] for row in read_rows(output, "episodes/validation")}


class Life:
    def __init__(self, folder, seed, tokenizer):
        self.rng = rng = random.Random(seed)
        self.folder, self.output, self.tokenizer, self.story = folder, folder / "out", tokenizer, []
        is_masked, split = rng.random() < 0.4, rng.choice([None, "source", "hash"])
        self.sources = {"chats": {"repeat": rng.choice([1, 1, 2.5])}, "rows": {}}
        if split == "source":
            self.sources["held"] = {"split": "validation"}
        self.settings = {
            "steps": ["mask"] * is_masked,
            "split": BY_CUSTOMER if split == "hash" else {},
            "batches": {"size": rng.choice([3, 8]), "epochs": rng.choice([1, 2]), "seed": seed},
            "episodes": self._episode_settings(),
            "protect": [],
        }
        self.settings["batches"]["replay"] = rng.choice([None, 0, 0.5])
        self.logs = Logs(folder / "logs", rng, is_masked, names_customer_once=split != "hash")
        self.model = Model(is_masked, held_out_customers() if split == "hash" else set())
        self.has_feedback, self.has_lost_ratings = rng.random() < 0.7, False
        self.model.requires_good = {"rows"} if self.has_feedback and rng.random() < 0.25 else set()
        for source in ("chats", "rows", "calls", "held"):
            (folder / "ratings" / source).mkdir(parents=True)
        self.replay, self.automatic_plans = Replay(self.output, rng), set()

    def append(self):
        self.model.add(self.logs.day(self.sources))
        self._run()

    def late_rows(self):
        self.model.add(self.logs.rows())
        self._run()

    def calls(self):
        self.sources.setdefault("calls", {})
        self.model.add(self.logs.calls())
        self._run()

    def rate(self):
        self.model.feedback += self.logs.ratings([*self.model.records, *self.model.erased])
        self._run()

    def rate_and_append(self):
        self.model.feedback += self.logs.ratings(self.model.records)
        self.rng.choice([self.append, self.late_rows, self.calls])()

    def export_ratings_again(self):
        """Files of ratings lose some of their rows, which still count, and may gain others."""
        self.has_lost_ratings |= self.logs.rewrite_ratings()
        self.rate()

    def rotate(self):
        """The live log gains lines that have not been read when it is rotated."""
        self.model.add(self.logs.day(self.sources))
        self.logs.rotate()
        self.append()

    def protect_more(self):
        path = self.folder / f"benchmark-{len(self.settings['protect'])}.jsonl"
        path.write_text(json.dumps({"question": PROTECTED[len(self.settings["protect"]) % 3]}) + "\n")
        self.settings["protect"].append({"path": str(path), "fields": {"text": "question"}})
        self._run()

    def drop_near_duplicates(self):
        self.settings["near_duplicates"] = 0.8
        self._run()

    def remove_customer(self):
        customer = self.rng.choice([each.customer for each in self.model.records if each.customer])
        self.model.remove_customer(customer)
        self._remove(where=[f"customer={customer}"])

    def remove_conversation(self):
        _, conversation = self.replay.episodes[self.rng.choice(sorted(self.replay.live))]
        self.model.remove_conversation(conversation_of(conversation))
        self._remove(conversations=[conversation])

    def remove_shard(self):
        """The model does not know that a call's text stays in the history of later calls."""
        whole = {each.shard for each in self.model.records if not each.shard.startswith("calls/")}
        if shards := sorted(whole - {LIVE_LOG}):
            self.model.remove_shard(shard := self.rng.choice(shards))
            self._remove(shards=[shard.partition("/")[2]])

    def rebuild(self):
        self.settings["episodes"] = self._episode_settings()
        self._start_again(rebuild=True)

    def overwrite(self):
        """Chats may now go by their reference, which is their id in capitals."""
        if self.has_lost_ratings:
            self.rebuild()  # only the dataset has those ratings now
            return
        self.sources["chats"]["fields"] = self.rng.choice([{}, {"id": "reference"}])
        self._start_again(overwrite=True)

    def _feedback(self, source):
        key = {"about": "request_id" if source in ("rows", "calls") else "id"}
        settings = {
            "key": key,
            "correction": "edited",
            "order": "at",
            "require": source in self.model.requires_good,
        }
        return {"path": str(self.folder / "ratings" / source), **settings} if self.has_feedback else None

    def _episode_settings(self):
        packed = {"tokenizer": self.tokenizer, "max_tokens": 200, "pack": self.rng.choice([True, "tree"])}
        return self.rng.choice(EPISODE_SETTINGS) | (packed if self.rng.random() < 0.3 else {})

    def _start_again(self, **how):
        self.replay = Replay(self.output, self.rng)
        self.model.ever_trained, self.model.ever_held, self.model.ever_protected = set(), set(), set()
        self._run(**how)

    def _from_step(self):
        steps = self.replay.plans.get(self.replay.current)
        return self.rng.randint(1, len(steps)) if steps and self.rng.random() < 0.4 else None

    def _run(self, **how):
        if from_step := self._from_step():
            how |= {"from_step": from_step, "from_plan": self.replay.current}
        self.story[-1] += f" {how}" if how else ""
        if not self._expected()[0].must:
            raise NothingLeft
        sources = [
            {"path": self.logs.folder / name, "keep": ["customer"], "feedback": self._feedback(name), **own}
            for name, own in self.sources.items()
        ]
        build(sources, self.output, workers=1, **how, **self.settings)
        self._check(from_step)

    def _remove(self, **selector):
        """`remove` cannot name a plan, and does not continue one that an earlier removal made unasked."""
        from_step = None if self.replay.current in self.automatic_plans else self._from_step()
        self.story[-1] += f" {selector} from step {from_step}"
        if not self._expected()[0].must:
            raise NothingLeft
        remove(self.output, from_step=from_step, **selector)
        self._check(from_step)
        if from_step is None:
            self.automatic_plans.add(self.replay.current)

    def _expected(self):
        protected = set(PROTECTED[: len(self.settings["protect"])])
        return self.model.expected(self.settings["episodes"], protected, "near_duplicates" in self.settings)

    def _check(self, from_step):
        train, validation = (read_rows(self.output, f"episodes/{each}") for each in ("train", "validation"))
        of_train, of_validation = self._expected()
        check_split(train, of_train, self.settings["episodes"].get("max_per_continuation"))
        check_split(validation, of_validation)
        self.replay.follow(train, from_step)
        if from_step and (batches := self.settings["batches"])["replay"] is not None:
            self.replay.check_top_up(train, from_step, batches, self.sources)
        assert not self.replay.shown() & {key_of(row) for row in validation}, "validation was trained on"
        self.replay.check({each.conversation for each in self.model.erased})

        hidden = [text for each in self.model.erased for _, text in each.utterances if is_private(text)]
        hidden += [each.correction for each in self.model.erased_corrections() if is_private(each.correction)]
        hidden += [*self.logs.addresses, *CUSTOMERS] if self.model.is_masked else []
        assert files_with(self.output, *hidden) == [], "removed or masked text is in a file"
        store = Store(str(self.output))
        assert find_damage(store, store.catalog()) == []


# With how often each is chosen.
OPERATIONS = {
    Life.append: 3,
    Life.late_rows: 4,
    Life.calls: 4,
    Life.rotate: 1,
    Life.protect_more: 2,
    Life.drop_near_duplicates: 0.5,
    Life.remove_customer: 2,
    Life.remove_conversation: 1.5,
    Life.remove_shard: 2,
    Life.rebuild: 1,
    Life.overwrite: 1,
}
WITH_FEEDBACK = {Life.rate: 9, Life.rate_and_append: 4, Life.export_ratings_again: 4}
