"""What a job's exit statuses mean, and whether to launch it again."""

import dataclasses
import glob
import re
import signal
from collections.abc import Sequence

from ..pyconfig import Config
from ..runtime.errors import EXIT_PREEMPTED, EXIT_USAGE
from ..runtime.log import logger
from ..runtime.storage import locate

MOST_FRUITLESS_LAUNCHES = 3

# A step's folder, or one process's part of a local step.
_STEP = re.compile(r"([0-9]+)(\.\w+\.part[0-9]+)?")

# JAX aborts a process when it loses a peer, so this status is an echo unless there is no other.
_ABORTED = 128 + signal.SIGABRT


def job_status(statuses: Sequence[int]) -> int:
    """The status of the real cause, given the processes' statuses in the order of their ending."""
    ranks = {EXIT_USAGE: 0, EXIT_PREEMPTED: 2, _ABORTED: 3, 0: 4}
    return min(statuses, key=lambda status: ranks.get(status, 1), default=0)


@dataclasses.dataclass
class RestartPolicy:
    """Restarts a job while that helps: until the budget is spent, or launch after launch saves nothing.

    The launchers of a pod do not talk to each other. They restart together because they see the same
    statuses and the same checkpoints, and the longest pause is far shorter than the wait to join the job.
    """

    max_restarts: int
    backoff_seconds: float
    restarts: int = 0
    fruitless_launches: int = 0

    def pause_before_restart(self, status: int, made_progress: bool) -> float | None:
        """Takes note of a launch that did not finish the job. None means: do not restart."""
        self.fruitless_launches = 0 if made_progress else self.fruitless_launches + 1
        if status == EXIT_USAGE:
            logger.error("Not restarting: something has to be changed first (status %d).", status)
        elif self.restarts == self.max_restarts:
            logger.error("Not restarting: all %d restarts are used up.", self.max_restarts)
        elif self.fruitless_launches == MOST_FRUITLESS_LAUNCHES:
            logger.error("Not restarting: %d launches in a row saved no new step.", self.fruitless_launches)
        else:
            self.restarts += 1
            return 0 if made_progress else self.backoff_seconds * 2**self.fruitless_launches
        return None


def newest_steps(config: Config) -> dict[str, int]:
    """The newest numbered folder in each place where the run saves; -1 if there is none to be seen."""
    folders = [locate(config.checkpoint_dir)] if config.enable_checkpointing else []
    if config.enable_emergency_checkpoint:
        pattern = glob.escape(locate(config.local_checkpoint_directory).path).replace("{process}", "*")
        folders += map(locate, glob.glob(pattern))
    newest = {}
    for folder in folders:
        try:
            names = folder.children()
        except OSError as error:  # The trainer will meet the same trouble, and it decides what that means.
            logger.warning("Cannot list %s: %s", folder, error)
            names = []
        newest[str(folder)] = max(
            (int(found[1]) for found in map(_STEP.fullmatch, names) if found), default=-1
        )
    return newest


def made_progress(before: dict[str, int], after: dict[str, int]) -> bool:
    """Compares two results of `newest_steps`."""
    return any(step > before.get(folder, -1) for folder, step in after.items())
