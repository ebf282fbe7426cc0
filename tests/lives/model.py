"""What a dataset must hold, worked out in plain Python from all that has happened to it."""

import re
from collections import defaultdict
from typing import NamedTuple

from tests import reference
from tests.overlap.brute import shingles


class Record(NamedTuple):
    """A whole conversation or, with an `order`, one utterance of it or what one call added to it."""

    shard: str  # starts with its source
    conversation: str
    customer: str
    utterances: tuple
    order: int | None = None
    is_rejected: bool = False


class Bounds(NamedTuple):
    """The episodes that a split must have, and those that it may have. The docs say where they can differ."""

    must: set
    may: set


class Model:
    def __init__(self, is_masked, held_out_customers):
        self.is_masked, self.held_out_customers = is_masked, held_out_customers
        self.records, self.erased = [], []
        self.removed_customers, self.removed_conversations = set(), set()
        self.ever_trained = set()  # every version of a training conversation, since the last rebuild

    def add(self, records):
        self.records += records
        self._forget()

    def remove_customer(self, customer):
        self.removed_customers.add(customer)
        self._forget()

    def remove_conversation(self, conversation):
        self.removed_conversations.add(conversation)
        self._forget()

    def remove_shard(self, shard):
        """Steps have mixed a stored conversation's rows, so with `mask` those in other shards go too."""
        names = {each.conversation for each in self.records if each.shard == shard}
        for name in names if self.is_masked else ():
            own = sorted(
                (each for each in self.records if each.conversation == name), key=lambda each: each.order
            )
            is_stored = len(reference.merged([said for each in own for said in each.utterances])) >= 2
            if is_stored and any(each.shard != shard for each in own):
                self.removed_conversations.add(name)
        self._forget(shard)

    def _forget(self, shard=None):
        theirs = (each.conversation for each in self.records if each.customer in self.removed_customers)
        self.removed_conversations.update(theirs)
        gone = self.removed_conversations
        self.erased += [each for each in self.records if each.conversation in gone or each.shard == shard]
        self.records = [each for each in self.records if each not in self.erased]

    def conversations(self):
        """(source, split, merged turns) of each."""
        gathered = defaultdict(list)
        for record in self.records:
            if not record.is_rejected:
                gathered[record.conversation].append(record)
        for records in gathered.values():
            records.sort(key=lambda each: each.order)
            utterances = [(who, self._masked(text)) for each in records for who, text in each.utterances]
            source = records[0].shard.partition("/")[0]
            is_held = source == "held" or records[0].customer in self.held_out_customers
            if len(turns := reference.merged(utterances)) >= 2:
                yield source, "validation" if is_held else "train", tuple(turns)

    def _masked(self, text):
        return re.sub(r"\S+@\S+", "<EMAIL>", text) if self.is_masked else text

    def expected(self, settings, protected, near_duplicates):
        """The bounds of training, and of validation."""
        splits = {"train": [], "validation": []}
        for source, split, turns in self.conversations():
            if split == "train":
                self.ever_trained.add(turns)
            if source == "held" or protected.isdisjoint(text for _, text in turns):
                splits[split].append(turns)
        everything = [*self.ever_trained, *splits["validation"]]

        def is_sure(turns):
            return not near_duplicates or not any(alike(turns, each) for each in everything if each != turns)

        train = Bounds(
            must={key for turns in filter(is_sure, splits["train"]) for _, key in episodes(turns, settings)},
            may={key for turns in splits["train"] for _, key in episodes(turns, settings)},
        )
        validation = Bounds(
            must=unleaked([*filter(is_sure, splits["validation"])], self.ever_trained, settings),
            may=unleaked(splits["validation"], [*filter(is_sure, splits["train"])], settings, surely=True),
        )
        return train, validation


def episodes(turns, settings):
    """(turn, (context, continuation)) of each. A context is a text or, in chat format, its messages."""
    is_chat = settings.get("format") == "chat"
    for turn, context, continuation in reference.episodes(list(turns), settings.get("max_context_turns")):
        if turns[turn][0] == "assistant" or not (is_chat or settings.get("targets") == "assistant"):
            yield turn, (turns[:turn] if is_chat else context, continuation)


def alike(turns, other):
    """These conversations are too short for a similarity between 0.8 and 1."""
    return shingles(turns) == shingles(other) != set()


def unleaked(conversations, trained, settings, surely=False):
    """The episodes that those training conversations do not give away, or do not `surely` give away."""

    def opening(turns):
        return turns if surely and settings.get("format") == "chat" else tuple(text for _, text in turns)

    rows = {key for turns in trained for _, key in episodes(turns, settings)}
    if surely:
        trained = [turns for turns in trained if any(episodes(turns, settings))]
    openings = {opening(turns[:stop]) for turns in trained for stop in range(1, len(turns) + 1)}
    kept, leaked = set(), set()
    for turns in conversations:
        is_alike = any(alike(turns, each) for each in trained)
        for turn, key in episodes(turns, settings):
            (leaked if is_alike or key in rows or opening(turns[: turn + 1]) in openings else kept).add(key)
    # Equal episodes of two conversations share the outcome of the first, which may be either.
    return kept if surely else kept - leaked
