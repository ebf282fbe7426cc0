"""A source's settings beside its decision: those that would do nothing, and those that a stop asks for."""

from collections.abc import Sequence

from turnmill.config import Source
from turnmill.reading.layouts.flags import is_unclear
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.problems import FileError


def refuse_unused_settings(source: Source, layouts: Sequence[Layout]) -> None:
    """Raises FileError for a setting that none of the layouts would follow."""
    unused = [_unused(source, layout) for layout in layouts]
    for name in unused[0] if unused else ():
        if all(name in each for each in unused):
            kind = f"preset {layouts[0].preset!r}" if layouts[0].preset else f"layout {layouts[0].name!r}"
            raise FileError(f"has the {kind}, in which `{name}` would do nothing. Remove it.")


def without_remedies(source: Source, committed: Source) -> Source:
    """Without what was added to get past a stop. No record that is committed would have stopped there."""
    added = {
        key for key, value in source.skip.items() if key not in committed.skip and is_unclear(key, value)
    }
    skip = {key: value for key, value in source.skip.items() if key not in added}
    ignore = committed.ignore if {*committed.ignore} <= {*source.ignore} else source.ignore
    return source.model_copy(update={"skip": skip, "ignore": ignore})


def _unused(source: Source, layout: Layout) -> list[str]:
    name, used = layout.name, {part for part, given in layout.reading.fields if given} | {"records"}
    if used & {"turns", "text"}:
        used |= {"turns", "text"}  # either names a transcript, or a list of strings
    if layout.is_linked or layout.preset:
        used |= {"id", "label"}
    if name in ("text", "tree") or (name == "rows" and not layout.continuation):
        used -= {"system", "opening"}
    if name == "text":
        used -= {"reasoning"}
    others = {
        "separator": source.separator and name not in ("transcript", "pairs"),
        "speakers": source.speakers and layout.text and name != "transcript",
        "fill_down": source.fill_down and not layout.fill_down,
        "history": source.history and not layout.preset,
        "branches": source.branches != "best" and name != "tree",
    }
    fields = [f"fields.{part}" for part, given in source.fields if given and part not in used]
    return fields + [setting for setting, is_unused in others.items() if is_unused]
