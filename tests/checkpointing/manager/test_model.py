"""A run's whole life, beside a simple model of what its folder must hold.

Every restore gives the newest good state that was saved, and no step that must be kept is gone.
"""

import contextlib
import dataclasses
import itertools
import pathlib
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from MaxText import checkpointing
from MaxText.checkpointing import DamageError, SupersededError, UsageError
from MaxText.runtime.storage import DiskLocation
from tests.support.states import Position, assert_same, damage_value, finite_noise, manager, save

KEEP, KEEP_PERIOD, PERIOD = 2, 6, 2


def state_of(serial):
    """No two saves have one serial number."""
    return {"w": finite_noise((32,), seed=serial), "serial": serial}


@dataclasses.dataclass
class Saved:
    step: int
    serial: int
    loss: int | None = None
    is_damaged: bool = False


class Run(RuleBasedStateMachine):
    def __init__(self, has_local_tier):
        super().__init__()
        self.resources = contextlib.ExitStack()
        self.root = pathlib.Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.folder, self.serials = self.root / "run", itertools.count()
        self.options = {
            "checkpoint_period": PERIOD,
            "max_num_checkpoints_to_keep": KEEP,
            "checkpoint_keep_period": KEEP_PERIOD,
            "checkpoint_keep_best": 1,
        }
        if has_local_tier:
            tier = {"local_checkpoint_period": 1, "local_checkpoint_directory": str(self.root / "local")}
            self.options |= {"enable_emergency_checkpoint": True, **tier}
        self.has_local_tier = has_local_tier
        self.durable = {}
        self.local = None
        self.follows = None  # the durable step that the local one continues
        self.users_files = set()
        self.job = self.undo = None
        self.launch()

    def teardown(self):
        self.resources.close()

    def newest(self):
        return self.durable[max(self.durable)] if self.durable else None

    def expected(self):
        good = [saved for saved in self.durable.values() if not saved.is_damaged]
        if self.local and not self.local.is_damaged and self.follows in (None, self.newest()):
            good.insert(0, self.local)
        return max(good, key=lambda saved: saved.step, default=None)

    def stop(self):
        if self.job:
            self.job.close()
        self.job = None

    @rule()
    def launch(self):
        """A job that is still running is superseded."""
        job = self.resources.enter_context(manager(self.folder, **self.options))
        expected, position = self.expected(), Position()
        if expected is None and self.durable:
            with pytest.raises(DamageError, match="Every step"):
                job.restore(state_of(0), position)
            job.close()
            return
        restored = job.restore(state_of(0), position)
        assert (restored and restored.step) == (expected and expected.step)
        if expected:
            assert_same(restored.state, state_of(expected.serial))
            assert position.state == expected.serial
        self.next = expected.step + 1 if expected else 0
        self.durable = {step: saved for step, saved in self.durable.items() if step < self.next}
        if self.job:
            with pytest.raises(SupersededError), self.job:
                self.job.save(self.next + 1000, state_of(0), force=True)
        self.job = job

    @precondition(lambda self: self.job)
    @rule(losses=st.lists(st.integers(0, 5), min_size=1, max_size=5))
    def train(self, losses):
        for step, loss in enumerate(losses, self.next):
            saved = Saved(step, next(self.serials), loss)
            self.job.save(step, state_of(saved.serial), Position(saved.serial), {"loss": loss})
            self.job.wait_until_finished()
            if step % PERIOD == 0:
                self.durable[step], self.undo = saved, None
                self.retain()
            if self.has_local_tier:
                self.local_before = None
                self.local, self.follows = dataclasses.replace(saved), self.newest()
        self.next += len(losses)

    def retain(self):
        ranked = [saved for saved in self.durable.values() if saved.loss is not None]
        best = min(ranked, key=lambda saved: (saved.loss, -saved.step))
        self.durable = {
            step: saved
            for step, saved in self.durable.items()
            if step in sorted(self.durable)[-KEEP:]
            or step % KEEP_PERIOD == 0
            or saved is best
            or saved.loss is None
        }

    @precondition(lambda self: self.job and self.durable)
    @rule()
    def launch_by_mistake(self):
        """With another model, and with a program that starts from 0. The job goes on."""
        if self.expected():
            with manager(self.folder, **self.options) as job, pytest.raises(checkpointing.MismatchError):
                job.restore({"other": np.zeros(1)})
        with manager(self.folder, **self.options) as job, pytest.raises(UsageError, match="already goes up"):
            job.save(0, state_of(0))

    @precondition(lambda self: self.durable)
    @rule(data=st.data())
    def damage(self, data):
        saved = self.durable[data.draw(st.sampled_from(sorted(self.durable)))]
        if not saved.is_damaged:
            damage_value(self.folder / str(saved.step), state_of(saved.serial)["w"])
            saved.is_damaged = True

    @precondition(lambda self: self.local and not self.local.is_damaged)
    @rule(lose_the_disk=st.booleans())
    def damage_the_local_step(self, lose_the_disk):
        if lose_the_disk:
            shutil.rmtree(self.root / "local")
        else:
            damage_value(self.root / "local", state_of(self.local.serial)["w"])
        self.local.is_damaged = True

    @precondition(lambda self: self.durable)
    @rule(data=st.data())
    def rewind(self, data):
        self.stop()
        step = data.draw(st.sampled_from(sorted(self.durable)))
        if self.durable[step].is_damaged:
            with pytest.raises(DamageError, match="Nothing was changed"):
                checkpointing.rewind(self.folder, step)
            return
        later = {number: self.durable.pop(number) for number in sorted(self.durable) if number > step}
        assert checkpointing.rewind(self.folder, step).keys() == later.keys()
        if later:
            self.undo, self.local_before = later, self.local
        self.local = self.local if self.local and self.local.step <= step else None

    @precondition(lambda self: self.undo)
    @rule()
    def undo_the_rewind(self):
        self.stop()
        assert sorted(checkpointing.undo_rewind(self.folder)) == sorted(self.undo)
        self.durable, self.local, self.undo = self.durable | self.undo, self.local_before, None

    @precondition(lambda self: len(self.durable) > 1)
    @rule(replace=st.booleans())
    def remove_or_replace_the_newest_step_by_hand(self, replace):
        self.stop()
        step, self.undo = max(self.durable), None
        shutil.rmtree(self.folder / str(step))
        del self.durable[step]
        if replace:
            saved = self.durable[step] = Saved(step, next(self.serials))
            save(self.root / str(saved.serial), state_of(saved.serial), step, Position(saved.serial))
            shutil.copytree(self.root / f"{saved.serial}/{step}", self.folder / str(step))

    @rule(name=st.sampled_from(["notes.txt", "9999/notes.txt", "samples_4/a.txt", "set_aside/mine.txt"]))
    def keep_a_file_in_the_folder(self, name):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text("mine")
        self.users_files.add(name)

    @invariant()
    def the_folder_holds_what_must_be_kept_and_no_more(self):
        numbered = {path.name for path in self.folder.iterdir() if path.name[0].isdigit()} - {"9999"}
        assert numbered == set(map(str, self.durable))
        assert all((self.folder / name).read_text() == "mine" for name in self.users_files)


@pytest.mark.slow
@pytest.mark.parametrize("has_local_tier", [False, True], ids=["durable", "both tiers"])
@pytest.mark.parametrize("renames", [True, False], ids=["by rename", "by marker"])
def test_a_run_behaves_as_its_model(monkeypatch, renames, has_local_tier):
    monkeypatch.setattr(DiskLocation, "renames_folders", lambda _: renames)
    limits = settings(
        max_examples=15,
        stateful_step_count=25,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(lambda: Run(has_local_tier), settings=limits)
