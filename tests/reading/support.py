"""Writing small files, and reading them back as plain values."""

import json
import re
from collections import Counter
from dataclasses import dataclass

import pytest
import yaml

from turnmill.cleaning.calls import join_alone
from turnmill.config import Source
from turnmill.core.blocks import FIELD_PREFIX, Rating, Role, Rows
from turnmill.core.errors import ShardError
from turnmill.reading import Span, find_shards, read_spans
from turnmill.reading.deciding import decided
from turnmill.storage.files import Files

_FATES = ("malformed", "media", "empty_rows", "repeated_rows", "other_branches", "left_out", "records_used")


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def chat(*texts, **fields):
    roles = ("user", "assistant")
    return {**fields, "messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]}


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@dataclass
class Read:
    conversations: list  # each with its `turns`
    rows: list  # those that have an order
    counts: Counter
    rejects: list

    @classmethod
    def of(cls, blocks):
        found = cls([], [], Counter(), [])
        for block in blocks:
            block = join_alone(block)
            found.counts.update(block.ledger.counts)
            found.rejects += block.ledger.rejects
            if isinstance(block, Rows):
                found.rows += block.table.to_pylist()
                continue
            turns = block.turns.to_pylist()
            for at, head in enumerate(block.conversations.to_pylist()):
                found.conversations.append(head | {"turns": turns[block.offsets[at] : block.offsets[at + 1]]})
        assert found.counts["records"] == sum(found.counts[fate] for fate in _FATES)
        assert len(found.rejects) == found.counts["malformed"] + found.counts["media"]
        return found

    @property
    def turns(self):
        """The turns of each conversation, with ordered rows gathered."""
        gathered = {row["identity"]: [] for row in self.rows}
        for row in sorted(self.rows, key=lambda row: (row["order"], row["order_fraction"])):
            gathered[row["identity"]].append(row)
        return [*(each["turns"] for each in self.conversations), *gathered.values()]

    @property
    def texts(self):
        return [[turn["text"].strip() for turn in turns] for turns in self.turns]

    @property
    def script(self):
        """Each turn as `speaker/role: text`."""
        return [[_line(turn) for turn in turns] for turns in self.turns]

    @property
    def reasons(self):
        return [(reject.line, reject.reason) for reject in self.rejects]

    def field(self, name):
        return [[turn[FIELD_PREFIX + name] for turn in turns] for turns in self.turns]


def _line(turn):
    role = Role(turn["role"]).name.lower() if turn["role"] else None
    return "/".join(dict.fromkeys(filter(None, (turn["speaker"], role)))) + ": " + turn["text"].strip()


def source_of(path, **settings):
    return Source.parse({"path": str(path), "name": "test", **settings})


def blocks_of(source):
    shards = find_shards(source, Files())
    spans = [Span(shard, 0, shard.size, 1) for shard in shards]
    return read_spans(spans, decided(source, shards, Files(), source.keep), source.keep, Files())


def read(path, **settings):
    return Read.of(blocks_of(source_of(path, **settings)))


def refusal(path, **settings):
    with pytest.raises(ShardError) as caught:
        read(path, **settings)
    assert caught.value.path.startswith(str(path))
    return caught.value.problem


def suggested(message):
    """The settings that a message offers, as a source takes them. Those joined by "and" go together."""
    offers = []
    for joined, name, value in re.findall(r"(` and )?`([\w.]+): ([^`]+)(?=`)", message):
        if name != "reader":
            offers += [] if joined else [{}]
            *outer, key = name.split(".")
            (offers[-1].setdefault("fields", {}) if outer else offers[-1])[key] = yaml.safe_load(value)
    return offers


def has_no_loss(turn):
    return turn["masked"] or turn.get("rating") == Rating.BAD
