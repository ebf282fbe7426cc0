"""From shards or records to blocks of conversations."""

import os
from typing import Any

import apache_beam as beam

from turnmill.cleaning.steps import step_records
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.config.job import require_distinct_columns
from turnmill.core.blocks import Conversations
from turnmill.core.errors import UsageError
from turnmill.sources.changes import require_same_settings
from turnmill.sources.records import RECORDS
from turnmill.transforms._beam_internals import RootTransform
from turnmill.transforms._reading import ReadAllShards, ReadNewRecords, ReadNewShards, ReadRecords
from turnmill.transforms._upstream import Upstream
from turnmill.transforms.steps import with_own_steps


class ReadConversations(RootTransform):
    """Reads shards, or your own records, into `Conversations` blocks, and applies each source's own `steps`.

    From files: `pipeline | ReadConversations("logs/*.jsonl", keep=["topic"])`, or with several `Source`s.
    What is new to a dataset: `pipeline | ReadConversations(dataset)`, with what `append_to` yields.
    From a PCollection of dicts, Rows or JSON, bounded or not: `records | ReadConversations()`.
    The records that are new to a dataset: `records | ReadConversations(dataset, name="tickets")`.
    The keywords are a source's settings. Bad records travel in each block's `ledger`.
    Metrics: records, records_used, malformed, media, empty_rows, repeated_rows, read_before.
    """

    def __init__(self, *sources: str | Source | Transaction, **settings: Any) -> None:
        super().__init__()
        self._transaction = next((each for each in sources if isinstance(each, Transaction)), None)
        paths = [each for each in sources if each is not self._transaction]
        self._has_path, self._has_settings = bool(paths or "path" in settings), bool(settings)
        if self._transaction and self._has_path:
            raise UsageError("With a dataset, ReadConversations takes no path. Give that to append_to.")
        self._sources = tuple(_source(each, settings) for each in paths or [settings.get("path", "")])
        if len({source.name for source in self._sources}) < len(self._sources):
            raise UsageError("Two of ReadConversations' sources have one name. Give each its own.")
        require_distinct_columns(self._sources)

    def expand(self, start: Any) -> beam.PCollection:
        has_records, transaction = isinstance(start, beam.PCollection), self._transaction
        sources, found = self._sources, {}
        if transaction and has_records:
            sources = (sources[0].under(transaction.config.steps),)
            found = start | ReadNewRecords(_with_source(transaction, *sources), *sources)
            blocks = found.pop("blocks")
        elif transaction:
            if self._has_settings or not (sources := transaction.config.sources):
                raise UsageError(
                    "Give a dataset's files and their settings to append_to, or apply "
                    "ReadConversations(dataset, name=...) to a PCollection of records."
                )
            found = start | ReadNewShards(transaction)
            blocks = found.pop("blocks")
        elif has_records == self._has_path:
            raise UsageError(
                "Apply ReadConversations(path) to a pipeline, or ReadConversations() to records."
            )
        elif has_records:
            blocks = start | ReadRecords(*sources)
        else:
            blocks = start | ReadAllShards(sources)
        upstream = Upstream(
            sources,
            store=transaction.store if transaction else None,
            steps={each.name: step_records(each.steps, is_own=True) for each in sources},
            transaction=transaction,
            found=(tuple(found.values()),) if found else (),
        )
        return upstream.mark(with_own_steps(blocks, sources), Conversations)


def _with_source(transaction: Transaction, source: Source) -> Transaction:
    """The transaction with a source of records, provided that the dataset read its earlier ones alike."""
    if source.name in transaction.config.sources_by_name:
        raise UsageError(f"append_to has a source named {source.name!r}. Give the records another `name`.")
    if source.feedback_files:
        raise UsageError("In a dataset, only a source of files can have `feedback`. Give both to append_to.")
    extended = transaction.with_sources([source])
    require_distinct_columns(extended.config.sources)
    if transaction.base.commit:
        require_same_settings(extended.config, transaction.base, {}, ())
    return extended


def _source(given: Any, settings: dict[str, Any]) -> Source:
    if given == "":
        source = Source.parse(settings | {"path": RECORDS}, "ReadConversations")
        return source.model_copy(update={"feedback": source.anchored("").feedback})
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    source = Source.parse(
        (dict(given) if isinstance(given, Source) else {"path": given}) | settings, "ReadConversations"
    )
    return source.anchored("")
