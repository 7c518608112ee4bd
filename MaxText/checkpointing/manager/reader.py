"""What a manager does without a launch: it looks and restores, alone if it can, and changes nothing."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax

from ...runtime.errors import DamageError, UsageError, explain
from ...runtime.job import failure
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory.listing import require_among
from ..format.checkpoint import Checkpoint
from ..options import Options
from ..restoring.loading import channel_for
from ..restoring.step_reader import Request, Restored
from ..run import Conventions, History, Step, View, requests
from ..saving.draft import Contents
from .lane import Event, finished
from .loop import Loop
from .resume import Resume, open_step


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a manager was created with."""

    location: Location
    options: Options
    conventions: Conventions
    config: Any
    on_event: Callable[[Event], None]


class Reader:
    """`CheckpointManager` explains the methods that it passes on.

    Attributes:
        ticket: drawn at the first look, for a reader that turns out to be a job.
    """

    def __init__(self, setup: Setup, loop: Loop, history: History | None = None) -> None:
        self.setup, self.loop, self._history = setup, loop, history or History()
        self.ticket: str | None = None

    @property
    def history(self) -> History:
        """As it was last seen."""
        return self._history

    def reload(self) -> History:
        """Lists the folder on this process alone."""
        try:
            seen = View(self.setup.location, self.setup.conventions)
        except OSError as error:
            raise explain(error) from error
        self._see(seen.history)
        self.ticket = self.ticket or seen.records.draw()
        return seen.history

    def pass_over(self, damaged: int) -> None:
        """For a stand-in, whose program asks for the newest step. The next launch sets it aside."""
        if jax.process_index() == 0:
            requests.mark_damaged(self._folder(self.history, damaged))
        self._see(self.history.hiding([damaged]))

    def _see(self, history: History) -> None:
        self._history = history

    def steps(self) -> dict[int, Step]:
        return self.reload().steps

    def steps_ahead(self) -> dict[int, Step]:
        return self.history.steps

    def restore(self, request: Request, step: int | None, options: Options) -> Restored | None:
        started = time.monotonic()
        restored, resume = self._restore(request, step, options)
        self.loop.knows_the_run = True
        if restored:
            logger.info(
                "Resumed from step %d in %s (%s).",
                restored.step,
                restored.location.parent,
                restored.summary(),
            )
            self.loop.ledger.restored(restored.step, time.monotonic() - started)
            self.setup.on_event(
                Event("restore", restored.step, restored.nbytes, restored.seconds, restored.seconds)
            )
            received = [*request.iterators.values(), *restored.items.values()]
            self.loop.restored(restored.step, resume.history.skips, received, is_resume=step is None)
        return restored

    def _restore(
        self, request: Request, step: int | None, options: Options
    ) -> tuple[Restored | None, Resume]:
        run = self.setup.location

        def sample() -> Checkpoint | None:
            history = self.reload()
            for number in reversed(history.steps) if step is None else history.steps.keys() & {step}:
                with contextlib.suppress(DamageError):
                    return open_step(run, history, number)
            return None

        def lead(progress: object) -> dict[str, Any]:
            return View(run, self.setup.conventions, wanted=step).history.encode()

        def look() -> History:
            return History.decode(channel.lead(f"listing {run}", lead))

        with channel_for(request, options, sample) as channel:
            if channel.process_count > 1:
                failure.watch_by_default()
            resume = Resume(channel, run, look, request, options)
            restored = resume.newest() if step is None else resume.exactly(step)
        self._see(
            resume.history if step is None else dataclasses.replace(self.history, skips=resume.history.skips)
        )
        for damaged in resume.damaged:
            resume.warn(f"Falling back to step {restored and restored.step} from the damaged step {damaged}.")
            if damaged in self.history.steps and not options.read_only:
                self.pass_over(damaged)
        return restored, resume

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        try:
            requests.score(self._folder(self.reload(), step), metrics)
        except OSError as error:
            raise explain(error) from error

    def _folder(self, history: History, step: int) -> Location:
        require_among(step, history.steps, self.setup.location)
        return self.setup.location / history.steps[step].name

    # What a reader has to say about saving

    @property
    def run_id(self) -> str:
        return ""

    @property
    def launch_id(self) -> str:
        return ""

    @property
    def stop_requested(self) -> bool:
        return False

    @property
    def current_save(self) -> Future[None]:
        return finished()

    def save(self, contents: Contents, force: bool) -> bool:
        raise UsageError("This manager is read-only.")

    def figures(self) -> dict[str, float]:
        """Those of `maxtext-ckpt status`, without I/O. Only a job's process 0 has any."""
        return {}

    def should_save(self, step: int) -> bool:
        return False

    def reached_preemption(self, step: float) -> bool:
        return False

    def wait(self) -> None:
        pass

    def close(self, cause: str | None = None, error: BaseException | None = None) -> None:
        pass


class Disabled(Reader):
    """For `enable_checkpointing=False`: the run has no steps, and gets none."""

    def reload(self) -> History:
        return History()

    def restore(self, request: Request, step: int | None, options: Options) -> None:
        return None

    def save(self, contents: Contents, force: bool) -> bool:
        return False
