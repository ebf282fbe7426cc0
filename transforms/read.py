"""From shards or records to blocks of conversations."""

import os
from typing import Any

import apache_beam as beam

from turnmill.commit.job import Job
from turnmill.config import Source
from turnmill.config.job import require_distinct_columns
from turnmill.core.blocks import Conversations
from turnmill.core.errors import UsageError
from turnmill.storage.files import absolute
from turnmill.transforms._beam_internals import RootTransform
from turnmill.transforms._records import RECORDS, ReadRecords
from turnmill.transforms._shards import ReadAllShards, ReadNewShards
from turnmill.transforms._upstream import Upstream, appended_configs
from turnmill.transforms.steps import with_own_steps


class ReadConversations(RootTransform):
    """Reads shards, or your own records, into `Conversations` blocks, and applies each source's own `steps`.

    From files: `pipeline | ReadConversations("logs/*.jsonl", keep=["topic"])`, or with several `Source`s.
    What is new to a dataset: `pipeline | ReadConversations(dataset)`, with what `append_to` yields.
    From a PCollection of dicts, Rows or JSON, bounded or not: `records | ReadConversations()`.
    The keywords are a source's settings. Bad records travel in each block's `ledger`.
    Metrics: records, records_used, malformed, media, empty_rows, repeated_rows.
    """

    def __init__(self, *sources: str | Source | Job, **settings: Any) -> None:
        super().__init__()
        self._has_path = bool(sources or "path" in settings)
        self._job = next((each for each in sources if isinstance(each, Job)), None)
        if self._job and (settings or len(sources) > 1):
            raise UsageError("With a dataset, ReadConversations takes nothing else. Give that to append_to.")
        if self._job:
            self._sources = self._job.config.sources
            return
        self._sources = tuple(_source(each, settings) for each in sources or [settings.get("path", RECORDS)])
        if len({source.name for source in self._sources}) < len(self._sources):
            raise UsageError("Two of ReadConversations' sources have one name. Give each its own.")
        require_distinct_columns(self._sources)

    def expand(self, start: Any) -> beam.PCollection:
        if isinstance(start, beam.PCollection) == self._has_path:
            raise UsageError(
                "Apply ReadConversations(path) to a pipeline, or ReadConversations() to records."
            )
        if self._job:
            blocks = start | ReadNewShards(self._job)
            appended_configs(blocks.pipeline).append(self._job.config)
        elif self._has_path:
            blocks = start | ReadAllShards(self._sources)
        else:
            blocks = start | ReadRecords(*self._sources)
        upstream = Upstream(self._sources, store=self._job.store if self._job else None)
        return upstream.mark(with_own_steps(blocks, self._sources), Conversations)


def _source(given: Any, settings: dict[str, Any]) -> Source:
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    source = Source.parse(
        (dict(given) if isinstance(given, Source) else {"path": given}) | settings, "ReadConversations"
    )
    return source.model_copy(update={"path": tuple(map(absolute, source.path))})
