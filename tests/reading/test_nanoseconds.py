"""Parquet times that are finer than Python's."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.reading.support import read, write
from turnmill.reading.values import python_values

NOON = 1_714_564_800 * 10**9
STAMP = pa.timestamp("ns")
FIRST = "1970-01-01T00:00:00.000000001"


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (STAMP, NOON + 123_456_789, "2024-05-01T12:00:00.123456789"),
        (STAMP, NOON, "2024-05-01T12:00:00"),
        (STAMP, -1, "1969-12-31T23:59:59.999999999"),
        (pa.timestamp("ns", "Europe/Paris"), NOON + 1, "2024-05-01T14:00:00.000000001+02:00"),
        (pa.time64("ns"), 10**9 + 20, "00:00:01.000000020"),
        (pa.duration("ns"), 3, "0:00:00.000000003"),
        (pa.list_(STAMP), [1, None], [FIRST, None]),
        (pa.list_(STAMP, 1), [1], [FIRST]),
        (
            pa.large_list(pa.struct({"at": STAMP, "n": pa.int8()})),
            [{"at": 1, "n": 2}],
            [{"at": FIRST, "n": 2}],
        ),
        (pa.map_(pa.string(), STAMP), {"at": 1}, {"at": FIRST}),
    ],
)
def test_time_keeps_its_digits(kind, value, expected):
    assert python_values(pa.array([value, None, value], kind)[1:]) == [None, expected]


@pytest.mark.parametrize(
    "kind", [STAMP, pa.timestamp("ns", "Europe/Paris"), pa.time64("ns"), pa.duration("ns")]
)
def test_rows_are_ordered_by_nanoseconds(tmp_path, kind):
    times = pa.array([1001, 1000, 2, 1], kind)
    rows = {"chat_id": [1] * 4, "speaker": [*"ABAB"], "text": [*"dcba"], "timestamp": times}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    assert read(tmp_path).texts == [[*"abcd"]]


def test_file_is_read_without_pandas(tmp_path, pytestconfig):
    pq.write_table(
        pa.table({"question": ["a"], "answer": ["b"], "at": pa.array([1], STAMP)}), tmp_path / "a.parquet"
    )
    hidden = write(tmp_path, "hidden/pandas.py", "raise ImportError").parent
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); from tests.reading.support import read; "
        "print(read(sys.argv[2], keep=['at']).field('at'))"
    )
    command = [sys.executable, "-c", script, hidden, tmp_path / "a.parquet"]
    printed = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert printed.strip() == str([[FIRST, FIRST]])
