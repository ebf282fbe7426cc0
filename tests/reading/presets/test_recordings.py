"""Subtitles, and transcripts with a heading for each turn."""

import pytest

from turnmill.core.errors import ShardError
from turnmill.reading.problems import FileError


def srt(*cues):
    return "".join(
        f"{at}\n00:00:0{at},000 --> 00:00:0{at},900\n{text}\n\n" for at, text in enumerate(cues, 1)
    )


def test_voices_of_teams_in_the_order_of_their_times(said):
    text = (
        "WEBVTT - Kiln\nKind: captions\n\nNOTE Ana: no cue\n\nSTYLE\n::cue { color: red }\n\n"
        "ab/2-0\n00:02.000 --> 00:03.000 align:start\n<v.loud Li, Bo>Yes: cups &amp;\n<i>bowls</i>.</v>\n\n"
        "ab/1-0\n00:01.000 --> 00:02.000\n<v Ana>Free?</v>\n"
    )
    assert said("subtitles", files={"a.vtt": text}).chats == [["Ana: Free?", "Li, Bo: Yes: cups & bowls."]]


@pytest.mark.parametrize(
    ("cues", "turns"),
    [
        (
            ["Ana: Free?", "Bo: Yes.", "One thing: be early.", "[door shuts]"],
            ["Ana: Free?", "Bo: Yes. One thing: be early."],
        ),
        (["ana's phone: Free?", "Bo: Yes.\nNote: 12"], ["ana's phone: Free?", "Bo: Yes. Note: 12"]),
        (["[SPEAKER_00]: Free?", "[SPEAKER_01] Yes,", "12"], ["SPEAKER_00: Free?", "SPEAKER_01: Yes, 12"]),
        (["ANA: Free?\nBO: Yes."], ["ANA: Free?", "BO: Yes."]),
        (["Ana: Free?\nBo: Yes."], ["Ana: Free?", "Bo: Yes."]),
        ([">> Free?", "On Friday?", "&gt;&gt; Yes."], ["None: Free? On Friday?", "None: Yes."]),
        (
            ["{\\an8}- Free?\n- Yes,", "at noon.", "Good."],
            ["None: Free?", "None: Yes, at noon.", "None: Good."],
        ),
    ],
)
def test_changes_of_speaker(said, cues, turns):
    assert said("subtitles", files={"a.srt": srt(*cues)}).chats == [turns]


def test_subtitles_that_show_no_change_of_speaker_are_refused(said):
    with pytest.raises((FileError, ShardError), match="names no speakers"):
        said("subtitles", files={"a.srt": srt("Today we fire", "the kiln.")})


def test_otter(said):
    text = (
        "Kiln call\n\nSPEAKERS\nAna, Bo Li\n\nAna  0:00  \nFree at 10:30\nor later?\n\n"
        "Bo Li  1:00:07\nYes.\n\nTranscribed by https://otter.ai\n"
    )
    found = said("otter", files={"a.txt": text})
    assert found[:2] == ([["Ana: Free at 10:30\nor later?", "Bo Li: Yes."]], {"system notice": 4})
