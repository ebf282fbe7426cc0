"""Seeded logs in the four shapes that fine-tuners bring. Their English is Python's own help, shuffled."""

import csv
import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

FILES = 4
Record = dict[str, Any]


class Author:
    """Writes texts of four-word phrases, so that no long text repeats."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        words = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
        self._english = [" ".join(words[at : at + 4]) for at in range(len(words))]
        self._chinese = ["".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(4)) for _ in range(20_000)]

    def size(self, least: int, most: int) -> int:
        """Small sizes are the most common, as in real logs."""
        return round(least * (most / least) ** self.rng.random())

    def text(self, least: int, most: int, in_chinese: bool = False) -> str:
        """A text of so many words."""
        phrases, space = (self._chinese, "") if in_chinese else (self._english, " ")
        return space.join(self.rng.choices(phrases, k=max(self.size(least, most) // 4, 2)))

    def message(self, role: str, least: int, most: int) -> Record:
        return {"role": role, "content": self.text(least, most)}

    def id(self) -> str:
        return self.rng.randbytes(8).hex()


def agents(author: Author) -> Iterator[Record]:
    """Runs of 20 to 200 messages, mostly calls and results, under one system prompt and 15 tools."""
    rng, system, tools = author.rng, author.message("system", 1000, 1000), []
    for number in range(15):
        properties = {key: {"type": "string", "description": author.text(8, 12)} for key in ("query", "path")}
        parameters = {"type": "object", "properties": properties, "required": ["query"]}
        function = {"name": f"tool_{number}", "description": author.text(20, 40), "parameters": parameters}
        tools.append({"type": "function", "function": function})

    def result() -> str:
        lines = [author.text(12, 20) for _ in range(author.size(2, rng.choice((12, 200))))]
        if rng.random() < 0.05:
            lines.append(f"Write to {author.id()}@shop.example")
        return "\n".join(lines) if rng.random() < 0.5 else json.dumps({author.id(): line for line in lines})

    def use_of_tool(thinks: bool) -> list[Record]:
        name, arguments = f"tool_{rng.randrange(len(tools))}", json.dumps({"query": author.text(4, 16)})
        call = {"id": author.id(), "type": "function", "function": {"name": name, "arguments": arguments}}
        asking = {"role": "assistant", "content": None, "tool_calls": [call]}
        if thinks:
            asking["reasoning_content"] = author.text(20, 200)
        return [asking, {"role": "tool", "tool_call_id": call["id"], "content": result()}]

    while True:
        messages, length, thinks = [system], author.size(20, 200), rng.random() < 0.3
        while len(messages) < length:
            uses = [message for _ in range(rng.randrange(10)) for message in use_of_tool(thinks)]
            messages += [author.message("user", 8, 120), *uses, author.message("assistant", 16, 200)]
        yield {"id": author.id(), "tools": tools, "messages": messages}


def requests(author: Author) -> Iterator[Record]:
    """A gateway's log, in which each of a chat's 2 to 20 calls sends all its history again."""
    prompts = [author.message("system", 150, 400) for _ in range(5)]
    while True:
        chat = [author.rng.choice(prompts)]
        for _ in range(author.size(2, 20)):
            chat += [author.message("user", 8, 120), author.message("assistant", 30, 300)]
            yield {
                "request_id": author.id(),
                "request": {"model": "large", "messages": chat[:-1]},
                "response": {"id": author.id(), "choices": [{"message": chat[-1], "finish_reason": "stop"}]},
            }


def assistant(author: Author) -> Iterator[Record]:
    """Chats of up to four questions, with long answers in Markdown. A fifth are in Chinese."""
    while True:
        messages, in_chinese = [], author.rng.random() < 0.2
        for _ in range(author.rng.randint(1, 4)):
            sections = (
                "### {}\n\n{}\n\n1. {}\n2. {}".format(
                    *(author.text(8, most, in_chinese) for most in (8, 200, 80, 80))
                )
                for _ in range(author.rng.randint(2, 6))
            )
            messages.append({"role": "user", "content": author.text(8, 200, in_chinese)})
            messages.append({"role": "assistant", "content": "\n\n".join(sections)})
        yield {"id": author.id(), "messages": messages}


def rows(author: Author) -> Iterator[Record]:
    """A help desk's table with a row for each utterance, in which 400 chats are open at a time."""
    rng, start = author.rng, datetime(2025, 1, 1, tzinfo=UTC)

    def chat() -> Iterator[Record]:
        name, is_agent = author.id(), False
        for _ in range(rng.randint(4, 40)):
            speaker = "agent" if is_agent else "customer"
            yield {"conversation_id": name, "speaker": speaker, "text": author.text(6, 60)}
            is_agent ^= rng.random() > 0.12

    chats = [chat() for _ in range(400)]
    for second in count():
        if row := next(chats[desk := rng.randrange(len(chats))], None):
            yield row | {"timestamp": (start + timedelta(seconds=second)).isoformat()}
        else:
            chats[desk] = chat()


SHAPES = {shape.__name__: shape for shape in (agents, requests, assistant, rows)}


def generate(folder: Path, shape: str, megabytes: float, seed: int) -> None:
    folder.mkdir(parents=True)
    records, is_table = SHAPES[shape](Author(seed)), shape == "rows"
    for number in range(FILES):
        with (folder / f"{number}.{'csv' if is_table else 'jsonl'}").open("w", encoding="utf-8") as file:
            table = csv.DictWriter(file, ["conversation_id", "timestamp", "speaker", "text"])
            written = table.writeheader() if is_table else 0
            while written < megabytes * 1e6 / FILES:
                record = next(records)
                line = "" if is_table else json.dumps(record, ensure_ascii=False) + "\n"
                written += file.write(line) if line else table.writerow(record)
