"""The report as a reader sees it."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """Each section's `text` and `tables`, as rows of cells, and all `tags` with their attributes."""

    def __init__(self, output):
        super().__init__()
        self.text, self.tables, self.tags = {}, {}, []
        self._section = self._cells = None
        self.feed((output / "report.html").read_text())
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "section":
            self._section = dict(attrs)["id"]
        elif tag == "table":
            self.tables.setdefault(self._section, []).append([])
        elif tag == "tr":
            self.tables[self._section][-1].append([])
        elif tag in ("td", "th"):
            self._cells = self.tables[self._section][-1][-1]
            self._cells.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._cells[-1], self._cells = self._cells[-1].strip(), None

    def handle_data(self, data):
        self.text[self._section] = self.text.get(self._section, "") + data
        if self._cells is not None:
            self._cells[-1] += data


def number(cell):
    return int(cell.replace(",", ""))
