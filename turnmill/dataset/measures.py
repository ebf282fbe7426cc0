"""What `dataset.json` records of a plan's exposure."""

from msgspec import Struct, field

from turnmill.episodes.token_use import TokenSummary


class Pool(Struct, frozen=True):
    """Counts over the cells with two or more candidates. Rows are c = 0 to 6, and 7 or more."""

    cells: int
    histogram: tuple[int, ...]
    carriers: tuple[tuple[int, ...], ...]  # in each row, the training episodes of each cohort


class Measures(Struct, frozen=True):
    """What exposure needs from the data, as it stood when a plan was last the current one."""

    signature: str  # of what was measured
    conversations: int
    validation: int
    evaluation_batches: int
    shown: dict[int, int]  # at the end of the plan
    pool: Pool
    validation_rows: int = 0
    tokens: TokenSummary | None = None
    private: dict[str, int] = field(default_factory=dict)  # in the turns that are shown, by kind
    private_is_estimate: bool = False
    placeholders: int = 0  # that `mask` wrote in turns that get loss; an estimate in a large dataset
