"""What follows a spike or a step that is not finite: trying again, skipping data, and keeping the evidence.

On the main thread of every process, once the running saves have finished:

1. Process 0 counts the run's earlier rollbacks. With none left, or no step to go back to, the job stops.
2. All name the documents of the last batches.
3. The manager rewinds the run, and keeps its lease and any request to stop. It skips batches
   only if there is evidence of trouble at this step and batch already.
4. Process 0 writes the evidence. A new file uses up a rollback.
5. The loop restores, and trains again in the same process. If it gets past the step with nothing skipped, the
   hardware of the first try is recorded as suspect.

The evidence comes after the rewind, so that no kill makes one try count as two.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...runtime.errors import UsageError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location
from ..manager import CheckpointManager
from ..run import lease
from .results import name_launch

FOLDER = f"{lease.FOLDER}/rollbacks"
BATCHES_IN_EVIDENCE = 32
_MOST_SKIPPED = 200
_MOST_DOCUMENTS = 200_000


class Trained(NamedTuple):
    step: int
    digest: str
    metrics: dict[str, float]
    documents: Callable[[], Sequence[str]]


class Trouble(UsageError):
    """A spike, or a step that is not finite. It ends the loop before the state of `step` is saved."""

    def __init__(self, what: str, steps: Sequence[Trained], earlier_losses: Sequence[float]) -> None:
        super().__init__(what)
        self.steps, self.earlier_losses, self.step = steps, earlier_losses, steps[-1].step


def keep_way_back(manager: CheckpointManager, channel: Channel, spike: str, step: int) -> None:
    """For a run that does not roll back: it trains on, and pins the step that a person would rewind to."""
    manager.hold(*(steps := _steps_before(manager, step)))
    manager.note(f"{spike}.")
    if channel.is_leader:
        way = f" Step {steps[0]} is kept for `maxtext-ckpt rewind RUN {steps[0]} --skip N`." if steps else ""
        logger.warning("%s. Training goes on (max_rollbacks=0).%s", spike, way)


class Attempt(NamedTuple):
    """Who trains, and a hash of the data's and the model's settings. Only process 0 knows the hosts."""

    launch: str
    hosts: list[str]
    setting: int


class Plan(NamedTuple):
    trouble: Trouble
    step: int
    """The one to go back to."""
    has_recurred: bool
    number: int
    """Among the run's rollbacks, from 1."""


