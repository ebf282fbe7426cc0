"""Single requests to Cloud Storage and S3, behind one interface.

Beam's `FileSystems` builds a client for every call, reads brackets as patterns, commits what an abandoned
writer left, and has no conditional write. `obstore` cannot list a folder in which one name has `//`.
"""

import base64
import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib.metadata import distributions
from typing import Any, BinaryIO, NamedTuple, NoReturn, Protocol
from urllib.parse import urlsplit

import pyarrow.fs as pafs

from turnmill.core.errors import UsageError

# For each kind of bucket, Turnmill's extra, and the client library that comes with it.
BUCKET_EXTRAS = {"gs": ("gcp", "google-cloud-storage"), "s3": ("aws", "boto3")}


class FileInfo(NamedTuple):
    path: str
    size: int
    modified: float
    etag: str = ""  # a bucket's checksum of the object, which stays when only its time changes
    inode: int = 0  # by which a local file is found after it is renamed


class Versioned(NamedTuple):
    """An object's content, and the bucket's name for this version of it."""

    data: bytes
    version: str


def split_url(path: str) -> tuple[str, str, str]:
    """The scheme, bucket and object name of a remote path."""
    scheme, _, inner = path.partition("://")
    bucket, _, name = inner.partition("/")
    if scheme not in BUCKET_EXTRAS or not bucket:
        raise UsageError(
            f"Turnmill cannot open {path}. Give a local path, gs://BUCKET/... or s3://BUCKET/..."
        )
    return scheme, bucket, name


@cache
def has_extra(scheme: str) -> bool:
    return any(distributions(name=BUCKET_EXTRAS[scheme][1]))


def require_extra(path: str) -> None:
    """Refuse a bucket that could only be read."""
    if not has_extra(split_url(path)[0]):
        raise _missing_extra(path)


def _missing_extra(path: str) -> UsageError:
    extra = BUCKET_EXTRAS[split_url(path)[0]][0]
    return UsageError(
        f"{path} needs Turnmill's {extra} extra. In the checkout, run: pip install '.[{extra}]'"
    )


class Client(Protocol):
    """One storage service. A version is an opaque name for one content of an object."""

    def head(self, path: str) -> tuple[FileInfo, str]:
        """The object and its version."""

    def get(self, path: str, span: range | None = None) -> Versioned:
        """The stored bytes, or those in `span`."""

    def put(self, path: str, data: bytes, replacing: str | None = None) -> str:
        """Store all or nothing, and return the version. `replacing` is a version, or "" for no object."""

    def upload(self, path: str, file: BinaryIO) -> None:
        """Store all or nothing of a local file, which may not fit in memory."""

    def abort_uploads(self, folder: str, names: Collection[str]) -> None:
        """Drop the parts that unfinished uploads of these files have left."""

    def list(self, prefix: str, delimiter: str, after: str = "") -> Iterator[FileInfo]:
        """The objects that start with `prefix` and have no `delimiter` after it, in order of their paths.

        They start past the path `after`. A page is requested only when its first object is wanted.
        """

    def delete(self, path: str) -> None: ...


def default_client(scheme: str, bucket: str) -> Client:
    """A client with the environment's credentials. Where there are none, it can read public buckets."""
    if not has_extra(scheme):
        return _ArrowReader(scheme, bucket)
    if scheme == "s3":
        import boto3
        import botocore.config

        session = boto3.Session()
        unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
        return S3(session.client("s3", config=None if session.get_credentials() else unsigned))
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud.storage import Client as Storage
    from google.cloud.storage.retry import DEFAULT_RETRY

    if not gcs_emulator():
        with suppress(DefaultCredentialsError):
            return CloudStorage(Storage(project=None), DEFAULT_RETRY)
    return CloudStorage(Storage.create_anonymous_client(), DEFAULT_RETRY)


def gcs_emulator() -> str:
    """The address of an emulator, if one is set. It takes no credentials, and a search for them is slow."""
    return os.environ.get("STORAGE_EMULATOR_HOST", "")


class CloudStorage:
    def __init__(self, client: Any, retry: Any) -> None:
        self._client, self._retry = client, retry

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

    def upload(self, path: str, file: BinaryIO) -> None:
        self._blob(path).upload_from_file(file, rewind=True, retry=self._retry)

    def abort_uploads(self, folder: str, names: Collection[str]) -> None:
        """Cloud Storage lets nobody list or read an unfinished upload, and drops it after a week."""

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


class S3:
    def __init__(self, client: Any) -> None:
        self._client = client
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
        found = self._client.get_object(**self._object(path), **part)
        return Versioned(found["Body"].read(), found["ETag"])

    def put(self, path: str, data: bytes, replacing: str | None = None) -> str:
        condition = {} if replacing is None else {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        return str(
            self._client.put_object(**self._object(path), Body=data, ContentMD5=digest, **condition)["ETag"]
        )

    def upload(self, path: str, file: BinaryIO) -> None:
        # boto3 closes what it is given, and the request may have to be sent again.
        with open(os.dup(file.fileno()), "rb") as own:
            own.seek(0)
            self._client.upload_fileobj(own, **self._object(path))

    def abort_uploads(self, folder: str, names: Collection[str]) -> None:
        _, bucket, prefix = split_url(folder.rstrip("/") + "/")
        for page in self._client.get_paginator("list_multipart_uploads").paginate(
            Bucket=bucket, Prefix=prefix
        ):
            for each in page.get("Uploads", ()):
                if each["Key"].removeprefix(prefix) in names:
                    self._client.abort_multipart_upload(
                        Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"]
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


class _ArrowReader:
    """Lets a trainer's machine read a dataset with no extra installed. Arrow has no conditional write."""

    def __init__(self, scheme: str, bucket: str) -> None:
        if scheme == "gs":
            url = urlsplit(gcs_emulator())
            local = {"anonymous": True, "scheme": url.scheme, "endpoint_override": url.netloc}
            # By default it retries for 15 minutes, even when it has no credentials.
            limit = timedelta(seconds=20)
            self._system = pafs.GcsFileSystem(retry_time_limit=limit, **(local if url.netloc else {}))
        elif endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
            self._system = pafs.S3FileSystem(endpoint_override=endpoint)
        else:
            self._system = pafs.FileSystem.from_uri(f"s3://{bucket}")[0]

    def head(self, path: str) -> tuple[FileInfo, str]:
        found = self._system.get_file_info(path.partition("://")[2])
        if not found.is_file:
            raise FileNotFoundError(path)
        return FileInfo(path, found.size, found.mtime_ns / 1e9), ""

    def get(self, path: str, span: range | None = None) -> Versioned:
        with self._system.open_input_file(path.partition("://")[2]) as file:
            return Versioned(file.read_at(len(span), span.start) if span else file.read(), "")

    def list(self, prefix: str, delimiter: str, after: str = "") -> Iterator[FileInfo]:
        scheme, _, folder = prefix.rstrip("/").partition("://")
        listed = self._system.get_file_info(pafs.FileSelector(folder, True, recursive=not delimiter))
        found = (FileInfo(f"{scheme}://{f.path}", f.size, f.mtime_ns / 1e9) for f in listed if f.is_file)
        return iter(sorted(info for info in found if info.path > after))

    def put(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise _missing_extra(path)

    def abort_uploads(self, folder: str, names: Collection[str]) -> NoReturn:
        raise _missing_extra(folder)

    upload = delete = put
