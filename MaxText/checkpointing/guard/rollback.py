"""What follows a spike or a step that is not finite: going back, skipping data, and keeping the evidence.

On the main thread of every process, once the running saves have finished:

1. Process 0 counts the run's earlier rollbacks. If none is left, or no step to go back to, the job stops.
2. All name the documents of the last batches, and process 0 writes the evidence. That uses up a try.
3. All close their managers, and process 0 rewinds the run as `maxtext-ckpt rewind --skip` does.
4. The loop begins a new launch in the same process, with the programs that it has compiled.

A kill at any point leaves a run that either has gone back, or meets the same trouble and the same evidence.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...runtime.errors import UsageError
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ..directory.launches import lease
from ..manager.manager import CheckpointManager
from ..tiers.rewinding import rewind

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


def roll_back(
    manager: CheckpointManager, channel: Channel, trouble: Trouble, most: int, count: int | None
) -> None:
    """Skips `count` batches. Raises `UsageError` if the run has gone back `most` times, or cannot."""
    saved, folder = _steps_before(manager, trouble.step), manager.directory / FOLDER
    file = folder / f"{trouble.step}.{manager.batch_of(trouble.step)}.json"
    may = bool(most and saved)
    used = channel.lead("counting rollbacks", lambda _: _count(folder.children(), file.name)) if may else 0
    if not may or used >= most:
        raise UsageError(_why_it_stops(manager, trouble, used))

    step = saved[0]
    count = min(trouble.step - step, _MOST_SKIPPED) if count is None else count
    after = max(step, trouble.step - count)  # as early as they can begin, and still take in the trouble
    evidence = {
        "trouble": str(trouble),
        "step": trouble.step,
        "went_back_to": step,
        "skipped": count,
        "skipped_after_step": after,
        "earlier_losses": trouble.earlier_losses,
        "steps": _describe(channel, [x for x in trouble.steps if x.step > min(after, trouble.step - 2)]),
    }
    strict = json.loads(json.dumps(evidence), parse_constant=str)
    channel.lead(f"writing {file}", lambda _: file.write_bytes(json.dumps(strict, indent=1).encode()))
    news = f"Going back to step {step}, and skipping {count} batches after step {after}"
    if channel.is_leader:
        logger.warning("%s. %s (rollback %d of %d); see %s.", trouble, news, used + 1, most, file)

    manager.close(f"rolled back: {trouble}")
    channel.run("ending the launch", lambda _: None)
    channel.lead("rewinding", lambda _: len(rewind(manager.directory, step, count, skip_after=after)))


def _steps_before(manager: CheckpointManager, trouble: int) -> list[int]:
    """The step to go back to and, if that is another, the last one before the trouble.

    A loss shows what the update before it did, so the step just before is used only if there is no other.
    """
    manager.wait_until_finished()
    steps = [step for step in manager.all_steps() if step < trouble]
    return steps[-2:] if trouble - 1 in steps else steps[-1:]


def _count(names: list[str], but: str) -> int:
    return sum(name.endswith(".json") and name != but for name in names)


def _describe(channel: Channel, steps: list[Trained]) -> list[dict[str, Any]]:
    most = _MOST_DOCUMENTS // (len(steps) * channel.process_count) + 1
    described: list[dict[str, Any]] = []

    def collect(votes: list[list[list[str]]]) -> None:
        for (step, digest, metrics, _), *named in zip(steps, *votes, strict=True):
            documents = list(dict.fromkeys(itertools.chain(*named)))
            described.append({"step": step, **metrics, "data/batch_digest": digest, "documents": documents})

    channel.run("naming documents", lambda _: [list(x.documents()[:most]) for x in steps], collect)
    return described


def _why_it_stops(manager: CheckpointManager, trouble: Trouble, used: int) -> str:
    good = manager.latest_step()
    tries = f" All {used} rollbacks (max_rollbacks) are used up." * bool(used)
    newest = "" if good is None else f"; the newest checkpoint is step {good}"
    return (
        f"{trouble}. It was not saved{newest}.{tries} A restart would get here again, so change something "
        "first, such as learning_rate, or skip these batches with `maxtext-ckpt rewind RUN STEP --skip N`."
    )
