"""Bucket clients with the credentials in a pipeline's options, such as `impersonate_service_account`."""

import os
from functools import lru_cache

from apache_beam.options.pipeline_options import PipelineOptions

from turnmill.storage.clients import S3, Client, CloudStorage, gcs_emulator, has_extra
from turnmill.transforms._beam_internals import file_system_options


def pipeline_client(scheme: str) -> Client | None:
    """None until a launcher or a worker has given Beam its options."""
    options = file_system_options()
    return None if options is None else _client(scheme, options, os.getpid())


@lru_cache(maxsize=2)
def _client(scheme: str, options: PipelineOptions, process: int) -> Client | None:
    if not has_extra(scheme):
        return None
    if scheme == "s3":
        from apache_beam.io.aws.clients.s3 import boto3_client

        return S3(boto3_client.Client(options).client)
    from apache_beam.io.gcp import gcsio, gcsio_retry

    # Beam's retry policy reports throttling to Dataflow, which then holds back from adding workers.
    return CloudStorage(
        gcsio.create_storage_client(options, not gcs_emulator()), gcsio_retry.get_retry(options)
    )
