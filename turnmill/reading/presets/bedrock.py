"""Amazon Bedrock's log of model invocations, as it writes it to S3."""

import re

from turnmill.reading.presets.preset import Found, LeftOut, RecordPreset
from turnmill.reading.presets.shared.api_calls import read_call, session_in
from turnmill.reading.presets.shared.api_replies import has_failed
from turnmill.reading.presets.shared.fields import Object, object_in


def _fits(record: Object) -> bool:
    return record.get("schemaType") == "ModelInvocationLog"


def _read(record: Object) -> Found:
    if has_failed(record):
        return [LeftOut.FAILED]
    request, response = (object_in(record.get(side)).get(f"{side}BodyJson") for side in ("input", "output"))
    if not (request and response):  # a large body is in a file of its own
        return [LeftOut.NO_HISTORY]
    return read_call(request, response, record.get("requestId"), session_in(record.get("requestMetadata")))


_SIDE_FILES = re.compile(r"(^|/)(data/[^/]+_(in|out)put[^/]*|amazon-bedrock-logs-permission-check)$")
PRESET = RecordPreset(name="bedrock", title="a Bedrock log", fits=_fits, read=_read, side_files=_SIDE_FILES)
