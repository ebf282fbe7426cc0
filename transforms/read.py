"""From shards to blocks of conversations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import apache_beam as beam

from turnmill.blocks import Block, Conversations, Rows
from turnmill.config import Source
from turnmill.episodes.gather import Contribution, gather_buckets, stamp_rows
from turnmill.errors import UsageError
from turnmill.files import absolute
from turnmill.intake.changes import find_changes, list_shards, require_shards
from turnmill.intake.parts import Intake, Part, plan_parts, read_part
from turnmill.intake.survey import Finding, Probe, plan_probes, survey
from turnmill.transforms._files import BeamFiles
from turnmill.transforms._gather import GatherRows
from turnmill.transforms._scratch import spill_folder
from turnmill.transforms._steps import Collect, FanOut, flat_step, record_metrics, step


class ReadConversations(beam.PTransform):
    """Reads shards into `Conversations` blocks, in which each utterance is still a turn of its own.

    Give it a path and any of a source's settings, as in `ReadConversations("logs/*.jsonl", keep=["topic"])`,
    or several `Source`s. Bad records travel in each block's `ledger`.

    Metrics: records, records_used, malformed, media, empty_rows, repeated_rows.
    """

    def __init__(self, *sources: str | Source, **settings: Any) -> None:
        super().__init__()
        self._sources = {source.name: source for source in (_source(each, settings) for each in sources)}
        if not sources or len(self._sources) < len(sources):
            raise UsageError("ReadConversations needs a path, or sources that each have their own name.")

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        sources = self._sources
        intake = (
            begin | beam.Create([tuple(sources.values())]) | SurveyShards(sources, _all_probes, _all_parts)
        )
        wanted = {name: source.keep for name, source in sources.items()}
        read = intake | FanOut("Reading", attrgetter("parts")) | ReadParts(sources, wanted)
        buckets = beam.pvalue.AsSingleton(intake | "Count buckets" >> step(_gather_buckets))
        gathered = (
            read.rows
            | "Stamp rows" >> step(_contribution, sources, buckets).with_output_types(Block)
            | GatherRows(sources, 1, spill_folder(begin.pipeline))
        )
        accounts = read.rows | "Keep accounts" >> step(_account_only, sources).with_output_types(
            Conversations
        )
        return (read.conversations, gathered, accounts) | beam.Flatten()


class SurveyShards(beam.PTransform):
    """In: one element, from which `probes` lists what to survey. Out: the `Intake` that `parts` makes."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        probes: Callable[[Any], Iterator[list[Probe]]],
        parts: Callable[[Any, list[Finding]], Intake],
    ) -> None:
        super().__init__()
        self._sources, self._probes, self._parts = sources, probes, parts

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        findings = (
            start
            | FanOut("Checking shards", self._probes)
            | "Survey" >> step(survey, self._sources, BeamFiles())
        )
        return (start, findings) | "Cut into parts" >> Collect(_with_all_findings, self._parts)


class ReadParts(beam.PTransform):
    """In: `Part`s. Out: `conversations`, and the `rows` that still have to be gathered."""

    def __init__(self, sources: Mapping[str, Source], wanted: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self._sources, self._wanted = sources, wanted

    def expand(self, parts: beam.PCollection) -> Any:
        read = flat_step(_read, self._sources, self._wanted).with_output_types(Block)
        outputs = parts | "Read" >> read.with_outputs("rows", main="conversations")
        outputs.rows.element_type, outputs.conversations.element_type = Block, Conversations
        return outputs


def _source(given: str | Source, settings: dict[str, Any]) -> Source:
    plain = given.model_dump() if isinstance(given, Source) else {"path": str(given)}
    source = Source.parse(plain | settings, "ReadConversations")
    return source.model_copy(update={"path": tuple(map(absolute, source.path))})


def _all_probes(sources: Sequence[Source]) -> Iterator[list[Probe]]:
    listing = list_shards(sources, BeamFiles())
    require_shards(sources, listing)
    return plan_probes(find_changes(listing).candidates)


def _all_parts(_: Sequence[Source], findings: list[Finding]) -> Intake:
    return plan_parts(findings)


def _with_all_findings(start: Any, batches: list[list[Finding]], parts: Callable[..., Intake]) -> Intake:
    return parts(start, [finding for batch in batches for finding in batch])


def _read(part: Part, sources: Mapping[str, Source], wanted: Mapping[str, Sequence[str]]) -> Iterator[Any]:
    for block in read_part(part, sources[part.source], wanted[part.source], BeamFiles()):
        record_metrics(block.ledger.counts)
        yield beam.pvalue.TaggedOutput("rows", block) if isinstance(block, Rows) else block


def _gather_buckets(intake: Intake) -> int:
    return gather_buckets(intake.weight)


def _contribution(rows: Rows, sources: Mapping[str, Source], buckets: int) -> Contribution:
    return Contribution(rows.source, buckets, stamp_rows(rows, sources[rows.source], commit=1))


def _account_only(rows: Rows, sources: Mapping[str, Source]) -> Conversations:
    return Conversations.empty(
        source=rows.source, ledger=rows.ledger, place=rows.place, origin=sources[rows.source]
    )
