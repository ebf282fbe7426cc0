"""One source: where its shards or messages are, how its records are read, and where its feedback is."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from turnmill.config.base import Names, Settings
from turnmill.config.code import Function
from turnmill.config.private_names import hidden_labels, hidden_paths
from turnmill.config.steps import Steps, StepSettings
from turnmill.storage.files import Files, absolute

LayoutName = Literal["turns", "rows", "tree", "transcript", "pairs", "text"]
History = Literal["context", "targets"]
Dates = Literal["day_first", "month_first", "time_of_day"]

# Before the name of a source, this names its feedback in the records of shards.
FEEDBACK_OF = "feedback of "

# `[]` says that there is no such field, as it does for `id`.
_NameOrNone = Annotated[str, BeforeValidator(lambda given: "" if given in ([], ()) else given)]
# Without a `key`, the feedback is a tracer's, and may name a call, the span around it, or its trace.
# These are the fields of a log that hold the last two. The third is where a nested trace has its id.
TRACE_FIELDS = ("parent_observation_id", "parent_run_id", "observations.1.traceId", "trace_id")


class Fields(Settings):
    """Names of fields in the records. Dots reach into objects."""

    records: str | None = None
    id: Names | None = None
    turns: str | None = None
    speaker: _NameOrNone | None = None
    person: str | None = None  # beside a role, what tells two people of that role apart
    text: str | None = None
    order: Names | None = None  # two where date and time have a column each
    parent: str | None = None
    message_id: str | None = None
    replies: str | None = None
    context: Names | None = None
    continuation: str | None = None
    system: str | None = None
    opening: str | None = None  # a first turn that stands beside the list of the others
    reasoning: str | None = None
    label: _NameOrNone | None = None

    def names(self) -> list[str]:
        """Every field that is named."""
        given = self.model_dump(exclude_none=True).values()
        return [name for each in given for name in ([each] if isinstance(each, str) else each) if name]


class Reading(Settings):
    preset: str | None = None
    layout: Literal["auto", LayoutName] = "auto"
    fields: Fields = Fields()
    dates: Dates | None = None
    history: History | None = None  # what the replies that a logged request resends are
    fill_down: bool = False  # a row without an id belongs to the conversation above it
    ignore: Names = ()  # fields that are only metadata, whatever their names suggest

    def as_typed(self) -> dict[str, Any]:
        """The settings that are not defaults, as a person would write them."""
        settings = self.model_dump(mode="json", exclude_defaults=True)
        fields = {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value or []
            for name, value in settings.get("fields", {}).items()
        }
        return settings | ({"fields": fields} if fields else {})


# One message must never stop a stream, and two that tie in order are read as they would be in one file.
_FIXED_FOR_MESSAGES = {"max_rejected": 1.0, "on_clash": "keep_both", "encoding": "utf-8"}


class Release(Settings):
    """When the utterances of a conversation are let go."""

    end: dict[str, bool | str] = Field(default={"end": True})
    # A count from 1 cannot be told from a count from 0 whose first turn is delayed.
    first_order: int = Field(default=0, ge=0, le=1)
    idle_seconds: float = Field(default=600, gt=0)
    # Pub/Sub sends a lost message again after ten seconds, unless the subscription says otherwise.
    grace_seconds: float = Field(default=15, ge=0)


class PubSub(Release):
    """A subscription whose messages land as shards in the source's folder."""

    subscription: str
    writers: int = Field(default=4, ge=1, le=1000)

    @field_validator("subscription")
    @classmethod
    def _is_full_name(cls, name: str) -> str:
        if not re.fullmatch(r"projects/[a-z][-a-z0-9:.]*[a-z0-9]/subscriptions/[A-Za-z][-\w.~+%]*", name):
            raise ValueError(
                f"should read projects/PROJECT/subscriptions/NAME, not {name!r:.80}. "
                "A topic keeps no messages, so create a subscription to it."
            )
        return name


