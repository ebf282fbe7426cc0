"""Erasing from rejects. A line stays, so that the counts hold, and loses its text."""

import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from turnmill.commit.removal.selection import Selector
from turnmill.core.arrays import Hashes
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.marks import field_mark, reject_marks, spelled
from turnmill.core.originals import original_id
from turnmill.dataset.catalog import Catalog, StoredFile
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import Line, Location, load_rejects, location_of, save_rejects
from turnmill.sources.tombstones import REMOVED_DETAIL


class RejectTest(NamedTuple):
    """Tells from a reject alone whether it is selected: True, False, or None where it does not show."""

    selector: Selector
    catalog: Catalog
    mentions: Callable[[str], object]
    hashes: frozenset[str]

    @classmethod
    def of(cls, selector: Selector, catalog: Catalog) -> "RejectTest":
        spellings = {
            spelling
            for value in selector.values
            for spelling in (
                value,
                value.replace('"', '""'),
                *(json.dumps(value, ensure_ascii=each)[1:-1] for each in (False, True)),
            )
        }
        pattern = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, sorted(spellings)))})(?![\w-])")
        field = selector.field
        hashes = (
            spelled([field_mark(field, each)]) if field else original_id(each) for each in selector.values
        )
        return cls(selector, catalog, pattern.search, frozenset(hashes))

    def __call__(self, reject: Line) -> bool | None:
        column, values, source = self.selector.column, self.selector.values, self.selector.source
        record = reject["record"]
        if source not in (None, reject["source"]) or reject["detail"] == REMOVED_DETAIL:
            return False
        if column in (None, "shard"):
            return column is None or reject["shard"] in values
        if column == "id" and reject["conversation_id"] is not None:
            return reject["conversation_id"] in values or reject.get("original_id") in self.hashes
        if column == "id":
            return bool(self.mentions(record))
        return self._has_field(reject, self.selector.field or "")

    def _has_field(self, reject: Line, name: str) -> bool | None:
        record, source = reject["record"], self.catalog.sources[reject["source"]]
        if "marks" in reject:
            return not self.hashes.isdisjoint(reject["marks"].split())
        if self.mentions(record):
            return True
        # A step may have masked the value, and a record that is cut may have lost it.
        has_other_value = re.search(
            rf'"{re.escape(name.rpartition(".")[2])}"\s*:\s*("[^"]*"|[^",}}]+[,}}])', record
        )
        shows = has_other_value and not source.steps and len(record) < REJECT_CHARACTERS
        return False if shows or not record or name not in source.fields else None


def count_rejects(store: Store, catalog: Catalog, selector: Selector) -> int:
    test = RejectTest.of(selector, catalog)
    return sum(
        bool(test(reject)) for stored in catalog.all_rejects() for reject in load_rejects(store, stored)
    )


def erase_rejects(
    store: Store, stored: StoredFile, test: RejectTest, locations: Collection[Location]
) -> tuple[StoredFile, Hashes]:
    """The file without the text of what is selected, may be, or lies at these locations; and its marks."""
    lines, marks, has_erased = load_rejects(store, stored), [], False
    for reject in lines:
        is_selected, location = test(reject), location_of(reject)
        if is_selected is False and location not in locations:
            continue
        has_erased = True
        if reject["record"]:
            marks += reject_marks(reject["record"], *location).tolist()
        marks += [int(each, 16) for each in reject.get("marks", "").split()[: bool(is_selected)]]
        reject.update(detail=REMOVED_DETAIL, record="")
        if is_selected is not None:
            reject["conversation_id"] = None
            for name in ("turn_hashes", "original_id", "marks"):
                reject.pop(name, None)
    return save_rejects(store, stored, lines) if has_erased else stored, np.array(marks, np.uint64)
