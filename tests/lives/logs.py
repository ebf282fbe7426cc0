"""Random logs that grow and rotate. Most texts are one of a few, so that there are duplicates and leaks."""

import gzip
import json
from string import ascii_lowercase

from tests.lives.model import Record, Said, keys_of

CUSTOMERS = [f"{name}@customer.example" for name in "abcdefgh"]
PROTECTED = ["quiz", "exam", "riddle"]
LIVE_LOG = "chats/app.jsonl"
# With more, two conversations could be nearly the same, which MinHash need not find.
MOST_UTTERANCES = 7


def is_private(text):
    """Whether no other utterance has this text."""
    return text.startswith("zq")


class Logs:
    def __init__(self, folder, rng, is_masked, names_customer_once):
        self.folder, self.rng, self.is_masked = folder, rng, is_masked
        self.names_customer_once, self.days = names_customer_once, 0
        self.orders = {}  # for each conversation of rows, those that are yet to come
        self.chats = {}  # for each chat of calls, its messages so far
        self.addresses, self.rated = set(), []

    def day(self, sources):
        """Writes a day's records, and returns them."""
        self.days += 1
        records = [self._chat(f"chats/c{self.days}.jsonl", number) for number in range(6)]
        records += [self._chat(LIVE_LOG, number) for number in range(6, 9)]
        records += [self._chat(f"held/h{self.days}.jsonl", n) for n in range(9, 14) if "held" in sources]
        return self._written(records) + self.rows()

    def rows(self):
        """Writes rows that start conversations, go on with them, or belong between earlier ones."""
        self.days += 1
        records = []
        for number in self.rng.sample(range(3 + 2 * self.days), 5):
            name, is_first = f"r{number}", f"r{number}" not in self.orders
            if is_first:
                self.orders[name] = sorted(range(MOST_UTTERANCES), key=lambda n: n + self.rng.uniform(0, 3))
            for _ in range(min(self.rng.randint(1 + is_first, 3), len(self.orders[name]))):
                customer = CUSTOMERS[number % 8] if is_first or not self.names_customer_once else ""
                order, is_first = self.orders[name].pop(0), False
                records.append(Record(f"rows/r{self.days}.jsonl", name, customer, self._said([order]), order))
        return self._written(records)

    def calls(self):
        """Writes calls that start chats or go on with them, shuffled over two files."""
        self.days += 1
        records = []
        for number in self.rng.choices(range(2 + self.days), k=7):
            name, customer = f"k{number}", CUSTOMERS[number % 8]
            history = self.chats.setdefault(name, [])
            if len(history) + 2 > MOST_UTTERANCES:
                continue
            said = (("user", self._private()), ("assistant", self.rng.choice(["a", self._private()])))
            shard = f"calls/k{self.days}{self.rng.choice('ab')}.jsonl"
            records.append(Record(shard, name, customer, said, len(history)))
            history += [{"role": who, "content": text} for who, text in said]
        for record in self.rng.sample(records, len(records)):
            *messages, reply = self.chats[record.conversation][: record.order + 2]
            line = {"request": {"messages": messages}, "response": {"choices": [{"message": reply}]}}
            self._write(record, line | {"request_id": f"{record.conversation}+{record.order}"})
        return records

    def ratings(self, records):
        """Writes feedback on some of these records and on some that are yet to come, not in its order."""
        self.days += 1
        keys = {(each.shard.partition("/")[0], key) for each in records for key in keys_of(each)}
        keys |= {("chats", f"c{self.days + 1}-{number}") for number in range(3)}
        keys |= {("rows", f"{name}+{order}") for name, orders in self.orders.items() for order in orders[:1]}
        again = [(each.source, each.key) for each in self.rng.sample(self.rated, min(len(self.rated), 5))]
        rows = []
        for source, key in [*self.rng.sample(sorted(keys), min(len(keys), 10)), *again]:
            correction = self._text() if self.rng.random() < 0.35 else None
            is_good = self.rng.choice([True, True, False, False, None])
            rows.append(Said(source, key, is_good, correction, self.rng.randrange(10**12)))
            score = {True: "thumbs_up", False: 0, None: None}[is_good]
            path = self.folder.parent / f"ratings/{source}/{self.rng.choice(['app', self.days])}.jsonl"
            with open(path, "a") as file:
                line = {"about": key, "score": score, "edited": correction, "at": rows[-1].order}
                print(json.dumps(line), file=file)
        self.rated += rows
        return rows

    def rewrite_ratings(self):
        """Leaves each file of ratings with a shuffled choice of its rows. Returns whether there is any."""
        paths = sorted(self.folder.parent.glob("ratings/*/*.jsonl"))
        for path in paths:
            lines = path.read_text().splitlines(keepends=True)
            path.write_text("".join(self.rng.sample(lines, self.rng.randint(0, len(lines)))))
        return bool(paths)

    def rotate(self):
        """As logrotate does, with or without compression."""
        live = self.folder / LIVE_LOG
        rotated = live.rename(f"{live}.{self.days}")
        if self.rng.random() < 0.5:
            rotated.with_name(f"{rotated.name}.gz").write_bytes(gzip.compress(rotated.read_bytes()))
            rotated.unlink()

    def _chat(self, shard, number):
        said, is_rejected = self._said(range(self.rng.randint(2, 5))), number == 5
        if is_rejected:
            said = (("user", self._private()), *said)
        return Record(shard, f"c{self.days}-{number}", self.rng.choice(CUSTOMERS), said, None, is_rejected)

    def _said(self, orders):
        speakers = (("user", "assistant")[(order + (self.rng.random() < 0.15)) % 2] for order in orders)
        return tuple((speaker, self._text()) for speaker in speakers)

    def _private(self):
        return "zq" + "".join(self.rng.choices(ascii_lowercase, k=10))

    def _text(self):
        chance = self.rng.random()
        if chance < 0.05 and self.is_masked:
            self.addresses.add(address := f"x{self._private()}@mail.example")
            return address
        if chance < 0.3:
            return self._private()
        return self.rng.choice(PROTECTED if chance < 0.36 else "ab")

    def _written(self, records):
        for record in records:
            messages = [{"role": who, "content": text} for who, text in record.utterances]
            if record.is_rejected:
                messages[-1]["content"] = [{"type": "image_url", "image_url": {"url": "a.png"}}]
            line = {"id": record.conversation, "reference": record.conversation.upper(), "messages": messages}
            if record.order is not None:
                line = {"conversation_id": record.conversation, "turn": record.order, **messages[0]}
                line["request_id"] = keys_of(record)[0]
            self._write(record, line)
        return records

    def _write(self, record, line):
        (self.folder / record.shard).parent.mkdir(parents=True, exist_ok=True)
        with open(self.folder / record.shard, "a") as file:
            print(json.dumps(line | {"customer": record.customer}), file=file)
