"""Reading the parts of some sources, with the fields and the masks that their settings ask for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from turnmill.cleaning.calls import join_alone
from turnmill.cleaning.steps.step import Read, apply_on_read, as_gathered
from turnmill.config import Source
from turnmill.config.source import FEEDBACK_OF, FeedbackFiles, with_feedback_files
from turnmill.config.steps import StepSettings
from turnmill.core.blocks import Conversations, Place, Rows, has_calls
from turnmill.core.ledger import Count, Ledger
from turnmill.reading import find_shards
from turnmill.reading.deciding import decided
from turnmill.reading.detection.decision import has_calls_to_join, may_have_rows
from turnmill.sources.changes import find_changes, list_shards, require_matches, unmatched_paths
from turnmill.sources.feedback_reader import feedback_rows
from turnmill.sources.matching import Committed
from turnmill.sources.parts import Part, Workload, cut_into_parts, placed, read_part
from turnmill.sources.scanning import ChangedShard, Chunk, ChunkScan, cut_into_chunks, scanned_shards
from turnmill.sources.shard_records import with_hidden_names
from turnmill.sources.tombstones import Tombstones, with_original_fields
from turnmill.storage.files import Files


class PartReader(NamedTuple):
    sources: Mapping[str, Source]
    wanted: Mapping[str, Sequence[str]]
    shared_steps: Sequence[StepSettings]
    files: Files
    tombstones: Tombstones | None = None

    def rows_first(self, part: Part) -> Iterator[Rows | Conversations | Part]:
        """The part's ordered rows and logged calls, and then the part itself if it has `conversations`."""
        has_others = not self._is_read_first(part)
        for block in () if has_others else self._blocks(part):
            if isinstance(block, Rows) or has_calls(block):
                yield self.as_read(block, part.stored.steps_done if part.stored else 0)
            else:
                has_others = True
        if has_others:
            yield part

    def feedback(self, part: Part) -> Iterator[Rows]:
        """The masked rows of a part of some source's feedback."""
        source = self.sources[part.source.removeprefix(FEEDBACK_OF)]
        if part.stored:
            read = part.stored.read(source, ())
        else:
            read = feedback_rows(part.spans, source, self.wanted[source.name], self.files, self.tombstones)
        for rows in placed(read, source, part.number, part.name):
            if isinstance(rows, Rows):
                yield self.as_read(rows, part.stored.steps_done if part.stored else 0)

    def is_feedback(self, part: Part) -> bool:
        return isinstance(self.sources.get(part.source), FeedbackFiles)

    def conversations(self, part: Part) -> Iterator[Conversations]:
        """The blocks that `rows_first` has left."""
        is_read_first = self._is_read_first(part)
        for block in self._blocks(part):
            if isinstance(block, Conversations) and not (is_read_first and has_calls(block)):
                yield join_alone(self.as_read(block))

    def as_read(self, block: Read, steps_done: int = 0) -> Read:
        block = with_hidden_names(block, self.sources[block.source])
        masked = apply_on_read(block, self._steps(block.source)[steps_done:])
        return with_original_fields(block, masked, self.wanted[block.source])

    def tail_as_read(self, block: Conversations) -> Conversations:
        """For the block that holds the reject of a shard's unfinished last line."""
        if self.tombstones:
            block = self.tombstones.blank_read_rejects(block, self.wanted[block.source])
        return self.as_read(block)

    def as_gathered(self, block: Conversations) -> Conversations:
        """The block, which was made of rows that this reader has masked already."""
        return as_gathered(block, self._steps(block.source))

    def _is_read_first(self, part: Part) -> bool:
        source = self.sources[part.source]
        return part.stored.is_rows if part.stored else may_have_rows(source) or has_calls_to_join(source)

    def _steps(self, source: str) -> tuple[StepSettings, ...]:
        return (*self.sources[source].steps, *self.shared_steps)

    def _blocks(self, part: Part) -> Iterator[Conversations | Rows]:
        source = self.sources[part.source]
        read = partial(read_part, part, source, files=self.files)
        return read(self.wanted[source.name]) if part.stored else self.without_removed(source, read)

    def without_removed(
        self, source: Source, read: Callable[[Sequence[str]], Iterator[Conversations | Rows]]
    ) -> Iterator[Conversations | Rows]:
        """What `read` gives for some fields, less all that `turnmill remove` has taken out."""
        wanted = self.wanted[source.name]
        if not (tombstones := self.tombstones):
            return read(wanted)
        fields = tuple(dict.fromkeys((*wanted, *tombstones.record.fields)))
        return (tombstones.apply(each, source, wanted) for each in read(fields))


class AllShards(NamedTuple):
    """The input of a pipeline that reads for no dataset. One that does has `NewShards` in its place."""

    reader: PartReader
    shards: list[ChangedShard]

    @classmethod
    def of(cls, sources: Sequence[Source], files: Files) -> Self:
        listing = list_shards(sources, files)
        require_matches(unmatched_paths(sources, listing, files))
        listing = {each.name: listing[each.name] for each in sources}
        by_name = {each.name: decided(each, listing[each.name], files, each.wanted) for each in sources}
        wanted = {each.name: each.wanted for each in sources}
        return cls(PartReader(by_name, wanted, (), files), find_changes(listing).changed)

    @classmethod
    def of_feedback(cls, sources: Sequence[Source], steps: Sequence[StepSettings], files: Files) -> Self:
        """The feedback of these sources, for conversations that go through `steps` after their own."""
        inputs, own = with_feedback_files(sources), [each.feedback_files for each in sources]
        listing = {each.name: find_shards(each, files) for each in own if each}
        require_matches(unmatched_paths([*filter(None, own)], listing, files))
        reader = PartReader(inputs, {each.name: () for each in sources}, steps, files)
        return cls(reader, find_changes(listing).changed)

    def chunks(self) -> Iterator[list[Chunk]]:
        return cut_into_chunks(self.shards)

    def workload(self, scans: list[ChunkScan]) -> Workload:
        files = self.reader.files
        return cut_into_parts(scanned_shards(scans, files), self.reader.sources, files, Committed())

    def left_to_read(self, workload: Workload, rest: list[Part | Conversations]) -> list[Any]:
        """What is left once the rows are read, and a block for the reject of each unfinished line."""
        tasks = [*rest]
        for number, (shard, tail) in enumerate(workload.unfinished.items(), len(workload.parts)):
            ledger = Ledger().plus({Count.RECORDS: 1, Count.UNFINISHED: 1}, [tail])
            about = {"place": Place(number), "origin": self.reader.sources[shard.source], "ledger": ledger}
            tasks.append(self.reader.as_read(Conversations.empty(source=shard.source, **about)))
        return tasks
