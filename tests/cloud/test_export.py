"""An export to a bucket, against the emulators of Cloud Storage and S3."""

import tempfile

import pytest

from tests.training.samples import build_sample, records, save_tokenizer, write_records
from turnmill.core.errors import UsageError
from turnmill.storage.files import Files, split_url
from turnmill.training.export import ExportFormat, export_dataset

pytestmark = pytest.mark.services


def contents(folder):
    return {info.path.removeprefix(folder): Files().read(info.path) for info in Files().walk(folder)}


def test_a_bucket_gets_the_files_that_a_folder_does(bucket, tmp_path, monkeypatch):
    # Arrow's client would send a checksum after the data, which S3's emulator does not take.
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    episodes = {"format": "chat", "tokenizer": save_tokenizer(tmp_path / "tokenizer")}
    pair = {"prompt": "Tea?", "chosen": "Yes, please.", "rejected": "No."}
    write_records(tmp_path / "logs/0.jsonl", records(8))
    write_records(tmp_path / "notes.jsonl", [pair])
    dataset = str(build_sample(tmp_path, episodes=episodes, split={"validation": 0.3}))
    here, there = str(tmp_path / "export"), f"{bucket}/export"
    for format in ExportFormat:
        for output in (here, there):
            export_dataset(dataset, format, output, overwrite=True)
        assert contents(there) == contents(here)
        if format is ExportFormat.TOKENS:
            assert sorted(contents(there)) == ["/train.parquet", "/validation.parquet"]
    with pytest.raises(UsageError, match="--overwrite"):
        export_dataset(dataset, ExportFormat.MESSAGES, there)


def test_a_file_on_its_way_to_a_bucket_has_no_local_name(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data = bytes(9 << 20)  # S3 takes this much in parts
    with Files().writing(f"{bucket}/train.jsonl") as file:
        file.write(data)
        assert not [*tmp_path.iterdir()]
    assert Files().read(f"{bucket}/train.jsonl") == data


def test_the_next_export_aborts_the_upload_of_a_killed_one(bucket, tmp_path):
    scheme, name, prefix = split_url(f"{bucket}/export/")
    if scheme != "s3":
        pytest.skip("Only S3 lists unfinished uploads.")
    client = pytest.importorskip("boto3").client("s3")
    for file in ("train.parquet", "theirs.bin"):
        client.create_multipart_upload(Bucket=name, Key=prefix + file)
    export_dataset(str(build_sample(tmp_path, 2)), ExportFormat.MESSAGES, f"{bucket}/export")
    left = client.list_multipart_uploads(Bucket=name, Prefix=prefix)["Uploads"]
    assert [each["Key"] for each in left] == [prefix + "theirs.bin"]
