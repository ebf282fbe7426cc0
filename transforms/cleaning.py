"""The built-in steps. The keywords of each are its settings in a config.

In: `Conversations` blocks or records, bounded or not. Out: blocks of merged turns.
"""

from collections.abc import Callable
from typing import Any

from turnmill.transforms.steps import ApplySteps, as_function


class Mask(ApplySteps):
    """Hides private data: `Mask()`, or with `kinds`, `patterns`, `style`, `allow` and a `python` function."""

    def __init__(self, *, python: Callable[[str], str] | str | None = None, **settings: Any) -> None:
        super().__init__([{"mask": settings | {"python": python and as_function(python)}}])


class Replace(ApplySteps):
    """Rewrites each match of a pattern: `Replace("colour", "color")`. Beam YAML names the second `with`."""

    def __init__(self, pattern: str, replacement: str = "", **settings: Any) -> None:
        super().__init__([{"replace": {"pattern": pattern, "with": replacement} | settings}])


class Drop(ApplySteps):
    """Drops each conversation that has a certain turn: `Drop(role="assistant", matches="as an AI")`.

    Metrics: "dropped by NAME".
    """

    def __init__(self, **conditions: Any) -> None:
        super().__init__([{"drop": conditions}])


class Only(ApplySteps):
    """Drops each conversation that lacks a certain turn: `Only(where={"reward": 1})`.

    Metrics: "dropped by NAME".
    """

    def __init__(self, **conditions: Any) -> None:
        super().__init__([{"only": conditions}])


class NoLoss(ApplySteps):
    """Keeps certain turns as context only: `NoLoss(role="assistant", shorter_than=3)`."""

    def __init__(self, **conditions: Any) -> None:
        super().__init__([{"no_loss": conditions}])


class SystemPrompt(ApplySteps):
    """Opens each dialogue and pair with this system prompt, in place of its own."""

    def __init__(self, text: str, name: str | None = None) -> None:
        super().__init__([{"system_prompt": text, "name": name}])
