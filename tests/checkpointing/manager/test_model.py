"""A run's whole life, with two jobs, a reader and the commands, beside a model of what its folder must hold.

Every restore gives the newest good state on the run's line, every step trains on its own batch, only the
newest job can save, and no step that must be kept is gone. `MODEL_RUNS=100` tries more sequences.
"""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from MaxText import checkpointing
from MaxText.checkpointing import CheckpointError, DamageError, SupersededError, UsageError
from MaxText.runtime.storage import DiskLocation
from tests.checkpointing.manager.front_ends import (
    KEEP,
    KEEP_PERIOD,
    PERIOD,
    Library,
    Saved,
    StandIn,
    Suspension,
    a_minute_later,
    batches_from,
    state_of,
)
from tests.ckpt.tool import ckpt
from tests.support.states import assert_same, damage_value, manager, save

LOSSES, PICKS, SKIPS = st.integers(0, 5), st.integers(0, 11), st.sampled_from([None, 2])
SELDOM = st.sampled_from([False, False, True])


class Run(RuleBasedStateMachine):
    """`job` is the newest one, `older` the one before it, and `holder` the one whose lease is running."""

    def __init__(self, front_end, has_local_tier):
        super().__init__()
        self.resources = contextlib.ExitStack()
        self.root = pathlib.Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.folder, self.serials = self.root / "run", itertools.count()
        self.folder.mkdir()
        self.front_end, self.is_library = front_end, front_end is Library
        self.local_folder = has_local_tier and self.root / "local"
        self.durable, self.local, self.pinned, self.batches = {}, None, [], list(range(2000))
        self.job = self.older = self.holder = self.undo = self.base = self.missed = None
        self.users_files, self.reader = set(), manager(self.folder, read_only=True)

    def teardown(self):
        self.resources.close()

    def pick(self, number):
        return self.durable[sorted(self.durable)[-1 - number % len(self.durable)]]

    def good(self, but=None):
        return [x for _, x in sorted(self.durable.items()) if not x.is_damaged and x is not but]

    def cut_at(self, step):
        self.durable = {number: x for number, x in self.durable.items() if number <= step}
        self.local = self.local if self.local and self.local.step <= step else None

    def open_job(self, front_end=None):
        job = (front_end or self.front_end)(self.folder, self.local_folder)
        self.resources.callback(self.close, job)
        return job

    def close(self, job):
        with contextlib.suppress(SupersededError):
            job and job.manager.close()
        self.holder = None if self.holder is job else self.holder

    def supersede(self):
        if self.job:
            self.close(self.older)
            self.job, self.older = None, self.job

    def resume(self, job):
        candidates = [self.local] * bool(self.local and not self.local.is_damaged) + self.good()
        expected = max(candidates, key=lambda saved: saved.step, default=None)
        step, state = job.restore() or (-1, None)
        assert step == (expected.step if expected else -1), "another step was resumed"
        if expected:
            assert_same(state, state_of(expected.serial))
        if max(self.durable, default=-1) > step:
            self.cut_at(step)
            self.undo = None
        job.next, self.base, self.missed = step + 1, step, expected and expected.cut_off

    # The jobs

    @initialize(losses=st.lists(LOSSES, min_size=3, max_size=8))
    def begin(self, losses):
        self.launch()
        self.train(losses)

    @rule()
    def launch(self):
        self.supersede()
        marked = 0 if self.is_library else len([x for x in self.durable if x > self.good()[-1].step])
        for _ in range(marked):  # each start of a stand-in gets past one damaged step
            with pytest.raises(DamageError):
                self.open_job().restore()
        self.job = self.open_job()
        self.resume(self.job)
        if self.is_library or marked:
            self.claim()

    def claim(self):
        if not self.is_library:
            self.job.manager.should_save(self.job.next)
        self.holder = self.job

    def has_skip_after(self, step):
        return self.batches[step + 1] > self.batches[step] + 1

    def is_due(self, step):
        return step % PERIOD == 0 or self.has_skip_after(step) or self.missed is not None

    def start_step(self, loss):
        """Returns what the step saves, with the local tier's part done in the model."""
        saved, self.job.next = Saved(self.job.next, next(self.serials), loss), self.job.next + 1
        assert next(self.job.batches) == self.batches[saved.step], "a skipped batch came back"
        self.job.save(saved.step, state_of(saved.serial), loss)
        if self.base is not None and (self.local_folder or self.is_due(saved.step)):
            self.cut_at(self.base)
            self.base = None
        if self.local_folder and not self.has_skip_after(saved.step):
            self.local = dataclasses.replace(saved)
        self.holder, self.undo = self.job, None
        return saved

    @rule(losses=st.lists(LOSSES, min_size=1, max_size=5))
    def train(self, losses):
        self.job or self.launch()
        for loss in losses:
            saved = self.start_step(loss)
            self.job.manager.wait_until_finished()
            if self.is_due(saved.step):
                if self.missed is not None and self.missed % KEEP_PERIOD == 0 and saved.step % KEEP_PERIOD:
                    self.pinned.append(saved)
                self.durable[saved.step], self.missed = saved, None
                self.retain()

    def retain(self):
        kept = [*self.pinned, *(self.durable[step] for step in sorted(self.durable)[-KEEP:])]
        if self.is_library:
            ranked = [saved for saved in self.durable.values() if saved.loss is not None]
            kept += [min(ranked, key=lambda x: (x.loss, -x.step)), *set(self.durable.values()) - set(ranked)]
        self.durable = {step: x for step, x in self.durable.items() if x in kept or step % KEEP_PERIOD == 0}
        aside = [x for x in self.folder.glob("set_aside/[0-9]*") if not (x / "_PINNED").exists()]
        assert sum(int(x.name.partition(".")[0]) < self.job.next for x in aside) <= 1, "set_aside grows"

    @precondition(lambda self: self.job)
    @rule(by=st.sampled_from(["an error", "prune", "a launch"]))
    def cut_off_a_save(self, by):
        while not self.is_due(self.job.next):
            self.train([3])
        job, step = self.job, self.job.next
        with Suspension(step).holding() as suspension:
            self.start_step(3)
            assert suspension.reached.wait(60)
            if self.local_folder and not self.has_skip_after(step):
                assert job.saved_locally.wait(60)
                self.local.cut_off = step if self.missed is None else self.missed
            if by == "prune":
                with a_minute_later():
                    assert ckpt("prune", self.folder).returncode == 0
            elif by == "a launch":
                self.launch()
                self.claim()
            suspension.error = OSError("The disk has failed.") if by == "an error" else None
            suspension.over.set()
            with pytest.raises(CheckpointError if by == "an error" else SupersededError):
                job.manager.wait_until_finished()
        self.close(job)
        self.launch()
        self.claim()  # which clears what the save has left
        self.close(self.older)
        self.older = None

    @precondition(lambda self: self.older and self.holder is self.job)
    @rule()
    def the_older_job_saves(self):
        """Whether it has claimed the run before or not."""
        if self.older.next in self.older.manager.all_steps():
            return
        with pytest.raises(SupersededError), self.older.manager:
            self.older.save(self.older.next, state_of(0), force=True)
        self.older = None if self.is_library else self.older  # a stand-in opens again when it is used

    @precondition(lambda self: self.job)
    @rule(number=PICKS, losses=st.lists(LOSSES, max_size=3))
    def go_back(self, number, losses):
        if (saved := self.pick(number)).is_damaged:
            return
        assert_same(self.job.restore(saved.step)[1], state_of(saved.serial))
        self.job.next, self.base = saved.step + 1, saved.step
        for later in () if self.is_library else sorted(self.durable)[::-1]:  # or Orbax's policy saves nothing
            if later > saved.step and not self.take_out(self.durable[later]):
                return self.launch()
        self.train(losses)

    @precondition(lambda self: self.job and self.is_library)
    @rule(number=PICKS, skip=SKIPS)
    def roll_back(self, number, skip):
        step = (saved := self.pick(number)).step
        if saved.is_damaged and step == min(self.durable):
            with pytest.raises(DamageError, match="Nothing was changed"):
                self.job.manager.rewind(step, skip, skip_after=step)
        elif self.good()[0].step <= step:
            self.job.manager.rewind(step, skip, skip_after=step)
            self.cut_at(step)
            self.undo, self.batches[step + 1 : step + 1 + (skip or 0)] = None, []
            self.resume(self.job)

    @precondition(lambda self: self.job and self.base is None)
    @rule(number=st.just(0) | PICKS, aside=st.booleans(), then_launch=st.booleans())
    def delete(self, number, aside, then_launch):
        if self.good(but=(saved := self.pick(number))):
            self.take_out(saved, aside and self.is_library)
            then_launch and self.launch()

    def take_out(self, saved, aside=False):
        self.claim()
        if saved in self.pinned and not aside:
            with pytest.raises(UsageError, match="is pinned"):
                self.job.manager.delete(saved.step)
            return False
        self.job.manager.set_aside(saved.step) if aside else self.job.manager.delete(saved.step)
        if saved.step == max(self.durable):
            self.cut_at(saved.step - 1)
        elif self.local and self.local.step <= saved.step:
            self.local = None
        self.durable.pop(saved.step, None)
        self.undo = None
        return True

    # Others

    @precondition(lambda self: self.job and self.holder is self.job)
    @rule()
    def launch_by_mistake(self):
        """With another model, and with a program that starts from 0. The job goes on."""
        with self.open_job(Library).manager as other:
            with pytest.raises(UsageError, match=r"already goes up|another run"):
                other.save(0, state_of(0))
            with pytest.raises(UsageError, match="another run"):
                other.save(1000, {"other": np.zeros(1)})
            with pytest.raises(checkpointing.MismatchError):
                other.restore({"other": np.zeros(1)})

    @precondition(lambda self: self.local_folder)
    @rule()
    def another_run_uses_the_local_folder(self):
        other = Library(self.root / f"other{next(self.serials)}", self.local_folder)
        with other.manager:
            other.save(1, state_of(next(self.serials)))

    @rule(number=PICKS, loss=LOSSES)
    def the_reader_restores_and_scores(self, number, loss):
        assert_same(self.reader.restore(state_of(0)).state, state_of(self.good()[-1].serial))
        self.reader.add_metrics((saved := self.pick(number)).step, {"loss": loss})
        saved.loss = loss

    @rule()
    def train_on_from_a_copy_of_a_step(self):
        step, copy = self.good()[0].step, self.root / f"copy{next(self.serials)}"
        shutil.copytree(self.folder / str(step), copy / str(step))
        with (job := Library(copy)).manager:
            job.restore()
            for later in range(step + 1, step + 4):
                assert next(job.batches) == self.batches[later], "a skipped batch came back"
                job.save(later, state_of(0))

    # The commands

    @rule(number=PICKS, skip=SKIPS, delay=st.integers(0, 1), is_suspended=st.booleans(), rots=SELDOM)
    def rewind(self, number, skip, delay, is_suspended, rots):
        rots and self.damage(number)
        step = (saved := self.pick(number)).step
        if self.holder and not is_suspended:
            assert "A job is writing" in ckpt("rewind", self.folder, step).stderr
        with a_minute_later():
            if saved.is_damaged:
                assert "Nothing was changed" in ckpt("rewind", self.folder, step).stderr
                return
            moved = checkpointing.rewind(self.folder, step, skip, skip_after=step + delay)
        assert moved.keys() == {x for x in self.durable if x > step}
        self.undo = moved and (dict(self.durable), self.local, list(self.batches))
        self.cut_at(step)
        del self.batches[step + delay + 1 : step + delay + 1 + (skip or 0)]
        self.supersede()
        self.holder = None

    @precondition(lambda self: self.undo)
    @rule()
    def undo_the_rewind(self):
        with a_minute_later():
            assert ckpt("rewind", self.folder, "--undo").returncode == 0
        self.supersede()
        (self.durable, self.local, self.batches), self.undo, self.holder = self.undo, None, None

    @rule()
    def prune(self):
        assert ckpt("prune", self.folder).returncode == 0
        assert all((x / "_PINNED").exists() for x in self.folder.glob("set_aside/[0-9]*"))
        self.undo = None

    @rule(number=PICKS)
    def pin_or_release(self, number):
        is_pinned = (saved := self.pick(number)) in self.pinned
        with a_minute_later():
            assert ckpt("pin", self.folder, saved.step, *["--undo"] * is_pinned).returncode == 0
        self.pinned = [x for x in self.pinned if x.step != saved.step] if is_pinned else [*self.pinned, saved]

    # Accidents, and people

    @rule(number=PICKS)
    def damage(self, number):
        if not (saved := self.pick(number)).is_damaged and self.good(but=saved):
            damage_value(self.folder / str(saved.step), state_of(saved.serial)["w"])
            saved.is_damaged = True

    @precondition(lambda self: self.local and not self.local.is_damaged)
    @rule(lose_the_disk=st.booleans())
    def damage_the_local_step(self, lose_the_disk):
        if lose_the_disk:
            shutil.rmtree(self.local_folder)
        else:
            damage_value(self.local_folder, state_of(self.local.serial)["w"])
        self.local.is_damaged, self.undo = True, None

    @precondition(lambda self: self.good(but=self.pick(0)) and self.pick(0) not in self.pinned)
    @rule(replace=st.booleans())
    def remove_or_replace_the_newest_step_by_hand(self, replace):
        for job in (self.job, self.older):
            self.close(job)
        step, self.job, self.older, self.undo = max(self.durable), None, None, None
        if self.local and self.local.step == step:  # it would be resumed, as if its save had been cut off
            shutil.rmtree(self.local_folder, ignore_errors=True)
        shutil.rmtree(self.folder / str(step))
        self.cut_at(step - 1)
        if replace:
            saved = self.durable[step] = Saved(step, next(self.serials))
            other, position = self.root / str(saved.serial), batches_from(self.batches[step] + 1)
            save(other, state_of(saved.serial), step, position)
            shutil.copytree(other / str(step), self.folder / str(step))

    @rule(name=st.sampled_from(["notes.txt", "9999/notes.txt", "samples_4/a.txt", "set_aside/mine.txt"]))
    def keep_a_file_in_the_folder(self, name):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text("mine")
        self.users_files.add(name)

    @invariant()
    def the_folder_holds_what_must_be_kept_and_no_more(self):
        self.job and self.job.manager.wait_until_finished()
        numbered = {path.name for path in self.folder.iterdir() if path.name[0].isdigit()} - {"9999"}
        assert numbered == set(map(str, self.durable)), "the folder holds other steps"
        assert self.reader.all_steps() == sorted(self.durable)
        assert len(list(self.folder.rglob("_PINNED"))) == len(self.pinned), "a pinned step is gone"
        assert all((self.folder / name).read_text() == "mine" for name in self.users_files)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front_end", "has_local_tier"),
    [(Library, False), (Library, True), (StandIn, False)],
    ids=["durable", "both tiers", "stand-in"],
)
@pytest.mark.parametrize("renames", [True, False], ids=["by rename", "by marker"])
def test_a_run_behaves_as_its_model(monkeypatch, renames, front_end, has_local_tier):
    monkeypatch.setattr(DiskLocation, "renames_folders", lambda _: renames)
    unchecked = settings(suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    limits = settings(unchecked, max_examples=int(os.environ.get("MODEL_RUNS", 8)), stateful_step_count=30)
    run_state_machine_as_test(lambda: Run(front_end, has_local_tier), settings=limits)
