"""What a job's exit statuses mean, and whether to launch it again."""

import dataclasses
import signal
from collections.abc import Sequence

from ..runtime.errors import EXIT_PREEMPTED, EXIT_USAGE
from ..runtime.log import logger

MOST_FRUITLESS_LAUNCHES = 3

# JAX aborts a process when it loses a peer, so this status is an echo unless there is no other.
_ABORTED = 128 + signal.SIGABRT


def job_status(statuses: Sequence[int]) -> int:
    """The status of the real cause, given the processes' statuses in the order of their ending."""
    ranks = {EXIT_USAGE: 0, EXIT_PREEMPTED: 2, _ABORTED: 3, 0: 4}
    return min(statuses, key=lambda status: ranks.get(status, 1), default=0)


@dataclasses.dataclass
class RestartPolicy:
    """Restarts a job while that helps: until the budget is spent, or launch after launch fails unsaved.

    The launchers of a pod do not talk to each other. They restart together because they see the same
    statuses and hear of the same saves, and the longest pause is far shorter than the wait to join the job.
    """

    max_restarts: int
    backoff_seconds: float
    restarts: int = 0
    fruitless_launches: int = 0

    def pause_before_restart(self, status: int, made_progress: bool) -> float | None:
        """Takes note of a launch that did not finish the job. None means: do not restart."""
        is_failure = status not in (EXIT_PREEMPTED, 128 + signal.SIGTERM)
        self.fruitless_launches = 0 if made_progress else self.fruitless_launches + is_failure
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
