"""One commit of `run` or `watch`: whether there is anything to do, and running the pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple

from turnmill.commit.draft import configured
from turnmill.commit.feedback import lost_feedback
from turnmill.commit.plans import NO_RESUME, Resume, has_plan, require_resumable
from turnmill.commit.screening import is_screened, require_no_looser
from turnmill.commit.transaction import Transaction, list_input, locked
from turnmill.config import Config
from turnmill.core import tuning
from turnmill.core.errors import ShardChanged, ShardError, TurnmillError, UsageError
from turnmill.dataset.catalog import Catalog, ShardRecord
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.recipe import Recipe, require_same_recipes
from turnmill.dedupe.protected import read_items
from turnmill.episodes.tokenizer import with_tokenizer_checked
from turnmill.episodes.tokens.splitting import prepare_splitting
from turnmill.exposure.measure import is_measured
from turnmill.exposure.pool import possible_pairs
from turnmill.pipelines.batch import add_to_dataset
from turnmill.pipelines.runners import LostContact, Runner
from turnmill.sources.changes import gone_shards
from turnmill.sources.matching import rotated_away
from turnmill.sources.scanning import TYPICAL_COMPRESSION
from turnmill.sources.shard_records import all_shards, with_recorded_names
from turnmill.storage.files import Files
from turnmill.training.cache import clear_if_erased

# Of a commit whose shards change under it. Each reuses the blocks that the last one stored.
_RETRIES = 10
# A commit with no plan reads only the fingerprints of stored blocks, and a watch has those in memory.
_COMPARED_SHARE = 1 / 64


class RunResult(NamedTuple):
    before: Catalog | None
    after: Catalog | None  # None while the job goes on elsewhere, and after a dry run
    gone: list[ShardRecord]
    copies: Sequence[str] = ()  # the new files that were not read, since rotation made them of other shards
    thinned: Sequence[str] = ()  # the files of feedback that have just lost rows which still count


def commit(
    config: Config,
    *,
    runner: Runner,
    overwrite: bool = False,
    rebuild: bool = False,
    resume: Resume = NO_RESUME,
) -> RunResult:
    """Bring the output up to date with the config and its shards."""
    if overwrite and rebuild:
        raise UsageError("--overwrite reads the logs again, and --rebuild the store. Give only one of them.")
    if (overwrite or rebuild) and resume.from_step:
        flag = "--overwrite" if overwrite else "--rebuild"
        raise UsageError(f"{flag} discards the plan that --from-step would continue. Give only one of them.")
    if resume.from_plan and resume.from_step is None:
        raise UsageError("--plan names the plan that --from-step continues. Give the step too.")
    if runner.is_dry_run:
        transaction = Transaction(Store(config.output, Files()), config)
        runner.run(lambda pipeline: add_to_dataset(pipeline, transaction, resume))
        return RunResult(None, None, [])
    config = config if overwrite else with_recorded_names(config, Files())
    listing = list_input(config, Files())
    with writing(config, runner) as writer:
        for attempt in count():
            try:
                transaction = Transaction.open(
                    writer.store, writer.config, listing, overwrite=overwrite, rebuild=rebuild
                )
                earlier = all_shards(writer.store, transaction.base)  # the commit may delete their file
                after = writer.commit(transaction, resume)
                break
            except ShardError as error:
                # A listing that was made during a rotation can make a log look edited, or cut short.
                listed, listing = listing, list_input(config, Files())
                if attempt >= (_RETRIES if isinstance(error, ShardChanged) else listing != listed):
                    raise
        records = all_shards(writer.store, after)
        replaced = rotated_away(earlier, records)
        lost = lost_feedback(writer.store, after) if after and replaced else []
    names = {(record.source, record.name) for record in lost}
    thinned = [record.path for record in replaced if (record.source, record.name) in names]
    changed = {each.shard.path for each in transaction.changes.changed}
    copies = [record.path for record in records if record.is_copy and record.path in changed]
    return RunResult(transaction.before, after, gone_shards(listing, records), copies, thinned)


@contextmanager
def writing(config: Config, runner: Runner) -> Iterator["Writer"]:
    """The output's one writer, for as many commits as the block makes."""
    config = with_tokenizer_checked(config)
    if config.exposure.possible:
        next(possible_pairs(config.exposure, Files()), None)  # its first rows show a wrong path or column
    for each in config.overlap.protect:
        read_items(each, Files())  # fails now, and not once all the input has been read
    with locked(config.output, Files()) as store, closing(runner):
        yield Writer(store, config, runner)


def weight_of(transaction: Transaction, plan: bool = True) -> int:
    """About how much work a transaction is, in bytes of logs. Stored blocks are compared and measured too."""
    catalog = transaction.before if transaction.is_rebuild and transaction.before else transaction.base
    stored = sum(record.conversations.size for record in catalog.blocks)
    share = TYPICAL_COMPRESSION if transaction.is_rebuild else 1 if plan else _COMPARED_SHARE
    return _new_weight(transaction) + int(stored * share)


def _new_weight(transaction: Transaction) -> int:
    return sum(each.weight for each in transaction.changes.changed)


class Writer(NamedTuple):
    """A command that holds an output's lock, and runs the pipeline of one transaction after another."""

    store: Store
    config: Config
    runner: Runner

    def commit(self, transaction: Transaction, resume: Resume, plan: bool = True) -> Catalog | None:
        """The dataset afterwards, unless the job goes on elsewhere. With `plan=False`, the plan waits."""
        base = transaction.base if transaction.base.commit else None
        self.check(base, resume)
        # A template must write a job file even with nothing to do.
        is_idle = not (transaction.has_news or self.runner.is_template)
        if base and is_idle and (not plan or self._is_planned(base, resume)):
            transaction.close()
            return base
        # A small append to a large dataset gets workers too, but has too little text to repay their warm-up.
        is_much = transaction.is_rebuild or _new_weight(transaction) >= tuning.CHARACTERS_BEFORE_FASTOKENS
        warm_up = partial(prepare_splitting, self.config.episodes) if is_much else None
        self.runner.prepare(weight_of(transaction, plan), warm_up)
        transaction.begin()
        try:
            self.runner.run(lambda pipeline: add_to_dataset(pipeline, transaction, resume, plan))
        except LostContact:
            raise
        except BaseException as error:
            # After Ctrl-C, a job on another runner goes on and needs its files.
            if self.runner.is_embedded or isinstance(error, TurnmillError):
                transaction.abandon()
            raise
        after = None if self.runner.is_detached else self.store.catalog()
        clear_if_erased(self.store.root, transaction.before, after)
        return after

    def check(self, base: Catalog | None, resume: Resume) -> None:
        """Refuse now what the pipeline would refuse only after reading."""
        config = self.config
        if base:
            recipes = {source.name: Recipe.of_config(config, source) for source in config.sources}
            require_same_recipes(recipes, base, config.output)
            require_no_looser(base, config.overlap)
        require_resumable(base, config.batches, resume, config.output)

    def _is_planned(self, catalog: Catalog, resume: Resume) -> bool:
        if not is_screened(catalog, self.config.overlap, self.store.files):
            return False
        planned = configured(catalog, self.config)
        if not (planned.manifests and has_plan(self.store, planned, self.config.batches, resume)):
            return False
        return is_measured(Draft(self.store, planned), self.config.exposure)
