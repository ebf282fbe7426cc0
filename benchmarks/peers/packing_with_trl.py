"""Logs to packed rows with `datasets` and TRL: packing_with_trl.py LOGS OUT TOKENIZER MAX_TOKENS.

Each conversation is one sequence, cut at the limit. There is no masking, dedupe, split, loss mask or plan.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # there is a process for each core

import pandas
from datasets import Dataset, disable_progress_bars
from transformers import AutoTokenizer
from trl import pack_dataset

ROLES = {"customer": "user", "agent": "assistant"}


def chats_in_tables(paths):
    table = pandas.concat(map(pandas.read_csv, paths)).sort_values("timestamp", kind="stable")
    chats = {}
    for name, speaker, text in table[["conversation_id", "speaker", "text"]].itertuples(index=False):
        messages = chats.setdefault(name, [])
        if messages and messages[-1]["role"] == ROLES[speaker]:
            messages[-1]["content"] += f" {text}"
        else:
            messages.append({"role": ROLES[speaker], "content": text})
    return ({"json": json.dumps({"messages": messages})} for messages in chats.values())


def chats_in_lines(paths):
    """Of logged calls, only the last of each chat is kept, which holds the others."""
    longest = {}
    for path in paths:
        with open(path, encoding="utf-8") as lines:
            for line in lines:
                if "request" not in (record := json.loads(line)):
                    yield {"json": line}
                    continue
                sent, [choice] = record["request"]["messages"], record["response"]["choices"]
                longest[json.dumps(sent[:2])] = [*sent, choice["message"]]
    yield from ({"json": json.dumps({"messages": messages})} for messages in longest.values())


def sequences(lines, tokenizer):
    rendered = [
        tokenizer.apply_chat_template(chat["messages"], tools=chat.get("tools"), tokenize=False)
        for chat in map(json.loads, lines)
    ]
    # The quickest call that `tokenizers` has: it keeps no offsets.
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(rendered, add_special_tokens=False)
    return {"input_ids": [encoding.ids for encoding in encodings]}


def main(logs, out, tokenizer, limit):
    disable_progress_bars()
    Path(out).mkdir(parents=True)
    paths = tuple(sorted(map(str, Path(logs).iterdir())))
    read = chats_in_tables if paths[0].endswith(".csv") else chats_in_lines
    with tempfile.TemporaryDirectory(dir=out) as cache:
        tokenized = Dataset.from_generator(read, gen_kwargs={"paths": paths}, cache_dir=cache).map(
            sequences,
            batched=True,
            batch_size=100,
            input_columns="json",
            remove_columns="json",
            fn_kwargs={"tokenizer": AutoTokenizer.from_pretrained(tokenizer)},
            num_proc=len(os.sched_getaffinity(0)),
        )
        rows = pack_dataset(tokenized, int(limit), "bfd")
        rows.to_parquet(f"{out}/rows.parquet")
        print(json.dumps({"rows": len(rows), "tokens": sum(map(sum, rows["seq_lengths"]))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
