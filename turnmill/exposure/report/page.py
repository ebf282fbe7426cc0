"""Rendering the page. It follows from the data and the settings alone: no time, no path of a machine."""

from functools import cache
from inspect import getmembers, isfunction

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from turnmill.config import ExposureSettings
from turnmill.core.ledger import NO_LOSS_BY
from turnmill.core.terminal import excerpt
from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import Draft
from turnmill.dataset.funnel import funnel_sums
from turnmill.dataset.measures import Measures
from turnmill.exposure.report import charts, tables, wording
from turnmill.exposure.report.facts import Facts
from turnmill.exposure.report.findings import findings
from turnmill.exposure.report.tokens import token_table
from turnmill.exposure.sample import TextSample
from turnmill.exposure.statistics import Statistics
from turnmill.exposure.texts import HeavyHitters
from turnmill.exposure.totals import FIELD_VALUES


def write_report(
    draft: Draft,
    settings: ExposureSettings,
    measures: Measures,
    statistics: Statistics,
    heavy: HeavyHitters,
    sample: TextSample,
) -> StoredFile:
    facts = Facts(draft.store, draft.catalog, settings, measures, statistics, heavy, sample)
    page = _template().render(
        facts=facts,
        summary=facts.summary,
        counts=facts.counts,
        funnel=funnel_sums(facts.counts),
        without_loss=sorted(name for name in facts.counts if name.startswith(NO_LOSS_BY)),
        findings=findings(facts),
        overlap_examples=tables.overlap_examples(facts),
        sources=tables.sources(facts),
        breakdowns=tables.breakdowns(facts),
        token_table=token_table(facts.tokens, draft.catalog.settings, with_showings=True),
        field_values=FIELD_VALUES,
        unseen=tables.never_shown(facts),
        rejects=tables.rejects(facts),
        showings=tables.showings(facts),
        histograms=charts.histograms(statistics),
        coverage=charts.coverage(facts.plan),
    )
    return draft.store.put("store/reports/", page.encode(), ".html")


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("turnmill.exposure.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # which would take longer than rendering does
    )
    environment.filters.update(getmembers(wording, isfunction), excerpt=excerpt)
    return environment.get_template("report.html")
