"""From a config's `beam:` block and the command line to a runner and its options.

Beam alone ignores a mistyped option, and lets a job fail minutes later on a worker. Both are refused here.
"""

import argparse
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import (
    DirectOptions,
    FlinkRunnerOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    SparkRunnerOptions,
    StandardOptions,
    TestOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineRunner, create_runner

from turnmill.config import Config
from turnmill.core.errors import UsageError
from turnmill.core.terminal import console, plain
from turnmill.pipelines.runners.dataflow import DataflowLauncher, check_job, check_options
from turnmill.pipelines.runners.embedded import EmbeddedLauncher, Workers
from turnmill.pipelines.runners.runner import Runner
from turnmill.storage.clients import BUCKET_EXTRAS, require_extra
from turnmill.storage.files import is_remote, split_url

_THIS_MACHINE = re.compile(
    r"(\w+://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/?|\[(auto|local)\]|local(\[.*\])?"
)
# Beam's own DirectRunner would download Prism first.
_EMBEDDED_NAMES = ("direct", "switchingdirect", "bundlebaseddirect", "testdirect", "fnapi")
# Zero stands for as many as the machine can take.
_DEFAULTS = ("--direct_num_workers=0",)
_CHOICES = "Leave runner out to run here, or use DataflowRunner, FlinkRunner, SparkRunner or PrismRunner."


def choose_runner(config: Config, flags: Sequence[str], *, streaming: bool = False) -> Runner:
    """The runner that the config's `beam:` block and `flags` name. Raises UsageError if it cannot work."""
    runner, options, workers = read_options(config.beam, flags)
    # One config may serve a streaming job and the bounded commits beside it.
    options.view_as(StandardOptions).streaming = streaming
    extras = {"tokens"} if config.episodes.tokenizer else set()
    for path in filter(is_remote, config.paths):
        require_extra(path)
        extras.add(BUCKET_EXTRAS[split_url(path)[0]][0])
    if is_dataflow(runner):
        check_options(options)
    if has_own_workers := not _works_in_launcher(runner, options):
        _check_paths(config, runner, options)
    if not isinstance(runner, FnApiRunner):
        _check_setup_file(options)
    if is_dataflow(runner):
        check_job(config, options)
    if problems := PipelineOptionsValidator(options, runner).validate():
        raise UsageError(f"A Beam option is wrong: {' '.join(problems)}")
    FileSystems.set_options(options)
    if isinstance(runner, FnApiRunner):
        return EmbeddedLauncher(options, workers, config.has_own_code)
    kind = DataflowLauncher if is_dataflow(runner) else Runner
    return kind(type(runner), options, extras if has_own_workers else None)


def is_dataflow(runner: PipelineRunner) -> bool:
    return type(runner).__name__.endswith("DataflowRunner")


def _works_in_launcher(runner: PipelineRunner, options: PipelineOptions) -> bool:
    """Whether the workers are in this process, as they are for a portable runner that calls back into it."""
    if isinstance(runner, FnApiRunner) or is_dataflow(runner):
        return not is_dataflow(runner)
    if environment := options.view_as(PortableOptions).environment_type:
        return bool(environment == "LOOPBACK")
    # These are the runners, and the masters, for which Beam picks LOOPBACK itself.
    name = type(runner).__name__
    return name == "PrismRunner" or (
        name in ("FlinkRunner", "SparkRunner")
        and _server(runner, options).startswith(("[auto", "[local", "local["))
    )


def _check_paths(config: Config, runner: PipelineRunner, options: PipelineOptions) -> None:
    if _works_on_this_machine(runner, options):
        return
    for path in config.paths:
        if not is_remote(path):
            raise UsageError(
                f"{path} is on this machine, where the workers of {type(runner).__name__} cannot reach it. "
                "Give a gs:// or s3:// path, or leave runner out to run here."
            )


def _check_setup_file(options: PipelineOptions) -> None:
    setup = options.view_as(SetupOptions)
    if setup.setup_file:
        if not os.path.isfile(setup.setup_file):
            raise UsageError(
                f"setup_file names {setup.setup_file}, which is not a file. "
                "Correct it, or leave it out: Turnmill sends itself to the workers."
            )
        # Beam changes into the file's folder and then looks for that folder again.
        setup.setup_file = os.path.abspath(setup.setup_file)


def _works_on_this_machine(runner: PipelineRunner, options: PipelineOptions) -> bool:
    outside_containers = options.view_as(PortableOptions).environment_type in ("PROCESS", "EXTERNAL")
    return (
        not is_dataflow(runner)
        and outside_containers
        and bool(_THIS_MACHINE.fullmatch(_server(runner, options)))
    )


def _server(runner: PipelineRunner, options: PipelineOptions) -> str:
    masters = {
        "FlinkRunner": options.view_as(FlinkRunnerOptions).flink_master,
        "SparkRunner": options.view_as(SparkRunnerOptions).spark_master_url,
    }
    return str(
        masters.get(type(runner).__name__) or options.view_as(PortableOptions).job_endpoint or "localhost"
    )


def _beam_parser() -> argparse.ArgumentParser:
    """A parser that knows every Beam option, and raises where argparse would exit."""
    parsers: list[Any] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    parsers[0].error = _refuse
    parser: argparse.ArgumentParser = parsers[0]
    return parser


def _refuse(message: str) -> NoReturn:
    raise UsageError(f"A Beam option is wrong: {message}.")


class _Options(PipelineOptions):
    """Keeps its views. Beam asks for three for each transform, and builds an argument parser for each."""

    def view_as(self, cls: type) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_views"}


def read_options(
    block: Mapping[str, Any], flags: Sequence[str]
) -> tuple[PipelineRunner, PipelineOptions, Workers]:
    """The runner, its options and its workers, where a flag overrides the block."""
    parser = _beam_parser()
    known = parser._option_string_actions
    given = [*_DEFAULTS, *_as_flags(block, known), *_with_dry_run_value(flags)]
    parser.set_defaults(direct_running_mode=None)
    parsed, unknown = parser.parse_known_args(given)
    options = _Options(given)
    # To Beam any text is true, "false" too.
    trial = options.view_as(TestOptions)
    trial.dry_run = str(trial.dry_run).lower() not in ("none", "false")
    runner = _named_runner(options.view_as(StandardOptions).runner or "DirectRunner")
    _check_unknown(unknown, list(known), has_own_options=isinstance(runner, PortableRunner))
    is_embedded = isinstance(runner, FnApiRunner)
    return runner, options, _workers(options, parsed.direct_running_mode) if is_embedded else Workers()


def _workers(options: PipelineOptions, mode: str | None) -> Workers:
    """What the options ask of the embedded runner, which Beam itself is then not to act on."""
    direct = options.view_as(DirectOptions)
    count = int(direct.direct_num_workers)
    if count < 0:
        raise UsageError("direct_num_workers is negative. Give 1 or more, or 0 for all cores.")
    if mode == "multi_threading" or (mode == "in_memory" and count > 1):
        asked = mode if mode == "multi_threading" else f"{mode} with {count} workers"
        raise UsageError(
            f"direct_running_mode is {asked}, but Turnmill's workers are processes, and not threads. Leave "
            "direct_running_mode out, or give --direct_num_workers=1 in its place to stay in one process."
        )
    direct.direct_num_workers, direct.direct_running_mode = 1, "in_memory"
    return Workers(1 if mode == "in_memory" else count, always=mode == "multi_processing")


def _with_dry_run_value(flags: Sequence[str]) -> Iterator[str]:
    """Beam's --dry_run needs a value, and people write it as a switch."""
    for flag, following in zip_longest(flags, flags[1:], fillvalue="-"):
        is_switch = flag in ("--dry_run", "--dry-run") and following.startswith("-")
        yield "--dry_run=true" if is_switch else flag


def _as_flags(block: Mapping[str, Any], known: Mapping[str, argparse.Action]) -> Iterator[str]:
    for key, value in block.items():
        flag = "--" + key.removeprefix("--")
        action = known.get(flag)
        if action and action.nargs == 0 and isinstance(value, bool):
            # `use_public_ips: false` has a flag of its own, and most switches have none.
            opposites = [name for name, other in known.items() if _are_opposite(action, other)]
            yield from [flag] if value else opposites[:1]
        elif value is not None or action is None:
            for item in value if isinstance(value, list) else [value]:
                yield f"{flag}={json.dumps(item, default=str) if isinstance(item, dict | bool) else item}"


def _are_opposite(one: argparse.Action, other: argparse.Action) -> bool:
    return one.dest == other.dest and one.const != other.const


def _named_runner(name: str) -> PipelineRunner:
    kind = name.rsplit(".", 1)[-1].lower().removesuffix("runner")
    if kind in _EMBEDDED_NAMES:
        return FnApiRunner()
    if kind == "dask":
        raise UsageError(f"DaskRunner skips branches of a pipeline and still reports success. {_CHOICES}")
    try:
        return create_runner(name)
    except (ValueError, ImportError, AttributeError) as error:
        raise UsageError(f"There is no runner {name!r}. {_CHOICES}") from error


def _check_unknown(unknown: Sequence[str], known: Sequence[str], *, has_own_options: bool) -> None:
    """Job servers add options that only they know, so there only a near miss is taken for a typo."""
    for index, argument in enumerate(unknown):
        if not argument.startswith("-"):
            if index and unknown[index - 1].startswith("-") and "=" not in unknown[index - 1]:
                continue
            raise UsageError(f"{argument!r} belongs to no option. Write a Beam option as --name=value.")
        flag = argument.split("=", 1)[0]
        close = difflib.get_close_matches(flag, known, 1, 0.9 if has_own_options else 0.7)
        if close or not has_own_options:
            advice = f"Did you mean {close[0]}?" if close else "See `turnmill run --help`."
            raise UsageError(f"{flag} is not an option of Turnmill or Beam. {advice}")
        console(stderr=True).print(f"Beam's SDK does not know {plain(flag)}. It goes to the job server.")
