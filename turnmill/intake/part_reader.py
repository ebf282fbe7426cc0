"""Reading the parts of some sources, with the fields and the masks that their settings ask for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from turnmill.blocks import Conversations, Rows
from turnmill.config import Config, Source
from turnmill.config.steps import StepSettings
from turnmill.files import Files
from turnmill.intake.masked_paths import with_hidden_names
from turnmill.intake.parts import Part, read_part
from turnmill.intake.tombstones import Tombstones
from turnmill.reading.detection.decision import may_have_rows
from turnmill.steps.step import Read, apply_on_read, as_gathered


class PartReader(NamedTuple):
    sources: Mapping[str, Source]
    wanted: Mapping[str, Sequence[str]]
    shared_steps: Sequence[StepSettings]
    files: Files
    tombstones: Tombstones | None = None

    @classmethod
    def of_config(cls, config: Config, files: Files, tombstones: Tombstones | None = None) -> Self:
        wanted = {source.name: config.wanted(source) for source in config.sources}
        return cls(config.sources_by_name, wanted, config.steps, files, tombstones)

    @classmethod
    def of_sources(cls, sources: Sequence[Source], files: Files) -> Self:
        return cls(
            {each.name: each for each in sources}, {each.name: each.wanted for each in sources}, (), files
        )

    def rows_first(self, part: Part) -> Iterator[Rows | Part]:
        """The part's ordered rows, and then the part itself if it has `conversations` too."""
        has_others = not (part.stored.is_rows if part.stored else may_have_rows(self.sources[part.source]))
        for block in () if has_others else self._blocks(part):
            if isinstance(block, Rows):
                yield self.as_read(block, part.stored.steps_done if part.stored else 0)
            else:
                has_others = True
        if has_others:
            yield part

    def conversations(self, part: Part) -> Iterator[Conversations]:
        return (self.as_read(block) for block in self._blocks(part) if isinstance(block, Conversations))

    def as_read(self, block: Read, steps_done: int = 0) -> Read:
        block = with_hidden_names(block, self.sources[block.source])
        return apply_on_read(block, self._steps(block.source)[steps_done:])

    def as_gathered(self, block: Conversations) -> Conversations:
        """For a block that was made of its rows."""
        return as_gathered(block, self._steps(block.source))

    def _steps(self, source: str) -> tuple[StepSettings, ...]:
        return (*self.sources[source].steps, *self.shared_steps)

    def _blocks(self, part: Part) -> Iterator[Conversations | Rows]:
        source, wanted = self.sources[part.source], self.wanted[part.source]
        if part.stored or not (tombstones := self.tombstones):
            return read_part(part, source, wanted, self.files)
        fields = tuple(dict.fromkeys((*wanted, *tombstones.record.fields)))
        return (
            tombstones.apply(each, source, wanted) for each in read_part(part, source, fields, self.files)
        )
