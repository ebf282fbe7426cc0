"""Why episodes were rejected, as their rejects say."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import msgspec

from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import scan_rejects

_LOOKED_AT = 2000


def stored_details(store: Store, rejects: Iterable[StoredFile], reason: str) -> Iterator[str]:
    """The details of the rejects that have this reason. It reads few more files than are asked for."""
    with_reason = partial(filter, lambda reject: reject["reason"] == reason)
    found = scan_rejects(store, rejects, msgspec.json.encode(reason), choose=with_reason)
    return (reject["detail"] for reject in found)


def commonest_cause(details: Iterable[str]) -> str:
    """A detail of the kind that the first few have most often. What comes before a colon is the kind."""
    listed = list(islice(details, _LOOKED_AT))
    kinds = [detail.partition(": ")[0] for detail in listed]
    return listed[kinds.index(Counter(kinds).most_common(1)[0][0])] if listed else ""
