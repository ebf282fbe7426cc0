import json

import numpy as np
import pytest

from tests.training.samples import build_sample, manifest_steps, save_tokenizer
from turnmill.dataset.fetch import episode_sides, fetch_episodes
from turnmill.dataset.folder import Store


def test_a_packed_step_is_shown_by_the_plans_number_or_the_trainers(turnmill, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    episodes = {
        "format": "chat",
        "tokenizer": save_tokenizer(tmp_path / "tokenizer"),
        "max_tokens": 300,
        "pack": True,
    }
    planned = manifest_steps(build_sample(tmp_path, 6, tools=False, size=2, episodes=episodes))
    listed = [
        json.loads(line) for line in turnmill("batch", "out", "--logged-step", 2, "--json").out.splitlines()
    ]
    assert [each["episode_id"] for each in listed] == planned[1]
    assert len(listed) > 2

    shown = turnmill("batch", "out", "--step", 1).out
    assert shown == turnmill("batch", "out", "--logged-step", 2).out
    assert shown.startswith("Step 1 of plan")
    assert "Trainer logs as step 2" in shown
    last = listed[-1]
    assert f"Slot 1: source logs, conversation {last['conversation_id']}\n" in shown
    shown, _ = shown.split("\nThis is about plan")
    assert shown.splitlines()[-2].split()[:2] == [
        "episode",
        str(last["episode_id"]),
    ]
    assert shown.splitlines()[-1].split()[:3] == [str(last["tokens"]), "tokens", "→"]
    for words in ((), ("--step", 0, "--logged-step", 1), ("--logged-step", 0)):
        assert turnmill("batch", "out", *words).code == 2


@pytest.mark.parametrize("format", ["chat", "text"])
def test_a_listing_builds_only_the_ends_of_contexts(tmp_path, format):
    store = Store(str(build_sample(tmp_path, 40, episodes={"format": format})))
    catalog, shown = store.catalog(), 30
    ids = np.random.default_rng(0).integers(catalog.next_id("train"), size=150)
    whole, cut = (list(fetch_episodes(store, catalog, ids, each)) for each in (None, shown))
    assert [each["episode_id"] for each in whole] == [each["episode_id"] for each in cut] == ids.tolist()
    whole, cut = ([episode_sides(each) for each in episodes] for episodes in (whole, cut))
    assert [(a[-shown - 1 :], b) for a, b in cut] == [(a[-shown - 1 :], b) for a, b in whole]
    assert sum(len(context) for context, _ in cut) < sum(len(context) for context, _ in whole) * 0.7
