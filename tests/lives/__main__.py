"""Random lives on all cores: `python -m tests.lives --lives 1000`. `--first SEED --lives 1` repeats one."""

import argparse
import gc
import logging
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import tests.conftest  # noqa: F401  It keeps the run on this machine.
from tests.lives.life import live
from tests.training.samples import save_tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lives", type=int, default=100)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--operations", type=int, default=6)
parser.add_argument("--workers", type=int, help="default: one for each core")
parser.add_argument("--tracebacks", action="store_true")
options, failed = parser.parse_args(), 0
logging.disable(logging.WARNING)


def failure_of(seed):
    with TemporaryDirectory() as folder:
        os.environ["TURNMILL_CACHE"] = f"{folder}/cache"
        try:
            live(Path(folder), seed, tokenizer, options.operations)
        except Exception:
            return traceback.format_exc(limit=None if options.tracebacks else -1)
    return None


with TemporaryDirectory() as shared:
    tokenizer = save_tokenizer(shared)
    gc.freeze()
    seeds = range(options.first, options.first + options.lives)
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
        for done, failure in enumerate(pool.map(failure_of, seeds), 1):
            if failure:
                failed += 1
                print(failure, flush=True)
            if done % 50 == 0 or done == options.lives:
                print(f"{done - failed} passed, {failed} failed", flush=True)
sys.exit(failed > 0)
