"""What the model is shown, and how often.

A commit `measure`s its plan once, into `statistics` and the `pool` table, from which the summary of any step
follows. The other questions of `api` are `lookups`, which scan the stored blocks through a `view`, and the
losses that `checkpoints` hold.
"""
