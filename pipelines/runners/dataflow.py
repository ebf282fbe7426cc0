"""Checking a job for what Dataflow would find out only minutes later, submitting it, and following it."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import quote

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import PipelineRunner

from turnmill.config import Config
from turnmill.core import tuning
from turnmill.core.errors import TurnmillError, UsageError, unpack_error
from turnmill.core.terminal import excerpt, warn
from turnmill.pipelines.runners.runner import Runner
from turnmill.storage.clients import gcs_emulator, require_extra, split_url
from turnmill.transforms._beam_internals import google_session

_ENDED = ("DONE", "FAILED", "CANCELLED", "UPDATED", "DRAINED")
_FAILED_POLLS = 30
# The cause may be published a little after the state.
_LOOKS_FOR_CAUSE = 6
# What the Dockerfile builds by default.
IMAGE_PYTHON, IMAGE_BEAM = "3.11", "2.79.0"
_NEEDED = {"project": "my-project", "region": "us-central1", "temp_location": "gs://my-bucket/tmp"}


class LostContact(TurnmillError):
    """The launcher can no longer follow a job. The job has not failed, and still needs its files."""


class DataflowJob(NamedTuple):
    project: str
    region: str
    name: str
    id: str = ""  # the launcher of a template never learns it

    def __str__(self) -> str:
        return f"Dataflow job {self.id or self.name}"

    @property
    def address(self) -> str:
        return (
            f"https://console.cloud.google.com/dataflow/jobs/{self.region}/{self.id}?project={self.project}"
        )

    def command(self, verb: str) -> str:
        place = f"--project={self.project} --region={self.region}"
        return f"gcloud dataflow jobs {verb} {self.id or 'JOB_ID'} {place}"


class DataflowLauncher(Runner):
    """Submits a job, and waits until it ends, or until it runs if it is a streaming job."""

    def __init__(self, kind: type[PipelineRunner], options: PipelineOptions, extras: Set[str] | None) -> None:
        super().__init__(kind, options, extras)
        cloud = options.view_as(GoogleCloudOptions)
        self.is_update, self.is_template = bool(cloud.update), bool(cloud.template_location)
        self.is_detached = self.is_template or bool(options.view_as(StandardOptions).no_wait_until_finish)
        self.job = DataflowJob(cloud.project, cloud.region, cloud.job_name or "")  # the one to submit
        self.on_submitted: Callable[[DataflowJob], None] = lambda job: None

    def is_active(self, job: DataflowJob) -> bool:
        return _Service(self._options).is_active(job)

    def _graph(self, pipeline: beam.Pipeline) -> Any:
        return pipeline.run().job.proto_pipeline  # this runner knows a dry run

    def _execute(self, pipeline: beam.Pipeline) -> None:
        try:
            result = pipeline.run()
        except Exception as error:
            if refusal := _refusal(error):
                raise refusal from error
            raise
        if not result.has_job:
            return
        self.on_submitted(job := self.job._replace(id=result.job_id()))
        is_streaming = self._options.view_as(StandardOptions).streaming
        # Cancelling a streaming job loses the messages that it holds.
        stop = job.command("drain" if is_streaming else "cancel")
        warn(f"Submitted {job.address}\nThe job goes on if this command stops. To stop the job: {stop}")
        if not self.is_detached:
            _Service(self._options).wait(job, "RUNNING" if is_streaming else "DONE")


class _Service:
    """The three questions that a launcher has for the service. A request that fails raises OSError."""

    def __init__(self, options: PipelineOptions) -> None:
        # The option is empty by default. Google's client, with which Beam submits, then finds this address.
        default = f"https://dataflow.{os.environ.get('GOOGLE_CLOUD_UNIVERSE_DOMAIN', 'googleapis.com')}"
        self._endpoint = (options.view_as(GoogleCloudOptions).dataflow_endpoint or default).rstrip("/")
        self._session = google_session(options)

    def is_active(self, job: DataflowJob) -> bool:
        if job.id:
            return self._state(job) not in ("", *_ENDED)
        return any(each.get("name") == job.name for each in self._listed(job, "", "jobs", filter="ACTIVE"))

    def wait(self, job: DataflowJob, until: str) -> None:
        """Show the job's warnings until it has this state. Raises if it ends in another.

        Beam's own wait keeps only one error, and gives up on a slow cancel.
        """
        seen: dict[str, str] = {}
        for state in self._states(job, seen):
            if state == until:
                return
            if state in ("CANCELLING", "CANCELLED"):
                raise TurnmillError(
                    f"{job} was cancelled. The last commit stands: run again to go on from it."
                )
            if state in _ENDED:
                break
        states = self._states(job, seen)
        for _ in range(_LOOKS_FOR_CAUSE):
            if not any(seen.values()):
                next(states)
        raise _failure(job, state, [*filter(None, seen.values())])

    def _states(self, job: DataflowJob, seen: dict[str, str]) -> Iterator[str]:
        """Polls for ever. `seen` gets each message, with its text if it is an error."""
        failures = 0
        for polls in count(1):
            try:
                state = self._state(job)
                for message in self._listed(
                    job, f"/{job.id}/messages", "jobMessages", minimumImportance="JOB_MESSAGE_WARNING"
                ):
                    text, importance = message.get("messageText", ""), message.get("messageImportance")
                    if importance == "JOB_MESSAGE_WARNING" and text not in seen:
                        warn(f"Dataflow: {text}")
                    seen[text] = text if importance == "JOB_MESSAGE_ERROR" else ""
                if not state:
                    raise FileNotFoundError("the service does not know the job")
            except OSError as error:
                if (failures := failures + 1) == _FAILED_POLLS:
                    raise LostContact(
                        f"Lost contact with {job} ({excerpt(str(error), 200)}), which goes on by itself. "
                        f"Follow it at {job.address}: a new run on this output would take its place."
                    ) from error
            else:
                failures = 0
                yield state
            time.sleep(tuning.DATAFLOW_POLL_SECONDS * min(polls, 10) / 10)

    def _state(self, job: DataflowJob) -> str:
        """The job's state, or nothing if the service does not know the job, as some weeks after its end."""
        found = self._get(job, f"/{job.id}")
        return str(found.get("currentState", "UNKNOWN")).removeprefix("JOB_STATE_") if found else ""

    def _listed(self, job: DataflowJob, path: str, key: str, **query: str) -> Iterator[dict[str, Any]]:
        while True:
            page = self._get(job, path, **query)
            yield from page.get(key, ())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def _get(self, job: DataflowJob, path: str, **query: str) -> dict[str, Any]:
        from google.auth.exceptions import GoogleAuthError

        url = f"{self._endpoint}/v1b3/projects/{quote(job.project)}/locations/{quote(job.region)}/jobs{path}"
        try:
            response = self._session.get(url, params=query, timeout=30)
        except GoogleAuthError as error:
            raise OSError(str(error)) from error
        if response.status_code == 404 and path:
            return {}
        response.raise_for_status()
        return dict(response.json())


def _refusal(error: Exception) -> TurnmillError | None:
    if type(error).__name__ == "DataflowJobAlreadyExistsError":
        # Beam advises another name, under which two streaming jobs would share out the messages.
        return TurnmillError(f"{str(error).partition('. If you')[0]}. Drain it, or pass --update.")
    if getattr(error, "code", getattr(error, "status_code", 0)) in (401, 403):
        return TurnmillError(
            f"Dataflow refused the job: {str(error)[:1000]}\nThe launcher needs the roles Dataflow "
            "Developer, and Service Account User on the workers' account."
        )
    return None


def _failure(job: DataflowJob, state: str, errors: list[str]) -> TurnmillError:
    if own := unpack_error("\n".join(errors)):
        return own
    # The first error is mostly the cause, and the last only says that the workflow failed.
    causes = dict.fromkeys(text.strip().splitlines()[-1] if "Traceback" in text else text for text in errors)
    listed = "".join(f"\n  {text[:1000]}" for text in [*causes][:5]) or " The service gave no cause."
    ending = "failed" if state == "FAILED" else f"ended as {state}"
    return TurnmillError(f"{job} {ending}.{listed}\nIts logs are at {job.address}")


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
