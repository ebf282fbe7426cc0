"""Finding out what is new in a config's sources, and cutting it into work items.

The launcher compares a listing with the last commit (`changes`). Workers hash the changed files
(`scanning`), which tells the log that each one goes on with, and how far that was read (`matching`).
The rest is cut into `parts`, which `part_reader` reads.
"""
