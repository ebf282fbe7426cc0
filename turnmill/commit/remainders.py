"""What is left of the conversations from which `remove --shard` takes only some rows or calls.

Their stored turns stay as far as they are unchanged, and the rest is made again from the other shards.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.cleaning.calls import without_calls
from turnmill.cleaning.gather import HISTORY, earlier_states, gather_alone
from turnmill.cleaning.turns import merge_speaker_turns, turn_texts
from turnmill.commit.late_rows import history_of
from turnmill.commit.screening import is_screened
from turnmill.commit.selection import Selection, Selector
from turnmill.config import EpisodeSettings, Source
from turnmill.config.overlap import OverlapSettings
from turnmill.core.arrays import Flags, Hashes, Ints, Records, offsets_of, records, run_sums, values
from turnmill.core.blocks import Earlier, Rows, Turns, stacked, with_columns
from turnmill.core.errors import TurnmillError
from turnmill.core.fingerprints import text_digests
from turnmill.core.ledger import Ledger
from turnmill.core.originals import has_value
from turnmill.dataset.blocks import load_tables
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.scan import scan_rows
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import Episodes
from turnmill.episodes.formats import in_format
from turnmill.episodes.outcomes import WANTED, Outcome
from turnmill.episodes.ratings import corrections_in, replies_as_logged
from turnmill.sources.rebuild_input import as_input
from turnmill.storage.files import Files

# A stored version of a selected conversation, and how many of its turns the erasure has left.
_VERSION = np.dtype([("identity", "<u8"), ("turns", "<i8"), ("is_dropped_whole", "?")])


class Cut(NamedTuple):
    """What one erased block had of the selected conversations."""

    versions: Records
    history: Records
    chats: Episodes | None  # of calls, as they were

    @classmethod
    def of(cls, was: Episodes, now: Episodes, chosen: Flags, chats: Episodes | None) -> "Cut":
        versions = records(
            _VERSION,
            identity=was.per_conversation("identity"),
            turns=run_sums(now.is_valid(), now.offsets) * ~corrections_in(was),
            is_dropped_whole=_is_dropped_whole(was),
        )
        return cls(versions[chosen & was.is_set("identity")], history_of(now), chats)


class Remainder:
    """One source's conversations that lose a shard's rows, as their other rows give them."""

    def __init__(self, rows: pa.Table, source: Source, settings: EpisodeSettings) -> None:
        self.rows = rows.sort_by([("commit", "ascending"), ("arrival", "ascending")])
        # These rows were counted when they were read.
        merged = merge_speaker_turns(gather_alone(Rows(self.rows, source.name), source))
        self._block = dataclasses.replace(in_format(merged, settings.format), ledger=Ledger())
        self._digests = text_digests(turn_texts(self._block.turns))
        self._identities = self._block.per_conversation("identity")
        sizes = np.diff(self._block.offsets)
        self._usable = np.where(sizes >= settings.min_turns, sizes, 0)

    def unchanged(self, old: Episodes) -> Flags:
        """The turns of a stored block up to which its conversations are as they will be."""
        if not len(self._block):
            return np.zeros(old.turns.num_rows, np.bool_)
        new, is_found = self._places(old.per_conversation("identity"))
        new_turns = self._block.offsets[new][old.owner] + old.position
        is_same = (is_found & ~_is_dropped_whole(old))[old.owner] & (
            old.position < self._usable[new][old.owner]
        )
        is_same &= self._digests.take(new_turns, mode="clip") == replies_as_logged(old)
        is_same &= self._block.per_turn("role").take(new_turns, mode="clip") == old.per_turn("role")
        differences = offsets_of(~is_same)
        unchanged: Flags = differences[1:] == differences[old.offsets[old.owner]]
        return unchanged

    def to_store(self, versions: Records, history: Records) -> Turns:
        """The conversations among the erased `versions` that have turns which no block holds any longer."""
        block, states = self._block, earlier_states(history, self._identities)
        stored = np.zeros(len(block), np.int64)
        if len(block):
            places, is_found = self._places(versions["identity"])
            np.maximum.at(stored, places[is_found], versions["turns"][is_found])
        is_known = states["earlier"] != Earlier.UNSEEN
        heads = with_columns(
            block.conversations,
            earlier=states["earlier"].copy(),
            kept_from=states["kept_from"].copy(),
            validation=pa.array(states["validation"].copy(), mask=~is_known),
        )
        turns = with_columns(block.turns, committed=block.position < stored[block.owner])
        is_needed = (stored < values(heads["size"])) & np.isin(self._identities, versions["identity"])
        return dataclasses.replace(block, conversations=heads, turns=turns).select(is_needed)

    def _places(self, identities: Hashes) -> tuple[Ints, Flags]:
        order = np.argsort(self._identities)
        places = order.take(np.searchsorted(self._identities[order], identities), mode="clip")
        return places, self._identities[places] == identities


def find_remainders(store: Store, catalog: Catalog, selection: Selection) -> dict[str, Remainder]:
    """By source, the rows that stay of the conversations which the selection cuts."""

    def staying(number: int, table: pa.Table) -> tuple[str, pa.Table | None]:
        record = catalog.rows[number]
        stays = np.isin(values(table["identity"]), selection.cut) & ~selection.rows.get(number, np.False_)
        return record.source, load_tables(store, record.file)["rows"].filter(stays) if stays.any() else None

    found = defaultdict(list)
    for name, rows in scan_rows(store, catalog, staying, ["identity"]) if len(selection.cut) else ():
        if rows is not None:
            found[name].append(rows)
    return {
        name: Remainder(stacked(tables), catalog.sources[name].source, catalog.settings)
        for name, tables in found.items()
    }


def remade_episodes(
    draft: Draft, selector: Selector, remainders: Iterable[Remainder], cuts: Sequence[Cut]
) -> Iterator[Episodes]:
    """The blocks that the erasure adds: what is left of chats of calls, and then of conversations of rows."""
    catalog = draft.catalog
    lacks_sets = bool(catalog.screening.protected) and not recorded_rules(catalog, draft.store.files).protect
    for chats in (each.chats for each in cuts if each.chats is not None):
        for turns in _other_calls(chats, catalog, selector, lacks_sets):
            yield accumulate_episodes(turns, catalog.settings, catalog.split)
    versions = np.concatenate([np.zeros(0, _VERSION), *(each.versions for each in cuts)])
    history = np.concatenate([np.zeros(0, HISTORY), *(each.history for each in cuts)])
    for remainder in remainders:
        if len(turns := remainder.to_store(versions, history)):
            block = accumulate_episodes(turns, catalog.settings, catalog.split)
            yield (
                _still_protected(block, versions["identity"][versions["is_dropped_whole"]])
                if lacks_sets
                else block
            )


def recorded_rules(catalog: Catalog, files: Files) -> OverlapSettings:
    """The rules that the dataset was held to, without its protected sets if their files differ now."""
    rules = {"near_duplicates": catalog.screening.near_duplicates}
    with suppress(OSError, TurnmillError):
        settings = OverlapSettings.parse(
            rules | {"protect": catalog.config.get("protect", ())}, is_stored=True
        )
        if is_screened(catalog, settings, files):
            return settings
    return OverlapSettings.parse(rules)


def _is_dropped_whole(block: Episodes) -> Flags:
    """What is left of a conversation that was dropped as a whole has to be judged again, as a whole."""
    return block.is_set("holds", "like") | block.owns(Outcome.PROTECTED)


def _other_calls(chats: Episodes, catalog: Catalog, selector: Selector, lacks_sets: bool) -> Iterator[Turns]:
    """For each source, what the calls in other shards give of some chats, which its steps have seen."""
    # A copy has its original in another block, and a filter has taken text that cannot be restored.
    is_lost = chats.is_set("is_copy") | chats.owns(Outcome.REMOVED)
    is_lost |= lacks_sets & (chats.is_set("holds") | chats.owns(Outcome.PROTECTED))
    for name, record in catalog.sources.items():
        own = as_input(chats.select(has_value(chats.conversations, "source", name) & ~is_lost), chats.fields)
        if len(own) and len(left := without_calls(own, selector.has_value(own.turns))):
            yield Turns(left.conversations, left.turns, name, origin=record.source, steps=record.steps)


def _still_protected(block: Episodes, identities: Hashes) -> Episodes:
    """Without the protected sets, nothing can show that these conversations no longer hold an item."""
    turns = np.isin(block.per_conversation("identity"), identities)[block.owner] & block.has_outcome(*WANTED)
    return block.with_outcomes(np.where(turns, np.uint8(Outcome.PROTECTED), block.per_turn("outcome")))
