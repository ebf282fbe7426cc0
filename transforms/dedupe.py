"""Keeping one of each episode: in a dataset, in a bounded PCollection, or in a stream."""

import atexit
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import apache_beam as beam
from apache_beam.coders import PickleCoder, VarIntCoder
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from turnmill.commit.compaction import compaction_tasks, with_compacted
from turnmill.commit.draft import FOREIGN_BLOCKS, draft_commit, require_appendable, with_receipts
from turnmill.commit.erasure import without_removed_again
from turnmill.commit.late_rows import retire_changed_tasks
from turnmill.commit.staging import Receipt, stage_episodes
from turnmill.commit.transaction import Transaction
from turnmill.config.overlap import OverlapSettings
from turnmill.core.blocks import Place
from turnmill.core.errors import UsageError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.recipe import Recipe
from turnmill.dedupe.duplicates import first_fingerprints, require_streamable, without_duplicates
from turnmill.episodes.block import Episodes
from turnmill.storage.files import Files, absolute, join
from turnmill.transforms._common import FanOut, ForEach, flat_map, in_one_window, map_each, record_metrics
from turnmill.transforms._dropping import DropAcrossBlocks, MatchFeedback
from turnmill.transforms._upstream import Upstream, episode_blocks, in_streams
from turnmill.transforms.read import StageFeedback

_NOT_IN_A_STREAM = (
    "Feedback is not joined inside a stream. Land the messages with LandMessages, and set `feedback` in the "
    "config of `turnmill watch`."
)
# Runners whose workers are processes of this machine.
_LOCAL_RUNNERS = ("SwitchingDirectRunner", "PrismRunner", "FnApiRunner", "BundleBasedDirectRunner")


class DedupeEpisodes(beam.PTransform):
    """Keeps the first of equal episodes, preferring training, and drops what would leak from validation.

    It also applies `max_conversations`, `max_per_continuation`, `near_duplicates`, `protect` and `feedback`.
    In: `Episodes` blocks, which wait as files while they are compared. Given a dataset from `append_to`,
    those are its own files, its config has the settings, committed episodes are compared too, and the output
    is for `WriteEpisodes` and `EpisodeRows`. Otherwise they lie under `staging` (by default the pipeline's
    temp_location), and the output is `Episodes` blocks again.
    In a stream it keeps the first to arrive, across all windows and for the job's life. There it refuses
    a validation split and those four settings.
    Metrics: duplicate, leak, capped, over_budget, near_duplicate, protected.
    """

    def __init__(
        self,
        staging: Transaction | str | None = None,
        *,
        near_duplicates: float | None = None,
        protect: Any = (),
    ) -> None:
        super().__init__()
        given = {"near_duplicates": near_duplicates, "protect": protect}
        self._staging, self._overlap = staging, OverlapSettings.parse(given, "DedupeEpisodes").anchored("")
        if isinstance(staging, Transaction) and self._overlap != OverlapSettings():
            raise UsageError(
                "With a dataset, give near_duplicates and protect to append_to, and not to DedupeEpisodes."
            )

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks = episode_blocks(blocks, self)
        upstream = Upstream.of(blocks)
        if isinstance(staging := self._staging, Transaction):
            return upstream.mark(blocks | DraftCommit(staging, dedupes=True), Draft)
        if upstream.store:
            raise UsageError("Give DedupeEpisodes the dataset that ReadConversations was given.")
        if not blocks.is_bounded:
            if upstream.rated:
                raise UsageError(_NOT_IN_A_STREAM)
            if self._overlap != OverlapSettings():
                raise UsageError(
                    "near_duplicates and protect are not applied inside a stream. Land it with "
                    "LandMessages, and set them in the config of `turnmill watch`."
                )
            return upstream.mark(blocks | DedupeStream(), Episodes)
        return _through_files(blocks, staging, DropAcrossBlocks(upstream, self._overlap), is_deduped=True)


class JoinFeedback(beam.PTransform):
    """Gives each reply the rating that its source's `feedback` has, and adds the episodes of corrections.

    In and out: bounded `Episodes` blocks, which wait under `staging` as they do in `DedupeEpisodes`. That
    transform and a dataset from `append_to` do this by themselves, so it is for pipelines that keep their
    duplicates. Metrics: feedback_rows, feedback_unreadable, feedback_skipped, replies_rated.
    """

    def __init__(self, staging: str | None = None) -> None:
        super().__init__()
        self._staging = staging

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks = episode_blocks(blocks, self)
        upstream = Upstream.of(blocks)
        if not upstream.rated:
            raise UsageError("JoinFeedback has nothing to join. Give ReadConversations a `feedback`.")
        if not blocks.is_bounded:
            raise UsageError(_NOT_IN_A_STREAM)
        if upstream.transaction:
            return blocks  # its feedback must meet the committed replies too
        return _through_files(blocks, self._staging, MatchFeedback(upstream), is_deduped=False)


