import pytest


@pytest.fixture(params=["gs", "s3"])
def bucket(request, new_bucket):
    """A new, empty bucket on each emulator."""
    return new_bucket(request.param)
