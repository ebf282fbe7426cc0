"""`turnmill exposure`: how often the data has been shown, as a whole or for one thing that is looked up."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
import typer
from rich.table import Table

from turnmill.config import EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.core.terminal import console, excerpt, say
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.token_use import TokenSummary
from turnmill.exposure.api import Exposure
from turnmill.exposure.report.findings import wasted_tokens
from turnmill.exposure.report.wording import counted, how_often, share
from turnmill.exposure.turns import REASONS, Status
from turnmill.exposure.view import Answer
from turnmill.pipelines.commands.arguments import CheckpointPath, Dataset, PlanId
from turnmill.pipelines.commands.display import (
    print_findings,
    print_plan,
    print_table,
    print_tokens,
    subject_of,
)

# How many of each an answer lists.
_STEPS, _ITEMS, _ITEM_STEPS, _VALUES = 12, 20, 4, 20
_AMOUNTS = ("episodes", "seen", "showings", "bytes_shown", "tokens_shown")


def exposure(
    dataset: Dataset,
    step: Annotated[
        int | None, typer.Option(metavar="S", help="Count steps 0 to S-1. Default: the whole plan.")
    ] = None,
    plan: PlanId = None,
    checkpoint: CheckpointPath = None,
    episode: Annotated[int | None, typer.Option(metavar="ID", help="Look up a training episode.")] = None,
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="Look up a conversation.")] = None,
    text: Annotated[str | None, typer.Option(help="Look up the whole text of a turn.")] = None,
    contains: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Look up a part of a turn, without case.")
    ] = None,
    regex: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Look up a regular expression, without case.")
    ] = None,
    evaluation: Annotated[
        str | None, typer.Option("--eval", metavar="FILE", help="Look up the items of an evaluation set.")
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --eval: the field that holds the items.")
    ] = None,
    totals: Annotated[bool, typer.Option("--totals", help="Total by source, role and kept field.")] = False,
    losses: Annotated[
        bool, typer.Option("--losses", help="With --checkpoint: the loss by source, and the worst episodes.")
    ] = False,
    world_size: Annotated[
        int, typer.Option(min=1, metavar="W", help="Say which of W training processes saw it.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how often the model has seen the data at a step."""
    lookups: list[tuple[Any, Callable[..., Answer], Callable[[Answer], None]]] = [
        (episode, Exposure.episode, _print_episode),
        (conversation, Exposure.conversation, _print_conversation),
        (text, Exposure.text, _print_text),
        (contains, Exposure.contains, _print_phrase),
        (regex, Exposure.regex, _print_phrase),
        (evaluation, partial(Exposure.evaluation, field=field), _print_evaluation),
    ]
    if len(asked := [each for each in lookups if each[0] is not None]) + totals + losses > 1:
        raise UsageError(
            "Give only one of --episode, --conversation, --text, --contains, --regex, --eval, --totals "
            "and --losses."
        )
    if field is not None and evaluation is None:
        raise UsageError("--field names the field of an evaluation set. Give the set with --eval.")
    seen = Exposure(dataset, plan, checkpoint=checkpoint)
    if asked:
        [(sought, look_up, show)] = asked
        answer = look_up(seen, sought, step, world_size=world_size)
    elif losses:
        answer, show = seen.losses(step), _print_losses
    elif totals:
        answer, show = seen.totals(step), partial(_print_totals, settings=seen.settings)
    else:
        answer, show = seen.summary(step), _print_summary
    if as_json:
        print(json.dumps(answer))
    else:
        show(answer)
        say(subject_of(seen.subject, answer["plan"]))


def _print_summary(summary: dict[str, Any]) -> None:
    print_plan(summary)
    _print_pool(summary["pool"])


