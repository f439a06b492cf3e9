"""Render the two pages. Each is one file that loads nothing and runs no script."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.filesize import decimal

from splitward.report import wording
from splitward.report.findings import findings, matching, worst
from splitward.report.format import Report
from splitward.report.plot import leak_against_loss
from splitward.report.recovered import Exhibit


def environment() -> Environment:
    pages = Environment(
        loader=PackageLoader("splitward.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(wording=wording, worst=worst, matching=matching, findings=findings)
    pages.filters.update(percent=wording.percent, size=decimal, number="{:,}".format)
    return pages


def report_page(report: Report) -> str:
    template = environment().get_template("report.html")
    return template.render(report=report, plot=leak_against_loss(report))


def recovered_page(report: Report, exhibits: Sequence[Sequence[Exhibit]]) -> str:
    """`exhibits` has one entry for each trial of the report."""
    template = environment().get_template("recovered.html")
    return template.render(report=report, trials=list(zip(report.trials, exhibits, strict=True)))
