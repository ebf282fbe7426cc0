"""A removal erases the corrections of what it takes, stored or not, and nobody else's."""

import pytest

from tests.building import remove
from tests.job.test_calls import call
from tests.job.test_feedback import IMAGE, Project, chat
from turnmill.core.errors import UsageError

pytestmark = pytest.mark.slow

MIA = {"where": ["customer=mia"]}


def project(folder, key="reply_id", **settings):
    data = Project(folder, {"key": {"reply_id": key}}, **settings)
    data.source |= {"keep": ["customer"], "max_rejected": 1}
    return data


def run_without_feedback(data):
    feedback, data.feedback = data.feedback, None
    data.run()
    data.feedback = feedback


@pytest.mark.parametrize("selector", [MIA, {"conversations": ["m1"]}, {"conversations": ["m2"]}])
@pytest.mark.parametrize("has_feedback_at_first", [True, False])
def test_a_dropped_chat_of_calls_goes_as_a_stored_one_does(tmp_path, selector, has_feedback_at_first):
    data = project(tmp_path, "request_id", steps=[{"drop": {"matches": "sorry"}}])
    first, second = (
        call("m1", "my rash", "See a doctor"),
        call("m2", "my rash", "See a doctor", "Who", "sorry"),
    )
    data.log(first | {"customer": "mia"}, second, call("b", "q", "fine", customer="bo"))
    data.rate(("m1", False, "for Mia"), ("m2", False, "for Mia too"), ("b", False, "better"))
    if not has_feedback_at_first:
        run_without_feedback(data)
    data.run()
    remove(data.out, **selector)
    assert not data.holds("for Mia")
    data.log(call("m3", "my rash", "See a doctor", "When", "Today"), name="b")
    assert data.run() == ["better"]
    data.settings["steps"] = []
    assert data.run(overwrite=True) == ["better"]
    assert not data.holds("my rash")


@pytest.mark.parametrize("later", [("Who", "sorry"), ({"role": "user", "content": IMAGE}, "A cat")])
def test_the_id_of_a_call_takes_the_rejected_rest_of_its_chat_and_session(tmp_path, later):
    data = project(tmp_path, "request_id", steps=[{"drop": {"matches": "sorry"}}])
    data.log(call("m1", "my rash", "See a doctor"), call("s1", "my dog", "Woof", session_id="S"))
    data.log(call("b", "q", "fine"))
    data.rate(("m2", False, "for Mia"), ("m3", False, "for Mia too"))
    data.source["keep"] = []
    data.run()
    data.log(
        call("m2", "my rash", "See a doctor", *later), call("m3", "my cat", "Hm", *later, session_id="S")
    )
    data.run()
    remove(data.out, conversations=["m1", "s1"])
    assert not any(map(data.holds, ("for Mia", "my rash", "my cat")))


def test_feedback_that_is_set_up_after_a_removal_brings_no_correction_back(tmp_path):
    data = project(tmp_path, "id", steps=[{"drop": {"matches": "sorry"}}])
    data.log(*(chat(name, "q", reply, customer="mia") for name, reply in (("a", "one"), ("b", "sorry"))))
    data.log(chat("c", "r", "two", customer="bo"))
    run_without_feedback(data)
    remove(data.out, **MIA)
    data.rate(("a", False, "for Mia"), ("b", False, "for Mia too"), ("c", False, "better"))
    assert data.run() == ["better"]
    assert not data.holds("for Mia")


def test_a_reject_has_the_keys_of_all_its_messages_and_not_those_that_it_mentions(tmp_path):
    data = project(tmp_path)
    rejected = chat("a", "long " * 1000, "one", IMAGE, "two", customer="mia")
    data.log({"related": {"reply_id": "b.1"}} | rejected, chat("b", "q", "three", customer="bo"))
    data.source["ignore"] = ["related"]
    data.rate(("a.3", False, "for Mia"), ("b.1", False, "better"))
    data.run()
    remove(data.out, **MIA)
    assert data.run() == ["better"]
    assert not data.holds("for Mia")


def test_a_mended_file_can_be_corrected_and_a_name_of_two_files_is_refused(tmp_path):
    data = project(tmp_path)
    data.log(chat("a", "q", "one", customer="mia"), name="monday")
    data.log(chat("b", "r", "two", customer="bo"), name="sunday")
    data.rate(("a.1", False, "for Mia"), ("b.1", False, "better"), name="monday")
    data.run()
    with pytest.raises(UsageError, match=r"--source 'logs' for the log, or --source 'feedback of logs'"):
        remove(data.out, shards=["monday.jsonl"])
    remove(data.out, shards=["monday.jsonl"], source="logs")
    assert not data.holds("for Mia")

    (tmp_path / "logs/monday.jsonl").unlink()
    data.log(chat("a", "q, mended", "one"), name="monday")
    data.rate(("a.1", False, "best"), name="tuesday")
    assert data.run() == ["best", "better"]
    remove(data.out, shards=["monday.jsonl"], source="feedback of logs")
    assert data.run() == ["best"]
