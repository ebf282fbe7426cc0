import json

from tests.training.samples import build_sample, manifest_steps, save_tokenizer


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
