"""Finding out what is new in a config's sources, and cutting it into work items.

The launcher compares a listing with the last commit (`changes`). Workers hash the changed files
(`chunk_scan`, `shard_scan`), which tells the log that each one goes on with (`matching`) and how far that
was read (`read_offsets`). The rest is cut into `parts`, which `part_reader` reads.
"""
