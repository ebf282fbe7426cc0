"""Choosing the runner, with the checks that spare a job from failing minutes later on a worker."""

import os
import re
from collections.abc import Sequence

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import (
    FlinkRunnerOptions,
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    SparkRunnerOptions,
    StandardOptions,
)
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner

from turnmill.config import Config
from turnmill.core.errors import UsageError
from turnmill.pipelines.runners.dataflow import DataflowLauncher, check_job, check_options
from turnmill.pipelines.runners.embedded import EmbeddedLauncher
from turnmill.pipelines.runners.options import read_options
from turnmill.pipelines.runners.runner import Runner
from turnmill.storage.clients import BUCKET_EXTRAS, require_extra
from turnmill.storage.files import is_remote, split_url

_THIS_MACHINE = re.compile(
    r"(\w+://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/?|\[(auto|local)\]|local(\[.*\])?"
)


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
