"""A run's launches as a picture: the step over the wall time, above a bar of what the time was spent on."""

import pathlib
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from ..checkpointing.run import goodput

# In the order of a launch. Its pauses are spread over its training, and are drawn as one.
_COLOURS = {
    "start_up": "#e9c46a",
    "restoring": "#2a9d8f",
    "training": "#1f6fb2",
    "pauses": "#8e6bb8",
    "redone": "#d1495b",
    "downtime": "#b4bac2",
}


def draw(accounts: Sequence[goodput.Account], labels: Mapping[str, str], file: pathlib.Path) -> None:
    origin, wall = accounts[0].ledger.began, sum(sum(x.seconds.values()) for x in accounts)
    unit, length = ("hours", 3600) if wall > 7200 else ("minutes", 60) if wall > 300 else ("seconds", 1)
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    steps, bar = figure.subplots(2, sharex=True, height_ratios=[7, 1])
    spans: dict[str, list[tuple[float, float]]] = {part: [] for part in _COLOURS}
    for account in accounts:
        ledger, at = account.ledger, (account.ledger.began - origin) / length
        for part in _COLOURS:
            spans[part].append((at, account.seconds[part] / length))
            at += account.seconds[part] / length
        if ledger.first_step_at and ledger.last_step_at:
            times = [(x - origin) / length for x in (ledger.first_step_at, ledger.last_step_at)]
            steps.plot(times, [ledger.first_step or 0, ledger.last_step or 0], color=_COLOURS["training"])
            if account.was_cut_short:
                steps.plot(times[1], ledger.last_step or 0, "x", color=_COLOURS["redone"])
    for part, colour in _COLOURS.items():
        bar.broken_barh(spans[part], (0, 1), color=colour, linewidth=0, label=labels.get(part, part))
    steps.set(ylabel="step")
    bar.set(xlabel=f"{unit} since the first launch", yticks=[], ylim=(0, 1))
    for axes in (steps, bar):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(file, dpi=130)
