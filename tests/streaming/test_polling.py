import random

from benchmarks.bucket import CountingBucket
from turnmill.sources.streaming.arrivals import PolledFiles
from turnmill.storage.files import Files

FOLDER = "gs://bucket/logs"


def test_a_poll_sees_the_newest_objects_at_once_and_any_other_change_in_its_turn(tune):
    tune(LISTED_AT_ONCE=150)
    chance, files = random.Random(0), Files()
    polled = PolledFiles(files)
    with CountingBucket().connected() as bucket:
        for number in range(0, 2000, 2):
            bucket.put(f"{FOLDER}/{number:04}", b"old")
        polled.walk(FOLDER)
        for number in (1951, *range(2000, 2400)):
            bucket.put(f"{FOLDER}/{number:04}", b"new")
        assert polled.walk(FOLDER) == files.walk(FOLDER)

        for number in chance.sample(range(2400), 200):
            files.delete([f"{FOLDER}/{number:04}"]) if number % 3 else bucket.put(
                f"{FOLDER}/{number:04}", b""
            )
        bucket.counts.clear()
        for _ in range(10):
            found = polled.walk(FOLDER)
        assert bucket.counts["requests"] == 20
        assert found == files.walk(FOLDER)
