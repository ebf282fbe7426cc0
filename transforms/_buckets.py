"""Single requests to Cloud Storage and S3, on the clients and credentials of Beam's file systems.

`FileSystems` itself builds a client for every call, reads brackets as patterns, fetches 16 MB for each
seek, commits what an abandoned writer left, and has no conditional write.
"""

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.utils import retry

from turnmill.core.errors import TurnmillError
from turnmill.storage.files import FileInfo, VersionChanged, Versioned, require_extra, split_url
from turnmill.transforms._beam_internals import file_system_options

_GRANT_ACCESS = {
    "gs": "Run `gcloud auth application-default login`, or give the account Storage Object User there.",
    "s3": "Set AWS credentials that may get, put, list and delete objects there.",
}

# boto3 retries a request, but not a body that breaks off.
_retry_broken_body = retry.with_exponential_backoff(
    num_retries=3,
    initial_delay_secs=1,
    retry_filter=lambda error: (
        type(error).__name__ in ("ResponseStreamingError", "IncompleteReadError", "ReadTimeoutError")
    ),
)


class Buckets(Protocol):
    """One storage service. A version is an opaque name for one content of an object."""

    def head(self, path: str) -> tuple[FileInfo, str]:
        """The object and its version."""

    def get(self, path: str, span: range | None = None) -> Versioned:
        """The stored bytes, or those in `span`."""

    def put(self, path: str, data: bytes, replacing: str | None = None) -> str:
        """Store all or nothing, and return the version. `replacing` is a version, or "" for no object."""

    def list(self, prefix: str, delimiter: str, after: str = "") -> Iterator[FileInfo]:
        """The objects that start with `prefix` and have no `delimiter` after it, in order of their paths.

        They start past the path `after`. A page is requested only when its first object is wanted.
        """

    def delete(self, path: str) -> None: ...


@contextmanager
def request(path: str) -> Iterator[Buckets]:
    """The service that holds `path`. Its failures leave the block as Turnmill's own errors."""
    scheme = split_url(path)[0]
    require_extra(path)
    try:
        yield _connect(scheme, file_system_options())
    except Exception as error:
        status = _status(error)
        if status == 404:
            raise FileNotFoundError(2, "No such object or bucket", path) from error
        # A range is only past the end if the object has been replaced by a shorter one.
        if status in (409, 412, 416):
            raise VersionChanged(path) from error
        if status in (401, 403):
            raise TurnmillError(f"Access to {path} was denied. {_GRANT_ACCESS[scheme]}") from error
        raise TurnmillError(f"{path} could not be reached: {error}") from error


def _status(error: Exception) -> int | None:
    if type(error).__name__ in ("NoCredentialsError", "RefreshError"):
        return 401
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response["ResponseMetadata"]["HTTPStatusCode"])
    return getattr(error, "code", None)


@lru_cache(maxsize=2)
def _connect(scheme: str, options: PipelineOptions | None) -> Buckets:
    service = _CloudStorage if scheme == "gs" else _S3
    return service(options or PipelineOptions([]))


class _CloudStorage:
    def __init__(self, options: PipelineOptions) -> None:
        from apache_beam.io.gcp import gcsio, gcsio_retry

        # An emulator takes no credentials, and looking for them takes half a minute to fail.
        self._client = gcsio.create_storage_client(options, not os.environ.get("STORAGE_EMULATOR_HOST"))
        # Beam's policy reports throttling to Dataflow, which then holds back from adding workers.
        self._retry = gcsio_retry.get_retry(options)

    def _blob(self, path: str) -> Any:
        _, bucket, name = split_url(path)
        return self._client.bucket(bucket).blob(name)

    @staticmethod
    def _info(path: str, blob: Any) -> FileInfo:
        # Its own `etag` changes with the metadata. A composed object has no MD5.
        return FileInfo(path, blob.size, blob.updated.timestamp(), blob.md5_hash or str(blob.generation))

    def head(self, path: str) -> tuple[FileInfo, str]:
        blob = self._blob(path)
        blob.reload(retry=self._retry)
        return self._info(path, blob), str(blob.generation)

    def get(self, path: str, span: range | None = None) -> Versioned:
        blob = self._blob(path)
        # There is no checksum of a part.
        part = {"start": span[0], "end": span[-1], "checksum": None} if span else {}
        data = blob.download_as_bytes(raw_download=True, retry=self._retry, **part)
        return Versioned(data, str(blob.generation))

    def put(self, path: str, data: bytes, replacing: str | None = None) -> str:
        blob = self._blob(path)
        # Public objects are otherwise cached for an hour, and readers would see an old commit.
        blob.cache_control = "no-cache"
        generation = None if replacing is None else int(replacing or 0)
        blob.upload_from_string(
            data, "application/octet-stream", if_generation_match=generation, retry=self._retry
        )
        return str(blob.generation)

    def list(self, prefix: str, delimiter: str, after: str = "") -> Iterator[FileInfo]:
        _, bucket, name = split_url(prefix)
        start = split_url(after)[2] if after else None
        for blob in self._client.list_blobs(
            bucket, prefix=name, delimiter=delimiter or None, start_offset=start, retry=self._retry
        ):
            if blob.name != start:
                yield self._info(f"gs://{bucket}/{blob.name}", blob)

    def delete(self, path: str) -> None:
        self._blob(path).delete(retry=self._retry)


class _S3:
    def __init__(self, options: PipelineOptions) -> None:
        from apache_beam.io.aws.clients.s3 import boto3_client

        self._client = boto3_client.Client(options).client
        # Some S3 servers send a stored checksum of the whole with each part, which clients then refuse.
        # So uploads are checked by MD5, which is not stored that way.
        config = self._client.meta.config
        config.request_checksum_calculation = config.response_checksum_validation = "when_required"

    @staticmethod
    def _object(path: str) -> dict[str, str]:
        _, bucket, name = split_url(path)
        return {"Bucket": bucket, "Key": name}

    def head(self, path: str) -> tuple[FileInfo, str]:
        found = self._client.head_object(**self._object(path))
        etag = found["ETag"]
        return FileInfo(path, found["ContentLength"], found["LastModified"].timestamp(), etag), etag

    def get(self, path: str, span: range | None = None) -> Versioned:
        part = {"Range": f"bytes={span[0]}-{span[-1]}"} if span else {}

        def attempt() -> Versioned:
            found = self._client.get_object(**self._object(path), **part)
            return Versioned(found["Body"].read(), found["ETag"])

        stored: Versioned = _retry_broken_body(attempt)()
        return stored

    def put(self, path: str, data: bytes, replacing: str | None = None) -> str:
        condition = {} if replacing is None else {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        return str(
            self._client.put_object(**self._object(path), Body=data, ContentMD5=digest, **condition)["ETag"]
        )

    def list(self, prefix: str, delimiter: str, after: str = "") -> Iterator[FileInfo]:
        _, bucket, name = split_url(prefix)
        listing = self._client.get_paginator("list_objects_v2")
        start = {"StartAfter": split_url(after)[2]} if after else {}
        for page in listing.paginate(Bucket=bucket, Prefix=name, Delimiter=delimiter, **start):
            for item in page.get("Contents", ()):
                # Whole seconds, as `head` gives them.
                modified = item["LastModified"].replace(microsecond=0).timestamp()
                yield FileInfo(f"s3://{bucket}/{item['Key']}", item["Size"], modified, item["ETag"])

    def delete(self, path: str) -> None:
        self._client.delete_object(**self._object(path))
