"""Room for a transform's working files, when it is used in someone else's pipeline."""

import atexit
import shutil
import tempfile
import uuid

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions

from turnmill.errors import UsageError
from turnmill.files import absolute, join
from turnmill.transforms._files import runs_in_one_process

# Runners whose workers are processes of this machine.
_LOCAL_RUNNERS = ("SwitchingDirectRunner", "PrismRunner", "FnApiRunner", "BundleBasedDirectRunner")


def spill_folder(pipeline: beam.Pipeline) -> str | None:
    """A folder for `Exchange`, if the runner would otherwise keep its arrays in this process."""
    return _temporary_folder() if runs_in_one_process(pipeline) else None


def staging_folder(pipeline: beam.Pipeline, given: str | None) -> str:
    """A new folder that all workers reach: in `given`, or else in the pipeline's temp_location."""
    if parent := given or pipeline.options.view_as(GoogleCloudOptions).temp_location:
        return join(absolute(parent), f"turnmill-{uuid.uuid4().hex}")
    if type(pipeline.runner).__name__ in _LOCAL_RUNNERS:
        return _temporary_folder()
    raise UsageError(
        "DedupeEpisodes needs a folder that all workers reach. Give it `staging`, or set --temp_location."
    )


def _temporary_folder() -> str:
    folder = tempfile.mkdtemp(prefix="turnmill-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
