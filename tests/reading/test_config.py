import pytest

from tests.reading.support import write
from turnmill.config import load_config
from turnmill.core.errors import UsageError


def load(folder, text):
    return load_config(str(write(folder, "job.yaml", text)))


def test_values_mean_what_was_typed(tmp_path):
    config = load(
        tmp_path,
        r"""
        sources:
          - path: 2024-13-45
            name: 1.10
            roles: {true: user, No: assistant, 01: tool}
            delimiter: \t
            repeat: 1.50
        output: 2024_01
        batches: {seed: 010}
        """,
    )
    (source,) = config.sources
    assert (source.path, config.output) == ((f"{tmp_path}/2024-13-45",), f"{tmp_path}/2024_01")
    assert (source.name, source.delimiter, source.repeat, config.batches.seed) == ("1.10", "\t", 1.5, 10)
    assert source.roles == {"true": "user", "No": "assistant", "01": "tool"}


@pytest.mark.parametrize(
    ("sources", "problem"),
    [
        ("[{path: a, split: dev}]", "sources[0].split: should be 'train' or 'validation', not 'dev'"),
        ("[{path: ''}]", "sources[0].path: should not be empty"),
        ("[]", "sources: should not be empty"),
    ],
)
def test_one_mistake_gets_one_line(tmp_path, sources, problem):
    with pytest.raises(UsageError) as caught:
        load(tmp_path, f"output: out\nsources: {sources}")
    assert str(caught.value) == f"{tmp_path}/job.yaml: {problem}"
