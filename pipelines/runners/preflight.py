"""What Dataflow's launcher or workers would find out only minutes into a job."""

import re
import sys
from contextlib import suppress

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    TestOptions,
    WorkerOptions,
)

from turnmill.config import Config
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.terminal import warn
from turnmill.storage.clients import gcs_emulator, require_extra, split_url

# What the Dockerfile builds by default.
IMAGE_PYTHON, IMAGE_BEAM = "3.11", "2.79.0"
_NEEDED = {"project": "my-project", "region": "us-central1", "temp_location": "gs://my-bucket/tmp"}


def check_options(options: PipelineOptions) -> None:
    cloud = options.view_as(GoogleCloudOptions)
    if missing := [name for name in _NEEDED if not getattr(cloud, name)]:
        example = " ".join(f"--{name}={_NEEDED[name]}" for name in missing)
        raise UsageError(
            f"Dataflow needs {' and '.join(missing)}. Add to the config's beam: block, or pass {example}"
        )
    # Beam would answer a wrong one by creating a bucket.
    if not re.fullmatch(r"gs://[a-z0-9][-_a-z0-9.]+[a-z0-9]/.*", cloud.temp_location):
        raise UsageError(
            f"temp_location is {cloud.temp_location!r}, and Dataflow needs a folder in Cloud Storage, "
            f"such as {_NEEDED['temp_location']}"
        )
    require_extra(cloud.temp_location)


def check_job(config: Config, options: PipelineOptions) -> None:
    _check_image(options)
    _check_s3(config, options)
    if not options.view_as(TestOptions).dry_run:
        _check_tokenizer(config)
        _check_staging(options)


def _check_image(options: PipelineOptions) -> None:
    """A worker with another Python or Beam than the launcher fails every bundle."""
    if not (image := options.view_as(WorkerOptions).sdk_container_image):
        return
    python = re.search(r"py(?:thon)?-?(3\.\d+)", image)
    version = re.search(r"(?:beam-?|_sdk:)(2\.\d+\.\d+)", image)
    there = python[1] if python else IMAGE_PYTHON, version[1] if version else IMAGE_BEAM
    here = "{}.{}".format(*sys.version_info), beam.__version__
    if here != there:
        raise UsageError(
            f"This launcher has Python {here[0]} and Beam {here[1]}, but the image {image} is taken to have "
            f"Python {there[0]} and Beam {there[1]}, and its workers would fail. Launch with those. Or "
            f"build it with --build-arg PYTHON={here[0]} --build-arg BEAM={here[1]}, and tag it "
            f"py{here[0]}-beam{here[1]}."
        )


def _check_s3(config: Config, options: PipelineOptions) -> None:
    """The launcher's AWS variables are never passed on, since all who can see a job can read its options."""
    given = options.get_all_options()
    if key := next(filter(given.get, ("s3_secret_access_key", "aws_secret_access_key")), None):
        # With a secret manager, the option holds only the secret's name.
        if not given.get("aws_credentials_secret_manager"):
            warn(f"{key} goes into the job's options, where all who can see the job can read it.")
    elif path := next((each for each in config.paths if each.startswith("s3://")), None):
        raise UsageError(
            f"Dataflow's workers have no AWS credentials for {path}. Copy the data to gs://, or set "
            "s3_access_key_id and s3_secret_access_key under beam:, where all who can see the job can read "
            "them."
        )


def _check_tokenizer(config: Config) -> None:
    """The launcher may be signed in to Hugging Face, and the workers are not."""
    name = config.episodes.tokenizer
    if not name or name in config.paths:
        return
    # The load of the tokenizer reports a missing extra, and an outage says nothing about access.
    with suppress(ImportError):
        import huggingface_hub as hub

        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "tokenizer_config.json"), token=False)
        except Exception as error:  # its HTTP libraries share no type of error
            if getattr(getattr(error, "response", None), "status_code", 0) in (401, 403):
                raise UsageError(
                    f"The tokenizer {name} is gated or private, and Dataflow's workers are not signed in to "
                    "Hugging Face. Save it with `save_pretrained`, copy that folder to gs://, and name it "
                    "as the tokenizer."
                ) from error


def _check_staging(options: PipelineOptions) -> None:
    """Beam asks for the bucket before each upload, and would retry a refusal for minutes."""
    from apache_beam.io.gcp.gcsio import create_storage_client
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    cloud = options.view_as(GoogleCloudOptions)
    client = create_storage_client(options, not (cloud.no_auth or gcs_emulator()))
    paths = (cloud.staging_location or cloud.temp_location, cloud.template_location or "")
    for bucket in {split_url(path)[1] for path in paths if path.startswith("gs://")}:
        try:
            client.get_bucket(bucket, retry=None, timeout=10)
        except exceptions.Forbidden as error:
            raise TurnmillError(
                f"This account lacks the permission storage.buckets.get on gs://{bucket}, which Beam needs "
                "to stage a job. Storage Object User does not have it: add the role Storage Legacy Bucket "
                "Reader."
            ) from error
        except (exceptions.Unauthorized, GoogleAuthError) as error:
            raise TurnmillError(
                "There are no Google credentials. Run `gcloud auth application-default login`."
            ) from error
        except exceptions.NotFound as error:
            raise UsageError(
                f"There is no bucket gs://{bucket}. Create it, or correct temp_location."
            ) from error
        except (exceptions.GoogleAPICallError, OSError):
            continue  # Beam rides out an outage
