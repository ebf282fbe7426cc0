"""After any appends, removals and rebuilds, the episodes are those of a dataset built without that data."""

import json
import random
import shutil

import pytest

from tests.building import build, read_pairs, read_rows, remove
from tests.removal.searching import files_with
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store

# A split by customer is the same however a conversation's rows arrive.
SETTINGS = [
    {"split": {"validation": 0.3, "by": ["customer"]}},
    {"episodes": {"max_context_turns": 1}, "split": {"validation": 0.4, "by": ["customer"]}},
    {"episodes": {"targets": "assistant"}},
]


class Scene:
    """Logs of whole conversations and of rows, and beside them the same logs without what was removed."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.out = folder, random.Random(seed), folder / "out"
        self.settings, self.records, self.forgotten, self.ids = self.rng.choice(SETTINGS), {}, set(), {}
        self.erased, self.days = set(), 0

    def sources(self, folder):
        return [{"path": folder / name, "keep": ["customer"]} for name in ("chats", "rows")]

    def text(self):
        """Mostly one of a few, so that there are duplicates and leaks."""
        return self.rng.choice("ab") if self.rng.random() < 0.8 else f"<{self.rng.randbytes(6).hex()}>"

    def message(self):
        return {"role": self.rng.choice(["user", "assistant"]), "content": self.text()}

    def append(self):
        rng, day = self.rng, self.days
        self.days += 1
        chats = [
            {
                "id": f"c{day}-{n}",
                "customer": f"u{rng.randrange(12)}",
                "messages": [self.message() for _ in range(rng.randint(1, 5))],
            }
            for n in range(25)
        ]
        rows = [
            {
                "conversation_id": f"r{n}",
                "customer": f"u{n % 12}",
                "turn_id": turn * 10 + day,
                **self.message(),
            }
            for n in range(15)
            for turn in rng.sample(range(4), rng.randint(0, 3))
        ]
        for name, records in ((f"chats/c{day}.jsonl", chats), (f"rows/r{day}.jsonl", rows)):
            write(self.folder / "logs" / name, records)
            self.records[name] = [each for each in records if self.forgotten.isdisjoint(marks(each))]
        build(self.sources(self.folder / "logs"), self.out, **self.settings)

    def remove(self):
        rng, row = self.rng, self.rng.choice(read_rows(self.out))
        shard = rng.choice([name for name, records in self.records.items() if records])
        selector, goes = rng.choice(
            [
                ({"where": [f"customer={row['customer']}"]}, row["customer"]),
                ({"conversations": [row["conversation_id"]]}, row["conversation_id"]),
                ({"shards": [shard.partition("/")[2]]}, shard),
            ]
        )
        remove(self.out, **selector)
        self.forgotten.add(goes)
        for name, records in self.records.items():
            self.records[name] = [each for each in records if goes not in (name, *marks(each))]
            gone = [each for each in records if each not in self.records[name]]
            self.erased |= {turn["content"] for each in gone for turn in each.get("messages", [each])} - {
                "a",
                "b",
            }

    def rebuild(self):
        self.settings, self.ids = self.rng.choice(SETTINGS), {}
        build(self.sources(self.folder / "logs"), self.out, rebuild=True, **self.settings)

    def overwrite(self):
        self.ids = {}
        build(self.sources(self.folder / "logs"), self.out, overwrite=True, **self.settings)

    def check(self):
        fresh = self.folder / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        for name, records in self.records.items():
            write(fresh / name, records)
        build(self.sources(fresh), fresh / "out", **self.settings)
        for split in ("train", "validation"):
            assert sorted(read_pairs(self.out, split)) == sorted(read_pairs(fresh / "out", split))
        for row in read_rows(self.out):
            pair = row["context"], row["continuation"]
            assert self.ids.setdefault(row["episode_id"], pair) == pair
        assert files_with(self.out, *self.erased) == []
        assert find_damage(Store(str(self.out)), Store(str(self.out)).catalog()) == []


def marks(record):
    return record["customer"], record.get("id") or record["conversation_id"]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each) + "\n" for each in records))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_appends_removals_and_rebuilds_in_any_order(tmp_path, seed, tune):
    tune(SMALL_FILES=3)
    scene = Scene(tmp_path, seed)
    scene.append()
    scene.append()
    actions = [scene.append, scene.remove, scene.remove, scene.remove, scene.rebuild]
    for action in [*scene.rng.sample(actions, len(actions)), scene.overwrite]:
        action()
        scene.check()
