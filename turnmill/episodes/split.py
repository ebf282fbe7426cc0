"""Which split a whole conversation goes to."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import SplitSettings
from turnmill.core.arrays import Hashes, values, whole
from turnmill.core.blocks import FIELD_PREFIX, TURN_SCHEMA, Conversations
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import combine, contents_of, scramble
from turnmill.core.originals import value_digest, value_digests


def choose_split(block: Conversations, digests: Hashes, settings: SplitSettings) -> pa.Array:
    """Whether each conversation is in validation. One whose split is decided already keeps it."""
    if block.origin and block.origin.split:
        return pa.array(np.full(len(block), block.origin.split == "validation"))
    decided = whole(block.conversations["validation"])
    if not settings.validation or not decided.null_count:
        return decided.fill_null(False)
    hashes = _content_hashes(block, digests)
    if settings.by:
        hashes = _field_hashes(block, settings.by, otherwise=hashes)
    return pc.coalesce(decided, scramble(hashes) < np.uint64(settings.validation * 2.0**64))


def _content_hashes(block: Conversations, digests: Hashes) -> Hashes:
    hashes = contents_of(block, digests)
    family = whole(block.conversations["family"])
    if family.null_count == len(family):
        return hashes
    return np.where(values(family.is_valid()), value_digests(block.conversations, "family"), hashes)


def _field_hashes(block: Conversations, names: tuple[str, ...], otherwise: Hashes) -> Hashes:
    """Hashes of the fields at each first turn. Conversations that have none of them are unrelated."""
    for name in names:
        if name not in block.fields:
            raise UsageError(f"split.by names {name!r}, which was not read. Add it to the source's keep.")
    firsts = block.turns.drop_columns(TURN_SCHEMA.names).take(block.offsets[:-1])
    digests = [value_digests(firsts, FIELD_PREFIX + name) for name in names]
    has_any = np.any([each != value_digest("") for each in digests], axis=0)
    return np.where(has_any, combine(*digests), otherwise)