def _through_files(
    blocks: beam.PCollection, staging: str | None, rules: beam.PTransform, is_deduped: bool
) -> beam.PCollection:
    """The blocks as these rules leave a draft of them, and of their sources' feedback."""
    upstream, pipeline = Upstream.of(blocks), blocks.pipeline
    blocks, store = in_one_window(blocks), Store(_staging_folder(pipeline, staging), Files())
    receipts = blocks | "Stage" >> map_each(stage_episodes, store, 1)
    if upstream.rated:
        feedback = pipeline | StageFeedback(upstream.rated, upstream.shared_steps or (), store)
        receipts = (receipts, feedback) | "With feedback" >> beam.Flatten()
    empty = pipeline | beam.Create([Draft(store, Catalog(FORMAT_VERSION))])
    draft = empty | "List blocks" >> map_each(with_receipts, beam.pvalue.AsList(receipts))
    judged = draft | rules | LoadNewBlocks(is_deduped)
    ledgers = blocks | "Keep ledgers" >> map_each(_ledger_only, is_deduped).with_output_types(Episodes)
    return upstream._replace(has_feedback=True).mark((judged, ledgers) | beam.Flatten(), Episodes)


class DraftCommit(beam.PTransform):
    """In: a transaction's `Episodes` blocks. Out: its `Draft`, with them stored and held to the rules."""

    def __init__(self, transaction: Transaction, dedupes: bool) -> None:
        super().__init__()
        self._transaction, self._dedupes = transaction, dedupes

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        upstream, appends = Upstream.of(blocks), self._transaction.commit > 1
        transaction, recipes = _checked(self._transaction, upstream)
        upstream = upstream._replace(has_validation=bool(transaction.base.blocks_of("validation")))
        staged = in_one_window(blocks) | "Stage" >> map_each(_stage, transaction)
        listed = map_each(draft_commit, recipes, *map(beam.pvalue.AsList, (staged, *chain(*upstream.found))))
        draft = blocks.pipeline | beam.Create([transaction]) | "List blocks" >> listed
        if appends:
            draft |= ForEach("Joining small files", compaction_tasks, with_compacted)
            draft |= "Note blocks" >> map_each(Draft.noting_committed)
        if transaction.removals and (transaction.removals.fields or upstream.rated):
            draft |= "Erase removed conversations" >> map_each(without_removed_again)
        if appends:
            draft |= ForEach("Retiring changed episodes", retire_changed_tasks, Draft.with_blocks)
        return draft | DropAcrossBlocks(
            upstream, transaction.config.overlap, appends=appends, dedupes=self._dedupes
        )


class LoadNewBlocks(beam.PTransform):
    """In: a `Draft`. Out: the `Episodes` blocks that it adds, as its rules have left them."""

    def __init__(self, is_deduped: bool = True) -> None:
        super().__init__()
        self._is_deduped = is_deduped

    def expand(self, draft: beam.PCollection) -> beam.PCollection:
        return (
            draft
            | FanOut("Loading", _each_new_block)
            | "Load" >> map_each(_load, self._is_deduped).with_output_types(Episodes)
        )


def _checked(transaction: Transaction, upstream: Upstream) -> tuple[Transaction, dict[str, Recipe]]:
    """The transaction with all the sources that the pipeline reads, and how it makes their episodes."""
    of_files, sources = transaction.config.sources_by_name, upstream.sources or ()
    if upstream.transaction is not transaction or not sources:
        raise UsageError(FOREIGN_BLOCKS)
    if unread := [name for name in of_files if name not in upstream.steps]:
        raise UsageError(f"The pipeline does not read {unread[0]!r}. Apply ReadConversations(dataset) to it.")
    if upstream.episodes is None or upstream.split is None:
        raise UsageError(
            "A dataset's episodes are all made alike. Give each AccumulateEpisodes the same settings."
        )
    record_sources = [each for each in sources if each.name not in of_files]
    # The shards are read by one reader, and each source of records by its own.
    if len(upstream.found) != bool(of_files) + len({each.name for each in record_sources}):
        raise UsageError(f"{FOREIGN_BLOCKS} Read each source once, and give each its own name.")
    transaction = transaction.with_sources(record_sources)
    recipes = {
        name: Recipe.of(upstream.steps[name], upstream.episodes, upstream.split)
        for name in transaction.config.sources_by_name
    }
    require_appendable(transaction, recipes, [each.name for each in record_sources])
    return transaction, recipes


def _stage(block: Episodes, transaction: Transaction) -> Receipt:
    return stage_episodes(transaction.with_blank_rejects(block), transaction.store, transaction.commit)


