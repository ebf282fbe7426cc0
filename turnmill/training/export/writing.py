"""Writing an export, a block at a time."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from turnmill.core.arrays import Ints, slices_by_weight, values, whole
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.terminal import warn
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.block import Episodes
from turnmill.episodes.columns import READ_COLUMNS, EpisodeColumns
from turnmill.episodes.packing import TOKEN_COLUMNS, sequence_tables
from turnmill.episodes.tokenizer import load_encoder
from turnmill.storage.files import absolute, is_remote, join
from turnmill.training.cache import SPLITS
from turnmill.training.dataset import require_tokenizer
from turnmill.training.export.lines import (
    LINE_COLUMNS,
    REPLY_COLUMNS,
    KnownReplies,
    alternates,
    block_lines,
    hosted_obstacles,
    messages_record,
    sharegpt_record,
)
from turnmill.training.export.preferences import judged_records

_NAMES = [split + ending for split in SPLITS for ending in (".jsonl", "-statements.jsonl", ".parquet")]

_SEQUENCES = pa.schema(
    [
        ("input_ids", pa.list_(pa.int32())),
        ("attention_mask", pa.list_(pa.int8())),
        ("labels", pa.list_(pa.int32())),
        ("episode_ids", pa.list_(pa.int64())),
    ]
)
_BYTES_AT_ONCE = 4 << 20


class ExportFormat(StrEnum):
    MESSAGES = "messages"
    SHAREGPT = "sharegpt"
    TOKENS = "tokens"
    PREFERENCE = "preference"
    KTO = "kto"


class Exported(NamedTuple):
    catalog: Catalog
    folder: str
    files: dict[str, Counter[str]]  # by name, what each holds
    obstacles: Counter[str]  # the lines of `messages` that have each of `hosted_obstacles`
    left_out: Counter[str]  # the episodes or replies that are in no line, by reason


def export_dataset(path: str, format: ExportFormat, output: str, *, overwrite: bool = False) -> Exported:
    """Write the live episodes of the last commit. A file appears only once all of them are whole."""
    store, folder = Store(absolute(path)), absolute(output)
    catalog = store.catalog()
    if format is ExportFormat.TOKENS:
        require_tokenizer(catalog.settings)
    _require_folder_outside(store, folder)
    _discard_unfinished(store, folder)
    existing = [name for name in _NAMES if store.files.stat(join(folder, name))]
    if existing and not overwrite:
        raise UsageError(
            f"{folder} holds {', '.join(existing)} already. Pass --overwrite, or name a new folder."
        )
    with ExitStack() as stack:
        files = _Files(store, folder, stack)
        if format in (ExportFormat.PREFERENCE, ExportFormat.KTO):
            _write_judged(store, catalog, files, format)
        elif format is ExportFormat.TOKENS:
            for split in SPLITS:
                _write_tokens(store, catalog, split, files)
        else:
            for split in SPLITS:
                _write_lines(store, catalog, split, files, format)
    store.files.delete(join(folder, name) for name in existing if name not in files.counts)
    return Exported(catalog, folder, files.counts, files.obstacles, files.left_out)


class _Files:
    """The files of an export. Each is made at its first line, since loaders refuse an empty file."""

    def __init__(self, store: Store, folder: str, stack: ExitStack) -> None:
        self._store, self._folder, self._stack = store, folder, stack
        self._open: dict[str, BinaryIO] = {}
        self.counts: dict[str, Counter[str]] = {}
        self.obstacles: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()

    def write(self, name: str, record: dict[str, Any], **counts: int) -> None:
        self[name].write(msgspec.json.encode(record) + b"\n")
        self.counts[name].update(counts | {"lines": 1})

    def __getitem__(self, name: str) -> BinaryIO:
        if name not in self._open:
            self._open[name] = self._stack.enter_context(self._store.files.writing(join(self._folder, name)))
            self.counts[name] = Counter()
        return self._open[name]


def _require_folder_outside(store: Store, folder: str) -> None:
    root, own = (each if is_remote(each) else os.path.realpath(each) for each in (store.root, folder))
    if join(own, "").startswith(join(root, "")):
        raise UsageError(
            f"{folder} is in the dataset, where `turnmill remove` would miss it. Name another folder."
        )
    if store.files.stat(folder):
        raise UsageError(f"The output {folder} is a file. Name a folder.")


def _discard_unfinished(store: Store, folder: str) -> None:
    """An export that was killed has left users' text behind, which may have been removed since."""
    try:
        store.files.discard_unfinished(folder, _NAMES)
    except UsageError:
        raise
    except TurnmillError as error:  # S3 grants this apart from the right to write
        warn(f"If an export to this folder was ever killed, parts of it remain. {error}")


def _blocks(store: Store, catalog: Catalog, split: str, *columns: str) -> Iterator[ScannedBlock]:
    """The scan only reads ahead. A block's lines can be many times its size, so they are written as made."""
    return scan(
        store, catalog, lambda each: each, columns, only=lambda each: each.split == split and each.kept
    )


