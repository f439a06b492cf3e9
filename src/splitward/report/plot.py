"""Leak against task loss, as an SVG element for the report."""

from io import StringIO

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from splitward.report.findings import controls, worst
from splitward.report.format import Report, Verdict

COLOURS: dict[Verdict, str] = {
    "leaks": "#b3261e",
    "resisted": "#1b6e3c",
    "proven": "#1b6e3c",
    "inconclusive": "#8a5a00",
}
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "splitward", "font.size": 10}


def leak_against_loss(report: Report) -> str | None:
    """Points carry their trial's number, so no text of the user's enters the SVG."""
    points = [
        (number, trial, trial.task.loss, found.figure)
        for number, trial in enumerate(report.trials, 1)
        if trial.task.loss is not None and (found := worst(trial.attacks))
    ]
    if not points:
        return None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        axes = figure.subplots()
        axes.axhspan(-0.08, report.budget, color="#1b6e3c", alpha=0.1, lw=0, label="within budget")
        if task := controls(trial for _, trial, _, _ in points):
            losses = {"untuned": task.loss_untuned, "at home, no server": task.loss_local_only}
            for (text, loss), style in zip(losses.items(), ("--", ":"), strict=True):
                if loss is not None:
                    axes.axvline(loss, color="#666", ls=style, lw=1)
                    axes.text(loss, 0.5, text, rotation=90, ha="right", va="center", color="#555")
        for number, trial, loss, leak in points:
            colour = COLOURS[trial.verdict]
            axes.plot([loss, loss], [leak.low, leak.high], color=colour, lw=1.5)
            axes.plot(loss, leak.value, "o", ms=15, color=colour, mec="white")
            axes.text(
                loss, leak.value, str(number), color="white", ha="center", va="center_baseline"
            )
        axes.set(xlabel="Held-out loss (left is a better model)", ylabel="Text read back")
        axes.set_ylim(-0.08, 1.08)
        axes.margins(x=0.08)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderpad=0)
        return as_svg(figure)


def as_svg(figure: Figure) -> str:
    svg, metadata = StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure.savefig(svg, format="svg", metadata=metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]