class Watch(Settings):
    """How `turnmill watch` paces itself."""

    poll_seconds: float | None = Field(default=None, gt=0)
    settle_seconds: float = Field(default=1, ge=0)
    patience_seconds: float = Field(default=30, ge=0)
    refresh_seconds: float = Field(default=60, gt=0)


def for_messages(source: dict[str, Any]) -> dict[str, Any]:
    """The settings of a Pub/Sub source, with those that follow from that. Raises ValueError."""
    for name, fixed in _FIXED_FOR_MESSAGES.items():
        if source.get(name) not in (None, fixed):
            raise ValueError(f"with pubsub, {name} is always {fixed}. Leave it out.")
    path = source.get("path") or ""
    paths = path if isinstance(path, list | tuple) else [path]
    if len(paths) > 1 or re.search(r"[*?]", str(paths[0])):
        raise ValueError(
            "with pubsub, path is the one folder where messages land. Give it without a pattern."
        )
    pubsub = source["pubsub"]
    named = {"subscription": pubsub} if isinstance(pubsub, str) else pubsub
    return source | _FIXED_FOR_MESSAGES | {"pubsub": named}


def _definitions(given: Any, info: ValidationInfo) -> str:
    """The JSON of a list of tools, which is given as a file, as a list, or as that JSON."""
    name = "it"
    try:
        if isinstance(given, str) and given.lstrip().startswith("[{"):
            given = json.loads(given)
        elif isinstance(given, str | os.PathLike):
            name = absolute(os.fspath(given), (info.context or {}).get("folder", ""))
            given = json.loads(Files().read(name))
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror or error}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    listed = given.get("tools") if isinstance(given, dict) else given
    if not (listed and isinstance(listed, list) and all(each and isinstance(each, dict) for each in listed)):
        raise ValueError(f"{name} should hold a list of tool definitions, like the `tools` of a request.")
    return json.dumps(listed, ensure_ascii=False, separators=(",", ":"))


# The definitions themselves, so that they reach every worker, and a dataset can tell when they change.
Tools = Annotated[str, BeforeValidator(_definitions)]


def _paired(given: Any) -> Any:
    names = [given] if isinstance(given, str | int) else given
    return {str(name): name for name in names} if isinstance(names, list | tuple) else given