def _print_pool(pool: dict[str, Any]) -> None:
    out, pairs = console(), sum(pool["histogram"])
    if not pairs:
        out.print("\nPool: no situation (cell) has two or more different answers (candidates).\n")
        return
    out.print(
        f"\nPool: {pool['cells']:,} situations (cells) have two or more different answers (candidates), "
        f"{pool['mean_candidates']:.2f} on average. A pair of a situation and an answer is in c training "
        f"episodes. On average c = {pool['mean_count']:.3f}, "
        f"and {share(pool['never_shown_share'])} of pairs are never shown."
    )
    rows = []
    for c, count in enumerate(pool["histogram"]):
        means = (f"{pool[key][c]:.2f}" if count else "-" for key in ("sightings", "sightings_by_epoch_end"))
        label = f"{c}+" if c == len(pool["histogram"]) - 1 else str(c)
        rows.append([label, f"{count:,}", share(count, pairs), *means])
    print_table([], ["c", "pairs", "share", "sightings so far", "by the epoch's end"], rows)


def _print_totals(answer: dict[str, Any], settings: EpisodeSettings) -> None:
    console().print(f"At step {answer['step']:,} of {answer['total_steps']:,}, in plan {answer['plan']}")
    for heading, rows in (("source", answer["source"]), ("role", answer["role"]), *answer["fields"].items()):
        # Packed episodes share their tokens, so the sum of their lengths is not what a model is fed.
        amounts = [name for name in _AMOUNTS if name in rows[0] and not (settings.pack and "tokens" in name)]
        lines = []
        for row in rows[:_VALUES]:
            value = "(no value)" if row["value"] is None else excerpt(row["value"], 60)
            lines.append([value, *(f"{row[name]:,}" for name in amounts)])
        print_table([excerpt(heading, 40)], [name.replace("_", " ") for name in amounts], lines)
        if len(rows) > _VALUES:
            console().print(f"These are the {_VALUES} most shown of {len(rows):,}. --json lists them all.")
    if "tokens" in answer:
        tokens = msgspec.convert(answer["tokens"], TokenSummary)
        print_tokens(tokens, settings, with_showings=True)
        print_findings(wasted_tokens(tokens.total, settings))


def _print_losses(answer: Answer) -> None:
    out, latest = console(), answer["validation"][-1] if answer["validation"] else None
    out.print(f"At step {answer['step']:,} of {answer['total_steps']:,}, in plan {answer['plan']}")
    if missing := answer["step"] - answer["recorded_steps"]:
        out.print(f"No losses were saved for {counted(missing, 'step')}, whose showings are not counted.")
    held_out = latest["sources"] if latest else {}
    rows = [
        [excerpt(name, 40), _loss(each["loss"]), f"{each['tokens']:,}", _loss(held_out.get(name))]
        for name, each in answer["sources"].items()
    ]
    print_table(["source"], ["loss", "tokens", "last validation"], rows)
    rows = [[name, _loss(each["loss"]), f"{each['tokens']:,}"] for name, each in answer["showings"].items()]
    for each in answer["validation"][-_ITEM_STEPS:]:
        rows.append([f"validation at step {each['step']:,}", _loss(each["loss"]), ""])
    print_table(["showing"], ["loss", "tokens"], rows)
    rows = [
        [
            str(each["episode_id"]),
            "(erased)" if each["text"] is None else excerpt(each["text"], 100),
            f"{each['step']:,}",
            _loss(each["loss"], "not finite"),
            f"{each['tokens']:,}",
        ]
        for each in answer["episodes"][:_ITEMS]
    ]
    print_table(["episode", "continuation"], ["step", "loss", "tokens"], rows)
    out.print("These showings had the highest loss. --json lists up to 100, with their contexts.")


def _loss(loss: float | None, otherwise: str = "-") -> str:
    return otherwise if loss is None else f"{loss:.3f}"


def _print_episode(answer: Answer) -> None:
    lines = _lines(f"Episode {answer['episode_id']}", _place(answer), answer)
    lines.add_row("Continuation", excerpt(answer["text"], 200))
    lines.add_row("Shown", _showings(answer["times"], answer, answer["why"]))
    if answer.get("is_retired"):
        why = f" It was {_why_retired(answer)}." if "retired_as" in answer else ""
        lines.add_row(
            "Retired", f"This episode has been retired: no plan that was made since then shows it.{why}"
        )
    for each in answer.get("earlier_showings", ()):
        lines.add_row(f"In plan {each['plan']}", _at_steps(each))
    if answer["next_step"] is not None:
        lines.add_row("Next", f"at step {answer['next_step']}")
    console().print(lines)


