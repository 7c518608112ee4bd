"""Going back to an earlier step of a run, reversibly."""

from ..runtime.agreement import Progress
from ..runtime.errors import UsageError
from ..runtime.storage import Location, locate
from . import lease, probe, steps
from .loading import PathLike


def rewind(directory: PathLike, step: int) -> dict[int, Location]:
    """Sets aside the steps after `step`, so that the next launch continues from it; returns where each went.

    Moving a folder back under its number undoes it. Local steps are given up.
    """
    run = locate(directory)
    found = steps.committed_steps(run)
    if step not in found:
        raise UsageError(f"There is no step {step} in {run}; it has {steps.name_steps(found)}.")
    if (launch := lease.newest_launch(run)) and launch.is_alive:
        raise UsageError(
            f"A job is writing to {run}: {launch}. Stop it first. If it was killed, its lease ends "
            f"{lease.EXPIRY_SECONDS:.0f} s later."
        )
    try:
        claim = lease.Lease(run, lease.new_id())
    except OSError as error:
        raise probe.refusal(run, error) from error
    try:
        claim.set_lineage({})
        folder = steps.RunFolder(
            run, claim.launch.launch_id, probe.must_commit_in_place(lease.scratch(claim.record))
        )
        moved = {}
        # The oldest goes first, so that an interrupted rewind has not changed where the run continues.
        for later in folder.clear_leftovers(Progress()):
            if later.step > step:
                claim.check()
                moved[later.step] = folder.set_aside(later.step, "rewound", Progress())
        return moved
    finally:
        claim.release()
