"""An output folder. Files are named after their content, so writing one twice does no harm."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from turnmill.core.errors import Damaged, TurnmillError, UsageError
from turnmill.core.ledger import RemovedCall
from turnmill.dataset.catalog import (
    FORMAT_VERSION,
    BlockRecord,
    Catalog,
    FeedbackRecord,
    RowsRecord,
    StoredFile,
)
from turnmill.dataset.checksums import (
    CheckedPages,
    is_seal_broken,
    page_checksums,
    require_match,
    require_size,
)
from turnmill.dataset.checksums import checksum as checksum
from turnmill.dataset.checksums import signature as signature
from turnmill.storage.files import TEMPORARY_PREFIX, Files, join

CATALOG = "dataset.json"
CATALOG_COPY = f"store/{CATALOG}"
MARKER = "store/turnmill"
STAGING = "store/staging"
JOB = f"{STAGING}/job.json"

_ONLY_OURS = re.compile(rf"{CATALOG_COPY}|{JOB}|store/[a-z]+/[\w-]*[0-9a-f]{{32}}\.[a-z]+")


class _Version(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class Store:
    root: str
    files: Files = field(default_factory=Files)

    def path(self, relative: str) -> str:
        return join(self.root, relative)

    def put(self, prefix: str, data: bytes | pa.Buffer, suffix: str) -> StoredFile:
        """Write a file that is named after its content. Its commit makes sure that the name is on disk."""
        digest = checksum(data)
        pages = page_checksums(data) if suffix == ".arrow" else b""
        stored = StoredFile(f"{prefix}{digest}{suffix}", len(data), digest, pages)
        self.files.write(self.path(stored.path), data, syncs_folder=False)
        return stored

    def get(self, stored: StoredFile) -> bytes:
        """The file's content. Raises `Damaged` unless that is as it was written."""
        path, data = self.path(stored.path), self.find(stored.path)
        if data is None:
            raise Damaged(path, "is missing")
        require_size(path, len(data), stored.size)
        require_match(path, checksum(data), stored.checksum)
        return data

    @contextmanager
    def open(self, stored: StoredFile) -> Iterator[CheckedPages | bytes]:
        """The file's checked content, for reading some of a table's columns."""
        if not stored.pages:
            yield self.get(stored)
            return
        path = self.path(stored.path)
        try:
            with self.files.open(path) as file, CheckedPages(file, path, stored.size, stored.pages) as pages:
                yield pages
        except FileNotFoundError:
            raise Damaged(path, "is missing") from None

    def find(self, relative: str) -> bytes | None:
        """The file's content, if it exists."""
        try:
            return self.files.read(self.path(relative))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def unchanged(self, relative: str, expected: str | None) -> bytes:
        """The file's content, provided that it has this checksum (or, for None, is absent)."""
        data = self.find(relative)
        if (None if data is None else checksum(data)) != expected:
            raise TurnmillError(
                f"Another run has written to {self.root} since this one started, so this one commits "
                "nothing. Run again once the other has finished."
            )
        return data or b""

    def last_commit(self) -> Catalog | None:
        """The catalog in `dataset.json`, or in its copy if that was deleted."""
        for name in (CATALOG, CATALOG_COPY):
            if (data := self.find(name)) is not None:
                return self.decode(data, name)
        return None

    def catalog(self) -> Catalog:
        """The last commit, which must exist."""
        catalog = self.last_commit()
        if catalog is None:
            raise UsageError(
                f"{self.root} has no {CATALOG}, so it is not a finished Turnmill dataset. "
                "Give the output folder of a successful `turnmill run`."
            )
        return catalog

    def decode(self, data: bytes, name: str = CATALOG) -> Catalog:
        try:
            version = msgspec.json.decode(data, type=_Version).format_version
            if version > FORMAT_VERSION:
                raise TurnmillError(
                    f"{self.root} has format version {version}, and this Turnmill reads up to version "
                    f"{FORMAT_VERSION}. Upgrade Turnmill."
                )
            if not is_seal_broken(data):
                return msgspec.json.decode(data, type=Catalog)
            problem = "it has changed since it was written"
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            problem = str(error)
        remedy = "Restore it, or build into a new output folder."
        if name == CATALOG and self.files.stat(self.path(CATALOG_COPY)):
            remedy = f"Delete it, and `turnmill run` restores it from {CATALOG_COPY}."
        raise TurnmillError(f"{self.path(name)} is damaged: {problem}. {remedy}")

    def claim(self) -> None:
        """Mark the folder as Turnmill's, unless it holds someone else's files."""
        if not self.is_own():
            self.files.write(self.path(MARKER), b"Turnmill keeps its conversations and fingerprints here.\n")

    def is_own(self) -> bool:
        """Whether the folder has Turnmill's mark. Raises if it holds files, and none that Turnmill wrote."""
        if self.files.stat(self.path(MARKER)):
            return True
        if self.files.stat(self.root):
            raise UsageError(f"The output {self.root} is a file. Name a new or empty folder.")
        names = [info.path.removeprefix(self.path("")) for info in self.files.walk(self.root)]
        others = [
            name for name in names if name != MARKER and not name.startswith(f"store/{TEMPORARY_PREFIX}")
        ]
        # A folder that is emptied under its writer loses the mark, and still gets that writer's next files.
        if others and not any(map(_ONLY_OURS.fullmatch, others)):
            raise UsageError(
                f"The output folder {self.root} is not empty, and Turnmill did not make it "
                f"(it holds {self.path(others[0])}). Name a new or empty folder."
            )
        return False


class Draft(NamedTuple):
    """A dataset on its way to a commit. The stages after staging each take one and return one."""

    store: Store
    catalog: Catalog
    parent: str | None = None  # the checksum of the dataset.json that it is to replace
    token: str | None = None  # the checksum of its transaction's job file, while the store has that
    # Other branches of a user's pipeline may be reading the store, which is then swept after the pipeline.
    launcher_sweeps: bool = False
    has_new_data: bool = False
    extensions: tuple[StoredFile, ...] = ()  # that list the committed conversations which it stores again
    removed: tuple[int, ...] = ()  # the marks of what must go since a new record named a removed person
    removed_calls: tuple[RemovedCall, ...] = ()
    committed: tuple[BlockRecord, ...] = ()  # those blocks as they were, to tell what they have lost
    reopened: frozenset[StoredFile] = frozenset()  # the committed blocks that are to be judged again
    returning: bytes = b""  # the records of the dropped episodes that are to be brought back
    newly_bad: StoredFile | None = None  # the sorted fingerprints of the episodes that it makes bad
    has_rewritten_feedback: bool = False  # it has read a file of feedback that was edited or exported again
    is_automatic_replan: bool = False  # nobody asked for a plan, so `--from-step` continues the one before

    def is_new(self, record: BlockRecord | RowsRecord | FeedbackRecord) -> bool:
        return self.has_new_data and record.commit == self.catalog.commit

    def noting_committed(self) -> "Draft":
        return self._replace(committed=tuple(each for each in self.catalog.blocks if not self.is_new(each)))

    def with_blocks(self, numbered: Iterable[tuple[int, BlockRecord]]) -> "Draft":
        """The draft with these blocks in place of those with their numbers."""
        changed = dict(numbered)
        return self.having(blocks=tuple(changed.get(*each) for each in enumerate(self.catalog.blocks)))

    def having(self, **changes: Any) -> "Draft":
        return self._replace(catalog=replace(self.catalog, **changes))
