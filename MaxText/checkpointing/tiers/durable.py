"""The tier that outlives the hosts: the run's checkpoint folder, which all processes share."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import DamageError, StallError, StorageError, UsageError, WriteRefusedError, listing
from ...runtime.job.agreement import Channel
from ...runtime.log import logger
from ...runtime.storage import Location
from ..directory import commit, pins, step_info
from ..directory import listing as folders
from ..directory.finding import open_folder
from ..directory.launches import lease, skips
from ..directory.launches.lease import Lineage
from ..directory.launches.ledger import Ledger
from ..directory.launches.mailbox import Mailbox
from ..directory.launches.skips import Skips
from ..directory.listing import State, StepFolder
from ..directory.step_info import StepInfo
from ..format import manifest
from ..format.checkpoint import Checkpoint
from ..format.native import read_manifest
from ..options import Options
from ..restoring.step_reader import Request
from ..saving.draft import Draft
from ..saving.reuse import Donors
from ..saving.step_writer import write_step
from . import keeper, preflight, retention
from .conventions import Conventions
from .keeper import Keeper
from .retention import Candidate
from .tier import Offer, Source, Tier


class DurableSteps(Source):
    """A run's steps, as a reader sees them. It changes nothing."""

    def __init__(self, location: Location, conventions: Conventions) -> None:
        self.location, self._conventions = location, conventions
        self.steps: dict[int, str] = {}
        """The name of each committed step's folder, oldest first."""
        self.doubtful: list[tuple[int, str, str]] = []
        """(step, name, state) of the folders above the newest step that may once have been steps."""
        self.skips = Skips()
        self._infos: dict[int, StepInfo] = {}

    def look(self) -> None:
        """Lists the folder on this process alone."""
        self._take(self._summary(self._scan()))

    def offers(self, channel: Channel) -> list[Offer]:
        self._take(channel.lead(f"listing {self.location}", lambda _: self._summary(self._scan())))
        return [Offer(*entry) for entry in self.steps.items()]

    def open(self, channel: Channel, offer: Offer, request: Request) -> Callable[[], Checkpoint]:
        return functools.partial(self.open_step, offer.step)

    def open_step(self, step: int) -> Checkpoint:
        source = open_folder(self.location / self.steps[step])
        if source.step != step:
            raise DamageError(f"its manifest is that of step {source.step}")
        return source

    def info(self, step: int) -> StepInfo:
        """A damaged step has none."""
        if step not in self._infos:
            with contextlib.suppress(DamageError):
                self._infos[step] = step_info.read_info(
                    self.location / self.steps.get(step, self._name(step))
                )
        return self._infos.get(step, StepInfo())

    def infos(self) -> dict[int, StepInfo]:
        steps = list(self.steps)
        return dict(zip(steps, for_each(steps, self.info), strict=True))

    def require_nothing_saved(self, channel: Channel) -> None:
        """For a folder with no step: a run starts afresh only if nothing there suggests otherwise."""
        if found := channel.lead(f"listing {self.location}", lambda _: folders.lookalikes(self.location)):
            raise UsageError(
                f"There is no step to resume from in {self.location}, but it is not a new run's folder:"
                f"{listing(found)}\nNothing was changed. To start afresh, move that away or use another "
                "folder."
            )

    def purged_above(self, step: int) -> list[int]:
        """What is left of steps that were newer than this one. A link to nowhere among them is an error."""
        above = [entry for entry in self.doubtful if entry[0] > step]
        for _, name, state in above:
            if state == State.DANGLING:  # perhaps to a disk that is not mounted yet
                raise UsageError(
                    f"{self.location / name} is {state}, and would be the newest step. Bring back what it "
                    f"led to, or remove it to continue from step {step}."
                )
        return [number for number, _, _ in above]

    def _name(self, step: int) -> str:
        return self._conventions.names.of(step)

    def _scan(self) -> list[StepFolder]:
        return folders.scan(self.location, self._conventions.names)

    def _summary(self, found: list[StepFolder]) -> dict[str, Any]:
        steps = folders.committed(found)
        doubtful = [
            x for x in found if x.state in (State.EMPTY, State.DANGLING) and x.step > max(steps, default=-1)
        ]
        return {
            "steps": [(step, folder.location.name) for step, folder in steps.items()],
            "doubtful": [(folder.step, folder.location.name, folder.state) for folder in doubtful],
            "skips": skips.read(self.location).ranges,
        }

    def _take(self, summary: dict[str, Any]) -> None:
        self.steps, self.doubtful, self._infos = dict(summary["steps"]), summary["doubtful"], {}
        self.skips = Skips.of(summary["skips"])


