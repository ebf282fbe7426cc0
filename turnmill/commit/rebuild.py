"""`run --rebuild`: whether the store can give what a config asks for, and what the commit starts from."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from turnmill.config import Config, Source
from turnmill.config.source import FEEDBACK_OF
from turnmill.core.errors import UsageError
from turnmill.core.ledger import NO_LOSS_BY, Count
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog, SourceRecord
from turnmill.dataset.folder import Store, signature
from turnmill.dataset.funnel import funnel_sums
from turnmill.dataset.recipe import Recipe, differences
from turnmill.sources.changes import unread_fields, with_feedback_as
from turnmill.sources.parts import Part, Workload
from turnmill.sources.rebuild_input import StoredPart, stored_contents

# The settings of a source that apply after it is read.
_APPLIED_LATER = (
    "keep",
    "split",
    "max_conversations",
    "roles",
    "tools",
    "feedback.good_from",
    "feedback.require",
)


def with_record_sources(config: Config, catalog: Catalog | None) -> Config:
    """The config with the sources that pipelines appended, unless only those have their steps' code."""
    added = [
        record.source.under(config.steps)
        for name, record in (catalog.sources.items() if catalog else ())
        if record.seen and name not in config.sources_by_name and not record.source.steps
    ]
    return config.model_copy(update={"sources": (*config.sources, *added)})


def rebuild_start(config: Config, catalog: Catalog | None) -> Catalog:
    """The catalog with no episode yet. It still knows the shards that were read, and their counts."""
    if catalog is None:
        raise UsageError(f"--rebuild starts from a dataset, and {config.output} has none yet. Leave it out.")
    if problems := list(dict.fromkeys(_problems(config, catalog))):
        raise UsageError(
            f"--rebuild cannot give what the config asks of {config.output}, so nothing was changed: "
            f"{'; '.join(problems)}. Change that back, or read the logs again with --overwrite."
        )
    recipes = {source.name: Recipe.of_config(config, source) for source in config.sources}
    sources, shards = dict(catalog.sources), catalog.shards
    for name in sources.keys() & recipes.keys():
        if len(recipes[name].steps) > len(sources[name].steps):
            # Its text has not been through the new steps. A later run lists it again.
            shards = tuple(replace(each, unfinished=None) if each.source == name else each for each in shards)
        sources[name] = replace(
            sources[name],
            settings=config.sources_by_name[name].recorded(),
            counts=_counts_that_stay(catalog, name),
            reasons={},
            steps=recipes[name].steps,
        )
    _, episodes, split = next(iter(recipes.values()))
    return Catalog(
        FORMAT_VERSION,
        catalog.commit,
        config.recorded() | {"episodes": episodes, "split": split},
        kept=config.kept,
        sources=sources,
        shards=shards,
        earlier_shards=catalog.earlier_shards,
        removals=catalog.removals,
    )


def with_stored_parts(
    workload: Workload, store: Store, config: Config, catalog: Catalog, settings_hash: str
) -> Workload:
    """What is stored is read first, and then the new shards."""
    parts: list[Part] = []
    for source in config.sources:
        if (record := catalog.sources.get(source.name)) and record.counts:
            has_new_steps = len(Recipe.of_config(config, source).steps) > len(record.steps)
            about = (
                len(record.steps),
                _has_rows(catalog, source.name),
                has_new_steps,
                _new_roles(source, record),
            )
            for content in stored_contents(store, catalog, source.name):
                name = signature(settings_hash, len(parts), content)
                parts.append(Part(len(parts), name, source.name, (), StoredPart(store, content, *about)))
    for stored in (each for each in catalog.feedback if FEEDBACK_OF + each.source in config.inputs):
        name, steps_done = (
            signature(settings_hash, len(parts), stored),
            len(catalog.sources[stored.source].steps),
        )
        again = StoredPart(store, stored, steps_done, has_rows=False, has_new_steps=False, new_roles={})
        parts.append(Part(len(parts), name, FEEDBACK_OF + stored.source, (), again))
    new = (part._replace(number=len(parts) + part.number) for part in workload.parts)
    return workload._replace(parts=(*parts, *new))


def _problems(config: Config, catalog: Catalog) -> Iterator[str]:
    if "sources" not in catalog.config:
        yield "it was built by a pipeline that did not record its steps"
    for name, record in catalog.sources.items():
        if source := config.sources_by_name.get(name):
            yield from _source_problems(config, catalog, source, record) if record.counts else ()
        elif catalog.holds_text_of(name):
            yield f"it holds the source {name!r}, which the config must list, even if its files are gone"


def _source_problems(config: Config, catalog: Catalog, source: Source, record: SourceRecord) -> Iterator[str]:
    name = source.name
    for field in unread_fields(config, source, record):
        yield f"source {name!r} was read without the field {field!r}"
    before, now = (
        {key: value for key, value in each.reading_settings().items() if key not in _APPLIED_LATER}
        for each in (record.source, source)
    )
    for change in differences("", before, with_feedback_as(before, now, source, catalog)):
        yield f"source {name!r} was read with another {change}"
    stored, given = record.source.feedback, source.feedback
    if stored and given and stored.good_from is not None and given.good_from is None:
        yield f"source {name!r} was read with `feedback.good_from`, which its stored scores may need"
    added, roles = _new_roles(source, record), {*source.roles.items(), *source.recorded()["roles"].items()}
    if not roles >= record.source.roles.items() or "tool" in added.values() or (added and record.steps):
        yield f"the turns of source {name!r} were merged or put through steps under other roles"
    steps = Recipe.of_config(config, source).steps
    for number, step in enumerate(record.steps):
        if number >= len(steps) or steps[number].checksum != step.checksum:
            yield (
                f"what the step {step.name} masked, changed or dropped was never stored, so it must stay as "
                "it is, with new steps after it"
            )
            break
    short = record.counts.get(Count.SHORT, 0)
    if short and config.episodes.min_turns < catalog.settings.min_turns and not _has_rows(catalog, name):
        yield (
            f"{short:,} conversations of source {name!r} were too short for min_turns: "
            f"{catalog.settings.min_turns}, and were not stored"
        )


def _new_roles(source: Source, record: SourceRecord) -> dict[str, str]:
    known, hidden = record.source.roles.keys(), source.recorded()["roles"]
    pairs = zip(source.roles.items(), hidden, strict=True)
    return {speaker: role for (speaker, role), label in pairs if not known & {speaker, label}}


def _has_rows(catalog: Catalog, source: str) -> bool:
    return any(record.source == source for record in catalog.rows)


def _counts_that_stay(catalog: Catalog, source: str) -> dict[str, int]:
    """Stored rows are put in order again, so all that was counted from there on goes."""
    counts = Counter(catalog.sources[source].counts)
    del counts[Count.CALLS_WITHOUT_TOOLS]
    if _has_rows(catalog, source):
        counts[Count.RECORDS_USED.value] += counts.pop(Count.LATE, 0) + counts.pop(Count.REPEATED_ROWS, 0)
        _, utterances, conversations, *_ = funnel_sums(counts)
        names = [name for each in (utterances, conversations) for _, name, _ in each.lines()]
        names += [name for name in counts if name.startswith(NO_LOSS_BY)]
        for name in (*names, Count.SYSTEM_REPLIES, Count.ASSISTANT_TURNS):
            del counts[name]
    return dict(counts)
