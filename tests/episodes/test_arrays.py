import numpy as np
import pyarrow as pa

from turnmill.core.arrays import values


def test_any_slice_of_flags_reads_as_it_does_in_arrow():
    flags = pa.array(np.random.default_rng(0).random(20) < 0.5)
    for start in range(21):
        for stop in range(start, 21):
            assert values(flags[start:stop]).tolist() == flags[start:stop].to_pylist()
