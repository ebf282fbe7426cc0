import sys
from typing import NamedTuple

import pytest

from turnmill.pipelines.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def turnmill(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, from a new folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["turnmill", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code, *capsys.readouterr())

    return run
