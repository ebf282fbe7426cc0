"""The exposure of one episode, conversation, text or evaluation set, for people."""

from collections.abc import Callable

from rich.table import Table

from turnmill.core.terminal import console, excerpt
from turnmill.exposure.report.wording import counted, how_often, share
from turnmill.exposure.turns import REASONS, Status
from turnmill.exposure.view import Answer
from turnmill.pipelines.display.parts import print_table

_STEPS, _ITEMS, _ITEM_STEPS = 12, 20, 4


def print_episode(answer: Answer) -> None:
    lines = _lines(f"Episode {answer['episode_id']}", _place(answer), answer)
    lines.add_row("Continuation", excerpt(answer["text"], 200))
    lines.add_row("Shown", _showings(answer["times"], answer, answer["why"]))
    if answer["next_step"] is not None:
        lines.add_row("Next", f"at step {answer['next_step']}")
    console().print(lines)


def print_phrase(answer: Answer) -> None:
    print_text(answer, is_part=True)


def print_text(answer: Answer, is_part: bool = False) -> None:
    lines = _lines("Turns with" if is_part else "Text", excerpt(answer["text"], 200), answer)
    lines.add_row(
        "As continuation", _showings(answer["as_continuation"], answer["continuation"], answer["why"])
    )
    lines.add_row("As context", _showings(answer["as_context"], answer["context"], None))
    _add_statuses(lines, answer)
    console().print(lines)
    if turns := answer["turns"]:
        _print_turns(turns, "where", _place, with_text=is_part)
        found = sum(count for status, count in answer["statuses"].items() if status != Status.REJECTED)
        _print_rest(len(turns), found, "turns")
    _print_rejects(answer)


def print_conversation(answer: Answer) -> None:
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


def print_evaluation(answer: Answer) -> None:
    found, items = answer["found"], answer["items"]
    console().print(
        f"By step {answer['step']:,} of {answer['total_steps']:,}, plan {answer['plan']} has trained on "
        f"{found:,} of {counted(items, 'item')} ({share(found, items)}). Paraphrases are not found."
    )
    if waiting := answer["not_shown"]:
        console().print(f"Another {waiting:,} are in training episodes that it has not shown.")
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
    episodes = f", in {schedule['episodes']:,} episodes" if schedule.get("episodes", 1) > 1 else ""
    more = f" and {times - _STEPS:,} more" * (times > _STEPS)
    return f"{how_often(times)}{episodes}\nat step{'s' * (times > 1)} {steps}{more}"


def _add_statuses(lines: Table, answer: Answer) -> None:
    if counts := answer["statuses"]:
        lines.add_row("Its turns", "\n".join(f"{n:,} {REASONS[status]}" for status, n in counts.items()))


def _print_turns(turns: list[Answer], heading: str, name: Callable[[Answer], str], with_text: bool) -> None:
    rows = []
    for turn in turns:
        text = [excerpt(turn["text"], 60)] * with_text
        rows.append([name(turn), *text, _outcome(turn), f"{turn['times_in_context']:,}"])
    print_table([heading, *["text"] * with_text, "as continuation"], ["in context"], rows)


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
    return words if survivor in (like, None) else f"{words}, which gave way to {_conversation(survivor)}"


def _conversation(about: Answer) -> str:
    own = about["conversation_id"]
    named = "one" if own is None else f"conversation {excerpt(own, 60)}"
    return f"{named} ({_line(about['source'], about['shard'], about['record'])})"


def _summary(turn: Answer) -> str:
    words: str = turn["why"] or how_often(turn["times"])
    return words if turn["episode_id"] is None else f"episode {turn['episode_id']}: {words}"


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
