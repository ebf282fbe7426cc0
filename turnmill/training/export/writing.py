"""Writing an export, a block at a time."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from typing import BinaryIO, NamedTuple

import msgspec
import pyarrow.compute as pc
import pyarrow.parquet as pq

from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.terminal import warn
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.columns import READ_COLUMNS
from turnmill.episodes.packing import TOKEN_COLUMNS
from turnmill.storage.files import absolute, is_remote, join
from turnmill.training.dataset import require_tokenizer
from turnmill.training.export.lines import (
    LINE_COLUMNS,
    alternates,
    block_lines,
    hosted_obstacles,
    messages_record,
    sharegpt_record,
)
from turnmill.training.export.tokens import SCHEMA, block_sequences

_SPLITS = ("train", "validation")
_NAMES = [split + ending for split in _SPLITS for ending in (".jsonl", "-statements.jsonl", ".parquet")]


class ExportFormat(StrEnum):
    MESSAGES = "messages"
    SHAREGPT = "sharegpt"
    TOKENS = "tokens"


class Exported(NamedTuple):
    catalog: Catalog
    folder: str
    files: dict[str, Counter[str]]  # by name, what each holds
    obstacles: Counter[str]  # the lines of `messages` that have each of `hosted_obstacles`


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
        for split in _SPLITS:
            if format is ExportFormat.TOKENS:
                _write_tokens(store, catalog, split, files)
            else:
                _write_lines(store, catalog, split, files, format)
    store.files.delete(join(folder, name) for name in existing if name not in files.counts)
    return Exported(catalog, folder, files.counts, files.obstacles)


class _Files:
    """The files of an export. Each is made at its first line, since loaders refuse an empty file."""

    def __init__(self, store: Store, folder: str, stack: ExitStack) -> None:
        self._store, self._folder, self._stack = store, folder, stack
        self._open: dict[str, BinaryIO] = {}
        self.counts: dict[str, Counter[str]] = {}
        self.obstacles: Counter[str] = Counter()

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
    for scanned in _blocks(store, catalog, split, *LINE_COLUMNS):
        for line in block_lines(scanned.block):
            name, counts = f"{split}.jsonl", line.counts()
            if line.is_statement:
                name, counts = f"{split}-statements.jsonl", Counter(lines=1, episodes=1)
                record = {"text": line.turns[0].text}
            elif format is ExportFormat.MESSAGES:
                record = messages_record(line)
                files.obstacles.update(hosted_obstacles(line))
            elif not alternates(record := sharegpt_record(line)):
                counts.update(out_of_turn=1, flagged=-counts["flagged"], repeats=-counts["repeats"])
            files[name].write(msgspec.json.encode(record) + b"\n")
            files.counts[name].update(counts)


def _write_tokens(store: Store, catalog: Catalog, split: str, files: _Files) -> None:
    if not catalog.episodes(split):
        return
    name = f"{split}.parquet"
    with pq.ParquetWriter(files[name], SCHEMA, compression="zstd") as writer:
        counts = files.counts[name]
        for scanned in _blocks(store, catalog, split, *READ_COLUMNS, *TOKEN_COLUMNS):
            counts["episodes"] += scanned.record.kept
            for table in filter(len, block_sequences(scanned.block, scanned.record.ids())):
                writer.write_table(table)
                sizes = pc.list_value_length(table["input_ids"])
                counts.update(lines=len(table), tokens=pc.sum(sizes).as_py())
                counts["longest"] = max(counts["longest"], pc.max(sizes).as_py())
