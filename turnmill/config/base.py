"""What all settings share: they are checked when made, and a mistake gets a plain message."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from turnmill.core.errors import UsageError

Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str | int) else v)]

# By pydantic's type of error, where its own words are not plain.
_WORDINGS = {
    "missing": "is required",
    "value_error": "{ctx[error]}",
    "too_short": "should not be empty",
    "string_too_short": "should not be empty",
    "model_type": "should be a mapping of settings, not {input!r:.80}",
    "tuple_type": "should be a list, not {input!r:.80}",
}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Any, where: str = "", **context: Any) -> Self:
        """The settings from plain values, or a UsageError that names each mistake.

        `folder` is where users' own files lie. `is_stored` marks a dataset's settings, which load no code.
        """
        try:
            return cls.model_validate(given, context=context)
        except ValidationError as error:
            # A list whose only item is wrong is also reported as too short.
            own = (each for each in error.errors() if not (each["type"] == "too_short" and each["input"]))
            problems = "\n".join(map(_describe, own))
            raise UsageError(f"{where}: {problems}" if where else problems) from None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key not in fields:
                raise ValueError(unknown("key", key, fields, "The keys here are"))
            annotation = fields[key].annotation
            if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
                raise ValueError(
                    f"{key} cannot be true or false. YAML reads yes, no, on and off so: quote text."
                )
        # A key with nothing after it reads as null in YAML, and means the default.
        return {key: value for key, value in given.items() if value is not None}


def unknown(noun: str, given: Any, known: Collection[str], listing: str) -> str:
    close = difflib.get_close_matches(str(given).lower(), known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"{listing}: {', '.join(known)}."
    return f"unknown {noun} {given!r}. {advice}"


def _describe(problem: Any) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    wording = _WORDINGS.get(problem["type"], "{msg}, not {input!r:.80}")
    message = wording.format_map(problem | {"msg": problem["msg"].removeprefix("Input ")})
    return f"{place.lstrip('.')}: {message}" if place else message
