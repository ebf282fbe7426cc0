"""Submitting a job to Dataflow, and following it."""

import os
import time
from collections.abc import Callable, Iterator, Set
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import quote

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, StandardOptions
from apache_beam.runners.runner import PipelineRunner

from turnmill.core import tuning
from turnmill.core.errors import TurnmillError, unpack_error
from turnmill.core.terminal import excerpt, warn
from turnmill.pipelines.runners.runner import Runner
from turnmill.transforms._beam_internals import google_session

_ENDED = ("DONE", "FAILED", "CANCELLED", "UPDATED", "DRAINED")
_FAILED_POLLS = 30
# The cause may be published a little after the state.
_LOOKS_FOR_CAUSE = 6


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
    """It awaits a batch job until it ends, and a streaming one until it runs."""

    def __init__(self, kind: type[PipelineRunner], options: PipelineOptions, extras: Set[str] | None) -> None:
        super().__init__(kind, options, extras)
        cloud = options.view_as(GoogleCloudOptions)
        self.is_update, self.is_template = bool(cloud.update), bool(cloud.template_location)
        self.is_detached = self.is_template or bool(options.view_as(StandardOptions).no_wait_until_finish)
        self.job = DataflowJob(cloud.project, cloud.region, cloud.job_name or "")  # that it is to submit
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
        """Empty for a job that the service does not know, as it does not some weeks after its end."""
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
