"""`turnmill preview`."""

import textwrap
from typing import Any

import yaml

from turnmill.commit.preview import Preview, Speaker, preview_source
from turnmill.config import Source, is_config_path
from turnmill.core.blocks import Role
from turnmill.core.ledger import DROPPED_BY, LEFT_OUT_AS, TURNS_DROPPED_BY, Count
from turnmill.core.terminal import excerpt, plain
from turnmill.dataset.fetch import episode_sides
from turnmill.exposure.report.wording import counted
from turnmill.pipelines.commands.arguments import Input, Paths, config_and_flags
from turnmill.pipelines.process import without_torch
from turnmill.reading.presets import PRESETS
from turnmill.storage.files import Files

_OUTPUT = "turnmill-out"
_WIDTH = 100
_SHOWN_SPEAKERS = 12
_SHOWN_FIELDS = 60
_SHOWN_EPISODES = 4
_SHOWN_REJECTS = 3


def preview(
    paths: Paths,
    input: Input = None,
) -> None:
    """Show how the data would be read, and a config to save. Nothing is written."""
    config, _ = config_and_flags(paths, input, None if any(map(is_config_path, paths)) else _OUTPUT)
    sources = []
    for source in config.sources:
        with without_torch(not config.has_own_code):
            found = preview_source(source, config, Files())
        sections = (
            _reading(found),
            _fields(found),
            _speakers(found),
            _conversation(found),
            _episodes(found),
            _losses(found),
            _feedback(found),
            _rejects(found),
        )
        print("\n\n".join("\n".join(lines) for lines in sections if lines), end="\n\n")
        sources.append(found.source)
    print("Config to save")
    settings = config.model_dump(mode="json", exclude_defaults=True) | {"sources": [*map(_settings, sources)]}
    steps = {"steps": [step.as_typed() for step in config.steps]} if config.steps else {}
    print(plain(yaml.safe_dump(settings | steps, sort_keys=False, allow_unicode=True)), end="")


def _settings(source: Source) -> dict[str, Any]:
    typed = {
        "path": source.path[0] if len(source.path) == 1 else list(source.path),
        "name": source.name,
        "reader": source.reader and source.reader.typed,
        "readings": [reading.as_typed() for reading in source.readings],
        "steps": [step.as_typed() for step in source.steps],
    }
    given = {name: value for name, value in typed.items() if value}
    return {"path": typed["path"], "name": source.name} | source.as_typed() | given


def _reading(found: Preview) -> list[str]:
    counts = found.ledger.counts
    records, merged, utterances = (counts[each] for each in (Count.RECORDS, Count.MERGED, Count.UTTERANCES))
    rows = [
        ("file", found.shard.name + f" (the first of {found.files:,})" * (found.files > 1)),
        ("format", found.format),
    ]
    for reading in found.readings:
        settings = reading.as_typed()
        if reading.preset:
            settings["preset"] += f" ({PRESETS[reading.preset].title})"
        fields = settings.pop("fields", {})
        parts = [*settings.items()]
        for name, value in [*parts[:1], *fields.items(), *parts[1:]]:
            rows.append((name, (", ".join(value) or "none") if isinstance(value, list) else str(value)))
    rows.append(("read", f"{records:,} records; {merged:,} of {utterances:,} utterances merged"))
    for name, count in sorted(counts.items()):
        if count and name.startswith((LEFT_OUT_AS, DROPPED_BY, TURNS_DROPPED_BY)):
            rows.append(("", f"{count:,} {name}"))
    return [
        f"Source {excerpt(found.source.name)}",
        *(f"  {name:<13}{excerpt(value, _WIDTH)}" for name, value in rows),
    ]


