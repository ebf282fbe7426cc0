"""Printing that treats users' text as text."""

import re

from rich.console import Console

# Control characters, and the marks that would reorder the rest of a line.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """The text with anything that a terminal or a page would act on spelled out as an escape."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def excerpt(text: str, width: int = 100) -> str:
    """The start of the text, on one line."""
    shown = plain(text[:width]).replace("\n", "\\n")
    return shown + "…" if len(text) > width else shown


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup. Pass users' text through `plain` or `excerpt` first."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    """Print a message unwrapped, so that its paths and commands can be copied."""
    console().print(plain(message), soft_wrap=True)


def warn(message: str) -> None:
    console(stderr=True).print(plain(message), soft_wrap=True)
