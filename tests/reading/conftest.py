import pytest

from turnmill.reading.formats.stored import Stored


@pytest.fixture
def tiny_batches(monkeypatch):
    """Cut every file into chunks of a few bytes, so that small files cross many boundaries."""
    chunks = Stored.chunks

    def in_pieces(*arguments, **keywords):
        for chunk in chunks(*arguments, **keywords):
            yield from (chunk[start : start + 97] for start in range(0, len(chunk), 97))

    monkeypatch.setattr(Stored, "chunks", in_pieces)
