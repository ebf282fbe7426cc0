"""`turnmill watch`: a loop around the commit pipeline, since no local runner can watch a folder.

Each poll lists the sources, commits what is ready, and plans when that is due.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from turnmill.commit.plans import Resume
from turnmill.commit.publish import inventory, sweep
from turnmill.commit.transaction import Transaction
from turnmill.config import Config, Source
from turnmill.core.errors import ShardChanged, ShardError, TurnmillError, UsageError, disk_error
from turnmill.dataset.blocks import RememberedTables
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog
from turnmill.pipelines.commit import Writer, writing
from turnmill.pipelines.runners import Runner
from turnmill.sources.changes import Listing, list_shards, require_same_settings
from turnmill.sources.matching import rotated_away
from turnmill.sources.shard_records import all_shards, with_recorded_names
from turnmill.sources.streaming.arrivals import Arrivals, PolledFiles, Ready, suspects
from turnmill.sources.streaming.inbox import Inbox, pulling
from turnmill.storage.files import Files, is_remote
from turnmill.storage.lock import LOCK

_POLL_SECONDS = 0.5
# Each listing of a bucket is billed.
_BUCKET_POLL_SECONDS = 2.0
# However large the folders grow, listing them takes at most a fifth of the time.
_REST_AFTER_LISTING = 4
# Workers hold their memory, so those that a backlog needed do not stay for good.
_IDLE_WORKER_SECONDS = 600.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 300.0
# Every plan is kept for good, so growth below this share waits this many intervals for one.
_SMALL_GROWTH, _SMALL_GROWTH_INTERVALS = 0.01, 60


class Reporter(Protocol):
    def committed(self, before: Catalog | None, after: Catalog) -> None: ...

    def warn(self, message: str) -> None: ...


class Watcher:
    def __init__(
        self,
        writer: Writer,
        reporter: Reporter,
        from_step: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._writer, self._reporter, self.from_step, self._clock = writer, reporter, from_step, clock
        config, store = writer.config, writer.store
        self._lock = self._find_lock()
        self._polled, self._tables = PolledFiles(store.files), RememberedTables()
        self._catalog = store.last_commit()
        self._records = all_shards(store, self._catalog)
        if self._catalog:
            require_same_settings(config, self._catalog, self._list(), self._records)
        writer.check(self._catalog, Resume(from_step))
        self._arrivals = Arrivals(config, store.files, self._records)
        # None until this watch has planned: the last one may have been killed, or had other `batches`.
        self._planned: tuple[float, Catalog] | None = None
        self._settled_at = math.inf
        self._problem, self._retry_at, self._retry_after = "", 0.0, 0.0
        self._failed: Ready = {}

    @property
    def has_lost_lock(self) -> bool:
        """Whether a local output was removed or renamed. In a bucket, the lease finds that out."""
        if is_remote(self._writer.store.root):
            return False
        return self._lock is None or self._find_lock() != self._lock

    def _find_lock(self) -> int | None:
        store = self._writer.store
        found = store.files.stat(store.path(LOCK))
        return found.inode if found else None

    def started_again(self, writer: Writer) -> "Watcher":
        """Files written after the removal go, or they would pass for a dataset that lost its catalog."""
        found = inventory(writer.store)
        survives = self._catalog and any(stored.path in found for stored in self._catalog.files())
        if not survives and writer.store.last_commit() is None:
            sweep(writer.store, Catalog(FORMAT_VERSION), found)
        return Watcher(writer, self._reporter, clock=self._clock)

    def poll(self, inboxes: Mapping[str, Inbox]) -> float:
        """Commit what is ready, and return the seconds until the next poll."""
        config, listing_took = self._writer.config, 0.0
        try:
            for name, inbox in inboxes.items():
                _land(name, inbox, self._reporter)
            start = self._clock()
            found = self._list()
            listing_took = self._clock() - start
            self._commit_if_due(found)
        except (TurnmillError, OSError) as error:
            problem = str(disk_error(error) if isinstance(error, OSError) else error)
            if problem != self._problem and not self.has_lost_lock:
                self._reporter.warn(f"{problem}\nStill watching, and trying again.")
            self._problem = problem
        has_bucket = any(is_remote(path) for source in config.inputs.values() for path in source.path)
        usual = config.watch.poll_seconds or (_BUCKET_POLL_SECONDS if has_bucket else _POLL_SECONDS)
        return max(usual, _REST_AFTER_LISTING * listing_took)

    def finish(self, landed: Sequence[Source] = ()) -> None:
        """Commit the last messages that these sources landed, and plan. Other new shards can wait."""
        names = {source.name for source in landed}
        ready = self._arrivals.ready(self._list(), self._clock())
        ready = {key: shard for key, shard in ready.items() if key[0] in names}
        try:
            self._commit_what_can_be(ready, self._may_plan)
        except TurnmillError as error:
            if self._catalog:
                raise
            self._reporter.warn(str(error))

    def _list(self) -> Listing:
        config = self._writer.config
        return list_shards(config.sources, self._polled, config.output)

    def _commit_if_due(self, found: Listing) -> None:
        now = self._clock()
        ready = self._arrivals.ready(found, now)
        # The first plan is to cover the files that were there at the start, once they have settled.
        self._settled_at = min(self._settled_at, now + self._arrivals.settling_seconds)
        plan = self._is_time_to_plan and (now >= self._settled_at or not self._catalog)
        if not (ready or (plan and self._catalog)):
            return
        if ready == self._failed and self._clock() < self._retry_at:
            return
        try:
            self._commit_what_can_be(ready, plan)
        except (TurnmillError, OSError):
            self._retry_after = min(2 * self._retry_after or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            self._failed, self._retry_at = ready, self._clock() + self._retry_after
            raise
        self._problem, self._retry_at, self._retry_after = "", 0.0, 0.0

    def _commit_what_can_be(self, offered: Ready, plan: bool) -> None:
        ready = dict(offered)
        while ready or (plan and self._catalog):
            try:
                return self._commit(ready, plan)
            except ShardChanged:
                self._polled.forget()
                return None  # the next poll lists it as it is then
            except (ShardError, UsageError) as error:
                self._polled.forget()
                blamed = suspects(error, ready, self._records)
                # Settings that have served for a commit are not at fault themselves.
                if not blamed or not (self._catalog or isinstance(error, ShardError)):
                    raise
                if len(blamed) == 1 and self._arrivals.set_aside(
                    blamed[0], ready, self._list(), self._clock()
                ):
                    problem = error.problem if isinstance(error, ShardError) else error
                    self._reporter.warn(f"Set aside until it changes: {blamed[0][1]}: {problem}")
                # Of several suspects, these have their own try at the next poll.
                for key in blamed[len(blamed) // 2 :]:
                    del ready[key]
        return None

    def _commit(self, ready: Ready, plan: bool) -> None:
        before, (store, config, _) = self._catalog, self._writer
        listing, followed = self._arrivals.listing(ready), self._arrivals.followed(ready)
        with self._tables.for_commit():
            transaction = Transaction.open(store, config, listing, followed=followed)
            after = self._writer.commit(transaction, Resume(self.from_step if plan else None), plan)
        assert after
        records = all_shards(store, after)
        for record in rotated_away(self._records, records):
            self._reporter.warn(f"The old {record.path} was rotated away. Its rows are kept.")
        self._catalog, self._records = after, records
        self._arrivals.set_committed(records)
        self._arrivals.mark_offered(ready, self._clock())
        if plan:
            self._planned, self.from_step = (self._clock(), after), None
        self._reporter.committed(before, after)

    @property
    def _may_plan(self) -> bool:
        """False once a plan was continued: a trainer follows it, and only its user knows the next step."""
        catalog = self._catalog
        is_continued = catalog and catalog.plans and len(catalog.plan().plan.segments) > 1
        return self.from_step is not None or not is_continued

    @property
    def _is_time_to_plan(self) -> bool:
        if self._planned is None or self._catalog is None or not self._may_plan:
            return self._may_plan
        planned_at, planned = self._planned
        growth = self._catalog.episodes("train") / planned.episodes("train") - 1
        intervals = _SMALL_GROWTH_INTERVALS if 0 < growth < _SMALL_GROWTH else 1
        is_due = self._clock() - planned_at >= intervals * self._writer.config.watch.refresh_seconds
        return is_due and self._catalog.commit != planned.commit


def _land(name: str, inbox: Inbox, reporter: Reporter) -> None:
    for problem, count in Counter(message.problem for message in inbox.land()).most_common(3):
        reporter.warn(f"Rejected {count:,} of the messages of {name!r}: {problem}")


def watch(
    config: Config,
    runner: Runner,
    reporter: Reporter,
    *,
    pulled: Sequence[Source],
    from_step: int | None,
    is_stopping: Callable[[], bool],
) -> None:
    """Commit what arrives until Ctrl-C or `is_stopping`, and then bring the plan up to date."""
    config = with_recorded_names(config, Files())
    with suppress(KeyboardInterrupt), ExitStack() as lock, ExitStack() as stack:
        watcher = Watcher(lock.enter_context(writing(config, runner)), reporter, from_step)
        inboxes, subscriptions = {}, []
        for source in pulled:
            assert source.pubsub
            inbox = inboxes[source.name] = Inbox(source, source.pubsub, Files())
            stack.callback(_close, source.name, inbox, reporter)
            subscriptions.append(
                stack.enter_context(pulling(source.pubsub.subscription, inbox, reporter.warn))
            )
        while not is_stopping():
            for subscription in subscriptions:
                subscription.check()
            if watcher.has_lost_lock:
                reporter.warn(
                    f"{config.output} was removed. Starting again with the shards that are there now."
                )
                lock.close()
                _wait_for_removal(config.output, config.watch.settle_seconds)
                watcher = watcher.started_again(lock.enter_context(writing(config, runner)))
            pause = watcher.poll(inboxes)
            from_step = watcher.from_step
            runner.close(idle_for=_IDLE_WORKER_SECONDS)
            time.sleep(pause)
    # A lost lock also arrives as Ctrl-C. Letting go of it first tells the two apart.
    with writing(config, runner) as writer:
        Watcher(writer, reporter, from_step).finish(pulled)


def _wait_for_removal(output: str, quiet_seconds: float) -> None:
    """Wait until the folder stops changing, or the new dataset would lose files too."""
    before = None
    while (found := Files().walk(output)) != before:
        before = found
        time.sleep(quiet_seconds)


def _close(name: str, inbox: Inbox, reporter: Reporter) -> None:
    inbox.close()
    if inbox.held:
        reporter.warn(f"Unfinished conversations of {name!r}, kept for the next watch: {inbox.held:,}.")
