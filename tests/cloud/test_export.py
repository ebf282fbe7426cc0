"""An export to a bucket, against the emulators of Cloud Storage and S3."""

import pytest

from tests.training.samples import build_sample, save_tokenizer
from turnmill.core.errors import UsageError
from turnmill.storage.files import Files
from turnmill.training.export import ExportFormat, export_dataset

pytestmark = pytest.mark.services


def contents(folder):
    return {info.path.removeprefix(folder): Files().read(info.path) for info in Files().walk(folder)}


def test_a_bucket_gets_the_files_that_a_folder_does(bucket, tmp_path, monkeypatch):
    # Arrow's client would send a checksum after the data, which S3's emulator does not take.
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    episodes = {"format": "chat", "tokenizer": save_tokenizer(tmp_path / "tokenizer")}
    dataset = str(build_sample(tmp_path, 8, episodes=episodes, split={"validation": 0.3}))
    here, there = str(tmp_path / "export"), f"{bucket}/export"
    for format in ExportFormat:
        for output in (here, there):
            export_dataset(dataset, format, output, overwrite=True)
        assert contents(there) == contents(here)
    assert sorted(contents(there)) == ["/train.parquet", "/validation.parquet"]
    with pytest.raises(UsageError, match="--overwrite"):
        export_dataset(dataset, ExportFormat.MESSAGES, there)
