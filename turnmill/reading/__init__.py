"""Files in, blocks out.

`shards` lists a source's files, `deciding` settles once how they are read, and `spans` reads them:

    bytes -> `formats` -> batches of records -> `layouts` -> blocks of conversations, or of rows to gather

A layout says where records keep their turns, speakers and texts. `detection` finds it from the first records,
unless one of the `presets` knows their producer, whose results `preset_reader` turns into conversations.
`names` has the field names that need no setting, and `messages` the ways in which vendors spell one message.
"""

from turnmill.reading.opening import open_shard
from turnmill.reading.shards import Shard, Span, find_shards
from turnmill.reading.spans import read_records, read_spans

__all__ = ["Shard", "Span", "find_shards", "open_shard", "read_records", "read_spans"]
