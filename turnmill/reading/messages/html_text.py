"""The words of a message that is stored as HTML."""

import re
from html.parser import HTMLParser

_BLOCKS = frozenset(["p", "div", "li", "tr", "blockquote", "pre", "h1", "h2", "h3", "h4", "h5", "h6"])
_UNSEEN = ("style", "script", "title")


def html_text(html: str) -> str:
    """A line for each paragraph, and a dash for each item of a list. Plain text stays as it is."""
    if not re.search(r"</\w+>|<(br|img)\b", html):
        return html
    parser = _Words()
    parser.feed(html)
    parser.close()
    return "\n".join(parser.lines).strip()


class _Words(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.lines = [""]
        self._within: str | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in (*_UNSEEN, "pre"):
            self._within = tag
        if tag == "br" or (tag in _BLOCKS and self.lines[-1] not in ("", "- ")):
            self._end_line()
        if tag == "li":
            self.lines[-1] = "- "

    def handle_endtag(self, tag: str) -> None:
        if tag == self._within:
            self._within = None
        if tag in _BLOCKS and self.lines[-1]:
            self._end_line()
        elif tag in ("td", "th"):
            self.handle_data(" ")

    def handle_data(self, data: str) -> None:
        if self._within == "pre":
            self.lines[-1] += data
        elif self._within is None:
            words = re.sub(r"\s+", " ", data)
            self.lines[-1] += words.lstrip() if self.lines[-1][-1:] in ("", " ") else words

    def _end_line(self) -> None:
        self.lines[-1:] = [self.lines[-1].rstrip(), ""]
