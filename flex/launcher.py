"""A Flex Template's entry point. Dataflow passes each parameter as --name=value, among Beam's flags."""

import argparse
import os
import sys


def command_line(given: list[str]) -> list[str]:
    """The arguments of `turnmill` that mean the same."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", required=True)
    parser.add_argument("--overwrite", choices=["true", "false"])
    parser.add_argument("--from_step")
    own, others = parser.parse_known_args(given)
    overwrite = ["--overwrite"] if own.overwrite == "true" else []
    from_step = [f"--from-step={own.from_step}"] if own.from_step else []
    return ["run", own.config, *overwrite, *from_step, *others]


if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "turnmill", *command_line(sys.argv[1:])])