def _write_lines(store: Store, catalog: Catalog, split: str, files: _Files, format: ExportFormat) -> None:
    known, answers = KnownReplies.of(store, catalog, split), array("Q")
    for scanned in _blocks(store, catalog, split, *LINE_COLUMNS, *REPLY_COLUMNS):
        keys = known.keys_in(scanned.block)
        allowed = known.may_teach(scanned.block, keys)
        for uncut in block_lines(scanned.block):
            if uncut.is_statement:
                files.write(f"{split}-statements.jsonl", {"text": uncut.turns[0].text}, episodes=1)
                continue
            # LLaMA-Factory has no way to leave out one reply of a line.
            line = uncut.only_teaching(allowed) if format is ExportFormat.SHAREGPT else uncut
            counts = line.counts()
            files.left_out["after_barred"] += uncut.counts()["episodes"] - counts["episodes"]
            if not line.turns:
                continue
            if format is ExportFormat.MESSAGES:
                record = messages_record(line)
                files.obstacles.update(hosted_obstacles(line))
            elif not alternates(record := sharegpt_record(line)):
                counts["out_of_turn"] = 1
            if not counts["out_of_turn"]:
                counts["flagged"] = sum(not turn.ends_episode for turn in line.answers)
                answers.extend(keys[[turn.index for turn in line.answers]].tolist())
            files.write(f"{split}.jsonl", record, **counts)
    if answers:
        times = np.unique(np.frombuffer(answers, np.uint64), return_counts=True)[1]
        files.counts[f"{split}.jsonl"]["repeats"] = int((times > 1).sum())


def _write_judged(store: Store, catalog: Catalog, files: _Files, format: ExportFormat) -> None:
    for split, record in judged_records(store, catalog, format is ExportFormat.PREFERENCE, files.left_out):
        labels = {"good" if record["label"] else "bad": 1} if "label" in record else {}
        files.write(f"{split}.jsonl", record, **labels)
    if not files.counts:
        raise UsageError(_why_empty(format, files.left_out))


def _why_empty(format: ExportFormat, left_out: Counter[str]) -> str:
    if format is ExportFormat.PREFERENCE and left_out["unused"]:
        return "No context has both a good and a bad reply, so there are no pairs. --format kto needs none."
    if left_out["unfit"]:
        return "The rated replies are too long, or the chat template refuses them. rejects/ has the causes."
    return "The dataset has no rated replies to export. Give a source `feedback`, or add a preference file."


def _write_tokens(store: Store, catalog: Catalog, split: str, files: _Files) -> None:
    if not catalog.episodes(split):
        return
    name = f"{split}.parquet"
    with pq.ParquetWriter(files[name], _SEQUENCES, compression="zstd") as writer:
        counts = files.counts[name]
        for scanned in _blocks(store, catalog, split, *READ_COLUMNS, *TOKEN_COLUMNS):
            counts["episodes"] += scanned.record.kept
            for table in filter(len, _block_sequences(scanned.block, scanned.record.ids())):
                writer.write_table(table)
                sizes = pc.list_value_length(table["input_ids"])
                counts.update(lines=len(table), tokens=pc.sum(sizes).as_py())
                counts["longest"] = max(counts["longest"], pc.max(sizes).as_py())


def _block_sequences(block: Episodes, ids: Ints) -> Iterator[pa.Table]:
    """The sequences of the block's kept episodes, which have these ids, in reading order.

    Each is a line of its own, so that no trainer can let one attend to another.
    """
    for table in _stored_sequences(block, ids) if block.settings.pack else _encoded_sequences(block, ids):
        tokens = whole(table["input_ids"])
        ones = pa.ListArray.from_arrays(tokens.offsets, np.ones(len(tokens.values), np.int8))
        yield table.append_column("attention_mask", ones).select(_SEQUENCES.names).cast(_SEQUENCES)


def _stored_sequences(block: Episodes, ids: Ints) -> Iterator[pa.Table]:
    for table in sequence_tables(block):
        places = whole(table["places"])
        yield table.append_column(
            "episode_ids", pa.ListArray.from_arrays(places.offsets, ids[values(places.values)])
        )


def _encoded_sequences(block: Episodes, ids: Ints) -> Iterator[pa.Table]:
    """An episode joins the sequence of the next one in its conversation, if its tokens open that one's."""
    columns, encoder = EpisodeColumns.of(block, ()), load_encoder(block.settings)
    conversations = values(columns.tables["episodes"]["owner"])
    schema, sequences = (
        _SEQUENCES.remove(_SEQUENCES.get_field_index("attention_mask")),
        list[dict[str, Any]](),
    )
    for some in slices_by_weight(columns.weights(), _BYTES_AT_ONCE):
        places = np.arange(some.start, some.stop)
        for place, episode in zip(places, columns.table(places, ids[some]).to_pylist(), strict=True):
            new = encoder.example(episode) | {"episode_ids": [episode["episode_id"]]}
            if place and conversations[place] == conversations[place - 1]:
                last, size = sequences[-1], len(sequences[-1]["input_ids"])
                if new["input_ids"][:size] == last["input_ids"]:
                    new["labels"][:size], new["episode_ids"][:0] = last["labels"], last["episode_ids"]
                    sequences.pop()
            sequences.append(new)
        finished = len(sequences) - (some.stop < len(columns))
        yield pa.Table.from_pylist(sequences[:finished], schema)
        del sequences[:finished]
