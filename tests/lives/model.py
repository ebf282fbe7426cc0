"""What a dataset must hold, worked out in plain Python from all that has happened to it."""

import math
import re
from collections import defaultdict
from itertools import groupby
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


class Said(NamedTuple):
    """A row of feedback. Its key is that of one reply, or in `chats` that of a whole conversation."""

    source: str
    key: str
    is_good: bool | None
    correction: str | None
    order: int


def keys_of(record):
    """The key of each of a record's utterances."""
    key = record.conversation if record.order is None else f"{record.conversation}+{record.order}"
    return [key] * len(record.utterances)


class Model:
    def __init__(self, is_masked, held_out_customers):
        self.is_masked, self.held_out_customers = is_masked, held_out_customers
        self.feedback, self.requires_good = [], set()
        self.records, self.erased = [], []
        self.open_after = {}  # for a removed shard's record, how many rows of feedback had come by then
        self.removed_customers, self.removed_conversations = set(), set()
        self.ever_trained = set()  # every version of a training conversation, since the last rebuild
        self.ever_held = set()  # and of one in validation
        self.ever_protected = set()  # the conversations that have held a protected item since then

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
        before = len(self.erased)
        self._forget(shard)
        self.open_after |= dict.fromkeys(self.erased[before:], len(self.feedback))

    def _forget(self, shard=None):
        theirs = (each.conversation for each in self.records if each.customer in self.removed_customers)
        self.removed_conversations.update(theirs)
        gone = self.removed_conversations
        self.erased += [each for each in self.records if each.conversation in gone or each.shard == shard]
        self.records = [each for each in self.records if each not in self.erased]

    def conversations(self):
        """(source, split, merged turns, the keys of each turn) of each."""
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
                named = zip(utterances, (key for each in records for key in keys_of(each)), strict=True)
                keys = [{key for _, key in run} for _, run in groupby(named, lambda each: each[0][0])]
                yield source, "validation" if is_held else "train", tuple(turns), keys

    def erased_corrections(self):
        gone = {key: self.open_after.get(each, math.inf) for each in self.erased for key in keys_of(each)}
        return [each for n, each in enumerate(self.feedback) if each.correction and n < gone.get(each.key, 0)]

    def _rated(self, source, turns, keys):
        """The turns that are bad, those that `require` keeps out, and the conversation of each correction."""
        own = sorted((each for each in self.feedback if each.source == source), key=lambda each: each.order)
        latest = {each.key: each for each in own}
        replies = [turn for turn, (who, _) in enumerate(turns) if who == "assistant"]
        bad, good, corrected = set(), set(), []
        for turn in replies:
            for said in filter(None, map(latest.get, keys[turn])):
                {True: good, False: bad, None: set()}[said.is_good].add(turn)
                is_last = turn == max(each for each in replies if said.key in keys[each])
                if is_last and said.correction and (text := self._masked(said.correction)) != turns[turn][1]:
                    bad.add(turn)
                    if said not in self.erased_corrections():
                        corrected.append((*turns[:turn], ("assistant", text)))
        unrated = {*range(len(turns))} - good if source in self.requires_good else set()
        return bad, unrated, corrected

    def _masked(self, text):
        return re.sub(r"\S+@\S+", "<EMAIL>", text) if self.is_masked else text

    def expected(self, settings, protected, near_duplicates):
        """The bounds of training, and of validation."""
        splits, wanted, rated_bad = {"train": [], "validation": []}, defaultdict(set), set()
        freed = set()  # a late row has changed the turn that was a protected item
        for source, split, whole, keys in self.conversations():
            name = min(keys[0]).partition("+")[0]
            if not protected.isdisjoint(text for _, text in whole):
                self.ever_protected.add(name)
            elif name in self.ever_protected:
                freed.add(whole)
            bad, unrated, corrected = self._rated(source, whole, keys)
            versions = [
                (whole, bad, bad | unrated),
                *((each, (), range(len(each) - 1)) for each in corrected),
            ]
            for turns, bad, out in versions:
                (self.ever_trained if split == "train" else self.ever_held).add(turns)
                if source == "held" or protected.isdisjoint(text for _, text in turns):
                    splits[split].append(turns)
                    wanted[split, turns] |= {
                        key for turn, key in episodes(turns, settings) if turn not in out
                    }
                    rated_bad |= {key for turn, key in episodes(turns, settings) if turn in bad}
        everything = [*self.ever_trained, *splits["validation"]]

        def is_sure(turns):
            is_near = near_duplicates and any(alike(turns, each) for each in everything if each != turns)
            return not is_near and turns not in freed

        def rated_in(split, conversations):
            return {key for turns in conversations for key in wanted[split, turns]} - rated_bad

        sure = {split: [*filter(is_sure, conversations)] for split, conversations in splits.items()}
        train = Bounds(must=rated_in("train", sure["train"]), may=rated_in("train", splits["train"]))
        # A conversation that ratings have left with no episode is not compared with others.
        trained = [turns for turns in sure["train"] if rated_in("train", [turns])]
        # What was stored of a conversation before it grew is compared with later training ones too.
        began_alike = {
            key
            for turns in self.ever_held
            if any(alike(turns, each) for each in self.ever_trained)
            for _, key in episodes(turns, settings)
        }
        validation = Bounds(
            must=(unleaked(sure["validation"], self.ever_trained, settings) - began_alike)
            & rated_in("validation", sure["validation"]),
            may=unleaked(splits["validation"], trained, settings, surely=True)
            & rated_in("validation", splits["validation"]),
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
