"""Turnmill against its peers, and against itself on other inputs. docs/performance.md has the figures."""

import argparse
import compileall
import tempfile
from pathlib import Path

from benchmarks import plain, real


def arguments() -> argparse.Namespace:
    names = [*real.COMPARISONS, *plain.COMPARISONS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", default=["trl", "peers"], help=f"any of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=3)
    group = parser.add_argument_group(f"the real job ({', '.join(real.COMPARISONS)})")
    group.add_argument("--jobs", nargs="+", choices=real.JOBS, help="default: all")
    group.add_argument("--logs", type=Path, help="a folder with a folder of logs for each shape, by its name")
    group.add_argument("--megabytes", type=float, help="of generated logs. Default: 200, and 40 of agents")
    group.add_argument("--seed", type=int, default=0, help="of generated logs")
    group.add_argument("--tokenizer", help=f"default: {real.MODEL}")
    group.add_argument("--peer", type=Path, default=real.PEER, help="another script with the same arguments")
    group = parser.add_argument_group("the plain job (the other comparisons)")
    group.add_argument("--corpus", type=Path, help="a folder of `messages` JSON Lines")
    group.add_argument("--conversations", type=int, default=240_000, help="of a generated corpus")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no comparison is named {', '.join(unknown)}")
    return options


def main() -> None:
    options = arguments()
    # pip has compiled the peers. With PYTHONDONTWRITEBYTECODE, each run would compile Turnmill again.
    for package in ("turnmill", "transforms", "pipelines"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)
    with tempfile.TemporaryDirectory(prefix="turnmill-bench-") as work:
        real_bench, plain_bench = real.RealBench(Path(work), options), plain.PlainBench(Path(work), options)
        for name in options.names:
            if name in real.COMPARISONS:
                real.COMPARISONS[name](real_bench)
            else:
                plain.COMPARISONS[name](plain_bench)


if __name__ == "__main__":
    main()