class DurableTier(DurableSteps, Tier):
    """A run's steps, for a launch that writes. All processes know them; process 0's `Keeper` changes them.

    Creating it proves the folder with a tiny save. It claims the folder at once if no job can be running
    there, and otherwise leaves that to `claim`, so that a launch which does not fit stops nobody.
    """

    event: Literal["save"] = "save"
    writers = None

    def __init__(
        self, channel: Channel, location: Location, options: Options, conventions: Conventions
    ) -> None:
        super().__init__(location, conventions)
        self._options, self._keep = options, conventions.keep or retention.by_flags(options)
        self._keeper: Keeper | None = None
        self.is_claimed, self.run_id = False, ""
        self.inherited_lineage: Lineage = {}
        """The previous launch's."""
        self.lineage: Lineage = {}
        """This launch's, which takes effect with its first save."""
        self.newest: tuple[int | None, str | None] = (None, None)
        """The newest step and, with the local tier, its `author_of`."""
        self._saved_last = 0
        try:
            self._start_or_make_room(channel)
        except BaseException:
            self.close()
            raise

    def _start_or_make_room(self, channel: Channel) -> None:
        for is_last_try in (False, True):
            try:
                return self._start(channel)
            except WriteRefusedError as error:
                self.close()
                make_room = functools.partial(keeper.make_room, self.location, self._conventions.names)
                if is_last_try or not channel.lead(f"making room in {self.location}", make_room):
                    raise UsageError(str(error)) from error

    def _start(self, channel: Channel) -> None:
        def draw(progress: Progress) -> tuple[str, bool, str, bool]:
            self._keeper = own = Keeper(self.location, self._conventions, channel.timeout)
            holder = lease.newest_launch(self.location)
            return (
                own.lease.launch_id,
                own.renames_folders,
                own.lease.scratch.name,
                not holder or holder.ended,
            )

        self.launch_id, renames_folders, scratch_name, is_free = channel.lead(
            f"opening {self.location}", draw
        )
        strategy, scratch = commit.strategy(renames_folders), self.location / lease.FOLDER / scratch_name
        self._commit = strategy(self.location, self.launch_id, self._conventions.names)
        preflight.check_shared(channel, self.location, scratch / lease.TOKEN, self.launch_id)
        preflight.rehearse(channel, strategy(scratch, self.launch_id), self._options)
        if is_free:
            self.claim(channel)
        else:
            self.offers(channel)

    def claim(self, channel: Channel) -> None:
        """Takes the folder over from any older job, and lists it anew."""
        if not self.is_claimed:
            self.run_id = channel.lead(f"claiming {self.location}", lambda _: self._own.claim().run_id)
            self.is_claimed = True
            self.offers(channel)

    @property
    def _own(self) -> Keeper:
        assert self._keeper, "only process 0 changes the folder"
        return self._keeper

    def _scan(self) -> list[StepFolder]:
        return self._own.scan()

    def _summary(self, found: list[StepFolder]) -> dict[str, Any]:
        summary = super()._summary(found)
        if self._options.enable_emergency_checkpoint:
            launch = self._own.lease.launch or lease.newest_launch(self.location)
            summary["lineage"] = launch.lineage if launch else {}
            summary["author"] = self._author(*summary["steps"][-1]) if summary["steps"] else None
        return summary

    def _take(self, summary: dict[str, Any]) -> None:
        super()._take(summary)
        self.inherited_lineage = summary.get("lineage", {})
        self.newest = (max(self.steps, default=None), summary.get("author"))

    def author_of(self, channel: Channel, step: int) -> str | None:
        """Tells a step from any other of its number: RUN.LAUNCH for ours.

        None if it is too damaged to say.
        """
        return channel.lead(f"looking at step {step}", lambda _: self._author(step, self.steps[step]))

    def _author(self, step: int, name: str) -> str | None:
        folder = self.location / name
        with contextlib.suppress(DamageError):
            if manifest.FILE in folder.children():
                found = read_manifest(folder)
                return f"{found.run_id}.{found.launch_id}"
            open_folder(folder)
            return folders.identity(folders.examine(folder, step))
        return None

    def is_due(self, step: int) -> bool:
        period = self._options.checkpoint_period
        return self._options.save_checkpoint_on_start if step == 0 else period > 0 and step % period == 0

    def staging(self, step: int) -> Location:
        return self._commit.staging(step)

    def write(self, channel: Channel, draft: Draft) -> bool:
        step = draft.manifest.step

        def prepare(progress: Progress) -> None:
            self.record_lineage()
            self._own.prepare(step, sum(leaf.nbytes for leaf in draft.manifest.leaves), progress)

        donors = self._donors(channel, draft) if self._options.checkpoint_reuse_unchanged else None
        write_step(channel, self._commit, draft, self._options, self.check_lease, prepare, donors)
        self._infos.pop(step, None)
        if channel.is_leader:  # whose metrics are the stored ones
            self._infos[step] = StepInfo(draft.manifest.time, draft.manifest.metrics, ours=True)
        self.steps, self._saved_last = dict(sorted({**self.steps, step: self._name(step)}.items())), step
        self.newest = (step, f"{self.run_id}.{self.launch_id}")
        return True

    def _donors(self, channel: Channel, draft: Draft) -> Donors:
        """The fallback is the newest step that retention will leave, and the source is the newest other one.
        So a run that keeps two steps or more has two lines of descent, which share no file."""
        new = draft.manifest

        def choose(progress: Progress) -> list[str | None]:
            staying = set(steps := list(self.steps))
            if self._keep and steps:
                known = [Candidate(x, True, functools.partial(self.info, x)) for x in steps]
                known.append(Candidate(new.step, True, lambda: StepInfo(new.time, new.metrics, ours=True)))
                staying &= set(self._keep(sorted(known)))
                if steps[-1] not in staying and pins.is_pinned(self.location / self.steps[steps[-1]]):
                    staying.add(steps[-1])
            fallback = max(staying, default=-1)
            source = max(set(steps) - {fallback}, default=-1)
            return [self.steps.get(source), self.steps.get(fallback)]

        names = channel.lead(f"saving step {new.step}", choose)
        return Donors(*(self.location / name if name else None for name in names))

    def tidy(self, channel: Channel) -> None:
        if not (keep := self._keep):
            return

        def retain(progress: Progress) -> list[tuple[int, str]]:
            return list(self._own.retain(self._saved_last, keep, self.info).items())

        try:
            self.steps = dict(channel.lead("deleting old steps", retain))
        except (StorageError, StallError) as error:
            logger.warning("%s The next save will try again.", error)
        self._infos = {step: info for step, info in self._infos.items() if step in self.steps}

    def set_aside(self, channel: Channel, step: int, reason: str) -> str:
        """Moves a step out of the run's sight, and returns where it went."""
        move = lambda progress: str(self._own.set_aside(step, self.steps[step], reason, progress))  # noqa: E731
        where = channel.lead(f"setting step {step} aside", move)
        self.offers(channel)
        return where

    def delete(self, channel: Channel, step: int) -> None:
        """A step that we did not write is only set aside."""

        def delete(progress: Progress) -> None:
            if pins.is_pinned(folder := self.location / self.steps[step]):
                raise UsageError(f"{folder} is pinned. `maxtext-ckpt pin RUN {step} --undo` releases it.")
            if folders.examine(folder, step).ours:
                self._own.delete(folder)
                self._own.wait_for_deletions(progress)
            else:
                moved = self._own.set_aside(step, folder.name, "deleted", progress)
                logger.warning(
                    "Step %d was not written by this package, so it was only moved to %s.", step, moved
                )

        channel.lead(f"deleting step {step}", delete)
        self.offers(channel)

    def add_metrics(self, channel: Channel, step: int, metrics: Mapping[str, Any]) -> None:
        def add(progress: Progress) -> None:
            self.check_lease()
            step_info.add_metrics(self.location / self.steps[step], metrics)

        channel.lead(f"adding metrics to step {step}", add)
        self._infos.pop(step, None)

    def hold(self, channel: Channel, steps: Collection[int]) -> None:
        def hold(progress: Progress) -> None:
            self.check_lease()
            pins.hold({step: self.location / name for step, name in self.steps.items()}, steps)

        channel.lead("holding steps", hold)

    def check_space(self, channel: Channel, step_bytes: int) -> None:
        def check(progress: Progress) -> None:
            have, free = len(self.steps), self.location.free_bytes()
            if free is not None and free < preflight.room_needed(step_bytes, have, self._options)[1]:
                self._own.wait_for_deletions(progress)
            preflight.check_space(self.location, step_bytes, have, self._options)

        channel.lead("checking the free space", check)

    # These do nothing on any process but 0.

    @property
    def mailbox(self) -> Mailbox | None:
        return self._keeper.lease.mailbox if self._keeper else None

    @property
    def ledger(self) -> Ledger | None:
        return self._keeper.lease.ledger if self._keeper else None

    def record_lineage(self) -> None:
        if self._keeper:
            self._keeper.lease.set_lineage(self.lineage)

    def check_lease(self) -> None:
        if self._keeper:
            self._keeper.lease.check()

    def raise_if_superseded(self) -> None:
        """By what the background has seen, without I/O."""
        if self._keeper:
            self._keeper.lease.raise_if_lost()

    def wait_for_deletions(self, most: float = float("inf")) -> None:
        if self._keeper:
            self._keeper.wait_for_deletions(most=most)

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()
