from tests.building import block_of, message_records, random_conversations
from turnmill.core.marks import conversation_marks, opening_marks


def test_each_opening_has_the_mark_of_the_conversation_that_ends_there():
    conversations = random_conversations(0, 30)
    block = block_of(message_records(conversations))
    for number, turns in enumerate(conversations):
        openings = [message_records([turns[:stop]])[0] for stop in range(1, len(turns) + 1)]
        marks = conversation_marks(block_of(each | {"id": f"c{number}"} for each in openings))
        assert opening_marks(block, number).tolist() == marks.with_id.tolist()
