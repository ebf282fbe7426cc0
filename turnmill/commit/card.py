"""README.md: the dataset card, which tells `datasets.load_dataset` exactly which files are committed.

The card is its owner's to edit. A commit changes the list of files and its own figures, and no other byte.
"""

import json
import re
from typing import Any

import yaml

from turnmill.dataset.catalog import Catalog

_OWN_START, _OWN_END = "<!-- turnmill: start -->", "<!-- turnmill: end. Text outside these marks is kept. -->"
_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_SIDES = re.compile(r"(?<=Each row is one episode, as )`\w+` and `\w+`")
_COUNTS = re.compile(r"(\| Split \| Episodes \|\s+\S+\s+\| train \| )[\d,]+( \|\s+\| validation \| )[\d,]+")


def dataset_card(catalog: Catalog, existing: bytes) -> bytes:
    """The card for this commit, made from the `existing` one."""
    splits = {
        split: [stored.path for block in catalog.blocks_of(split) for stored in block.written_files()]
        for split in ("train", "validation")
    }
    data_files = [{"split": split, "path": paths} for split, paths in splits.items() if paths]
    card = _with_description(_with_files(existing.decode(errors="surrogateescape"), data_files), catalog)
    return card.encode(errors="surrogateescape")


def _with_files(card: str, data_files: list[dict[str, Any]]) -> str:
    default = {"config_name": "default", "data_files": data_files}
    match = _FRONT_MATTER.match(card)
    try:
        # Bytes that are not UTF-8 would stop the parser. One character for each keeps its positions true.
        root = yaml.compose(match[1].encode(errors="replace").decode(), yaml.SafeLoader) if match else None
    except yaml.YAMLError:
        return card  # nothing can load it until its owner has mended it, and then the next run goes on
    if not match or not isinstance(root, yaml.MappingNode | None):
        return f"---\n{_block({'configs': [default]})}\n---\n{card}"

    # The innermost of these that the card has gets what it lacks.
    configs = _value(root, "configs")
    listed = configs.value if isinstance(configs, yaml.SequenceNode) else []
    own = next(
        (each for each in listed if getattr(_value(each, "config_name"), "value", 0) == "default"), None
    )
    if own:
        start, stop, text = _setting(own, "data_files", data_files)
    elif listed:
        start, stop, text = _inserting(configs, [default])
    elif root:
        start, stop, text = _setting(root, "configs", [default])
    else:
        start, stop, text = len(match[1]), len(match[1]), _block({"configs": [default]}) + "\n"
    if "\r\n" in match[0]:
        text = text.replace("\n", "\r\n")
    return card[: match.start(1) + start] + text + card[match.start(1) + stop :]


def _value(node: yaml.Node | None, name: str) -> Any:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == name), None)


def _setting(mapping: Any, name: str, value: Any) -> tuple[int, int, str]:
    """The span of the front matter to replace, and with what, so that the mapping has this entry."""
    for key, old in mapping.value:
        if key.value == name:
            return key.start_mark.index, _end(old), _entry(mapping, {name: value})
    return _inserting(mapping, {name: value})


def _inserting(collection: Any, entry: Any) -> tuple[int, int, str]:
    """The same, for one more entry at the start of a mapping or a list."""
    start = collection.start_mark.index + bool(collection.flow_style)
    separator = ", " if collection.flow_style else "\n" + " " * _column(collection)
    return start, start, _entry(collection, entry) + separator


def _entry(collection: Any, entry: Any) -> str:
    if collection.flow_style:
        return json.dumps(entry)[1:-1]
    return _block(entry).replace("\n", "\n" + " " * _column(collection))


def _column(collection: Any) -> int:
    return int(collection.start_mark.column)


def _block(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False).rstrip("\n")


def _end(node: Any) -> int:
    """Where a value's own text ends. The parser's mark for an indented one lies past any comments."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _with_description(card: str, catalog: Catalog) -> str:
    sides = (
        "`prompt` and `completion`" if catalog.settings.format == "chat" else "`context` and `continuation`"
    )
    train, validation = (f"{catalog.episodes(split):,}" for split in ("train", "validation"))
    before, start, rest = card.partition(_OWN_START)
    if start:
        own, end, after = rest.partition(_OWN_END)
        own = _COUNTS.sub(rf"\g<1>{train}\g<2>{validation}", _SIDES.sub(sides, own, 1), 1)
        return before + start + own + end + after
    return (
        f"{card}{'' if card.endswith(chr(10)) else chr(10)}{_OWN_START}\n"
        "# Conversation episodes\n\n"
        f"Each row is one episode, as {sides}. Turnmill made them, and no two are equal.\n\n"
        f"| Split | Episodes |\n|---|---|\n| train | {train} |\n| validation | {validation} |\n\n"
        "`manifests/` gives the batch of each training step, `report.html` what a model will see and how\n"
        f"often, and `dataset.json` the settings, the sources and the counts.\n{_OWN_END}\n"
    )
