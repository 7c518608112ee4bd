"""A run's history, as plain data. Nothing here does I/O.

A run is a line of steps. Every way of going back cuts that line at a step, and the next save begins a new
*branch* from there. The shared folder holds only steps of the line, since a launch moves the others out.
Hosts' own disks cannot be tidied while they are away, so a local step counts only if its branch still has it.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from ..directory.step_info import StepInfo
from ..format.manifest import Manifest
from .launches.skips import Skips

_MOST_BRANCHES = 16


class Step(NamedTuple):
    """A step in the shared folder."""

    name: str
    ours: bool
    info: StepInfo


@dataclasses.dataclass(frozen=True)
class History:
    steps: dict[int, Step] = dataclasses.field(default_factory=dict)
    """Oldest first. One that was saved below the newest, as Orbax allows, comes where it was saved."""
    branches: dict[str, tuple[int, int | None]] = dataclasses.field(default_factory=dict)
    """The first and last step of each that is on the line. The present one has no last."""
    released: int = -1
    """The highest step that retention has deleted. It was on the line, so what followed it still is."""
    skips: Skips = dataclasses.field(default_factory=Skips)
    remains: list[tuple[int, str, str]] = dataclasses.field(default_factory=list)
    """The number, name and state of each folder above the newest step that may once have been a step."""

    @property
    def newest(self) -> int:
        """-1 if there is no step."""
        return max(self.steps, default=-1)

    @property
    def last_saved(self) -> tuple[int, float | None] | None:
        """The number and the time of the newest step."""
        return (self.newest, self.steps[self.newest].info.time) if self.steps else None

    # Events

    def with_step(self, number: int, step: Step) -> Self:
        return dataclasses.replace(self, steps={**self.hiding([number]).steps, number: step})

    def in_order(self, saved: Sequence[int] = ()) -> Self:
        """By their numbers; but from the first that was `saved` below another, in the order of the saves."""
        last = next((saved[at:] for at in range(1, len(saved)) if saved[at] < saved[at - 1]), ())
        order = [*sorted(self.steps.keys() - set(last)), *(x for x in last if x in self.steps)]
        return dataclasses.replace(self, steps={number: self.steps[number] for number in order})

    def hiding(self, numbers: Collection[int]) -> Self:
        return dataclasses.replace(
            self, steps={x: step for x, step in self.steps.items() if x not in numbers}
        )

    def releasing(self, numbers: Collection[int]) -> Self:
        """Retention lets steps go. The line stays as it is."""
        return dataclasses.replace(self.hiding(numbers), released=max([self.released, *numbers]))

    def cut_at(self, step: int) -> Self:
        """No local step after this one counts any more."""
        branches: dict[str, tuple[int, int | None]] = {
            name: (first, step if last is None else min(step, last))
            for name, (first, last) in self.branches.items()
            if first <= step
        }
        return dataclasses.replace(self, branches=branches, released=min(self.released, step))

    def without(self, number: int) -> Self:
        """Someone takes a step out of the run. No local copy of it counts, nor what followed the newest."""
        if number == self.newest:
            return self.cut_at(number - 1).hiding([number])
        branches = {name: (max(first, number + 1), last) for name, (first, last) in self.branches.items()}
        return dataclasses.replace(self.hiding([number]), branches=branches)

    def branching(self, name: str, base: int) -> Self:
        """A program that holds the step `base`, or -1 for none, begins to save."""
        cut = self.cut_at(base)
        branches = [*cut.branches.items(), (name, (0, None))]
        return dataclasses.replace(cut, branches=dict(branches[-_MOST_BRANCHES:]))

    # Questions

    def is_growing(self, branch: str) -> bool:
        return branch in self.branches and self.branches[branch][1] is None

    def holds(self, branch: str, step: int) -> bool:
        """Whether that branch's step is on the line."""
        first, last = self.branches.get(branch, (0, -1))
        return first <= step and (last is None or step <= last)

    def objection_to(self, local: Manifest) -> str | None:
        """Why a local step is not to be resumed. If the shared folder was changed by hand, that wins."""
        previous = -1 if local.previous_step is None else local.previous_step
        if previous > max(self.newest, self.released):
            return f"it follows step {previous}, which was removed from the checkpoint folder"
        below = max((step for step in self.steps if step <= local.step), default=None)
        if below is None or (author := self.steps[below].info.author) is None:
            return None
        run_id, _, branch = author.partition(".")
        if below == previous and local.previous_identity:
            fits = author == local.previous_identity
        elif below <= previous:  # format 1 does not say which step it was
            fits = not branch or run_id == local.run_id
        else:  # it was being saved meanwhile, or by a launch that had resumed from this local step
            fits = self.holds(branch, below)
        return None if fits else f"step {below} in the checkpoint folder is not the one that it follows"

    def missed_before(self, local: Manifest) -> int | None:
        """The step whose save to the shared folder had begun by this local one, and never ended."""
        due = local.due_step
        return due if due is not None and due > max(self.newest, self.released) else None

    # As JSON

    def encode(self) -> dict[str, Any]:
        steps = [[number, x.name, x.ours, vars(x.info)] for number, x in self.steps.items()]
        return vars(self) | {"steps": steps, "skips": self.skips.ranges}

    @classmethod
    def decode(cls, content: dict[str, Any]) -> Self:
        return cls(
            {number: Step(name, ours, StepInfo(**info)) for number, name, ours, info in content["steps"]},
            {name: (first, last) for name, (first, last) in content["branches"].items()},
            content["released"],
            Skips.of(content["skips"]),
            content["remains"],
        )
