"""Agents' sessions and traces, against the episodes that they hold. Their text is invented and model-written.

A case lists its `conversations`, or has a pattern that is `never` in an episode and one that is `somewhere`.
With `may_stop`, it is also right to stop with a message that offers a setting or a `reader`.
"""

import json
import re
from pathlib import Path

import pytest

from tests.building import build, configure, read_rows
from tests.reading.support import blocks_of
from tests.reading.test_exports import openings, spelled_chat
from turnmill.cleaning.gather import gather_alone
from turnmill.cleaning.steps import apply_steps
from turnmill.core.blocks import Rows
from turnmill.core.errors import TurnmillError
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.columns import episode_table

TRACES = Path(__file__).parent / "traces"
CASES = json.loads((TRACES / "cases.json").read_text())


def spelled_episode(row):
    return spelled_chat(row) if "prompt" in row else (*row["context"].split("\n"), row["continuation"])


def without_a_job(source, out, **settings):
    config = configure([source], out, **settings)
    for block in blocks_of(config.sources[0]):
        for reject in block.ledger.rejects:  # in so small a file, one is more than `max_rejected` allows
            raise TurnmillError(reject.detail)
        whole = gather_alone(block, config.sources[0]) if isinstance(block, Rows) else block
        episodes = accumulate_episodes(apply_steps(whole, ()), config.episodes, config.split)
        yield from episode_table(episodes).to_pylist()


def with_a_job(source, out, **settings):
    build([source], out, workers=1, **settings)
    return read_rows(out)


@pytest.mark.parametrize("rows_of", [without_a_job, pytest.param(with_a_job, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["source"]["path"])
def test_episodes(case, rows_of, out):
    source = case["source"] | {"path": TRACES / case["source"]["path"]}
    try:
        episodes = {*map(spelled_episode, rows_of(source, out, episodes={"format": case["format"]}))}
    except TurnmillError as stop:
        if not (case.get("may_stop") and re.search(r"`(reader|[\w.]+: [^`]+)", str(stop))):
            raise
        return
    assert episodes
    if "conversations" in case:
        assert episodes == openings(case["conversations"], case["format"] == "chat")
    texts = [" | ".join(each).replace("\n", " ") for each in episodes]
    assert "never" not in case or not any(re.search(case["never"], text) for text in texts)
    assert "somewhere" not in case or any(re.search(case["somewhere"], text) for text in texts)
