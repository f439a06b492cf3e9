"""What each fine-tune kept of the gain from training, what it leaked, and the plot of the two."""

from dataclasses import dataclass

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure as Plot
from scipy.stats import bootstrap

from splitward.auditing.options import DEFAULT_BUDGET

ENOUGH = 0.9
"""The share of the gain that a protection has to keep."""
_NEAR = np.array([0.19, 0.035])
"""Points that are this close in gain and in leak share a label."""


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def per_record(case, score):
    return np.array([each[score] for each in case.run["scores"]])


def mean_score(case, score):
    """A loss is for one label, and any other score for one record."""
    count = per_record(case, "labels").sum() if score == "loss" else len(case.run["scores"])
    return float(per_record(case, score).sum() / count)


def ratio(above, below):
    """Of two sums over the same records, with a bootstrap interval that keeps them paired."""
    if not below.sum():
        return None
    found = bootstrap(
        (above, below),
        lambda above, below, axis: above.sum(axis) / below.sum(axis),
        paired=True,
        method="percentile",
        rng=0,
    )
    return Estimate(float(above.sum() / below.sum()), *map(float, found.confidence_interval))


def gain_kept(case, unprotected, untuned, score):
    """The share that is left of what unprotected training gains over the untuned model."""
    own, best, least = (per_record(each, score) for each in (case, unprotected, untuned))
    return ratio(own - least, best - least)


def cost(case, unprotected, score):
    """The share of the unprotected score that is lost, which is what the papers give."""
    own, best = per_record(case, score), per_record(unprotected, score)
    return ratio(best - own, best)


def worst_leak(results, windows, parts=("prompt", "response", "text")):
    """The highest leak of any of these attacks, net of the blind control.

    Where responses are classes, any list of them matches well whatever was sent. So a response's
    leak is then the share of records whose own class was read.
    """
    figures = (
        part.labels or part.leak
        for result in results
        for window in result.windows
        for part in window.parts
        if window.window in windows and part.part in parts
    )
    return max(figures, key=lambda figure: figure.value, default=None)


def draw_frontier(points, no_trunk, path):
    """Plot leak against gain kept. `points` has a name, its gain and its leak for each panel."""
    panels = list(dict.fromkeys(panel for _, _, leaks in points for panel in leaks))
    plot = Plot(figsize=(11, 5 + len(points) / 16), layout="constrained")
    for axes, panel in zip(plot.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        shown = [(n, kept, leaks[panel]) for n, (_, kept, leaks) in enumerate(points, 1)]
        _draw_panel(axes, [each for each in shown if each[2]], no_trunk)
        axes.set(title=panel, xlabel="Share kept of the gain from training", ylabel="Leak")
    for number, (name, _, _) in enumerate(points, 1):
        plot.axes[0].plot([], [], " ", label=f"{number}  {name}")
    plot.legend(
        *plot.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        fontsize=9,
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "frontier"}):
        plot.savefig(path, metadata={"Date": None})


def _draw_panel(axes, shown, no_trunk):
    right = max(1.1, *(kept.high for _, kept, _ in shown))
    axes.fill_between([ENOUGH, right], 0, DEFAULT_BUDGET, color="#a6dba0", label="The goal")
    axes.axvline(ENOUGH, color="#5aae61", linewidth=0.8)
    axes.axvline(no_trunk.value, color="#59616c", linestyle=":", label="Head and tail alone")
    labels, best = {}, []
    for number, kept, leak in sorted(shown, key=lambda each: -each[1].value):
        axes.plot([kept.low, kept.high], [leak.value] * 2, color="#c5ccd6", linewidth=0.8)
        axes.plot([kept.value] * 2, [leak.low, leak.high], color="#c5ccd6", linewidth=0.8)
        axes.plot(kept.value, leak.value, "o", color="#2a62a8", markersize=4, zorder=3)
        place = kept.value, leak.value
        near = (other for other in labels if np.allclose(other, place, atol=_NEAR))
        labels.setdefault(next(near, place), []).append(number)
        if not best or leak.value < best[-1][1]:
            best.append(place)
    for place, numbers in labels.items():
        text = ",".join(map(str, sorted(numbers)))
        axes.annotate(text, place, (0, 5), textcoords="offset points", ha="center", fontsize=8)
    axes.step(*zip(*best, strict=True), where="post", color="#b35a00", label="Least leak found")
    axes.set_ylim(-0.04, 1.08)
