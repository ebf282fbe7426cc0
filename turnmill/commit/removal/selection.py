"""What a removal selects, among a dataset's conversations and stored rows. Nothing here writes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.config.private_names import is_recorded_as
from turnmill.core.arrays import Flags, Hashes, Ints, run_any, values
from turnmill.core.blocks import FIELD_PREFIX, Earlier
from turnmill.core.errors import UsageError
from turnmill.core.originals import ORIGINAL_PREFIX, has_value
from turnmill.core.strings import WHITE_SPACE
from turnmill.dataset.blocks import load_block, load_tables
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.shards import stored_shards
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome


@dataclass(frozen=True)
class Selector:
    """A record is selected if it has one of the `values` in its `column`, and is of the `source`."""

    column: str | None  # "id", "shard" or a field's; with none, the source alone decides
    values: tuple[str, ...] = ()
    source: str | None = None

    @classmethod
    def of(
        cls, where: list[str], conversations: list[str], shards: list[str], source: str | None
    ) -> "Selector":
        kinds = [bool(each) for each in (where, conversations, shards)]
        if sum(kinds) > 1 or (where and source) or not (any(kinds) or source):
            raise UsageError(
                "Say what to remove with one of --where, --conversation, --shard and --source. "
                "--source may also narrow --conversation or --shard."
            )
        column, given = ("id", conversations) if conversations else ("shard" if shards else None, shards)
        if where:
            names, signs, given = map(list, zip(*(each.partition("=") for each in where), strict=True))
            if not all(signs) or len(set(names)) > 1:
                raise UsageError("--where takes FIELD=VALUE. Give it again for more values of that field.")
            column = FIELD_PREFIX + names[0].strip()
        if not all(each.strip(WHITE_SPACE) for each in given):
            raise UsageError("A value to remove by is empty.")
        return cls(column, tuple(each.strip(WHITE_SPACE) for each in given), source)

    @property
    def field(self) -> str | None:
        column = self.column or ""
        return column.removeprefix(FIELD_PREFIX) if column.startswith(FIELD_PREFIX) else None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column, ORIGINAL_PREFIX + self.column) if self.column else ()

    def has_value(self, table: pa.Table) -> Flags:
        if self.column is None or self.column not in table.column_names:
            return np.full(len(table), self.column is None)
        return has_value(table, self.column, *self.values)

    def conversations(self, block: Episodes) -> Flags:
        found = (
            run_any(self.has_value(block.turns), block.offsets)
            if self.field
            else self.has_value(block.conversations)
        )
        return found & has_value(block.conversations, "source", self.source) if self.source else found


class Selection(NamedTuple):
    """By the number of a block or a file of rows, what goes from it."""

    selector: Selector
    conversations: dict[int, Flags]
    rows: dict[int, Flags]
    identities: Hashes  # of the conversations that lose rows
    cut: Hashes  # those among them that keep their rows in other shards
    counts: Counter[str]  # of conversations, by source
    episode_ids: Ints  # of the live training episodes
    validation: int


def as_recorded(selector: Selector, store: Store, catalog: Catalog) -> Selector:
    """A shard may be given by its file's name, of which the dataset has a masked form."""
    if selector.column != "shard":
        return selector
    names = (record.name for record in stored_shards(store, catalog))
    found = (name for name in names if any(is_recorded_as(each, name) for each in selector.values))
    return replace(selector, values=tuple(dict.fromkeys((*selector.values, *found))))


def select(store: Store, catalog: Catalog, selector: Selector) -> Selection:
    _require_known(catalog, selector)
    rows, identities = {}, [np.zeros(0, np.uint64)]
    for number, table in _rows(store, catalog, selector):
        rows[number] = selector.has_value(table)
        identities.append(values(table["identity"])[rows[number]])
    touched, uncut = np.unique(np.concatenate(identities)), [np.zeros(0, np.uint64)]

    conversations, ids, validation, counts = {}, [np.zeros(0, np.int64)], 0, Counter[str]()
    for number, record in enumerate(catalog.blocks):
        if selector.source not in (None, *(tally.source for tally in record.tallies)):
            continue
        block = load_block(store, record, ("source", "identity", "earlier", "holds", *selector.columns))
        own, is_gathered = block.per_conversation("identity"), block.is_set("identity")
        chosen = np.where(is_gathered, np.isin(own, touched), selector.conversations(block))
        if (chosen := chosen & ~_is_erased(block)).any():
            conversations[number] = chosen
            uncut.append(own[chosen & is_gathered & ~_can_be_cut(catalog, block)])
            is_first = chosen & (block.per_conversation("earlier") == Earlier.UNSEEN)
            counts.update(block.conversations["source"].filter(is_first).to_pylist())
            goes = chosen[block.owner[block.rows(Outcome.KEPT)]]
            if record.split == "train":
                ids.append(record.ids()[goes])
            else:
                validation += int(goes.sum())

    whole = np.concatenate(uncut) if selector.column == "shard" else touched
    for number, table in _rows(store, catalog, selector) if len(whole) else ():
        rows[number] = rows[number] | np.isin(values(table["identity"]), whole)
    rows = {number: chosen for number, chosen in rows.items() if chosen.any()}
    cut = np.setdiff1d(touched, whole)
    return Selection(selector, conversations, rows, touched, cut, counts, np.concatenate(ids), validation)


def _rows(store: Store, catalog: Catalog, selector: Selector) -> Iterator[tuple[int, pa.Table]]:
    for number, record in enumerate(catalog.rows):
        if selector.source in (None, record.source):
            yield number, load_tables(store, record.file, ("identity", *selector.columns))["rows"]


def _is_erased(block: Episodes) -> Flags:
    """An erased conversation keeps only its source, and has no turn that stands."""
    return ~block.is_valid()[block.offsets[:-1]] & ~block.is_set("identity")


def _can_be_cut(catalog: Catalog, block: Episodes) -> Flags:
    """Whether what is left of a conversation can be put together again without the config's steps or sets."""
    plain = [name for name, record in catalog.sources.items() if not record.steps]
    return has_value(block.conversations, "source", *plain) & ~block.is_set("holds")


def _require_known(catalog: Catalog, selector: Selector) -> None:
    if selector.source not in (None, *catalog.sources):
        raise UsageError(
            f"The dataset has no source {selector.source!r}. It has: {', '.join(catalog.sources)}."
        )
    fields = dict.fromkeys(name for record in catalog.sources.values() for name in record.fields)
    if selector.field is not None and selector.field not in fields:
        raise UsageError(
            f"The dataset did not keep the field {selector.field!r}, so it cannot tell who has that value. "
            f"It kept: {', '.join(fields) or 'none'}. Remove by --conversation or --shard instead."
        )
