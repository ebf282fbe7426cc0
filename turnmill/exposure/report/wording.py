"""Numbers, and the table of tokens, as both the report and the terminal word them."""

from collections.abc import Mapping

from turnmill.config import EpisodeSettings
from turnmill.episodes.token_use import TokenSummary, TokenUse

_PRIVATE = {
    "email": ("e-mail address", "e-mail addresses"),
    "phone": ("phone number", "phone numbers"),
    "card": ("card number", "card numbers"),
    "secret": ("key or password", "keys or passwords"),
}

_SOURCES = 30


def number(count: float) -> str:
    return f"{count:,.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def how_often(times: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(times, counted(times, "time"))


def private_data(counts: Mapping[str, int], is_estimate: bool) -> str:
    """An estimate keeps two digits."""
    rounded = {kind: float(f"{count:.2g}") if is_estimate else count for kind, count in counts.items()}
    *others, last = (f"{number(count)} {_PRIVATE[kind][count != 1]}" for kind, count in rounded.items())
    return "about " * is_estimate + f"{', '.join(others)} and " * bool(others) + last


def percentile_words(lengths: dict[str, int]) -> str:
    return ", ".join(f"{name} {length:,}" for name, length in lengths.items())


def share(part: float, whole: float = 1) -> str:
    """A percentage that reads 0% or 100% only where it is exactly that."""
    if part in (0, whole):
        return "100%" if part else "0%"
    fraction = part / whole
    return "<0.1%" if fraction < 0.001 else ">99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}"


def amount(count: float) -> str:
    """Three digits at most, as in 4.15M."""
    return "".join(_scaled(count))


def size(count: int) -> str:
    return " ".join(_scaled(count)) + "B"


def _scaled(count: float) -> tuple[str, str]:
    prefixes = ["", *"kMGTPE"]
    while count >= 999.5 and len(prefixes) > 1:
        count, prefixes = count / 1000, prefixes[1:]
    return f"{count:.3g}", prefixes[0]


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
        cells |= {
            "tokens computed": number(use.computed or use.fed),
            "one sequence a conversation": number(use.unbroken),
            "with loss": loss(use.with_loss),
        }
    if settings.pack and settings.max_tokens:
        cells |= {"rows": number(use.rows), "fill": share(use.fill(settings))}
    if settings.max_tokens or settings.max_context_turns:
        cells["contexts shortened"] = number(use.shortened)
    if settings.tokenizer and with_showings:
        cells["computed as shown"] = number(use.computed_shown)
        cells["with loss as shown"] = loss(use.with_loss_shown)
    return cells
