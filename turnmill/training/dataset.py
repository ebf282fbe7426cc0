"""`open_dataset`: the batches of one plan, from any step and for any rank."""

import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from turnmill.config import EpisodeSettings, ExposureSettings
from turnmill.core import tuning
from turnmill.core.arrays import Ints, changes, offsets_of
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.dataset.catalog import Catalog, PlanRecord
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import TopUpFiles
from turnmill.episodes.tokenizer import IGNORED, Encoder, load_encoder
from turnmill.episodes.tokens.template import Refused
from turnmill.planning import Plan, RowSlots
from turnmill.planning.rows import Gaps, RowTable
from turnmill.storage.files import absolute
from turnmill.training.cache import SPLITS, Snapshot, cache_folder, latest_snapshot

_BYTES_AT_ONCE = 16 << 20

TOKEN_SCHEMA = pa.schema(
    [
        *((name, pa.list_(pa.int32())) for name in ("input_ids", "labels", "position_ids")),
        ("episode_ids", pa.list_(pa.int64())),
    ]
)


class State(TypedDict):
    """Where a training job stands in a plan."""

    plan: str
    step: int  # the next one to train on


def open_dataset(
    path: str | os.PathLike[str],
    *,
    plan: str | None = None,
    state: State | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> "Dataset":
    """The dataset in a folder or bucket, as it is now: later commits do not change what it gives.

    It follows the current plan, or the one that `plan` or a saved `state` names. The first call copies the
    conversations into the folder `cache`.
    """
    store = Store(absolute(os.fspath(path)))
    catalog = store.catalog()
    _pinned_plan(catalog, plan, state)  # before the copying
    return Dataset(latest_snapshot(store, catalog, cache_folder(cache)), plan, state)


def _pinned_plan(catalog: Catalog, plan_id: str | None, state: State | None) -> tuple[PlanRecord, int]:
    """The plan to follow, and the step to start at. `plan_id` may name a plan that continues the state's."""
    if state is None:
        return catalog.plan(plan_id), 0
    try:
        state = msgspec.convert(state, State)
    except msgspec.ValidationError as error:
        raise UsageError(f"That is not a reader's state: {error}. Pass what `state()` returned.") from None
    if not any(each.id == state["plan"] for each in catalog.plans):
        raise TurnmillError(
            f"The saved state follows plan {state['plan']}, which this dataset does not have: it is another "
            "dataset, or was overwritten since. Open the dataset that the job started on, or start afresh."
        )
    saved = catalog.plan(state["plan"])
    step = saved.plan.checked_step(state["step"])
    chosen = saved if plan_id is None else catalog.plan(plan_id)
    if not chosen.plan.keeps(saved.plan, step):
        raise UsageError(
            f"Plan {chosen.id} differs from the saved plan {saved.id} before step {step}, so a job cannot "
            "move over to it. "
            f"`turnmill run CONFIG --from-step {step} --plan {saved.id}` makes one that it can."
        )
    return chosen, step


class _StepRun(NamedTuple):
    """One rank's episodes of the steps from `start` to `stop` - 1."""

    start: int
    stop: int
    share: tuple[int, int]  # the rank and the world size
    episodes: pa.Table
    offsets: list[int]  # where each step starts among them

    def batch(self, step: int) -> pa.Table:
        first = self.offsets[step - self.start]
        return self.episodes.slice(first, self.offsets[step - self.start + 1] - first)


class Dataset:
    """Made by `open_dataset`. Threads may share it, and it can be pickled for other processes."""

    def __init__(self, snapshot: Snapshot, plan: str | None = None, state: State | None = None) -> None:
        catalog = snapshot.catalog
        record, self.start_step = _pinned_plan(catalog, plan, state)
        self._top_ups = TopUpFiles(snapshot.store)
        self._top_ups.hold(record.plan.segments[-1])
        self.plan, self.plan_id = Plan(record.plan.segments, snapshot.table(), self._top_ups), record.id
        self.total_steps = record.plan.total_steps
        self.settings: EpisodeSettings = catalog.settings
        self._snapshot, self._asked_plan = snapshot, plan
        self._erased = [each for block in catalog.blocks for each in block.erased]
        # A plan may show an episode that was retired after its first segment was made.
        retired = (each for each in self.plan.table.retired if each.commit <= self.plan.segments[0].as_of)
        self._gone_ids = Gaps(each.ids for each in (*retired, *self._erased))
        self._tables: dict[int, tuple[RowTable, Gaps]] = {}
        self._counts = {split: catalog.episodes(split) for split in SPLITS}
        self.current_plan_id = catalog.plan().id  # which this reader need not follow
        size = sum(tally.bytes for block in catalog.blocks_of("train") for tally in block.tallies)
        episodes = min(tuning.READ_ROWS_AT_ONCE, _BYTES_AT_ONCE * self._counts["train"] // max(size, 1))
        self._rows_at_once = episodes // self.plan.table.episodes_per_row
        self._last_read: _StepRun | None = None

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> pa.Table:
        """This rank's episodes at one step, with `is_padding`."""
        read = self._last_read
        if read and read.share != (rank, world_size):
            read = None
        if not (read and read.start <= step < read.stop):
            stop = self.total_steps if read and step == read.stop else step + 1
            read = self._last_read = self._read(step, stop, rank, world_size)
        return read.batch(step)

    def token_batch(self, step: int, rank: int = 0, world_size: int = 1) -> pa.Table:
        """This rank's rows of one step, as a model is fed them, with `episode_ids` and `is_padding`."""
        _, (rows, is_padding) = self._slots(step, step + 1, rank, world_size)
        return self.token_rows(rows, step=step).append_column("is_padding", [is_padding])

    def token_rows(self, rows: ArrayLike, split: str = "train", step: int | None = None) -> pa.Table:
        """The tokens of these rows, as they were planned for `step`. Without `pack`, they are made now."""
        numbers = np.ravel(rows).astype(np.int64)
        if self.settings.pack:
            return self._stored_rows(numbers, split, step).select(TOKEN_SCHEMA.names)
        require_tokenizer(self.settings)
        made = encoded_rows(load_encoder(self.settings), self._snapshot.episodes(numbers, split).to_pylist())
        lines = [each | {"position_ids": [*range(len(each["input_ids"]))]} for each in made]
        return pa.Table.from_pylist(lines, TOKEN_SCHEMA)

    def packed_examples(
        self, rows: ArrayLike, split: str = "train", step: int | None = None
    ) -> list[dict[str, Any]]:
        """`token_rows` as dicts, with each row's `source` and the `loss_tokens` of each of its episodes."""
        examples = self._stored_rows(np.ravel(rows).astype(np.int64), split, step).to_pylist()
        firsts = np.array([each["episode_ids"][0] for each in examples], np.int64)
        sources = self._snapshot.episodes(firsts, split)["source"].to_pylist()
        return [each | {"source": source} for each, source in zip(examples, sources, strict=True)]

    def batches(
        self, start: int | None = None, stop: int | None = None, *, rank: int = 0, world_size: int = 1
    ) -> "Batches":
        """The batches from `start`, or from the saved state, on. A thread reads ahead."""
        steps = self.steps(start, stop)
        if steps:
            self.plan.segment_at(steps.start).rank_size(rank, world_size)  # refuses a wrong rank now
            self.require(steps)
        return Batches(self.plan_id, steps.start, self._prefetched(steps, rank, world_size))

    def steps(self, start: int | None = None, stop: int | None = None) -> range:
        """The steps from `start` to `stop` - 1. By default, all that remain after the saved state."""
        steps = range(self.start_step if start is None else start, self.total_steps if stop is None else stop)
        if not 0 <= steps.start <= steps.stop <= self.total_steps:
            raise UsageError(
                f"The plan has no steps from {steps.start} up to {steps.stop}. "
                f"Choose a start and a stop from 0 to {self.total_steps}."
            )
        return steps

    def require(self, steps: range) -> None:
        """Refuse now, and not hours into a job, if one of the steps held an episode that was removed."""
        for part, own in self.plan.spans(steps.start, steps.stop):
            self._top_ups.hold(part.segment)
            if lost := self._known_at(own.start)[1]:
                found = self.plan.row_showings(lost.listed(), lost.listed(), own.stop).steps
                if len(found := found[found >= own.start]):
                    raise self._cannot_give(int(found[0]), steps.start)

    def validation_batches(
        self, *, rank: int = 0, world_size: int = 1, everything: bool = False, tokens: bool = False
    ) -> Iterator[pa.Table]:
        """One evaluation's batches, with `tokens` as `token_batch` gives them.

        The last is padded, so that all ranks get equally many rows.
        """
        sample, table = self.validation_rows(everything=everything), self._snapshot.table(split="validation")
        own = self.plan.segments[-1].rank_size(rank, world_size)
        for start in range(0, len(sample), own * world_size):
            slots = start + rank * own + np.arange(own)
            rows, is_padding = sample[slots % len(sample)], slots >= len(sample)
            if tokens:
                yield self.token_rows(rows, "validation").append_column("is_padding", [is_padding])
            else:
                yield self._episodes_in(table, RowSlots(rows, is_padding), "validation")[0]

    def validation_rows(self, *, everything: bool = False) -> Ints:
        """`exposure.evaluation_batches` batches' worth of rows, spread evenly over the split; or all.

        Every source has at least one of them.
        """
        catalog = self._snapshot.catalog
        exposure = ExposureSettings.parse(catalog.config.get("exposure", {}))
        # A packed row stays, empty, once its episodes have become leaks or were removed.
        sizes, _ = self._snapshot.table(split="validation").episodes_of(
            np.arange(catalog.next_row("validation"))
        )
        rows = np.flatnonzero(sizes)
        count = len(rows) if everything else min(len(rows), exposure.evaluation_batches * self.batch_size())
        return _spread(rows, count, catalog)

    def validation_ids(self, *, everything: bool = False) -> Ints:
        """The episodes of those rows."""
        table = self._snapshot.table(split="validation")
        return table.episodes_of(self.validation_rows(everything=everything))[1]

    def episodes(self, episode_ids: ArrayLike, split: str = "train") -> pa.Table:
        """These episodes, in the order asked."""
        ids, stop = np.ravel(episode_ids), self._snapshot.catalog.next_id(split)
        if not self.count(split):
            raise UsageError(f"The dataset has no episodes in a split named {split!r}.")
        if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= stop):
            raise UsageError(f"The ids of the {split} split are whole numbers from 0 to {stop - 1}.")
        ids = ids.astype(np.int64)
        if split == "train" and len(gone := ids[self._gone_ids.holds(ids)]):
            raise UsageError(f"Episode {gone[0]} has been retired, and its id is not used again.")
        return self._snapshot.episodes(ids, split)

    def varied_episodes(self) -> Iterator[dict[str, Any]]:
        """In chat format, a few training episodes with every form of message, to try a template on."""
        if self.settings.format == "chat":
            for ids in filter(len, self._snapshot.varied_ids()):
                yield from self.episodes(ids).to_pylist()

    def count(self, split: str = "train") -> int:
        """The number of episodes in a split."""
        return self._counts.get(split, 0)

    def batch_size(self, step: int | None = None) -> int:
        """Over all ranks, at this step or at the end. Only a continued plan has more than one."""
        return self.plan.segment_at(self.total_steps if step is None else step).batch_size

    def state(self, step: int) -> State:
        """What to save with a checkpoint, when `step` is the next one to train on."""
        return State(plan=self.plan_id, step=operator.index(self.steps(step).start))

    def resumed(self, state: State) -> "Dataset":
        """The same episodes from a saved state on, by the current plan if that keeps the state's steps.

        Otherwise it follows the state's plan. One that was named to `open_dataset` goes before both.
        """
        catalog, plan = self._snapshot.catalog, self._asked_plan
        saved, step = _pinned_plan(catalog, None, state)
        if plan is None and catalog.plan().plan.keeps(saved.plan, step):
            plan = self.current_plan_id
        return Dataset(self._snapshot, plan, state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_read": None}

    def _stored_rows(self, rows: Ints, split: str, step: int | None) -> pa.Table:
        table, _ = self._known_at(self.total_steps if step is None else step)
        return self._snapshot.token_rows(rows, split, table.retired_ids if split == "train" else Gaps())

    def _prefetched(self, steps: range, rank: int, world_size: int) -> Iterator[pa.Table]:
        if not steps:
            return
        with ThreadPoolExecutor(1) as reader:
            read = self._read(steps.start, steps.start + 1, rank, world_size)
            while read.stop < steps.stop:
                following = reader.submit(self._read, read.stop, steps.stop, rank, world_size)
                yield from map(read.batch, range(read.start, read.stop))
                read = following.result()
            yield from map(read.batch, range(read.start, read.stop))

    def _read(self, start: int, stop: int, rank: int, world_size: int) -> _StepRun:
        """The step `start`, and as many before `stop` as are best read with it."""
        stop, slots = self._slots(start, stop, rank, world_size)
        episodes, sizes = self._episodes_in(self._known_at(start)[0], slots, "train")
        offsets = offsets_of(sizes)[:: len(sizes) // (stop - start)]
        return _StepRun(start, stop, (rank, world_size), episodes, offsets.tolist())

    def _slots(self, start: int, stop: int, rank: int, world_size: int) -> tuple[int, RowSlots]:
        """One rank's slots of those steps, and the step after them.

        They end with their segment, and before a step that cannot be given.
        """
        slots = self.plan.rows(start, rank, world_size)
        size, lost = len(slots.rows), self._known_at(start)[1]
        stop = min(stop, start + max(1, self._rows_at_once // size), self.plan.part_at(start).stop)
        if stop == start + 1 and not lost:
            return stop, slots
        of_all_ranks = self.plan.rows_between(start, stop)
        if lost and len(gone := np.flatnonzero(lost.holds(of_all_ranks.rows))):
            stop = start + int(gone[0]) // (size * world_size)
            if stop == start:
                raise self._cannot_give(start, start)
        own = (each.reshape(-1, world_size, size)[: stop - start, rank].ravel() for each in of_all_ranks)
        return stop, RowSlots._make(own)

    def _known_at(self, step: int) -> tuple[RowTable, Gaps]:
        """What the rows held when the step was planned, and those from which `remove` has erased since."""
        as_of = self.plan.segment_at(step).as_of
        if as_of not in self._tables:
            lost = Gaps(each.rows for each in self._erased if each.commit > as_of)
            self._tables[as_of] = self._snapshot.table(as_of), lost
        return self._tables[as_of]

    def _cannot_give(self, step: int, start: int) -> TurnmillError:
        return TurnmillError(
            f"Step {step} of plan {self.plan_id} held an episode that has been removed, so it cannot be "
            f"given as planned. To go on from step {start} without it, run `turnmill run CONFIG --from-step "
            f"{start} --plan {self.plan_id}`, and pass the id of the new plan to open_dataset as `plan`."
        )

    def _episodes_in(self, table: RowTable, slots: RowSlots, split: str) -> tuple[pa.Table, Ints]:
        """The episodes of these slots, and how many each has."""
        sizes, ids = table.episodes_of(slots.rows)
        is_padding = np.repeat(slots.is_padding, sizes)
        return self._snapshot.episodes(ids, split).append_column("is_padding", [is_padding]), sizes


class Batches(Iterator[pa.Table]):
    """Batches in order. `step` is that of the next one, however far the reading has run ahead."""

    def __init__(self, plan_id: str, step: int, tables: Iterator[pa.Table]) -> None:
        self._plan_id, self.step, self._tables = plan_id, step, tables

    def __next__(self) -> pa.Table:
        table = next(self._tables)
        self.step += 1
        return table

    def state(self) -> State:
        """Resumes after the last batch that was handed out."""
        return State(plan=self._plan_id, step=self.step)


def _spread(rows: Ints, count: int, catalog: Catalog) -> Ints:
    """Evenly spaced validation rows. A source that gets none takes one from the source that has most."""
    tallies = [tally for block in catalog.blocks_of("validation") for tally in block.tallies]
    starts = offsets_of(np.array([tally.rows if catalog.settings.pack else tally.kept for tally in tallies]))
    runs, chosen = np.searchsorted(starts, rows, "right") - 1, defaultdict[str, list[int]](list)
    for place in (np.arange(count) * len(rows) // max(count, 1)).tolist():
        chosen[tallies[runs[place]].source].append(place)
    for first in np.flatnonzero(changes(runs)).tolist() if count else ():
        if not (own := chosen[tallies[runs[first]].source]):
            if len(most := max(chosen.values(), key=len)) > 1:
                most.pop()
            own.append(first)
    return rows[sorted(chain(*chosen.values()))]


def require_tokenizer(settings: EpisodeSettings) -> None:
    if not settings.tokenizer:
        raise UsageError(
            "The dataset was built without a tokenizer, so it has no tokens to give. Set episodes.tokenizer, "
            "and run Turnmill again with --rebuild."
        )


def encoded_rows(encoder: Encoder, episodes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each episode, as `packed_examples` gives them, but without `position_ids`."""
    rows = []
    for episode in episodes:
        try:
            tokens = encoder.example(episode)
        except Refused as error:
            raise UsageError(
                f"The trainer's chat template refuses episode {episode['episode_id']}: "
                f"{str(error).rstrip('.')}. To drop and count such episodes, name the trainer's tokenizer as "
                "episodes.tokenizer, and run Turnmill again with --rebuild."
            ) from error
        labels = len(tokens["labels"]) - tokens["labels"].count(IGNORED)
        about = {"episode_ids": [episode["episode_id"]], "loss_tokens": [labels], "source": episode["source"]}
        rows.append(tokens | about)
    return rows
