"""Amazon Bedrock's log of model invocations, as it writes it to S3."""

from turnmill.reading.presets.preset import Found, LeftOut, Object, RecordPreset
from turnmill.reading.presets.shared.api_calls import read_call, session_in
from turnmill.reading.presets.shared.api_replies import has_failed

_SIDE_FILES = r"(^|/)(data/[^/]+_(in|out)put[^/]*|amazon-bedrock-logs-permission-check)$"


def _fits(record: Object) -> bool:
    return record.get("schemaType") == "ModelInvocationLog"


def _read(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    request, response = record.value("input.inputBodyJson"), record.value("output.outputBodyJson")
    if not (request and response):  # a large body is in a file of its own
        return [LeftOut.NO_HISTORY]
    return read_call(request, response, record.get("requestId"), session_in(record.get("requestMetadata")))


PRESET = RecordPreset("bedrock", "a Bedrock log", _fits, _read, _SIDE_FILES)
