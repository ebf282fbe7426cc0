"""Runs a pipeline wherever the config says, sends Turnmill to its workers, and words a failure plainly."""

import base64
import hashlib
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator, Set
from importlib import metadata
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    PipelineOptions,
    SetupOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner
from packaging.requirements import Requirement
from packaging.version import Version

import turnmill
from turnmill.core.errors import TurnmillError, unpack_error
from turnmill.core.terminal import say
from turnmill.pipelines.process import is_debugging
from turnmill.transforms._beam_internals import silence_loopback_workers
from turnmill.transforms._common import PackErrors

_EXCEPTION_LINE = re.compile(r"^(?:Caused by: )?[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
# Below this depth are the insides of Beam's own composites.
_OUTLINE_DEPTH = 3


class Runner:
    """Made by `choose_runner`. `run` may be called any number of times."""

    is_detached = False  # `run` returns before the job ends
    is_template = False  # the service waits for a job file, and counts the launch as failed without one

    def __init__(self, kind: type[PipelineRunner], options: PipelineOptions, extras: Set[str] | None) -> None:
        """`extras` are Turnmill's extras for the workers, or None if the workers run in this process."""
        self._kind, self._options, self._extras = kind, options, extras
        self.is_embedded = issubclass(kind, FnApiRunner)
        self.is_dry_run = bool(options.view_as(TestOptions).dry_run)

    def prepare(self, weight: int, warm_up: Callable[[], object] | None = None) -> None:
        """Get ready for about as much work as so many bytes of logs. New local workers call `warm_up`."""

    def run(self, build: Callable[[beam.Pipeline], object]) -> None:
        """Run the pipeline that `build` fills, and wait for it. A dry run prints its graph."""
        pipeline = beam.Pipeline(self._beam_runner(), self._options)
        try:
            build(pipeline)
            pipeline.visit(PackErrors())
            self._launch(pipeline)
        finally:
            shutil.rmtree(pipeline.local_tempdir, ignore_errors=True)

    def close(self, idle_for: float = 0) -> None:
        """End any workers that were kept for the next `run`, if they have had no work for so many seconds."""

    def _beam_runner(self) -> PipelineRunner:
        return self._kind()

    def _launch(self, pipeline: beam.Pipeline) -> None:
        try:
            if self._extras is not None:
                # A custom container has chosen its own versions, and may have no way to fetch others.
                pinned = not self._options.view_as(WorkerOptions).sdk_container_image
                wheel = build_wheel(pipeline.local_tempdir, self._extras, pinned=pinned)
                setup = pipeline.options.view_as(SetupOptions)
                setup.extra_packages = [wheel, *(setup.extra_packages or ())]
            if self.is_dry_run:
                name = "the embedded runner" if self.is_embedded else self._kind.__name__
                _print_graph(self._graph(pipeline), name)
            else:
                self._execute(pipeline)
        except TurnmillError:
            raise
        except Exception as error:
            raise _plain_error(error) from error

    def _graph(self, pipeline: beam.Pipeline) -> Any:
        return pipeline.to_runner_api()

    def _execute(self, pipeline: beam.Pipeline) -> None:
        if not is_debugging():
            silence_loopback_workers()
        pipeline.run().wait_until_finish()


def _print_graph(graph: Any, runner_name: str) -> None:
    """An outline of a `Pipeline` message from Beam's runner API, and its size."""
    steps = graph.components.transforms

    def outline(names: list[str], parent: str, depth: int) -> Iterator[str]:
        for step in (steps[name] for name in names):
            yield "  " * depth + step.unique_name.removeprefix(parent + "/")
            if depth + 1 < _OUTLINE_DEPTH:
                yield from outline(step.subtransforms, step.unique_name, depth + 1)

    top = [name for root in graph.root_transform_ids for name in steps[root].subtransforms or [root]]
    leaves = sum(not step.subtransforms for step in steps.values())
    say("\n".join(outline(top, "", 0)))
    say(
        f"\nDry run for {runner_name}: {leaves} steps in a graph of {graph.ByteSize() / 1000:,.0f} kB. "
        "Nothing was submitted."
    )


def _plain_error(error: Exception) -> TurnmillError:
    text = f"{type(error).__name__}: {error}"
    if packed := unpack_error(text):
        return packed
    # A worker's failure arrives as its traceback, and a job server wraps that in its own.
    cause = (_EXCEPTION_LINE.findall(text) or [text])[-1]
    return TurnmillError(f"The pipeline failed: {cause[:1000]}\nRun with TURNMILL_DEBUG=1 to see Beam's log.")


def build_wheel(folder: str, extras: Collection[str], *, pinned: bool) -> str:
    """Write a wheel of the Turnmill that is running, however it was installed here.

    The wheel requires `extras`, and if `pinned`, the versions that are installed here.
    """
    version = metadata.version("turnmill")
    about = f"turnmill-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", "Name: turnmill", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in _requirements(extras, pinned)]
    members = dict(_package_files())
    members[f"{about}/METADATA"] = _lines(headers)
    members[f"{about}/WHEEL"] = _lines(
        ["Wheel-Version: 1.0", "Generator: turnmill", "Root-Is-Purelib: true", "Tag: py3-none-any"]
    )
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in members.items()]
    members[f"{about}/RECORD"] = _lines([*record, f"{about}/RECORD,,"])

    path = os.path.join(folder, f"turnmill-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in members.items():
            # With no dates the same code gives the same bytes, which Dataflow's artifact cache can reuse.
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return path


def _package_files() -> Iterator[tuple[str, bytes]]:
    root = Path(turnmill.__file__).parent
    # In a checkout, two of the folders are links.
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__pycache__")))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            yield path.relative_to(root.parent).as_posix(), path.read_bytes()


def _requirements(extras: Collection[str], pinned: bool) -> Iterator[str]:
    for wanted in map(Requirement, metadata.requires("turnmill") or ()):
        needed = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        # The worker's container brings the launcher's own version of Beam.
        if needed and wanted.name != "apache-beam":
            here = next(iter(metadata.distributions(name=wanted.name)), None) if pinned else None
            yield (
                f"{wanted.name}=={Version(here.version).public}"
                if here
                else f"{wanted.name}{wanted.specifier}"
            )


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
