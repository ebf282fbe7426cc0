import pytest

from turnmill.reading.formats.shard_file import ShardFile


@pytest.fixture
def tiny_batches(monkeypatch):
    """Cut every file into chunks of a few bytes, so that small files cross many boundaries."""
    chunks = ShardFile.chunks

    def in_pieces(*arguments, **keywords):
        for chunk in chunks(*arguments, **keywords):
            yield from (chunk[start : start + 97] for start in range(0, len(chunk), 97))

    monkeypatch.setattr(ShardFile, "chunks", in_pieces)
