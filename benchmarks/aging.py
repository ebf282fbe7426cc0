"""What a watch asks of a bucket as its dataset ages: python -m benchmarks.aging 1000 100000."""

import json
import sys
import time
from collections import Counter

from benchmarks.bucket import CountingBucket
from turnmill.config import Config
from turnmill.core import tuning
from turnmill.dataset.catalog import Catalog
from turnmill.pipelines.commit import writing
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.watch import Watcher

CATALOG = "gs://bucket/out/dataset.json"
WRITERS = 4


class _Reporter:
    def committed(self, before: Catalog | None, after: Catalog) -> None:
        pass

    def warn(self, message: str) -> None:
        raise RuntimeError(message)


def land(bucket: CountingBucket, numbers: range) -> None:
    """Shards of one conversation, named by time as landed ones are."""
    for number in numbers:
        turns = [{"role": role, "content": f"{role} {number}"} for role in ("user", "assistant")]
        bucket.put(f"gs://bucket/landed/{number:08}.jsonl", json.dumps({"messages": turns}).encode() + b"\n")


def costs(shards: int, commits: int) -> dict[str, dict[str, float]]:
    """Of an idle poll, and the mean of that many commits of one shard from each writer, with their polls."""
    config = Config.parse({"sources": [{"path": "gs://bucket/landed"}], "output": "gs://bucket/out"})
    runner = choose_runner(config, ["--direct_num_workers=1"])
    with CountingBucket().connected() as bucket, writing(config, runner) as writer:
        land(bucket, range(shards))
        watcher = Watcher(writer, _Reporter(), clock=lambda: 0.0)

        def turn() -> Counter[str]:
            bucket.counts.clear()
            bucket.downloads.clear()
            start = time.process_time()
            watcher.poll({})
            spent = round(1000 * (time.process_time() - start))
            return bucket.counts + Counter(
                {"dataset.json downloads": bucket.downloads[CATALOG], "CPU ms": spent}
            )

        turn()
        total: Counter[str] = Counter()
        # The first two commits find out which columns to keep in memory.
        for number in range(-2, commits):
            land(bucket, range(shards + (number + 2) * WRITERS, shards + (number + 3) * WRITERS))
            spent = turn()
            total += spent if number >= 0 else Counter()
        mean = {name: count / commits for name, count in total.items()}
        return {"poll": dict(turn()), "commit": mean | {"dataset.json bytes": bucket.head(CATALOG)[0].size}}


def main() -> None:
    # The lease's writes follow the time that this takes, and not the work.
    tuning.HEARTBEAT_SECONDS, tuning.LEASE_SECONDS = 3600, 36000
    for shards in map(int, sys.argv[1:]):
        for what, cost in costs(shards, commits=30).items():
            print(
                f"{shards:,} shards, a {what}: ",
                ", ".join(f"{n:,.0f} {name}" for name, n in sorted(cost.items())),
            )


if __name__ == "__main__":
    main()
