"""TRL's DPO and KTO trainers take the exports of rated replies as they are."""

import math

import pytest

from tests.building import build
from tests.cli.test_export_preferences import assistant, calling, talk, user
from tests.training.samples import TOOLS, save_model, write_records
from turnmill.training.export import ExportFormat, export_dataset

pytestmark = pytest.mark.torch
pytest.importorskip("torch")

import datasets  # noqa: E402
import trl  # noqa: E402

from tests.training.families import QUIET  # noqa: E402

MESSAGES = datasets.List(datasets.Json())
TRAINERS = {
    "preference": (trl.DPOTrainer, trl.DPOConfig, {"chosen": MESSAGES, "rejected": MESSAGES}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, {"completion": MESSAGES, "label": datasets.Value("bool")}),
}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rated")
    result = {"role": "tool", "content": "2024"}
    rated = [
        talk("tea please", assistant("ready", rating="thumbs_up")),
        talk("tea please", assistant("thanks", rating="thumbs_down")),
    ]
    ranked = [
        {
            "prompt": [user("order")],
            "chosen": [calling("tea")],
            "rejected": [assistant("is")],
            "tools": TOOLS,
        },
        {
            "prompt": [user("coffee"), calling("coffee"), result],
            "chosen": [assistant("2024")],
            "rejected": [calling("jam")],
            "tools": TOOLS,
        },
    ]
    sources = [write_records(folder / "rated.jsonl", rated), write_records(folder / "ranked.jsonl", ranked)]
    build(sources, folder / "out", workers=1, episodes={"format": "chat"})
    return folder / "out"


@pytest.mark.parametrize("format", TRAINERS)
@pytest.mark.parametrize("is_typed", [True, False])
def test_the_trainer_takes_a_step_on_replies_with_tool_calls(tmp_path, output, tokenizer, format, is_typed):
    trainer_type, config_type, columns = TRAINERS[format]
    export_dataset(str(output), ExportFormat(format), str(tmp_path / "export"))
    features = datasets.Features({"prompt": MESSAGES, **columns, "tools": datasets.Value("string")})
    lines = datasets.load_dataset(
        str(tmp_path / "export"), features=features if is_typed else None, cache_dir=str(tmp_path / "cache")
    )["train"]
    assert len(lines) == (3 if format == "preference" else 6)
    args = config_type(
        str(tmp_path),
        per_device_train_batch_size=len(lines),
        max_steps=1,
        max_length=None,
        learning_rate=0.01,
        **QUIET,
    )
    trainer = trainer_type(save_model(tmp_path / "model", tokenizer), args=args, train_dataset=lines)

    def decoded(*names):
        found = (
            ids
            for name in names
            if name in trainer.train_dataset.features
            for ids in trainer.train_dataset[name]
        )
        return "".join(map(trainer.processing_class.decode, found))

    prompts, replies = decoded("prompt_ids"), decoded("chosen_ids", "rejected_ids", "completion_ids")
    assert "The price of a drink." in prompts
    assert '"arguments": {"drink": "coffee"}' in prompts
    assert all(f'"arguments": {{"drink": "{drink}"}}' in replies for drink in ("tea", "jam"))
    before = trainer.model.lm_head.weight.clone()
    # At the first step the model equals its reference.
    assert trainer.train().training_loss == pytest.approx(
        math.log(2) if format == "preference" else 0.5, abs=1e-3
    )
    assert not trainer.model.lm_head.weight.equal(before)
