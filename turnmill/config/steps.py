"""The `steps` of a config. What each one does is in `turnmill.cleaning.steps`."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import xxhash
from pydantic import Field, PlainValidator, ValidationInfo

from turnmill.config.base import Settings, unknown
from turnmill.config.code import Function
from turnmill.core.errors import UsageError

# A step's module is imported when a config names it.
STEPS = {
    "mask": "turnmill.cleaning.steps.mask:MaskStep",
    "replace": "turnmill.cleaning.steps.built_in:ReplaceStep",
    "drop": "turnmill.cleaning.steps.built_in:DropStep",
    "only": "turnmill.cleaning.steps.built_in:OnlyStep",
    "no_loss": "turnmill.cleaning.steps.built_in:NoLossStep",
    "system_prompt": "turnmill.cleaning.steps.built_in:SystemPromptStep",
    "python": "turnmill.cleaning.steps.python:PythonStep",
}


class StepRecord(NamedTuple):
    """What a dataset knows of a step: enough to tell a change, and nothing of its patterns or code."""

    name: str
    checksum: str  # empty for what happened in a pipeline where Turnmill could not see it
    is_own: bool = False  # it is one of the source's own `steps`
    allowed: tuple[str, ...] = ()  # what a mask was told to leave, of which no run should warn


class StepSettings(Settings):
    KIND: ClassVar[str]
    VALUE: ClassVar[str | None] = None  # the setting that a bare value stands for, as in `python: a.py:f`
    HIDES_TEXT: ClassVar[bool] = False  # so it has `masked` and `on_read`

    name: str | None = Field(default=None, min_length=1, max_length=60)

    @property
    def label(self) -> str:
        """The name under which the step's drops are counted."""
        return self.name or self.KIND

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields of a record that the step reads, which need not be kept."""
        return ()

    @property
    def allowed(self) -> tuple[str, ...]:
        """The values that look private, and that its user has declared public."""
        return ()

    def masked(self, labels: Sequence[str], are_file_names: bool) -> Sequence[str]:
        """For a step that hides text. A dataset also records files' names, and settings that name people."""
        return labels

    def masked_tools(self, tools: str) -> str:
        """For a step that hides text. A source may give the JSON of its tools, which no record holds."""
        return tools

    @property
    def checksum(self) -> str:
        settings = self.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode([self.KIND, settings], order="sorted"))

    def as_typed(self) -> dict[str, Any]:
        """The step as a config would give it."""
        settings = self.model_dump(mode="json", exclude={"name"}, exclude_defaults=True, by_alias=True)
        settings |= {key: value.typed for key, value in self if isinstance(value, Function)}
        typed = {self.KIND: settings[self.VALUE] if self.VALUE and [*settings] == [self.VALUE] else settings}
        return typed | ({"name": self.name} if self.name else {})


def _step(given: Any, info: ValidationInfo) -> StepSettings:
    if isinstance(given, StepSettings):
        return given
    item = {given: None} if isinstance(given, str) else {"python": given} if callable(given) else given
    if not isinstance(item, dict) or len(item.keys() - {"name"}) != 1:
        raise ValueError("should be one step, such as `python: clean.py:tidy`. Start each step with a dash.")
    (kind,) = item.keys() - {"name"}
    if kind not in STEPS:
        raise ValueError(unknown("step", kind, STEPS, "The steps are"))
    step: type[StepSettings] = resolve_name(STEPS[kind])
    settings = {} if item[kind] is None else item[kind]
    if not isinstance(settings, dict) and step.VALUE:
        settings = {step.VALUE: settings}
    if isinstance(settings, dict) and "name" in item:
        settings = settings | {"name": item["name"]}
    try:
        return step.parse(settings, kind, **(info.context or {}))
    except UsageError as error:
        raise ValueError(str(error)) from None


# Left out of every dump, since a pattern may spell out what it hides.
Steps = Annotated[tuple[Annotated[StepSettings, PlainValidator(_step)], ...], Field(exclude=True)]
