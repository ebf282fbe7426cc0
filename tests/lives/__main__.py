"""Many random lives: `python -m tests.lives --lives 1000`. `--first SEED --lives 1` repeats one."""

import argparse
import gc
import logging
import os
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

import tests.conftest  # noqa: F401  It keeps the run on this machine.
from tests.lives.life import live
from tests.training.samples import save_tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lives", type=int, default=100)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--operations", type=int, default=6)
parser.add_argument("--tracebacks", action="store_true")
options, failed = parser.parse_args(), 0
logging.disable(logging.WARNING)

with TemporaryDirectory() as shared:
    tokenizer = save_tokenizer(shared)
    gc.freeze()
    for seed in range(options.first, options.first + options.lives):
        with TemporaryDirectory() as folder:
            os.environ["TURNMILL_CACHE"] = f"{folder}/cache"
            try:
                live(Path(folder), seed, tokenizer, options.operations)
            except Exception:
                failed += 1
                print(traceback.format_exc(limit=None if options.tracebacks else -1), flush=True)
print(f"{options.lives - failed} passed, {failed} failed")
sys.exit(failed > 0)