def _print_phrase(answer: Answer) -> None:
    _print_text(answer, is_part=True)


def _print_text(answer: Answer, is_part: bool = False) -> None:
    lines = _lines("Turns with" if is_part else "Text", excerpt(answer["text"], 200), answer)
    lines.add_row("Trained on", _showings(answer["as_continuation"], answer["continuation"], answer["why"]))
    lines.add_row("Read as context", _showings(answer["as_context"], answer["context"], None))
    _add_statuses(lines, answer)
    console().print(lines)
    if turns := answer["turns"]:
        _print_turns(turns, "where", _place, with_text=is_part)
        found = sum(count for status, count in answer["statuses"].items() if status != Status.REJECTED)
        _print_rest(len(turns), found, "turns")
    _print_rejects(answer)


def _print_conversation(answer: Answer) -> None:
    repeats = f", the id of {answer['matches']:,} conversations" * (answer["matches"] > 1)
    lines = _lines("Conversation", excerpt(answer["conversation_id"]) + repeats, answer)
    lines.add_row("Shown", _showings(answer["times"], answer, answer["why"]))
    _add_statuses(lines, answer)
    console().print(lines)
    for each in answer["conversations"]:
        console().print(f"\n{_line(each['source'], each['shard'], each['record'])} ({each['split']})")
        _print_turns(each["turns"], "turn", "{turn} {role}".format_map, with_text=True)
    _print_rest(len(answer["conversations"]), answer["matches"], "conversations")
    _print_rejects(answer)


def _print_evaluation(answer: Answer) -> None:
    found, items = answer["found"], answer["items"]
    console().print(
        f"By step {answer['step']:,} of {answer['total_steps']:,}, plan {answer['plan']} has trained on "
        f"{found:,} of {counted(items, 'item')} ({share(found, items)}). Paraphrases are not found."
    )
    if waiting := answer["not_shown"]:
        console().print(f"Another {waiting:,} are in training episodes that it has not shown.")
    if retired := sum("retired" in each for each in answer["matches"]):
        console().print(f"It trained on {retired:,} of them in episodes that have since been retired.")
    if not found:
        return
    rows = []
    for each in sorted(answer["matches"], key=lambda each: -each["times"])[:_ITEMS]:
        steps = ", ".join(map(str, each["steps"][:_ITEM_STEPS])) + ", …" * (each["times"] > _ITEM_STEPS)
        rows.append([str(each["item"]), excerpt(each["text"], 50), steps, f"{each['times']:,}"])
    print_table(["item", "text", "at steps"], ["showings"], rows)
    if found > _ITEMS:
        console().print(f"These are the {_ITEMS} most shown. --json lists all.")


def _lines(subject: str, words: str, answer: Answer) -> Table:
    lines = Table.grid(padding=(0, 2))
    lines.add_column(no_wrap=True)
    lines.add_column(overflow="fold")
    lines.add_row(subject, words)
    lines.add_row("At step", f"{answer['step']:,} of {answer['total_steps']:,}, in plan {answer['plan']}")
    return lines


def _showings(times: int, schedule: Answer, why: str | None) -> str:
    if not times:
        return f"never: {why}" if why else "never"
    listed = zip(schedule["steps"][:_STEPS], schedule["ranks"], schedule["is_padding"], strict=False)
    has_ranks = schedule["world_size"] > 1
    steps = ", ".join(
        f"{step}{f' on rank {rank}' * has_ranks}{' (padding)' * is_padding}"
        for step, rank, is_padding in listed
    )
    count = schedule.get("episodes", 1)
    seen = schedule.get("seen", count)
    episodes = f", in {f'{seen:,} of ' * (seen < count)}{count:,} episodes" * (count > 1)
    more = f" and {times - _STEPS:,} more" * (times > _STEPS)
    return f"{how_often(times)}{episodes}\nat step{'s' * (times > 1)} {steps}{more}{_retired(schedule)}"