class Feedback(Settings):
    """Where a source's ratings and corrections are, and which replies they name."""

    path: Names = ()  # by default the logs themselves, whose records then hold the scores
    # Each field of the feedback, and the field of the logs that it must equal. All of them together must.
    key: Annotated[dict[str, str], BeforeValidator(_paired)] = Field(default_factory=dict)
    score: str | None = None
    good_from: float | None = None
    words: dict[str, Literal["good", "bad", "unrated"]] = Field(default_factory=dict)
    correction: str | None = None
    order: str | None = None
    dates: Literal["day_first", "month_first"] | None = None
    name: Names = ()  # of the scores that count, where a tracer has several kinds
    require: bool = False
    encoding: str = "utf-8"

    @model_validator(mode="before")
    @classmethod
    def _from_path_alone(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _says_where(self) -> Self:
        if not all(self.path):
            raise ValueError("path should not be empty")
        if (self.score or self.correction) and not (self.path or self.key):
            raise ValueError("needs a `path`, or the `key` of the logs' own records that hold the scores.")
        return self

    @property
    def has_files(self) -> bool:
        """Whether there is anything to read. `require` alone goes by the ratings in the records."""
        return bool(self.path or self.key)

    @property
    def log_fields(self) -> tuple[str, ...]:
        """The fields that must be read beside the turns."""
        return tuple(self.key.values()) or (TRACE_FIELDS if self.path else ())


class Source(Reading):
    """A source's settings. `layout` and `fields` guide detection, and `readings` skip it."""

    path: Names = Field(min_length=1)
    name: str = ""
    reader: Function | None = None
    readings: tuple[Reading, ...] = ()
    skip: dict[str, bool | str] = Field(default_factory=dict)  # messages and records with one of these values
    roles: dict[str, Literal["user", "assistant", "system", "tool"]] = Field(default_factory=dict)
    keep: Names = ()
    tools: Tools | None = None
    steps: Steps = ()
    feedback: Feedback | None = None
    split: Literal["train", "validation"] | None = None
    html: Literal["words"] | None = None  # a message that is HTML from start to end is read as its words
    encoding: str = "utf-8"
    delimiter: str | None = None
    separator: str | None = Field(default=None, min_length=1)
    speakers: Names = ()
    branches: Literal["best", "all"] = "best"
    on_clash: Literal["fail", "separate", "keep_both"] = "fail"
    max_rejected: float = Field(default=0.05, ge=0, le=1)
    max_conversations: int | None = Field(default=None, ge=1)
    repeat: float = Field(default=1.0, gt=0)
    share: float | None = Field(default=None, gt=0, le=1)
    pubsub: PubSub | None = None
    _decided: tuple[Reading, ...] = PrivateAttr(())
    _shared_masks: tuple[StepSettings, ...] = PrivateAttr(())  # among its config's steps
    _is_trained_on: bool = PrivateAttr(True)

    @model_validator(mode="before")
    @classmethod
    def _suits_messages(cls, given: Any) -> Any:
        return for_messages(given) if isinstance(given, dict) and given.get("pubsub") else given

    @field_validator("path")
    @classmethod
    def _are_not_blank(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        if not all(paths):
            raise ValueError("should not be empty")
        return paths

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, given: str) -> str:
        delimiter = "\t" if given in (r"\t", "tab") else given
        if not re.fullmatch(r"[\t !#-~]", delimiter):
            raise ValueError(f"should be `tab` or one ASCII character other than a quote, not {given!r}")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, UnicodeError):
            raise ValueError(f"{name!r} is not a known encoding. Try utf-8, utf-16 or cp1252.") from None
        return name

    @model_validator(mode="after")
    def _has_one_weight(self) -> "Source":
        if self.share and self.repeat != 1:
            raise ValueError("share sets the source's repeat. Leave out one of the two.")
        return self

    @model_validator(mode="after")
    def _named_after_path(self) -> "Source":
        if not self.name:
            object.__setattr__(self, "name", name_after(self.path[0]))
        return self

    @property
    def wanted(self) -> tuple[str, ...]:
        """The fields that the source's own settings need beside the turns."""
        of_steps = (name for step in self.steps for name in step.fields)
        return tuple(
            dict.fromkeys((*self.keep, *of_steps, *(self.feedback.log_fields if self.feedback else ())))
        )

    @property
    def feedback_files(self) -> "FeedbackFiles | None":
        if not ((feedback := self.feedback) and feedback.has_files):
            return None
        named = filter(None, (*feedback.key, feedback.score, feedback.correction, feedback.order))
        files = FeedbackFiles.model_construct(
            path=feedback.path or self.path,
            name=FEEDBACK_OF + self.name,
            # A table's first line is its header if it has such names.
            fields=Fields(context=(*named, "score", "rating", "value", "run_id", "trace_id")),
            steps=self.steps,
            encoding=feedback.encoding if feedback.path else self.encoding,
            delimiter=None if feedback.path else self.delimiter,
        )
        files._shared_masks = self._shared_masks
        return files

    @property
    def decided(self) -> tuple[Reading, ...]:
        """How the records were found to be read. This is no setting, since later shards may add to it."""
        return self._decided

    def with_decision(self, readings: Iterable[Reading]) -> Self:
        source = self.model_copy()
        source._decided = tuple(readings)
        return source

    @property
    def is_trained_on(self) -> bool:
        """False for an evaluation set, which no check of what a model would learn may stop."""
        return self._is_trained_on

    def as_evaluation_set(self) -> Self:
        source = self.model_copy()
        source._is_trained_on = False
        return source

    def anchored(self, base: str) -> Self:
        """The source with absolute paths, where relative ones start at `base`."""
        return self._with_paths(lambda paths: [absolute(path, base) for path in paths])

    def _with_paths(self, change: Callable[[Sequence[str]], Sequence[str]]) -> Self:
        feedback = self.feedback and self.feedback.model_copy(update={"path": (*change(self.feedback.path),)})
        return self.model_copy(update={"path": (*change(self.path),), "feedback": feedback})

    def under(self, shared_steps: Iterable[StepSettings]) -> Self:
        """The source in a config with these steps. If it is named after its path, they mask its name too."""
        source = self.model_copy()
        source._shared_masks = tuple(step for step in shared_steps if step.HIDES_TEXT)
        usual, hidden = map(name_after, (self.path[0], *source.hidden_paths(self.path[:1])))
        if re.fullmatch(rf"{re.escape(usual)}(-\d+)?", self.name):
            return source.model_copy(update={"name": hidden + self.name.removeprefix(usual)})
        return source

    def hidden_paths(self, paths: Sequence[str]) -> list[str]:
        """Paths or names of the source's files, as the output may hold them."""
        return hidden_paths(paths, partial(self._masked, True)) if self.masks else list(paths)

    def with_masked_tools(self, steps: Iterable[StepSettings]) -> Self:
        tools = self.tools
        for step in steps:
            tools = tools and step.masked_tools(tools)
        return self if tools == self.tools else self.model_copy(update={"tools": tools})

    def recorded(self, **dump_options: Any) -> dict[str, Any]:
        """The source's settings, as the output may hold them."""
        hide = partial(hidden_labels, mask=partial(self._masked, False))
        hidden = {
            "roles": dict(zip(hide([*self.roles]), self.roles.values(), strict=True)),
            "speakers": tuple(hide(self.speakers)),
            "skip": {
                key: hide([each])[0] if isinstance(each, str) else each for key, each in self.skip.items()
            },
        }
        return (
            self.with_masked_tools(self.masks)
            ._with_paths(self.hidden_paths)
            .model_copy(update=hidden)
            .model_dump(mode="json", **dump_options)
        )

    @property
    def masks(self) -> list[StepSettings]:
        return [step for step in (*self.steps, *self._shared_masks) if step.HIDES_TEXT]

    def _masked(self, are_file_names: bool, labels: Sequence[str]) -> Sequence[str]:
        for step in self.masks if labels else ():
            labels = step.masked(labels, are_file_names)
        return labels

    def reading_settings(self) -> dict[str, Any]:
        """The settings that shape this source's episodes, and so cannot change between commits."""
        free = {"path", "name", "max_rejected", "repeat", "share", "pubsub"}
        if self.on_clash == "keep_both":
            free.add("on_clash")  # it only lets through what would have failed
        settings = self.recorded(exclude=free, exclude_defaults=True)
        feedback = settings.pop("feedback", {})
        if "path" in feedback:
            feedback["path"] = "set"  # its files may move, as logs may
        return settings | {f"feedback.{key}": value for key, value in feedback.items()}


class FeedbackFiles(Source):
    """A source's feedback as a source of its own, so that its files are listed and followed as logs are."""

    @property
    def rated(self) -> str:
        """The name of the source whose replies it rates."""
        return self.name.removeprefix(FEEDBACK_OF)


def with_feedback_files(sources: Iterable[Source]) -> dict[str, Source]:
    """By name, all whose files are read: these sources, and then their feedback."""
    sources = [*sources]
    return {each.name: each for each in (*sources, *(source.feedback_files for source in sources)) if each}


def name_after(path: str) -> str:
    """The last part of the path that is not a pattern, without its extensions."""
    plain = [part for part in PurePosixPath(path).parts if not re.search(r"[*?]|^[./]+$", part)]
    return (plain[-1].split(".")[0] if plain else "") or "input"
