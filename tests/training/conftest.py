import pytest

from tests.training.samples import save_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The folder of a small tokenizer with a chat template."""
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
