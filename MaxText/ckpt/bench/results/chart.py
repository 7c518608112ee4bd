"""A report as a picture: a panel for each operation, a bar for each contender."""

import pathlib

from matplotlib.figure import Figure

from ...output import count
from .report import OURS, Report

_OUR_COLOUR, _OTHER_COLOUR = "#1f6fb2", "#b4bac2"

# The contender; its median, least and most seconds.
Bar = tuple[str, float, float, float]


def draw(report: Report, file: pathlib.Path) -> None:
    panels = _panels(report)
    rows = [list(panels)[first : first + 2] for first in range(0, len(panels), 2)]
    heights = [max(len(panels[title]) for title in row) for row in rows]
    # Restores share a scale, so that modes and caches can be compared across panels.
    longest_restore = max(bar[3] for row in rows[1:] for title in row for bar in panels[title])
    figure = Figure(figsize=(10, 0.8 + 0.45 * len(rows) + 0.3 * sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(rows), 2, height_ratios=heights, hspace=0.1)
    figure.suptitle(f"{report.title}\nseconds; median and range of {count(report.settings.repeats, 'round')}")
    for number, (title, panel) in enumerate(panels.items()):
        row, column = divmod(number, 2)
        axes = figure.add_subplot(grid[row, column])
        for place, (contender, median, least, most) in enumerate(panel):
            colour = _OUR_COLOUR if contender == OURS else _OTHER_COLOUR
            axes.barh(place, median, color=colour, xerr=[[median - least], [most - median]])
            axes.annotate(f"{median:.3g}", (most, place), (4, 0), textcoords="offset points", va="center")
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.set_yticks(range(len(panel)), [bar[0] for bar in panel])
        longest = longest_restore if row else max(bar[3] for bar in panel)
        axes.set(xlim=(0, 1.2 * longest), ylim=(heights[row] - 0.5, -0.5), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=130)


def _panels(report: Report) -> dict[str, list[Bar]]:
    panels: dict[str, list[Bar]] = {"training pause": []}
    for result in report.results():
        name, job = result.contender, result.job
        title = str(result.operation)
        if result.operation.kind == "save":
            title = "time to commit"
            pauses = [
                sample.job.pause_seconds
                for sample in report.samples
                if sample.round and (sample.contender, sample.operation) == (name, result.operation)
            ]
            panels["training pause"].append((name, job.pause_seconds, min(pauses), max(pauses)))
        panels.setdefault(title, []).append((name, job.seconds, result.least_seconds, result.most_seconds))
    return panels
