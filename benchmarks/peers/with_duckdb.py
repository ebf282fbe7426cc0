"""The whole job in DuckDB SQL: with_duckdb.py CORPUS OUT. Prints episodes and the pool histogram."""

import json
import sys
from pathlib import Path

import duckdb

corpus, out = sys.argv[1], Path(sys.argv[2])
out.mkdir(parents=True, exist_ok=True)
db = duckdb.connect(config={"temp_directory": str(out / "spill"), "preserve_insertion_order": False})
db.execute("set enable_progress_bar = false")
db.execute(f"""
copy (
  with cleaned as (
    select id, list_filter(
      list_transform(messages, lambda m: {{'role': upper(m.role), 'text': trim(m.content)}}),
      lambda m: m.text <> '') as m
    from read_json('{corpus}/*.jsonl', format = 'newline_delimited',
      columns = {{id: 'varchar', messages: 'struct(role varchar, content varchar)[]'}})),
  merged as (
    select id, string_split(array_to_string(list_transform(m, lambda x, i:
      case when i = 1 then '' when x.role = m[i - 1].role then ' ' else chr(1) end
        || x.text), ''), chr(1)) as t
    from cleaned),
  episodes as (
    select id, unnest(list_transform(range(2, len(t) + 1), lambda i: {{
      'context': array_to_string(t[1:i - 1], chr(10)), 'continuation': t[i], 'cell': hash(t[i - 1])}}),
      recursive := true)
    from merged)
  select row_number() over () - 1 as episode_id, * from (
    select context, continuation, any_value(id) as conversation_id, any_value(cell) as cell
    from episodes where context <> continuation group by context, continuation)
) to '{out}/episodes.parquet' (format parquet, compression zstd, compression_level 1)""")
episodes = f"'{out}/episodes.parquet'"
db.execute(f"""
copy (
  select position // 64 as step, position % 64 as slot, episode_id from (
    select episode_id, row_number() over (order by hash(episode_id)) - 1 as position from {episodes})
) to '{out}/manifest.parquet' (format parquet)""")
counts = dict(
    db.execute(f"""
  with pairs as (select cell, count(*) as c from {episodes} group by cell, hash(continuation))
  select least(c, 7), count(*) from pairs
  where cell in (select cell from pairs group by cell having count(*) > 1) group by 1""").fetchall()
)
total = db.execute(f"select count(*) from {episodes}").fetchall()[0][0]
print(json.dumps({"episodes": total, "histogram": [counts.get(c, 0) for c in range(8)]}))
