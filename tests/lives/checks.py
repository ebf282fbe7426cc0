"""Holding a dataset to the model, and its reader, manifests and lookups to a replay of its plans."""

from collections import Counter, defaultdict

from tests.building import read_rows
from turnmill import Exposure, TurnmillError, open_dataset


def key_of(row):
    """An episode as the model gives it."""
    if "context" in row:
        return row["context"], row["continuation"]
    return tuple((each["role"], each["content"]) for each in row["prompt"]), row["completion"][0]["content"]


def conversation_of(named):
    """The model's name for a conversation, from its id, its ticket or the id of one of its calls."""
    return named.lower().partition("+")[0]


def check_split(rows, bounds, cap=None):
    keys = {key_of(row) for row in rows}
    assert len(keys) == len(rows), "an episode is there twice"
    assert not keys - bounds.may, f"should not be there: {keys - bounds.may}"
    if cap is None:
        assert not bounds.must - keys, f"missing: {bounds.must - keys}"
        return
    found, wanted = (Counter(continuation for _, continuation in each) for each in (keys, bounds.must))
    for continuation in found | wanted:
        assert min(cap, wanted[continuation]) <= found[continuation] <= cap, f"cap of {continuation!r}"


class Replay:
    """Each plan's batches and each training episode, as they were when they first appeared."""

    def __init__(self, output, rng):
        self.output, self.rng = output, rng
        self.plans, self.episodes, self.live = {}, {}, set()
        self.current = None

    def follow(self, rows, from_step):
        """Takes in a commit, whose plan keeps `from_step` steps of the one before."""
        for row in rows:
            number, seen = row["episode_id"], (key_of(row), row["conversation_id"])
            assert number in self.live or number not in self.episodes, f"id {number} is used again"
            assert self.episodes.setdefault(number, seen) == seen, f"id {number} has moved"
        self.live = {row["episode_id"] for row in rows}

        data, listed = open_dataset(self.output), defaultdict(list)
        for line in read_rows(self.output, "manifests"):
            listed[line["step"]].append(line["episode_id"])
        kept = self.plans[self.current][:from_step] if from_step else []
        steps = [*kept, *(listed[step] for step in range(len(kept), data.total_steps))]
        self.current = data.plan_id
        steps = self.plans.setdefault(self.current, steps)
        for step, batch in enumerate(steps):
            assert listed[step] == [each for each in batch if each in self.live], f"manifest of step {step}"
        assert self.live <= {each for batch in steps for each in batch}, "an episode is never shown"

    def check_top_up(self, rows, from_step, batches, sources):
        """Each episode gets the showings that it lacks. With `replay: 0`, it gets no more."""
        lines = read_rows(self.output, "manifests")
        before = Counter(line["episode_id"] for line in lines if line["step"] < from_step)
        after = Counter(
            each["episode_id"] for each in lines if each["step"] >= from_step and not each["is_padding"]
        )
        for row in rows:
            number, due = row["episode_id"], sources[row["source"]].get("repeat", 1) * batches["epochs"]
            if due == batches["epochs"] and (before[number] < due or not batches["replay"]):
                assert after[number] == max(due - before[number], 0), f"top-up of episode {number}"

    def shown(self):
        """The episodes that any plan has shown."""
        return {self.episodes[each][0] for steps in self.plans.values() for batch in steps for each in batch}

    def check(self, erased_conversations):
        for plan in dict.fromkeys([self.current, self.rng.choice([*self.plans])]):
            self._check_reader(plan)
            self._check_lookups(plan, erased_conversations)

    def _check_reader(self, plan):
        """A step that held a retired episode may be refused, but never changed."""
        data = open_dataset(self.output, plan=plan)
        assert data.total_steps == len(self.plans[plan])
        for step, batch in enumerate(self.plans[plan]):
            try:
                rows = data.batch(step).to_pylist()
            except TurnmillError:
                assert not self.live.issuperset(batch), f"step {step} of plan {plan} is refused"
                continue
            assert [(row["episode_id"], key_of(row)) for row in rows] == [
                (each, self.episodes[each][0]) for each in batch
            ], f"step {step} of plan {plan}"
            if data.settings.pack:
                assert [
                    each for ids in data.token_batch(step)["episode_ids"].to_pylist() for each in ids
                ] == batch

    def _check_lookups(self, plan, erased_conversations):
        steps, seen = self.plans[plan], Exposure(self.output, plan)
        step = self.rng.choice([len(steps), self.rng.randint(0, len(steps))])
        times = Counter(each for batch in steps[:step] for each in batch)
        findable = [
            each
            for each, (_, owner) in self.episodes.items()
            if conversation_of(owner) not in erased_conversations
        ]
        retired = [each for each in findable if each not in self.live]
        for number in {self.rng.choice(each) for each in (findable, retired) if each}:
            (_, text), conversation = self.episodes[number]
            where = f"at step {step} of plan {plan}"
            assert seen.episode(number, step)["times"] == times[number], f"episode {number} {where}"
            its = [
                each
                for each in findable
                if conversation_of(self.episodes[each][1]) == conversation_of(conversation)
            ]
            found = seen.conversation(conversation, step)["times"]
            assert found == sum(times[each] for each in its), f"conversation {conversation} {where}"
            ending = [each for each, ((_, last), _) in self.episodes.items() if last == text]
            least = sum(times[each] for each in ending if each in findable)
            found = seen.text(text, step)["as_continuation"]
            assert least <= found <= sum(times[each] for each in ending), f"text {text!r} {where}"
