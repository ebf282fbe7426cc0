"""Erasing from rejects. A line stays, so that the counts hold, and loses its text."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from turnmill.commit.removal.selection import NO_HASHES, Selector
from turnmill.core.arrays import Hashes
from turnmill.core.ledger import REJECT_HASHES
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.marks import field_mark, id_marks, is_marked, phrase_marks, reject_marks, spelled
from turnmill.core.originals import original_id
from turnmill.dataset.catalog import Catalog, StoredFile
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import Line, Location, load_rejects, location_of, save_rejects, scan_rejects
from turnmill.sources.tombstones import REMOVED_DETAIL, field_values, reject_owner_marks


class RejectTest(NamedTuple):
    """Tells from a reject alone whether it is selected: True, False, or None where it does not show."""

    selector: Selector
    catalog: Catalog
    mentions: Callable[[str], object]
    hashes: frozenset[str]
    ids: Hashes  # the sorted marks of the ids of selected conversations of rows
    phrases: Hashes  # the marks of the first words of selected chats of calls

    @classmethod
    def of(
        cls, selector: Selector, catalog: Catalog, ids: Hashes = NO_HASHES, phrases: Hashes = NO_HASHES
    ) -> "RejectTest":
        mentions = re.compile(rf"(?<![\w-])(?:{_any_spelling(selector.values)})(?![\w-])")
        field = selector.field
        hashes = (
            spelled([field_mark(field, each)]) if field else original_id(each) for each in selector.values
        )
        return cls(selector, catalog, mentions.search, frozenset(hashes), ids, phrases)

    def __call__(self, reject: Line) -> bool | None:
        column, values, source = self.selector.column, self.selector.values, self.selector.source
        record = reject["record"]
        if source not in (None, reject["source"]) or reject["detail"] == REMOVED_DETAIL:
            return False
        if column in (None, "shard"):
            return column is None or reject["shard"] in values
        if len(self.ids) and self._has_id(reject):
            return True
        if column == "id":
            named = reject["conversation_id"]
            if (
                self.mentions(record)
                if named is None
                else named in values or reject.get("original_id") in self.hashes
            ):
                return True
            # A rejected call of the chat has an id of its own, and resends the chat's text.
            return None if len(self.phrases) and np.isin(phrase_marks(record), self.phrases).any() else False
        return self._has_field(reject, self.selector.field or "")

    def shows_value(self, reject: Line) -> bool:
        """Whether the record has a selected value in the field itself, or had it there before a mask."""
        shown = (each.strip() for each in field_values(reject["record"], self.selector.field or ""))
        masked = reject.get("original_fields", "").split()
        return any(each in self.selector.values for each in shown) or not self.hashes.isdisjoint(masked)

    def _has_id(self, reject: Line) -> bool:
        """A row need not name the customer whom another row of its conversation names."""
        if reject["conversation_id"] is None:
            return False
        return bool(is_marked(id_marks(np.array([_id_digest(reject)], np.uint64)), self.ids)[0])

    def _has_field(self, reject: Line, name: str) -> bool | None:
        record, source = reject["record"], self.catalog.sources[reject["source"]]
        if "marks" in reject:
            return not self.hashes.isdisjoint(reject["marks"].split())
        if self.mentions(record) or self.shows_value(reject):
            return True
        # A step may have masked the value, and a record that is cut may have lost it.
        shows = field_values(record, name) and not source.steps and len(record) < REJECT_CHARACTERS
        return False if shows or not record or name not in source.fields else None


def _id_digest(reject: Line) -> int:
    return int(reject.get("original_id") or original_id(reject["conversation_id"]), 16)


def _any_spelling(texts: Iterable[str]) -> str:
    """A pattern for any of the texts, as CSV or JSON may have them. With no texts, nothing matches."""
    spellings = {
        spelling
        for text in texts
        for spelling in (
            text,
            text.replace('"', '""'),
            *(json.dumps(text, ensure_ascii=each)[1:-1] for each in (False, True)),
        )
    }
    return "|".join(map(re.escape, sorted(spellings))) or "(?!)"


def count_rejects(store: Store, catalog: Catalog, selector: Selector) -> int:
    test = RejectTest.of(selector, catalog)
    return sum(1 for _ in scan_rejects(store, catalog.all_rejects(), choose=partial(filter, test)))


def owners_of_rejects(store: Store, catalog: Catalog, selector: Selector) -> Hashes:
    """The marks of the conversations in which a rejected record has the selector's value in its field."""
    shows_value = partial(filter, RejectTest.of(selector, catalog).shows_value)
    found = scan_rejects(store, catalog.rejects if selector.field else (), choose=shows_value)
    named = (each for each in found if each["conversation_id"] is not None)
    marks = (reject_owner_marks(_id_digest(each), each["source"], each["shard"]) for each in named)
    return np.array([*chain.from_iterable(marks)], np.uint64)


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
            for name in REJECT_HASHES:
                reject.pop(name, None)
    return save_rejects(store, stored, lines) if has_erased else stored, np.array(marks, np.uint64)
