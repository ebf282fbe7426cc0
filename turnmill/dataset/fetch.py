"""Episodes by their ids, or by the rows that hold them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints, runs_of
from turnmill.core.blocks import FIELD_PREFIX
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import RowIndex
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.episodes.columns import READ_COLUMNS, EpisodeColumns
from turnmill.episodes.views import plain_table
from turnmill.planning.rows import Gaps

_EPISODES_AT_ONCE = 64


def fetch_episodes(
    store: Store, catalog: Catalog, ids: Ints, shown: int | None = None
) -> Iterator[dict[str, Any]]:
    """Training episodes, live or retired, in the order asked. Only blocks that hold one are read.

    A packed step's contexts can be a hundred times the size of its conversations, so a few are built at a
    time. A caller that needs only their last `shown` characters gets them without their earlier turns.
    """

    def own(scanned: ScannedBlock) -> tuple[Ints, EpisodeColumns]:
        block = scanned.as_numbered()
        owners = block.owner[scanned.ends]
        chosen = np.isin(np.arange(len(block)), owners[np.isin(scanned.ids, ids)])
        return scanned.ids[chosen[owners]], EpisodeColumns.of(block.select(chosen), catalog.kept, shown)

    def has_some(record: BlockRecord) -> bool:
        return record.split == "train" and bool(((record.first_id <= ids) & (ids < record.next_id)).any())

    def load(part: int, some: Ints) -> pa.Table:
        held, columns = parts[part]
        return columns.uncopied(np.searchsorted(held, some), some)

    names = (*READ_COLUMNS, *(FIELD_PREFIX + name for name in catalog.kept))
    parts = list(scan(store, catalog, own, names, only=has_some))
    firsts = [held[0] for held, _ in parts]
    for start in range(0, len(ids), _EPISODES_AT_ONCE):
        yield from gather(ids[start : start + _EPISODES_AT_ONCE], firsts, load).to_pylist()


def planned_episodes(store: Store, catalog: Catalog, rows: Ints, as_of: int) -> tuple[Ints, Ints]:
    """How many episodes each of a few rows held after the commit `as_of`, and their ids end to end.

    Those that were retired since are among them, and those that were erased are not.
    """

    def held(scanned: ScannedBlock) -> Ints:
        gone = Gaps(each.ids for each in scanned.record.retired if each.commit <= as_of)
        return np.stack([scanned.ids, scanned.rows])[
            :, np.isin(scanned.rows, rows) & ~gone.holds(scanned.ids)
        ]

    def has_some(record: BlockRecord) -> bool:
        is_packed = catalog.settings.pack
        first, stop = (record.first_row, record.next_row) if is_packed else (record.first_id, record.next_id)
        return record.split == "train" and bool(((first <= rows) & (rows < stop)).any())

    found = np.hstack([np.zeros((2, 0), np.int64), *scan(store, catalog, held, ["row"], only=has_some)])
    return RowIndex(0, 0, **RowIndex.columns(*found)).episodes_of(rows)


def episode_sides(episode: dict[str, Any]) -> tuple[str, str]:
    """The context and the continuation of an episode in either format, as text to show to a person."""
    if "context" in episode:
        return episode["context"] or "", episode["continuation"]
    prompt, completion = ("\n".join(map(_message, episode[side])) for side in ("prompt", "completion"))
    return prompt, completion


def _message(message: dict[str, Any]) -> str:
    called = (call["function"] for call in message["tool_calls"] or ())
    parts = (message["content"], *(f"{each['name']}({each['arguments']})" for each in called))
    return f"{message['role']}: {' '.join(filter(None, parts))}"


def gather(numbers: Ints, firsts: Sequence[int], load: Callable[[int, Ints], pa.Table]) -> pa.Table:
    """A line for each of the numbers, in the order asked, from parts that start at the `firsts`."""
    if len(firsts) == 1 or not len(numbers):
        return plain_table([load(0, numbers)])
    # NumPy sorts narrow integers in linear time.
    parts = (np.searchsorted(firsts, numbers, "right") - 1).astype(np.min_scalar_type(len(firsts)))
    by_part, order = np.argsort(parts, kind="stable"), np.empty(len(numbers), np.int64)
    order[by_part] = np.arange(len(numbers))
    return plain_table([load(part, some) for part, some in runs_of(numbers[by_part], parts[by_part])], order)
