"""The commit of `turnmill remove`."""

from collections.abc import Callable
from contextlib import closing, suppress

import apache_beam as beam

from turnmill.commit.erasure import without_selected
from turnmill.commit.plans import Resume, require_resumable
from turnmill.commit.remainders import recorded_rules
from turnmill.commit.selection import Selection, Selector, select_all
from turnmill.commit.transaction import Transaction, locked
from turnmill.config import Config
from turnmill.core.errors import TurnmillError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Draft, Store
from turnmill.episodes.outcomes import WANTED
from turnmill.pipelines.commit import weight_of
from turnmill.pipelines.runners import choose_runner
from turnmill.storage.files import Files
from turnmill.training.cache import cache_folder, clear_cache
from turnmill.transforms import MeasureExposure, PlanBatches, WriteEpisodes
from turnmill.transforms._dropping import DropAcrossBlocks
from turnmill.transforms._upstream import Upstream

# Is shown what is selected, and says whether to go on.
Confirm = Callable[[Store, Catalog, Selection], bool]


def remove(output: str, selector: Selector, confirm: Confirm, from_step: int | None = None) -> Catalog | None:
    """The dataset without what is selected, or None if that was not confirmed."""
    # It reads no source, and runs on this machine.
    runner = choose_runner(Config.without_sources({"output": output}), [])
    Store(output, Files()).catalog()  # before the folder is claimed
    with locked(output, Files()) as store, closing(runner):
        transaction = Transaction.open(store)
        runner.prepare(weight_of(transaction))
        catalog = transaction.base
        selection = select_all(store, catalog, selector)
        if not (selection.conversations or selection.rows or selection.counts.total()):
            if catalog.removals:  # an earlier one may have been killed just after its commit
                _clear_leftovers(transaction)
            raise TurnmillError(f"Nothing in {output} matches, so nothing was removed.")
        require_resumable(catalog, catalog.batches, Resume(from_step), output)
        if not confirm(store, catalog, selection):
            return None
        transaction.begin()
        try:
            draft = transaction.draft()._replace(is_automatic_replan=from_step is None)
            draft = without_selected(draft, selection)
            _require_some_left(draft)
            clear_cache(cache_folder(None), output)  # now too, since a kill after the commit would leave it
            runner.run(lambda pipeline: _finish(pipeline, draft, from_step))
        except BaseException:
            with suppress(OSError, TurnmillError):
                _clear_leftovers(transaction)
            raise
        _clear_leftovers(transaction)
        return store.catalog()


def _finish(pipeline: beam.Pipeline, draft: Draft, from_step: int | None) -> None:
    catalog, has_validation = draft.catalog, bool(draft.catalog.blocks_of("validation"))
    sources = tuple(each.source for each in catalog.sources.values())
    upstream = Upstream(sources, catalog.settings, catalog.split, draft.store, has_validation)
    overlap = recorded_rules(catalog, draft.store.files)
    filtered = pipeline | beam.Create([draft]) | DropAcrossBlocks(upstream, overlap, appends=True)
    written = Upstream().mark(filtered, Draft) | WriteEpisodes(draft.store.root, commit=not catalog.plans)
    if catalog.plans:
        (
            written
            | PlanBatches(from_step=from_step, commit=False, **dict(catalog.batches))
            | MeasureExposure(**_exposure(catalog, draft.store.files))
        )


def _require_some_left(draft: Draft) -> None:
    """A duplicate that is left will come back."""
    if not any(block.has_outcome(*WANTED) for block in draft.catalog.blocks_of("train")):
        raise TurnmillError(
            f"That is every training episode of {draft.store.root}, and a dataset needs one. "
            "Nothing was removed. Delete the folder instead."
        )


def _exposure(catalog: Catalog, files: Files) -> dict[str, object]:
    """A table of possible pairs that is gone must not keep text from being erased."""
    settings = dict(catalog.config.get("exposure", {}))
    if settings.get("possible") and not files.stat(settings["possible"]):
        settings["possible"] = None
    return settings


def _clear_leftovers(transaction: Transaction) -> None:
    """What no commit lists may hold the text too: older files, and the work of killed runs."""
    transaction.close()
    clear_cache(cache_folder(None), transaction.store.root)