def _fields(found: Preview) -> list[str]:
    names = [excerpt(name, _WIDTH // 2) for name in found.fields[:_SHOWN_FIELDS]]
    more = f", and {len(found.fields) - len(names):,} more" * (len(found.fields) > len(names))
    lines = textwrap.wrap(", ".join(names) + more, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return ["Fields that `keep` can name", *(f"  {line}" for line in lines)] if lines else []


def _speakers(found: Preview) -> list[str]:
    lines = [
        f"  {_name(speaker):<24}{_role(speaker):<12}{utterances:>8,}"
        for speaker, utterances in found.speakers.most_common(_SHOWN_SPEAKERS)
    ]
    if len(found.speakers) > _SHOWN_SPEAKERS:
        lines.append(f"  and {len(found.speakers) - _SHOWN_SPEAKERS:,} more")
    unmapped = [speaker for speaker, _ in found.speakers.most_common() if speaker.role == Role.UNKNOWN]
    if unmapped and found.length > 1:
        example = (
            "first: user, second: assistant" if unmapped[0].name is None else f"{_name(unmapped[0])}: user"
        )
        lines.append(f"  Chat format and `targets: assistant` need roles, such as `roles: {{{example}}}`.")
    return ["Speakers, with their roles and numbers of utterances", *lines] if lines else []


def _conversation(found: Preview) -> list[str]:
    lines = [
        f"  {_name(speaker) if speaker.name else _role(speaker, '-')}: {excerpt(text, _WIDTH)}"
        for speaker, text in found.turns
    ]
    if found.length > len(lines):
        lines.append(f"  and {found.length - len(lines):,} more turns")
    return ["First conversation, merged", *(lines or ["  none"])]


def _episodes(found: Preview) -> list[str]:
    lines = []
    for episode in found.episodes[:_SHOWN_EPISODES]:
        sides = _text_episode(episode) if "context" in episode else _chat_episode(episode)
        lines += [*(f"  {name:<14}{text}" for name, text in sides), ""]
    return ["Its first episodes", *(lines[:-1] or ["  none"])]


def _text_episode(episode: dict[str, Any]) -> list[tuple[str, str]]:
    context, continuation = episode_sides(episode)
    ending = "…" * (len(context) > _WIDTH) + excerpt(context[-_WIDTH:], _WIDTH)
    return [("context", ending or "(none)"), ("continuation", excerpt(continuation, _WIDTH))]


def _chat_episode(episode: dict[str, Any]) -> list[tuple[str, str]]:
    """The last message of the prompt, and the completion."""
    earlier, last = episode["prompt"][:-1], episode["prompt"][-1:]
    asked, answer = (excerpt(side, _WIDTH) for side in episode_sides(episode | {"prompt": last}))
    if not earlier:
        return [("prompt", asked or "(none)"), ("completion", answer)]
    return [
        ("prompt", f"({counted(len(earlier), 'message')}, and then)"),
        ("", asked),
        ("completion", answer),
    ]


def _losses(found: Preview) -> list[str]:
    lines = [f"  {plain(line)}" for line in found.losses]
    return ["Episodes of the first conversations", *lines] if lines else []


def _feedback(found: Preview) -> list[str]:
    if found.feedback is None:
        return []
    shards, counts = found.feedback
    if not shards:
        return ["Feedback", "  No file matches its path yet."]
    skipped = counts[Count.FEEDBACK_SKIPPED] + counts[Count.FEEDBACK_UNREADABLE]
    rows = {
        "file": shards[0].name + f" (the first of {len(shards):,})" * (len(shards) > 1),
        "read": f"{counts[Count.FEEDBACK_ROWS]:,} rows: {counts['good']:,} good, {counts['bad']:,} bad, "
        f"{counts['corrected']:,} with a correction" + f", {skipped:,} not used" * bool(skipped),
        "matched": f"{counts['matched']:,} of them, in the records read above",
    }
    return ["Feedback", *(f"  {name:<13}{excerpt(value, _WIDTH)}" for name, value in rows.items())]


def _rejects(found: Preview) -> list[str]:
    rejects = found.ledger.rejects
    lines = [
        f"  {each.line}: {each.reason}: {excerpt(each.detail, _WIDTH)}" for each in rejects[:_SHOWN_REJECTS]
    ]
    return [f"Rejected records: {len(rejects):,}", *lines] if lines else []


def _name(speaker: Speaker) -> str:
    return "(no name)" if speaker.name is None else excerpt(speaker.name, 22)


def _role(speaker: Speaker, otherwise: str = "no role") -> str:
    return otherwise if speaker.role == Role.UNKNOWN else speaker.role.name.lower()
