"""The tier on each host's own disk: frequent saves that outlive a process, and with replicas a host.

A process writes its *part* of a step: a step folder that holds only some of the chunks. The processes of a
slice share what their devices hold, so slices that are replicas each keep a whole copy. Without replicas,
the `mirror` makes the copies.
"""

import base64
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax

from ...runtime.concurrency import threads
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import CheckpointError, StallError, UsageError, explain
from ...runtime.job.agreement import Channel, name_processes
from ...runtime.job.mesh import process_slices
from ...runtime.log import format_bytes, logger
from ...runtime.storage import Location, locate
from ..arrays import finite
from ..arrays.checksums import checksum
from ..arrays.finite import Flaws
from ..arrays.tiling import Group, is_global, placement, whole
from ..arrays.tree import FlatTrees
from ..format import iterator_state
from ..format.manifest import FILE as MANIFEST_FILE
from ..format.native import read_manifest
from ..options import Options
from ..restoring.step_reader import Request
from ..saving.draft import Draft
from ..saving.reuse import Donors
from ..saving.step_writer import write_files, write_metadata, write_share
from . import gathering
from .mirror import Mirror
from .tier import Offer, Run, Tier

_LEASE_SECONDS = 2.0
_MOST_FILE_BYTES = 64 * 2**20
_PART = re.compile(r"([0-9]+)\.([0-9a-f]{16,})\.part([0-9]+)")


def branch_prefix(run: Location) -> str:
    """Tells a run's parts from those of others that use the same disks, whatever became of its records."""
    return f"{checksum(str(run).encode()):08x}"


def has_parts(run: Location, options: Options) -> bool:
    """Whether this process's local folder holds anything of that run."""
    parts = filter(None, map(_PART.fullmatch, _folder(options).children()))
    return any(part[2].startswith(branch_prefix(run)) for part in parts)


def _folder(options: Options) -> Location:
    return locate(options.local_checkpoint_directory.replace("{process}", str(jax.process_index())))