class Rollbacks:
    """A run may go back for `most` troubles. `count` batches are skipped for one that recurs."""

    def __init__(
        self, manager: CheckpointManager, channel: Channel, attempt: Attempt, most: int, count: int | None
    ) -> None:
        self._manager, self._channel, self._attempt = manager, channel, attempt
        self._most, self._count, self._folder = most, count, manager.directory / FOLDER
        self._earlier = self._list() if channel.is_leader and manager.launch_id else []

    def plan(self, trouble: Trouble) -> Plan:
        """Raises `UsageError` if the run may not go back, or cannot."""
        manager, saved = self._manager, _steps_before(self._manager, trouble.step)
        if not (self._most and saved):
            raise UsageError(_why_it_stops(manager, trouble, ""))
        names = self._channel.lead("counting rollbacks", lambda _: self._earlier)
        has_recurred = self._file(trouble.step).name in names
        if (used := len(names) - has_recurred) >= self._most:
            reason = f" All {used} rollbacks (max_rollbacks) are used up."
            raise UsageError(_why_it_stops(manager, trouble, reason))
        if has_recurred and self._count == 0:
            reason = " It has come twice, and no batch may be skipped (rollback_skip_batches=0)."
            raise UsageError(_why_it_stops(manager, trouble, reason))
        return Plan(trouble, saved[0], has_recurred, used + 1)

    def carry_out(self, plan: Plan) -> None:
        manager, channel, trouble, step = self._manager, self._channel, plan.trouble, plan.step
        count = min(trouble.step - step, _MOST_SKIPPED) if self._count is None else self._count
        after = max(step, trouble.step - count)  # as early as they can begin, and still take in the trouble
        skip, file = count if plan.has_recurred else None, self._file(trouble.step)
        evidence = {
            "trouble": str(trouble),
            "step": trouble.step,
            **self._attempt._asdict(),
            "recurred": plan.has_recurred or None,  # None until the second try has decided
            "went_back_to": step,
            "skipped": skip or 0,
            "skipped_after_step": after if skip else None,
            "earlier_losses": trouble.earlier_losses,
            "steps": _describe(channel, [x for x in trouble.steps if x.step > min(after, trouble.step - 2)]),
        }
        how = f"skipping {skip} batches after step {after}" if skip else "training the same batches again"
        if channel.is_leader:
            news = f"Going back to step {step}, and {how} (rollback {plan.number} of {self._most})"
            logger.warning("%s. %s; see %s.", trouble, news, file)

        manager.rewind(step, skip, skip_after=after, cause=f"rolled back: {trouble}")
        channel.lead(f"writing {file}", lambda _: _write(file, evidence))

    def passed(self, step: int) -> None:
        """For every step that is sound. If an earlier try had trouble there, the data was not its cause."""
        if not self._earlier or (file := self._file(step)).name not in self._earlier:
            return
        if not (evidence := _read(file)) or evidence.get("recurred", True) is not None:
            return
        first = Attempt(*(evidence[key] for key in Attempt._fields))
        verdict = f"Step {step} was trained again, and its trouble did not recur, so nothing is skipped. " + (
            f"Suspect the hardware of {name_launch(first.launch, first.hosts)}, which reported: "
            f"{evidence['trouble']}."
            if first.setting == self._attempt.setting
            else "The settings have changed since the first try."
        )
        logger.warning("%s", verdict)
        self._manager.note(verdict)
        _write(file, evidence | {"recurred": False})

    def _file(self, step: int) -> Location:
        return self._folder / f"{step}.{self._manager.batch_of(step)}.json"

    def _list(self) -> list[str]:
        return [name for name in self._folder.children() if name.endswith(".json")]


def _write(file: Location, evidence: dict[str, Any]) -> None:
    strict = json.loads(json.dumps(evidence), parse_constant=str)
    file.write_bytes(json.dumps(strict, indent=1).encode())


def _read(file: Location) -> dict[str, Any] | None:
    """None if it has been removed or damaged. Training does not depend on it."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(file.read_bytes())
    return None


def _steps_before(manager: CheckpointManager, trouble: int) -> list[int]:
    """The step to go back to and, if that is another, the last one before the trouble.

    A loss shows what the update before it did, so the step just before is used only if there is no other.
    """
    manager.wait_until_finished()
    steps = [step for step in manager.all_steps() if step < trouble]
    return steps[-2:] if trouble - 1 in steps else steps[-1:]


def _describe(channel: Channel, steps: list[Trained]) -> list[dict[str, Any]]:
    most = _MOST_DOCUMENTS // (len(steps) * channel.process_count) + 1
    described: list[dict[str, Any]] = []

    def collect(votes: list[list[list[str]]]) -> None:
        for (step, digest, metrics, _), *named in zip(steps, *votes, strict=True):
            documents = list(dict.fromkeys(itertools.chain(*named)))
            described.append({"step": step, **metrics, "data/batch_digest": digest, "documents": documents})

    channel.run("naming documents", lambda _: [list(x.documents()[:most]) for x in steps], collect)
    return described


def _why_it_stops(manager: CheckpointManager, trouble: Trouble, reason: str) -> str:
    good = manager.latest_step()
    newest = "" if good is None else f"; the newest checkpoint is step {good}"
    return (
        f"{trouble}. It was not saved{newest}.{reason} Launch again to rule out the hardware. If it recurs, "
        "change something such as learning_rate, or skip these batches with "
        "`maxtext-ckpt rewind RUN STEP --skip N`."
    )
