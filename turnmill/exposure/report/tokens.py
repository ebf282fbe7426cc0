"""Tokens fed, in the words of the report, the closing table and `exposure --totals`."""

from turnmill.config import EpisodeSettings
from turnmill.episodes.token_use import TokenSummary, TokenUse
from turnmill.exposure.report.wording import number, share

_SOURCES = 30


def token_table(
    summary: TokenSummary, settings: EpisodeSettings, *, with_showings: bool
) -> tuple[list[str], list[tuple[str | None, list[str]]]]:
    """The headings, and the cells of each source, the largest first. None names the line for all of them."""
    ranked = sorted(summary.sources.items(), key=lambda each: (-each[1].fed, each[0]))
    lines: list[tuple[str | None, TokenUse]] = [
        *ranked[:_SOURCES],
        *[(None, summary.total)] * (len(ranked) > 1),
    ]
    cells = [(name, _cells(use, settings, with_showings)) for name, use in lines]
    return list(_cells(TokenUse(), settings, with_showings)), [(name, [*own.values()]) for name, own in cells]


def _cells(use: TokenUse, settings: EpisodeSettings, with_showings: bool) -> dict[str, str]:
    def loss(count: int) -> str:
        return "not counted" if use.loss_unknown else number(count)

    cells: dict[str, str] = {}
    if settings.tokenizer:
        cells |= {"tokens fed": number(use.fed), "with loss": loss(use.with_loss)}
    if settings.pack and settings.max_tokens:
        cells |= {"rows": number(use.rows), "fill": share(use.fed, use.rows * settings.max_tokens)}
    if settings.max_tokens or settings.max_context_turns:
        cells["contexts shortened"] = number(use.shortened)
    if settings.tokenizer and with_showings:
        cells |= {"fed as shown": number(use.fed_shown), "with loss as shown": loss(use.with_loss_shown)}
    return cells