class LocalTier(Tier):
    """This process's local folder. Several processes may share one, and so may several runs."""

    event: Literal["local_save"] = "local_save"

    def __init__(self, channel: Channel, options: Options, run: Run) -> None:
        self._options, self._run, self._process = options, run, jax.process_index()
        self.location = _folder(options)
        if not self.location.capabilities.file_system or self.location == run.location:
            raise UsageError(
                f"local_checkpoint_directory must be a folder on this host's own disk, not {self.location}."
            )
        slices, copies = process_slices(options.num_slices), options.local_checkpoint_copies
        self.writers: Group = next(tuple(members) for members in slices if self._process in members)
        self.mirror = Mirror(channel, slices, self.location.path, copies, options.memory_cap)
        self.complete: Offer | None = None
        """The newest step that is whole. It stays until a newer one is whole on all hosts."""
        self._seen_by: dict[str, list[int]] = {}
        self._branch, self.is_given_up = "", False
        self._removable: set[str] = set()
        """The branches whose parts may go. A launch that comes after this one may use the same disks."""
        self._flaws: dict[Offer, Flaws] = {}
        """Of the steps that stay: `complete`, and the last finite one if that is another."""

    def is_due(self, step: int) -> bool:
        return step % self._options.local_checkpoint_period == 0 and not self.is_given_up

    @contextlib.contextmanager
    def tolerating_stall(self) -> Iterator[None]:
        """A local disk that hangs costs the tier, not the job. One that merely fails is tried again."""
        try:
            yield
        except StallError as error:
            logger.warning("%s This launch goes on without the local tier.", error)
            self.is_given_up = True

    def warn_if_fragile(self, flat: FlatTrees) -> None:
        everyone = tuple(range(jax.process_count()))
        spread = [value for value in flat.values if is_global(value, everyone)]
        tilings = {whole(everyone, 0), *(placement(x.sharding, len(x.shape)).tiling for x in spread)}
        mirrored = min(self._options.local_checkpoint_copies, len(everyone)) > 1
        if self._process == 0 and not mirrored and min(map(self.mirror.copies_by_itself, tilings)) == 1:
            logger.warning(
                "Some of the state is held by one slice only, so the local checkpoints survive a restart but "
                "not the loss of one host's disk. For that they need local_checkpoint_copies=2 and two "
                "hosts, or slices that are replicas of each other."
            )

    def staging(self, step: int) -> Location:
        return self.location / f"{step}.{self._run.branch}.part{self._process}"

    def write(self, channel: Channel, draft: Draft) -> bool:
        """A disk that fails costs a warning."""
        new = Offer(draft.manifest.step, draft.manifest.branch)
        phase, part = f"saving step {new.step} locally", self.staging(new.step)
        if self._branch != new.key:
            self._begin_branch(channel)
        draft, entries = self._agree(channel, phase, draft)
        spare_files = self._share_large_positions(channel, phase, draft, entries)

        def write(progress: Progress) -> Flaws | str:
            try:
                source, donors = self._donors(new)
                self._prune(new, source)
                part.remove()
                for folder in (self.location, part):  # /dev/shm and /tmp are open to every user
                    os.makedirs(folder.path, mode=0o700, exist_ok=True)
                receipt = write_share(part, draft, self._options, progress, rank=0, donors=donors)
                receipt["files"] |= write_files(part, spare_files, progress)
                write_metadata(part, draft, [receipt], entries, progress, is_part=True)
            except (CheckpointError, OSError) as error:
                with contextlib.suppress(OSError):
                    part.remove()
                return str(explain(error))
            return receipt["not_finite"]

        outcome = channel.run(phase, write, _problem_or_flaws)
        if isinstance(outcome, str):
            if channel.is_leader:
                logger.warning("Step %d was not saved locally on %s", new.step, outcome)
            return False
        held = {offer.step: offer for offer in sorted(self._flaws) if offer.step < new.step}
        flaws = {step: self._flaws[offer] for step, offer in held.items()} | {new.step: outcome}
        spared = finite.last_finite(held, [new.step], flaws.__getitem__)
        self._flaws = {new: outcome} | ({} if spared is None else {held[spared]: flaws[spared]})
        self.complete = new
        return True

    def _donors(self, new: Offer) -> tuple[Offer | None, Donors | None]:
        """This process's newest part, of whichever launch. No local step is the fallback of another."""
        if not self._options.checkpoint_reuse_unchanged:
            return None, None
        suffix = f".part{self._process}"
        mine = {
            x: name
            for name, x in self._parts().items()
            if name.endswith(suffix) and x != new and x.key in self._removable
        }
        source = self.complete if self.complete in mine else max(mine, default=None)
        return source, Donors(self.location / mine[source] if source else None)

    def tidy(self, channel: Channel) -> None:
        channel.run("deleting old local steps", lambda _: self._prune())

    def _begin_branch(self, channel: Channel) -> None:
        """Finds out which of the parts that are there may go, and which of them must stay for now."""
        run, self._flaws = self._run, {}
        self.complete = self.complete if self.complete and run.holds(self.complete) else None

        def look(progress: Progress) -> Sequence[tuple[Offer, Flaws]]:
            usable = []
            for name, offer in self._parts().items():
                if offer.key.startswith(branch_prefix(run.location)):
                    self._removable.add(offer.key)
                with contextlib.suppress(CheckpointError):
                    found = read_manifest(self.location / name)
                    if not found.branch and found.run_id == run.run_id:  # of format 1 or 2
                        self._removable.add(offer.key)
                    if self.complete and offer.step <= self.complete.step and run.holds(offer):
                        usable.append((offer, found.not_finite or {}))
            return usable

        def record(progress: Progress) -> None:
            run.check_lease()
            run.store_history()

        for offer, flaws in channel.run("looking for local checkpoints", look, lambda votes: sum(votes, [])):  # noqa: RUF017
            offer = Offer(*offer)
            self._flaws[offer] = finite.worst([*self._flaws.get(offer, {}).items(), *flaws.items()])
        channel.lead("recording this launch", record)
        self._removable.add(run.branch)
        self._branch = run.branch

    def _agree(self, channel: Channel, phase: str, draft: Draft) -> tuple[Draft, dict[str, list[str]]]:
        """Any host may be the one that is lost, so every part holds process 0's metrics, metadata and files,
        and each iterator's whole index. Returns such a draft, and the index's entries."""
        positions, notes = draft.items.positions, _notes(draft)
        digests = {name: checksum(data) for name, data in notes.items()}

        def vote(progress: Progress) -> list[dict[str, Any]]:
            if channel.is_leader:
                _require_few_bytes(draft.items.files)
            # An outage of the checkpoint folder must not hold up local saves, which matter most then.
            with contextlib.suppress(OSError, TimeoutError):
                threads.start("checking the lease", self._run.check_lease).result(_LEASE_SECONDS)
            return [{item: own.entry for item, own in positions.items()}, digests]

        def decide(votes: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
            """Only what differs somewhere is sent."""
            sent = {
                name: base64.b64encode(data).decode()
                if any(theirs.get(name) != digests[name] for _, theirs in votes)
                else None
                for name, data in notes.items()
            }
            return [{item: [theirs[item] for theirs, _ in votes] for item in positions}, sent]

        entries, sent = channel.run(phase, vote, decide)
        agreed = {
            name: notes[name] if text is None else base64.b64decode(text) for name, text in sent.items()
        }
        return _with_notes(draft, agreed), entries

    def _share_large_positions(
        self, channel: Channel, phase: str, draft: Draft, entries: dict[str, list[str]]
    ) -> dict[str, bytes]:
        """A state that is too large for the index is kept by its process and by the mirror's. Returns the
        files that this process keeps for another."""
        positions = draft.items.positions
        large = {
            f"{item}/{name}": (process, positions[item].files.get(name))
            for item, each in entries.items()
            for process, name in enumerate(map(iterator_state.file_of, each))
            if name
        }
        if not large or channel.process_count == 1:
            return {}
        offered = {path: data.decode() for path, (_, data) in large.items() if data is not None}
        kept = channel.pass_around(
            phase, offered, [path for path, (owner, _) in large.items() if owner in self.mirror.senders]
        )
        return {path: text.encode() for path, text in kept.items()}

    def _prune(self, *keep: Offer | None) -> None:
        for name, found in self._parts().items():
            if found not in (*keep, *self._flaws) and found.key in self._removable:
                with contextlib.suppress(OSError):  # a process that shares the folder may be at it too
                    (self.location / name).remove()

    def _parts(self) -> dict[str, Offer]:
        try:
            matches = filter(None, map(_PART.fullmatch, self.location.children()))
        except OSError as error:
            logger.warning("The local checkpoint folder cannot be read: %s", error)
            return {}
        return {match[0]: Offer(int(match[1]), match[2]) for match in matches}

    def offers(self, channel: Channel) -> list[Offer]:
        """The steps of which some host has a part. Those of a history that was abandoned are left out."""

        def collate(votes: list[list[str]]) -> dict[str, list[int]]:
            seen_by: dict[str, list[int]] = {}
            for process, names in enumerate(votes):
                for name in names:
                    seen_by.setdefault(name, []).append(process)
            return seen_by

        def mine(progress: Progress) -> list[str]:
            return [name for name, found in self._parts().items() if self._run.holds(found)]

        self._seen_by = {}
        with self.tolerating_stall():
            if not self.is_given_up:
                self._seen_by = channel.run("looking for local checkpoints", mine, collate)
        return sorted({Offer(int(name.split(".")[0]), name.split(".")[1]) for name in self._seen_by})

    def open(self, channel: Channel, offer: Offer, request: Request) -> gathering.Gathered:
        """Each part is checked by one process that sees it. A piece that is nowhere is a `DamageError`."""
        mine = []
        for name, seers in self._seen_by.items():
            writer = int(name.rpartition("part")[2])
            reader = writer if writer in seers else seers[writer % len(seers)]
            if name.startswith(f"{offer.step}.{offer.key}.") and reader == self._process:
                mine.append(self.location / name)
        return gathering.gather(channel, self.location / str(offer.step), mine, request, self._options)


def _notes(draft: Draft) -> dict[str, bytes]:
    """What a step takes from process 0 alone: the files of its items, and the manifest's free fields."""
    fields = json.dumps([draft.manifest.metrics, draft.manifest.metadata]).encode()
    return {MANIFEST_FILE: fields, **draft.items.files}


def _with_notes(draft: Draft, notes: dict[str, bytes]) -> Draft:
    metrics, metadata = json.loads(notes.pop(MANIFEST_FILE))
    return dataclasses.replace(
        draft,
        manifest=dataclasses.replace(draft.manifest, metrics=metrics, metadata=metadata),
        items=dataclasses.replace(draft.items, files=notes),
    )


def _require_few_bytes(files: dict[str, bytes]) -> None:
    """A restore sends them to every process through the coordinator."""
    if (nbytes := sum(map(len, files.values()))) > _MOST_FILE_BYTES:
        raise UsageError(
            f"{max(files, key=lambda path: len(files[path]))} and the other JSON and file items take "
            f"{format_bytes(nbytes)}, and the local tier holds at most {format_bytes(_MOST_FILE_BYTES)} of "
            "them. Store large things as arrays."
        )


def _problem_or_flaws(votes: list[Any]) -> Flaws | str:
    if failed := [process for process, vote in enumerate(votes) if isinstance(vote, str)]:
        return f"{name_processes(failed)}: {votes[failed[0]]}"
    return finite.worst(flaw for vote in votes for flaw in vote.items())