def _staging_folder(pipeline: beam.Pipeline, given: str | None) -> str:
    """A new folder that all workers reach: in `given`, or else in the pipeline's temp_location."""
    if parent := given or pipeline.options.view_as(GoogleCloudOptions).temp_location:
        return join(absolute(parent), f"turnmill-{uuid.uuid4().hex}")
    if type(pipeline.runner).__name__ not in _LOCAL_RUNNERS:
        raise UsageError(
            "DedupeEpisodes needs a folder that all workers reach. Give it `staging`, or set --temp_location."
        )
    folder = tempfile.mkdtemp(prefix="turnmill-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _each_new_block(draft: Draft) -> Iterator[tuple[int, Draft]]:
    for number, record in enumerate(draft.catalog.blocks):
        if draft.is_new(record):
            yield number, draft.having(blocks=(record,), rejects=())


def _load(task: tuple[int, Draft], is_deduped: bool) -> Episodes:
    number, (store, catalog, *_) = task
    (record,) = catalog.blocks
    source = catalog.sources[name := record.tallies[0].source]
    return replace(
        load_block(store, record, settings=catalog.settings),
        source=name,
        place=Place(number),
        origin=source.source,
        steps=source.steps,
        split=catalog.split,
        is_deduped=is_deduped,
        screening=catalog.screening,
    )


def _ledger_only(block: Episodes, is_deduped: bool) -> Episodes:
    return Episodes.empty(settings=block.settings, split=block.split, is_deduped=is_deduped, **block.about())


class DedupeStream(beam.PTransform):
    """Only fingerprints are shuffled by value. Each block waits in one place for the answers."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        # A streaming job retries a failure for ever, so refuse before it starts.
        own = Upstream.of(blocks)
        for upstream in in_streams(blocks.pipeline) if own.sources is None else [own]:
            require_streamable([*(upstream.sources or ()), upstream.episodes, upstream.split])
        sent = (
            blocks
            | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
            | "Send keys" >> flat_map(_send_keys).with_outputs("blocks", main="keys")
        )
        sent.keys.element_type = sent.blocks.element_type = beam.typehints.KV[bytes, Any]
        answers = sent.keys | "Compare" >> beam.ParDo(_FirstSeen()).with_output_types(tuple[bytes, Any])
        deduped = (
            (sent.blocks, answers)
            | beam.Flatten()
            | "Drop" >> beam.ParDo(_DropDuplicates()).with_output_types(Episodes)
        )
        # Overlapping windows would copy each episode again.
        if blocks.windowing.is_default() or isinstance(blocks.windowing.windowfn, beam.window.SlidingWindows):
            return deduped
        return deduped | "Windows as before" >> beam.WindowInto(blocks.windowing)


def _send_keys(block: Episodes) -> Iterator[Any]:
    ticket, (firsts, duplicate_of) = uuid.uuid4().bytes, first_fingerprints(block)
    yield beam.pvalue.TaggedOutput("blocks", (ticket, (block, len(firsts), duplicate_of)))
    yield from ((fingerprint, (ticket, turn, block.source)) for fingerprint, turn in firsts.items())


class _FirstSeen(beam.DoFn):
    FIRST_SOURCE = ReadModifyWriteStateSpec("first_source", PickleCoder())

    def process(self, key, first_source=beam.DoFn.StateParam(FIRST_SOURCE)):  # type: ignore[no-untyped-def]
        ticket, turn, source = key[1]
        if (source_seen := first_source.read()) is None:
            first_source.write(source)
        yield ticket, (turn, source_seen)


class _DropDuplicates(beam.DoFn):
    BLOCK = BagStateSpec("block", PickleCoder())
    DUPLICATES = BagStateSpec("duplicate_of", PickleCoder())
    # The answers still to come. It is negative while they are ahead of their block.
    AWAITED = ReadModifyWriteStateSpec("awaited", VarIntCoder())

    def process(  # type: ignore[no-untyped-def]
        self,
        element,
        waiting=beam.DoFn.StateParam(BLOCK),
        duplicate_of=beam.DoFn.StateParam(DUPLICATES),
        awaited=beam.DoFn.StateParam(AWAITED),
    ):
        match element[1]:
            case (Episodes() as block, keys, own_duplicates):
                waiting.add((block, own_duplicates))
            case (turn, source_seen):
                keys = -1
                if source_seen is not None:
                    duplicate_of.add((turn, source_seen))
        if left := (awaited.read() or 0) + keys:
            awaited.write(left)
            return
        ((block, own_duplicates),) = waiting.read()
        duplicates = own_duplicates | dict(duplicate_of.read())
        for state in (waiting, duplicate_of, awaited):
            state.clear()
        record_metrics({"duplicate": len(duplicates)})
        yield without_duplicates(block, duplicates)
