"""The settings of a whole job."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from turnmill.config.base import Names, Settings
from turnmill.config.code import Function
from turnmill.config.overlap import OverlapSettings, ProtectedSets, Similarity
from turnmill.config.source import Source, Watch, with_feedback_files
from turnmill.config.steps import Steps
from turnmill.core.errors import UsageError
from turnmill.storage.files import is_remote

# The episode columns that Turnmill writes itself, in either format.
OWN_COLUMNS = (
    "episode_id", "context", "continuation", "prompt", "completion", "tools", "kind", "bytes", "tokens",
    "source", "conversation_id", "turn", "shard", "record", "is_padding",
)  # fmt: skip


def require_distinct_columns(sources: Iterable[Source]) -> None:
    """Refuse a kept field whose column would clash with another. SQL engines compare names without case."""
    spellings: dict[str, str] = {}
    for source in sources:
        for name in source.keep:
            if name.lower() in OWN_COLUMNS:
                clash = "is the name of one of Turnmill's own columns"
            elif (other := spellings.setdefault(name.lower(), name)) != name:
                clash = f"differs only in case from the kept field {other!r}"
            else:
                continue
            raise UsageError(
                f"source {source.name!r} keeps {name!r}, which {clash}. "
                "Remove it from keep, or rename the field in the data."
            )


class EpisodeSettings(Settings):
    format: Literal["text", "chat"] = "text"
    targets: Literal["all", "assistant"] = "all"
    min_turns: int = Field(default=2, ge=1)
    max_context_turns: int | None = Field(default=None, ge=1)
    max_per_continuation: int | None = Field(default=None, ge=1)
    tokenizer: str | None = None
    tokenizer_checksum: str | None = None  # filled in at launch
    max_tokens: int | None = Field(default=None, ge=2)
    overflow: Literal["drop", "window"] | None = None  # unset, as the dataset has it, or else by the format
    pack: bool | Literal["tree"] = False
    chat_template: str | None = None  # a file, whose text takes its place at launch
    fast_tokens: bool = True  # changes no result

    @field_validator("pack", mode="wrap")
    @classmethod
    def _names_every_choice(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(f"should be tree, true or false, not {given!r:.80}") from None

    @model_validator(mode="after")
    def _tokens_can_be_counted(self) -> Self:
        for name in ("max_tokens", "pack", "chat_template"):
            if getattr(self, name) and not self.tokenizer:
                raise ValueError(
                    f"{name} needs a tokenizer. Set tokenizer to a Hugging Face name or a folder."
                )
        if self.pack and not self.max_tokens:
            raise ValueError("pack needs max_tokens, the size of a row. Set it to a length such as 2048.")
        if self.chat_template and self.format != "chat":
            raise ValueError("chat_template has no use in text format. Set format to chat.")
        return self

    def with_overflow(self, earlier: "EpisodeSettings | None" = None) -> Self:
        """The settings with `overflow` decided. `earlier` are those of the dataset that they add to."""
        by_format = "drop" if self.format == "chat" else "window"
        return self.model_copy(
            update={"overflow": self.overflow or (earlier and earlier.overflow) or by_format}
        )

    @property
    def template_file(self) -> str | None:
        """`chat_template`, unless it is the text of one."""
        return None if "{{" in (self.chat_template or "") else self.chat_template

    @property
    def assistant_only(self) -> bool:
        return self.targets == "assistant" or self.format == "chat"


class SplitSettings(Settings):
    validation: float = Field(default=0.0, ge=0, lt=1)
    by: Names = ()


class BatchSettings(Settings):
    size: int = Field(default=64, ge=1)
    epochs: int = Field(default=1, ge=1)
    passes_per_epoch: int = Field(default=1, ge=1)
    seed: int = 0
    replay: float | None = Field(default=None, ge=0)


class ExposureSettings(Settings):
    evaluation_batches: int = Field(default=5, ge=0)
    cell: Names = ()
    candidate: Names = ()
    possible: str | None = None


class Config(Settings):
    sources: tuple[Source, ...] = Field(min_length=1)
    output: str = Field(min_length=1)
    steps: Steps = ()
    episodes: EpisodeSettings = EpisodeSettings()
    split: SplitSettings = SplitSettings()
    near_duplicates: Similarity | None = None
    protect: ProtectedSets = ()
    batches: BatchSettings = BatchSettings()
    exposure: ExposureSettings = ExposureSettings()
    watch: Watch = Watch()
    beam: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _sources_fit_together(self) -> Self:
        object.__setattr__(self, "sources", tuple(source.under(self.steps) for source in self.sources))
        for name, uses in Counter(
            each.name for own in self.sources for each in (own, own.feedback_files) if each
        ).items():
            if uses > 1:
                raise ValueError(f"{uses} sources are named {name!r}. Give each its own name.")
        require_distinct_columns(self.sources)
        shares = [source.share for source in self.sources if source.split != "validation"]
        if (total := round(sum(filter(None, shares)), 9)) > 1 or (total == 1 and None in shares):
            raise ValueError(
                f"The shares of the sources add up to {total:g}. Lower them to 1 in all, or to less where "
                "some source has no share."
            )
        return self

    @classmethod
    def without_sources(cls, settings: dict[str, Any], where: str = "") -> Self:
        """The config of a change that reads no file, which a config file cannot ask for."""
        config = cls.parse(settings | {"sources": [{"path": "none"}]}, where)
        return config.model_copy(update={"sources": ()})

    @property
    def sources_by_name(self) -> dict[str, Source]:
        return {source.name: source for source in self.sources}

    @property
    def inputs(self) -> dict[str, Source]:
        """By name, the sources and their feedback."""
        return with_feedback_files(self.sources)

    @property
    def overlap(self) -> OverlapSettings:
        return OverlapSettings(near_duplicates=self.near_duplicates, protect=self.protect)

    @property
    def kept(self) -> tuple[str, ...]:
        """The fields that become episode columns."""
        return tuple(dict.fromkeys(name for source in self.sources for name in source.keep))

    @property
    def paths(self) -> list[str]:
        """Every path that workers open."""
        tokenizer, template = self.episodes.tokenizer or "", self.episodes.template_file or ""
        return [
            *(path for source in self.inputs.values() for path in source.path),
            *(path for each in self.protect for path in each.path),
            self.output,
            *([self.exposure.possible] if self.exposure.possible else []),
            # Otherwise it is a name on Hugging Face.
            *([tokenizer] if os.path.isabs(tokenizer) or is_remote(tokenizer) else []),
            *([template] if is_remote(template) else []),
        ]

    @property
    def has_own_code(self) -> bool:
        """Whether a step or a source names a function of the user's."""
        steps = (*self.steps, *(step for source in self.sources for step in source.steps))
        return any(isinstance(value, Function) for each in (*self.sources, *steps) for _, value in each)

    def recorded(self) -> dict[str, Any]:
        """The settings for dataset.json, without `beam`, which may hold credentials, `watch` and `output`."""
        settings = self.model_dump(mode="json", exclude={"beam", "watch", "output"})
        return settings | {"sources": [source.recorded() for source in self.sources]}

    def wanted(self, source: Source) -> tuple[str, ...]:
        """The fields to read beside the turns of `source`."""
        split_by = () if source.split else self.split.by
        of_steps = (name for step in self.steps for name in step.fields)
        of_pool = (*self.exposure.cell, *self.exposure.candidate)
        return tuple(dict.fromkeys((*source.wanted, *split_by, *of_steps, *of_pool)))
