"""The dataset that a pipeline adds to, or starts from."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import apache_beam as beam

from turnmill.commit.transaction import Transaction, draft_of_existing, list_input, locked
from turnmill.config import Config, load_config
from turnmill.config.loading import anchored
from turnmill.dataset.folder import Draft, Store
from turnmill.storage.files import Files, absolute
from turnmill.transforms._beam_internals import RootTransform
from turnmill.transforms._common import map_each
from turnmill.transforms._upstream import Upstream


@contextmanager
def append_to(
    output: str | os.PathLike[str], *sources: Any, overwrite: bool = False, **settings: Any
) -> Iterator[Transaction]:
    """The next commit of the dataset in `output`, new or not. Run the pipeline inside the block.

    Give what it yields to `ReadConversations`, `DedupeEpisodes` and `WriteEpisodes`. They then read only what
    is new, take up the work of a killed run, and store each block once. A source is a path, or a dict
    of its settings. Records from a PCollection need none here. The keywords are other settings of a config.
    The block holds the writer's lock, and its end clears away whatever was not committed.
    """
    listed = [each if isinstance(each, dict) else {"path": each} for each in sources]
    given = {"sources": [_with_plain_path(each) for each in listed], "output": os.fspath(output), **settings}
    config = Config.parse(given, "append_to") if sources else Config.without_sources(given, "append_to")
    with append_config(anchored(config, ""), overwrite=overwrite) as transaction:
        yield transaction


@contextmanager
def append_config(
    config: Config | str | os.PathLike[str], *, overwrite: bool = False
) -> Iterator[Transaction]:
    """`append_to` with the sources and output of a config, or of its file. What it yields has `.config`."""
    config = config if isinstance(config, Config) else load_config(os.fspath(config))
    listing = list_input(config, Files())
    with locked(config.output, Files()) as store:
        transaction = Transaction.open(store, config, listing, overwrite=overwrite)
        transaction.launcher_sweeps = True
        transaction.begin()
        try:
            yield transaction
        except Exception:
            transaction.abandon()
            raise
        transaction.close()


class OpenDataset(RootTransform):
    """A dataset that exists, as the one element that `PlanBatches` and `MeasureExposure` take."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._store = Store(absolute(os.fspath(path)), Files())

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        opened = begin | beam.Create([self._store]) | "Open" >> map_each(draft_of_existing, uuid.uuid4().hex)
        return Upstream(store=self._store).mark(opened, Draft)


def _with_plain_path(source: dict[str, Any]) -> dict[str, Any]:
    path = source.get("path")
    return source | {"path": os.fspath(path)} if isinstance(path, os.PathLike) else source
