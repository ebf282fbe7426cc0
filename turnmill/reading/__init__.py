"""Files in, blocks out.

`formats` turns a file's bytes into batches of records, `detection` settles what their fields mean,
and `layouts` turns records into conversations or rows.
"""

from turnmill.reading.shards import Shard, Span, find_shards
from turnmill.reading.spans import read_records, read_spans, splitting

__all__ = ["Shard", "Span", "find_shards", "read_records", "read_spans", "splitting"]
