"""Where a source's ratings and corrections are, and which replies they name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from turnmill.config.base import Names, Settings

# Without a `key`, the feedback is a tracer's, and may name a call, the span around it, or its trace.
# These are the fields of a log that hold the last two. The third is where a nested trace has its id.
TRACE_FIELDS = ("parent_observation_id", "parent_run_id", "observations.1.traceId", "trace_id")


def _paired(given: Any) -> Any:
    names = [given] if isinstance(given, str | int) else given
    return {str(name): name for name in names} if isinstance(names, list | tuple) else given


class Feedback(Settings):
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
