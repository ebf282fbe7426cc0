"""The whole job in datasets: with_datasets.py CORPUS OUT. Prints episodes and the pool histogram."""

import json
import os
import shutil
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest


def digest(text):
    return xxh3_64_intdigest(text.encode()) >> 1


def expand(batch):
    rows = {name: [] for name in ("conversation_id", "context", "continuation", "key", "cell", "candidate")}
    for name, messages in zip(batch["id"], batch["messages"], strict=True):
        runs = groupby((m for m in messages if m["content"].strip()), lambda m: m["role"].upper())
        turns = [" ".join(m["content"].strip() for m in run) for _, run in runs]
        for i in range(1, len(turns)):
            context = "\n".join(turns[:i])
            if context != turns[i]:
                row = (
                    name,
                    context,
                    turns[i],
                    digest(f"{context}\0{turns[i]}"),
                    digest(turns[i - 1]),
                    digest(turns[i]),
                )
                for column, value in zip(rows.values(), row, strict=True):
                    column.append(value)
    return rows


corpus, out = sys.argv[1], Path(sys.argv[2])
datasets.disable_progress_bars()
cores = os.cpu_count()
data = datasets.Dataset.from_json(f"{corpus}/*.jsonl", cache_dir=str(out / "cache"), num_proc=cores)
data = data.map(expand, batched=True, remove_columns=data.column_names, num_proc=cores)
_, first = np.unique(data.data["key"].to_numpy(), return_index=True)
keep = np.zeros(len(data), bool)
keep[first] = True
columns, start = ["conversation_id", "context", "continuation"], 0
with pq.ParquetWriter(
    out / "episodes.parquet", data.data.table.select(columns).schema, compression="zstd"
) as writer:
    for table in data.select_columns(columns).with_format("arrow").iter(50_000):
        writer.write_table(table.filter(keep[start : start + len(table)]))
        start += len(table)
position = np.arange(len(first))
order = np.random.default_rng(0).permutation(len(first))
pq.write_table(
    pa.table({"step": position // 64, "slot": position % 64, "episode_id": order}), out / "manifest.parquet"
)
pairs = (
    data.data.table.select(["cell", "candidate"])
    .filter(keep)
    .group_by(["cell", "candidate"])
    .aggregate([([], "count_all")])
)
_, cell, size = np.unique(pairs["cell"].to_numpy(), return_inverse=True, return_counts=True)
counts = Counter(np.minimum(pairs["count_all"].to_numpy()[size[cell] > 1], 7).tolist())
shutil.rmtree(out / "cache")
print(json.dumps({"episodes": len(first), "histogram": [counts[c] for c in range(8)]}))
