"""Finding out what is new in the shards, and cutting it into work items."""
