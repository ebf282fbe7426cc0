"""`turnmill export`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from turnmill.core.terminal import console, plain
from turnmill.exposure.report.wording import counted
from turnmill.pipelines.commands.arguments import Dataset
from turnmill.pipelines.commands.display import new_table
from turnmill.training.export import Exported, ExportFormat, export_dataset

_NUMBERS = {
    ExportFormat.TOKENS: ["episodes", "tokens"],
    ExportFormat.PREFERENCE: [],
    ExportFormat.KTO: ["good", "bad"],
}


def export(
    dataset: Dataset,
    format: Annotated[
        ExportFormat,
        typer.Option(
            help="messages: OpenAI, axolotl. sharegpt: LLaMA-Factory. tokens, preference, kto: TRL."
        ),
    ],
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder to write to.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an export that is there.")] = False,
) -> None:
    """Write the episodes for another trainer."""
    exported = export_dataset(dataset, format, output, overwrite=overwrite)
    numbers = ["lines", *_NUMBERS.get(format, ["episodes"])]
    table = new_table(["file"], numbers)
    for name, counts in exported.files.items():
        table.add_row(name, *(f"{counts[each]:,}" for each in numbers))
    console().print(f"Exported to {plain(exported.folder)}")
    console().print(table)
    for note in _notes(exported, format):
        console().print(note)


def _notes(exported: Exported, format: ExportFormat) -> Iterator[str]:
    """Each way in which the other trainer would not train on exactly the dataset's episodes."""
    counts = exported.files.get("train.jsonl")
    if longest := max((each["longest"] for each in exported.files.values()), default=0):
        yield f"The longest line has {counted(longest, 'token')}. Set the trainer's limit no lower."
    if lost := exported.left_out["after_barred"]:
        yield (
            f"The export leaves out {counted(lost, 'episode')} after a reply that is flagged, rated bad or "
            "filtered out, since LLaMA-Factory would train on that reply. The other formats have them."
        )
    if unused := exported.left_out["unused"]:
        why = (
            "whose context has no answer with the opposite rating"
            if format is ExportFormat.PREFERENCE
            else "that one record chooses and another rejects"
        )
        yield f"The export leaves out {counted(unused, 'rated answer')} {why}."
    if unfit := exported.left_out["unfit"]:
        yield (
            f"The export leaves out {counted(unfit, 'rated answer')} that the dataset dropped as too long, "
            "or that its chat template refused."
        )
    if (records := exported.left_out["records"]) > 0:
        yield (
            f"The export leaves out {counted(records, 'preference record')}, in which a side was dropped or "
            "cut off, or the sides are not two different answers to the last user message."
        )
    if leaks := exported.left_out["leaks"]:
        yield f"Validation leaves out {counted(leaks, 'rated answer')} whose context is in training."
    if counts and counts["flagged"]:
        who = (
            "LLaMA-Factory ignores weights, and"
            if format is ExportFormat.SHAREGPT
            else "A trainer that ignores weights"
        )
        yield (
            f"train.jsonl has {counted(counts['flagged'], 'assistant turn')} with weight 0. {who} would "
            f"train on those too, and so on {counted(counts['repeats'], 'turn')} twice or more."
        )
    if counts and counts["out_of_turn"]:
        yield (
            f"LLaMA-Factory will skip {counted(counts['out_of_turn'], 'line')} of train.jsonl, in which the "
            "user and the assistant do not take turns up to a last answer."
        )
    if counts and counts["not_answers"]:
        yield (
            f"Most trainers will leave out the {counted(counts['not_answers'], 'episode')} in which the user "
            "speaks last, and hosted ones may refuse the file. For those, build with "
            "episodes.targets: assistant."
        )
    if found := [f"{counted(lines, 'line')} with {what}" for what, lines in exported.obstacles.items()]:
        yield f"A hosted service may refuse these files, which have {'; '.join(found)}."
    if "train-statements.jsonl" in exported.files:
        yield "Bare statements are no conversations, so they have a file of their own."
    sources = exported.catalog.sources
    if mixed := [name for name, each in sources.items() if each.source.repeat != 1 or each.source.share]:
        yield (
            "The export has each episode once, and so ignores the `repeat` or `share` of "
            f"{plain(', '.join(mixed))}."
        )