def _retired(schedule: Answer) -> str:
    """A line about those of the counted episodes that have been retired."""
    if not (retired := schedule.get("retired")):
        return ""
    if schedule["episodes"] == 1:
        return "\nThat episode has since been retired."
    return f"\n{retired:,} of those episodes {'has' if retired == 1 else 'have'} since been retired."


def _add_statuses(lines: Table, answer: Answer) -> None:
    if counts := answer["statuses"]:
        lines.add_row("Its turns", "\n".join(f"{n:,} {REASONS[status]}" for status, n in counts.items()))


def _print_turns(turns: list[Answer], heading: str, name: Callable[[Answer], str], with_text: bool) -> None:
    rows = []
    for turn in turns:
        text = [excerpt(turn["text"], 60)] * with_text
        rows.append([name(turn), *text, _outcome(turn), f"{turn['times_in_context']:,}"])
    print_table([heading, *["text"] * with_text, "trained on"], ["read as context"], rows)


def _outcome(turn: Answer) -> str:
    if kept := turn.get("kept"):
        where = f"{_place(kept)}: " if kept["episode_id"] is None else ""
        return f"{_summary(turn)}; see {where}{_summary(kept)}"
    return _summary(turn) + (_overlap(turn["overlap"]) if turn.get("overlap") else "")


def _overlap(overlap: Answer) -> str:
    if holds := overlap.get("holds"):
        return f": item {holds['item']} of {excerpt(holds['set'], 40)}"
    like, survivor = overlap["like"], overlap["survivor"]
    words = f": {share(overlap['similarity'])} like {_conversation(like) if like else 'one that is gone'}"
    return words if survivor in (like, None) else f"{words}, which was dropped for {_conversation(survivor)}"


def _conversation(about: Answer) -> str:
    own = about["conversation_id"]
    named = "one" if own is None else f"conversation {excerpt(own, 60)}"
    return f"{named} ({_line(about['source'], about['shard'], about['record'])})"


def _summary(turn: Answer) -> str:
    words: str = turn["why"] or how_often(turn["times"])
    if turn.get("is_retired") and words != REASONS[Outcome.RETIRED.label]:
        words += ", and since retired"
    if "retired_as" in turn:
        others = (
            f"; plan {each['plan']} shows it {_at_steps(each)}" for each in turn["earlier_showings"][-1:]
        )
        words += f": {_why_retired(turn)}{''.join(others)}"
    elif turn.get("rating") == "correction":
        words += " (a correction)"
    return words if turn["episode_id"] is None else f"episode {turn['episode_id']}: {words}"


def _why_retired(turn: Answer) -> str:
    return "corrected" if turn.get("rating") == "corrected" else REASONS[turn["retired_as"]]


def _at_steps(shown: Answer) -> str:
    times, steps = shown["times"], ", ".join(map(str, shown["steps"][:_STEPS]))
    return f"{how_often(times)}, at step{'s' * (times > 1)} {steps}{', …' * (times > _STEPS)}"


def _place(turn: Answer) -> str:
    own = turn["conversation_id"]
    named = "" if own is None else f" of conversation {excerpt(own, 60)}"
    return f"turn {turn['turn']}{named} ({_line(turn['source'], turn['shard'], turn['record'])})"


def _line(source: str, shard: str | None, record: int | None) -> str:
    return excerpt(source, 40) + ("" if shard is None else f", {excerpt(shard, 80)}:{record}")


def _print_rest(listed: int, found: int, what: str) -> None:
    if found > listed:
        console().print(f"These are the first {listed} of {found:,} {what}.")


def _print_rejects(answer: Answer) -> None:
    for each in answer["rejects"]:
        where = _line(each["source"], each["shard"], each["line"])
        console().print(f"Rejected: {where}: {excerpt(each['reason'])} ({excerpt(each['detail'], 200)})")
    _print_rest(len(answer["rejects"]), answer["statuses"].get(Status.REJECTED, 0), "rejects")
