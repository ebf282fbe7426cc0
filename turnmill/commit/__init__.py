"""Changing a dataset: staging blocks, filtering them against the stored ones, and publishing the result.

A `transaction` holds each change. New blocks are stored (`staging`) and listed in a `draft`.
Each rule takes a draft and gives one, in two halves: `X_tasks` makes a task for each block that it concerns,
and `with_X` takes in what the tasks return. `transforms/_dropping.py` has their order. Then `publish` makes
the draft the dataset.
"""
