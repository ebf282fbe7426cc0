"""`turnmill exposure`, from Python. It needs no Beam."""

import operator
import os
from collections.abc import Callable
from typing import Any

import msgspec

from turnmill.config import Source
from turnmill.core.blocks import FIELD_PREFIX
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import load_plan
from turnmill.exposure.checkpoints import Checkpoint, loss_exposure
from turnmill.exposure.lookups import (
    conversation_exposure,
    episode_exposure,
    evaluation_exposure,
    phrase_exposure,
    text_exposure,
)
from turnmill.exposure.measure import summarize
from turnmill.exposure.statistics import Totals, total_columns
from turnmill.exposure.view import Answer, BlockExposure, View
from turnmill.storage.files import absolute


class Exposure:
    """What a dataset's plan shows: the current plan, the one with the id `plan`, or a `checkpoint`'s.

    Each method answers for a `step`, which means after steps 0 to `step` - 1, and by default for the end of
    the plan, or the checkpoint's step. A model's folder stands for its latest checkpoint.

    Each returns the object that `turnmill exposure --json` prints. Counts are exact, with padding.
    The showings of episodes that were retired later count too.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        plan: str | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        self._store = Store(absolute(os.fspath(path)))
        self._catalog = self._store.catalog()
        self.settings = self._catalog.settings
        plan, self._checkpoint, self.subject = asked_about(self._catalog, plan, checkpoint)
        self._record = self._catalog.plan(plan)
        self._plan = load_plan(self._store, self._catalog, plan)

    def summary(self, step: int | None = None) -> Answer:
        """Progress, the live episodes by their number of showings, and the pool table.

        `retired` has the shown episodes that are live no more, if there are any.
        """
        step = self._step(step)
        summary = summarize(self._store, self._catalog, self._record, step, self._plan)
        # A plan's summary is also stored, as exposure/summary.json, and so does not depend on other plans.
        return summary | self.subject if self._checkpoint else summary

    def episode(self, episode_id: int, step: int | None = None, *, world_size: int = 1) -> Answer:
        """The `times` that a training episode has been shown, with all its `steps` and `ranks`."""
        return self._answer(step, world_size, episode_exposure, operator.index(episode_id))

    def conversation(
        self, conversation_id: str | int, step: int | None = None, *, world_size: int = 1
    ) -> Answer:
        """The `times` that a conversation's episodes have been shown, and what became of each turn."""
        return self._answer(step, world_size, conversation_exposure, str(conversation_id))

    def text(self, text: str, step: int | None = None, *, world_size: int = 1) -> Answer:
        """The showings of a whole turn's text, `as_continuation` and `as_context`."""
        return self._answer(step, world_size, text_exposure, text)

    def contains(self, text: str, step: int | None = None, *, world_size: int = 1) -> Answer:
        """The showings of all the turns that have this text as a part, in any case. See `text`."""
        return self._answer(step, world_size, phrase_exposure, text, is_regex=False)

    def regex(self, pattern: str, step: int | None = None, *, world_size: int = 1) -> Answer:
        """The showings of all the turns that match a regular expression in RE2's syntax, in any case."""
        return self._answer(step, world_size, phrase_exposure, pattern, is_regex=True)

    def evaluation(
        self,
        path: str | os.PathLike[str],
        step: int | None = None,
        *,
        field: str | None = None,
        world_size: int = 1,
    ) -> Answer:
        """How many `items` an evaluation set has, how many were `found` in training, and their `matches`."""
        source = Source.parse({"path": absolute(os.fspath(path)), "fields": {"text": field}})
        return self._answer(step, world_size, evaluation_exposure, source)

    def totals(self, step: int | None = None) -> Answer:
        """Episodes, bytes and tokens by `source`, by `role`, and by each of the kept `fields`.

        `tokens` has the tokens fed and with loss by source, and the lengths of the episodes. A retired
        episode counts if the plan has shown it.
        """
        return self._answer(step, 1, _totals)

    def losses(self, step: int | None = None) -> Answer:
        """The mean loss of the `sources`, of first and later `showings`, and of each `validation`.

        `episodes` has the hundred showings with the highest loss. It needs a checkpoint.
        """
        if self._checkpoint is None:
            raise UsageError("Losses are saved by a trainer. Name its output folder with --checkpoint.")
        return self._answer(step, 1, loss_exposure, self._checkpoint)

    def _step(self, step: int | None) -> int:
        last = self._checkpoint.step if self._checkpoint else self._plan.total_steps
        if step is not None and self._checkpoint and step > last:
            raise UsageError(f"The checkpoint is at step {last}, and has not seen the steps up to {step}.")
        return self._plan.checked_step(last if step is None else step)

    def _answer(
        self, step: int | None, world_size: int, lookup: Callable[..., Answer], *args: Any, **options: Any
    ) -> Answer:
        plan, step = self._plan, self._step(step)
        view = View(self._store, self._catalog, plan, step, world_size, plan_id=self._record.id)
        place = {"plan": self._record.id, "step": step, "total_steps": plan.total_steps}
        return place | self.subject | lookup(view, *args, **options)


def asked_about(
    catalog: Catalog, plan: str | None, checkpoint: str | os.PathLike[str] | None
) -> tuple[str, Checkpoint | None, Answer]:
    """The id of the plan in question, any checkpoint of it, and the keys by which an answer says so."""
    if checkpoint is None:
        plan = catalog.plan(plan).id
        others = [each.id for each in catalog.plans if each.id != plan]
        return plan, None, {"other_plans": others} if others else {}
    if plan is not None:
        raise UsageError("A checkpoint has its own plan. Give only one of --plan and --checkpoint.")
    saved = Checkpoint.open(checkpoint)
    if not any(each.id == saved.trained.plan for each in catalog.plans):
        raise UsageError(
            f"The checkpoint {saved.path} followed plan {saved.trained.plan}, which this dataset lacks. "
            "It was trained on another dataset, or this one has been overwritten since."
        )
    return saved.trained.plan, saved, {"checkpoint": saved.path}


def _totals(view: View) -> Answer:
    kept, settings, totals = view.catalog.kept, view.catalog.settings, Totals()

    def count(shown: BlockExposure) -> Totals:
        counted = shown.only(~shown.is_retired | (shown.times > 0)) if shown.record.retired else shown
        return Totals.of_block(counted, kept, settings)

    for each in view.scan(count, *total_columns(kept, settings), only=lambda record: record.split == "train"):
        totals.add(each)
    answer: Answer = {"source": totals.by_value("source"), "role": totals.by_value("role")}
    answer["fields"] = {name: totals.by_value(FIELD_PREFIX + name) for name in kept}
    if settings.tokenizer and totals.use:
        answer["tokens"] = msgspec.to_builtins(totals.tokens())
        for name, use in totals.use.items() if settings.pack else ():
            answer["tokens"]["sources"][name]["fill"] = use.fill(settings)
    return answer
