"""What the model is shown, and how often.

A commit `measure`s its plan once, into `statistics` and the `pool` table, from which `summary` answers for
any step. The other questions of `api` are `lookups`, which scan the stored blocks through a `view`.
"""
