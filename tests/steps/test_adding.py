"""The step that docs/development.md adds works as it says there."""

import re
import sys
from pathlib import Path
from types import ModuleType

from pydantic import Field

from tests.building import build, chat, read_pairs, write_messages
from turnmill import Exposure
from turnmill.cleaning.steps import Step, StepOutput
from turnmill.config.steps import STEPS
from turnmill.core.blocks import Turns


def test_one_file_and_one_line_give_a_step_with_a_reason_of_its_own(logs, out, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/development.md").read_text()
    module = ModuleType("turnmill.cleaning.steps.max_turns")
    vars(module).update(Field=Field, Step=Step, StepOutput=StepOutput, Turns=Turns)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"```py\n(class MaxTurns.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(STEPS, "max_turns", "turnmill.cleaning.steps.max_turns:MaxTurns")

    write_messages(logs / "a.jsonl", [chat("a", "b"), chat("c", "d", "e")])
    assert build([logs], out, steps=[{"max_turns": 2}]).counts["dropped by max_turns"] == 1
    assert read_pairs(out) == [("a", "b")]
    assert Exposure(out).conversation("c1")["rejects"][0]["reason"] == "dropped by max_turns"
    assert "dropped by max_turns" in (out / "report.html").read_text()
