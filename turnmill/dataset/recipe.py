"""What shapes a source's episodes after reading. It is the same in every commit of a dataset."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from turnmill.cleaning.steps import step_records
from turnmill.config import Config, EpisodeSettings, Source, SplitSettings
from turnmill.config.steps import StepRecord
from turnmill.core.errors import UsageError
from turnmill.core.ledger import CHANGED_BY, DROPPED_BY
from turnmill.core.terminal import excerpt
from turnmill.dataset.catalog import Catalog
from turnmill.episodes.block import Episodes

# Whatever was done to a pipeline's own records before they were read is out of sight.
OWN_RECORDS = StepRecord("a pipeline's own records", "")
# Beam labels a lambda by its file and line, which any edit of the program may change.
_LAMBDA_PLACE = re.compile(r"(?<=<lambda) at [^>]*")
_CHANGING_NOTHING = {"Reshuffle", "Flatten"}


class Recipe(NamedTuple):
    steps: tuple[StepRecord, ...]
    episodes: dict[str, Any]
    split: dict[str, Any]

    @classmethod
    def of(cls, steps: Sequence[StepRecord], episodes: EpisodeSettings, split: SplitSettings) -> Self:
        return cls(tuple(steps), episodes.model_dump(mode="json"), split.model_dump(mode="json"))

    @classmethod
    def of_block(cls, block: Episodes) -> Self:
        return cls.of(block.steps, block.settings, block.split)

    @classmethod
    def of_config(cls, config: Config, source: Source) -> Self:
        own = step_records(source.steps, is_own=True)
        steps = (*own, *step_records(config.steps, earlier=own))
        return cls.of(steps, config.episodes, config.split)


def effective_steps(
    applied: Sequence[StepRecord], counts: Container[str], recorded: Sequence[StepRecord]
) -> tuple[StepRecord, ...]:
    """The steps to record for a source. Another's transform is one only once it has changed some block."""
    unseen = [step for step in recorded if not step.checksum]
    steps = [
        step
        for step in applied
        if step.checksum
        or step in (OWN_RECORDS, *unseen)
        or any(prefix + step.name in counts for prefix in (CHANGED_BY, DROPPED_BY))
    ]
    return (*steps, *(step for step in unseen if step not in steps))


def require_same_recipes(recipes: Mapping[str, Recipe], catalog: Catalog, output: str) -> None:
    """Refuse to add episodes that were made in another way than the committed ones."""
    if not catalog.commit:
        return
    if "sources" not in catalog.config:
        raise UsageError(
            f"{output} was built by a pipeline that did not record its steps, so what they hid or dropped "
            "could come back. Build it again, with that pipeline or in a new output folder."
        )
    episodes, split = catalog.settings.model_dump(mode="json"), catalog.split.model_dump(mode="json")
    changed = []
    for name, recipe in recipes.items():
        overflow = recipe.episodes["overflow"] or episodes["overflow"]
        changed += differences("episodes.", episodes, recipe.episodes | {"overflow": overflow})
        changed += differences("split.", split, recipe.split)
        changed += _step_differences(name, recipe.steps, catalog)
    refuse_changes(list(dict.fromkeys(changed)), output)


def refuse_changes(changed: Sequence[str], output: str) -> None:
    if changed:
        raise UsageError(
            f"{output} was built with other settings. Changed: {'; '.join(changed)}. "
            "Change them back, apply them to the stored conversations with --rebuild, read the logs again "
            "with --overwrite, or name a new output folder."
        )


def differences(prefix: str, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{prefix}{key} (was {_shown(before, key)}, is {_shown(now, key)})"
        for key in before | now
        if before.get(key) != now.get(key) and key != "fast_tokens"
    ]


def _shown(settings: dict[str, Any], key: str) -> str:
    return excerpt(str(settings.get(key, "not set")), 200)  # a chat template is pages long


def _step_differences(source: str, steps: Sequence[StepRecord], catalog: Catalog) -> Iterator[str]:
    """A new source may bring steps of its own, but must go through those that the others did."""
    read = {name: record.steps for name, record in catalog.sources.items() if record.counts}
    if source in read:
        allowed = [list(read[source])]
    else:
        steps = [step for step in steps if not step.is_own]
        allowed = [[step for step in each if not step.is_own] for each in read.values()]
    if not allowed or any(_repeats(each, steps) for each in allowed):
        return
    before = allowed[0]
    if [step.name for step in before] == [step.name for step in steps]:
        edited = (new.name for old, new in zip(before, steps, strict=True) if old.checksum != new.checksum)
        yield f"steps (the settings or code of {', '.join(edited)})"
    else:
        is_repeatable = all(step.checksum for step in before)
        advice = (
            ""
            if is_repeatable
            else ", and only the pipeline that built it can repeat them, under the same labels"
        )
        applied = [step for step in steps if step != OWN_RECORDS]
        yield f"steps (were {_listed(before)}, are {_listed(applied)}{advice})"


def _repeats(before: Sequence[StepRecord], now: Sequence[StepRecord]) -> bool:
    """The code of users' own transforms cannot be compared, so they are known by their labels."""

    def checksums(steps: Sequence[StepRecord]) -> list[str]:
        return [step.checksum for step in steps if step.checksum]

    def labels(steps: Sequence[StepRecord]) -> set[str]:
        names = (_LAMBDA_PLACE.sub("", step.name) for step in steps if not step.checksum)
        return {label for name in names for label in name.split(" | ")} - _CHANGING_NOTHING

    return checksums(before) == checksums(now) and labels(before) <= labels(now)


def _listed(steps: Sequence[StepRecord]) -> str:
    return f"[{', '.join(step.name for step in steps)}]" if steps else "none"
