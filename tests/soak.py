"""Seeded random faults against a three-process job under the restarting launcher: python -m tests.soak

Afterwards the same steps are trained undisturbed. Every loss, every batch digest and every bit of the last
checkpoint must be equal. The seed fixes the order of the faults; where they land depends on timing.
"""

import argparse
import collections
import contextlib
import itertools
import os
import pathlib
import random
import re
import shutil
import signal
import subprocess
import tempfile
import time

from tests.support.processes import QUICK, Job
from tests.support.states import files_in, flip_bit
from tests.support.training import Run

PROCESSES = 3
KEPT = 4
# Each process is a slice with a replica of the state, sharded over its two devices.
FLAGS = {"num_slices": PROCESSES, "jax_heartbeat_timeout_seconds": 5, "checkpoint_timeout_seconds": 20}
LAUNCH = ["--processes", PROCESSES, "--devices-per-process", 2, "--max-restarts", 10**6]


class Soak:
    """A *blow* ends a launch. While the job is down, *vandalism* may hit what it saved."""

    def __init__(self, folder, seed, small_disk):
        self.folder, self.dice, self.stack = folder, random.Random(seed), contextlib.ExitStack()
        self.run = Run(folder, **FLAGS)
        self.checkpoints = pathlib.Path(self.run.checkpoints)
        self.blows = [self.kill, self.kill, self.kill_during_start, self.preempt, self.interrupt]
        self.blows += [
            self.freeze,
            self.stall,
            self.second_writer,
            self.poison,
            *[self.fill_disk] * small_disk,
        ]
        self.vandalism = [self.damage, self.damage, self.damage_local, self.lose_local, self.swap_local]
        self.counts, self.log, self.damaged = collections.Counter(), folder / "output.txt", set()
        self.job = None

    def launch(self, **flags):
        flags = {
            "steps": 10**6,
            "checkpoint_period": 3,
            "max_num_checkpoints_to_keep": KEPT,
            "async_checkpointing": self.dice.random() < 0.7,
            "checkpoint_restore_mode": self.dice.choice(["direct", "single_slice", "striped"]),
            "enable_emergency_checkpoint": True,
            "local_checkpoint_directory": self.folder / "local{process}",
            "local_checkpoint_period": 1,
            **flags,
        }
        pauses = ["--backoff-seconds", 0.1, "--grace-seconds", 3]
        self.job = Job(
            ["-m", "MaxText.launch", *LAUNCH, *pauses, "--", *self.run.arguments(**flags)],
            env=QUICK,
            timeout=180,
        )
        self.stack.enter_context(self.job)
        self.stack.callback(self.keep_output, self.job)

    def keep_output(self, job):
        with self.log.open("a") as file:
            file.write(job.transcript() + "\n")

    def launches(self):
        """The launcher's output, cut at each start of the job."""
        return self.job.stdout().split("process 0: pid ")[1:]

    def until(self, condition):
        deadline = time.monotonic() + self.job.timeout
        while not (result := condition()):
            assert time.monotonic() < deadline, f"The job hangs.\n{self.job.transcript()[-6000:]}"
            assert self.job.processes[0].poll() is None, (
                f"The launcher gave up.\n{self.job.transcript()[-6000:]}"
            )
            time.sleep(0.01)
        return result

    def pids(self):
        def found():
            pids = re.findall(
                r"^process \d: pid (\d+)", f"process 0: pid {self.launches()[-1]}", re.MULTILINE
            )
            return len(pids) == PROCESSES and [int(pid) for pid in pids]

        self.until(self.launches)
        return self.until(found)

    def wait_for_health(self):
        """Until this launch has replaced all the durable steps, so that damage never takes the last."""
        self.until(
            lambda: self.launches() and len(re.findall(r"Saved step \d+ to", self.launches()[-1])) >= KEPT
        )
        self.damaged.clear()
        time.sleep(self.dice.uniform(0, 0.3))

    @contextlib.contextmanager
    def restart(self):
        """Around a blow, after which the launcher must start the job again by itself."""
        before = len(self.launches())
        yield
        self.until(lambda: len(self.launches()) > before)

    def hit(self, number):
        with self.restart():
            os.kill(self.dice.choice(self.pids()), number)

    def stop(self, number=signal.SIGTERM):
        self.job.signal(0, number)
        self.expect(self.job, 75, "which is saved")

    def expect(self, job, status, text):
        (result,) = job.wait()
        assert (result.returncode, text in result.stdout + result.stderr) == (status, True), job.transcript()[
            -6000:
        ]

    def kill(self):
        self.hit(signal.SIGKILL)

    def kill_during_start(self):
        self.hit(signal.SIGKILL)
        self.until(lambda: "Checkpoints:" in self.launches()[-1])
        time.sleep(self.dice.uniform(0, 0.5))  # the claim, the trial save or the restore
        self.hit(signal.SIGKILL)

    def preempt(self):
        self.hit(signal.SIGTERM)
        assert "which is saved" in self.launches()[-2]

    def interrupt(self):
        self.stop(signal.SIGINT)
        self.launch()

    def freeze(self):
        self.hit(signal.SIGSTOP)

    def stall(self):
        """A read that never returns."""
        self.stop()
        for process in range(PROCESSES):
            shutil.rmtree(self.folder / f"local{process}", ignore_errors=True)
        file = self.checkpoints / str(self.run.steps()[-1]) / "iter/metadata"
        data = file.read_bytes()
        file.unlink()
        os.mkfifo(file)
        self.launch(checkpoint_timeout_seconds=5)
        with self.restart():
            self.job.wait_for("ERROR: Process . has made no progress")
            file.unlink()
            file.write_bytes(data)

    def second_writer(self):
        older = self.job
        self.launch()
        self.expect(older, 2, "has taken over")
        self.wait_for_health()
        self.kill()

    def poison(self):
        self.stop()
        self.launch(learning_rate=1e30)
        self.expect(self.job, 2, "is not finite")
        self.launch()

    def fill_disk(self):
        ballast, before = self.checkpoints / "ballast", len(self.job.stderr())
        with self.restart():
            while "is full" not in self.job.stderr()[before:]:
                with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(2**16))
                assert self.job.processes[0].poll() is None, self.job.transcript()[-6000:]
                time.sleep(0.02)
            ballast.unlink()

    def harm(self, folder):
        file = self.dice.choice([file for file in files_in(folder) if file.stat().st_size] or [None])
        fault = self.dice.choice(["flip", "flip", "truncate", "delete"])
        if file and fault == "flip":
            flip_bit(file, self.dice.randrange(file.stat().st_size), self.dice.randrange(8))
        elif file and fault == "truncate":
            os.truncate(file, self.dice.randrange(file.stat().st_size))
        elif file:
            file.unlink()

    def damage(self):
        """The newest durable step that is still whole, with the local tier gone so that it is needed."""
        step = max(set(self.run.steps()) - self.damaged)
        self.damaged.add(step)
        self.harm(self.checkpoints / str(step))
        for process in range(PROCESSES):
            shutil.rmtree(self.folder / f"local{process}", ignore_errors=True)

    def damage_local(self):
        self.harm(self.folder / f"local{self.dice.randrange(PROCESSES)}")

    def lose_local(self):
        shutil.rmtree(self.folder / f"local{self.dice.randrange(PROCESSES)}", ignore_errors=True)

    def swap_local(self):
        one, other = (self.folder / f"local{process}" for process in self.dice.sample(range(PROCESSES), 2))
        for source, target in [(one, self.folder / "spare"), (other, one), (self.folder / "spare", other)]:
            source.mkdir(exist_ok=True)
            source.rename(target)

    def go(self, faults, only=None):
        blows = [blow for blow in self.blows if only is None or blow.__name__ in only]
        with self.stack:
            self.launch()
            while self.counts.total() < faults:
                self.dice.shuffle(blows)
                for blow in blows:
                    self.wait_for_health()
                    blow()
                    # The new launch needs seconds to import JAX, so nothing is using the folders yet.
                    done = [blow, *self.dice.sample(self.vandalism, self.dice.choice([2, 3, 3]))]
                    for fault in done[1:]:
                        fault()
                    self.counts.update(fault.__name__ for fault in done)
                    print(
                        f"{self.counts.total():4d} faults: {', '.join(fault.__name__ for fault in done)}",
                        flush=True,
                    )
                    if self.counts.total() >= faults:
                        break
            self.wait_for_health()
            self.stop()

    def verdict(self):
        steps, log = self.run.steps()[-1] + 1, self.log.read_text()
        undisturbed = Run(self.folder / "undisturbed", **FLAGS)
        undisturbed.train(PROCESSES, 2, steps=steps, checkpoint_period=0)
        for got, expected in itertools.zip_longest(self.run.history(), undisturbed.history()):
            assert got == expected, f"(step, digest, loss) is {got}, and undisturbed {expected}."
        assert self.run.bits() == undisturbed.bits()
        resumed = re.findall(r"Resumed from step \d+ in \S*/(local|checkpoints)", log)
        return (
            f"{self.counts.total()} faults: {dict(self.counts.most_common())}\n"
            f"{log.count('process 0: pid')} launches; {resumed.count('local')} resumed from the local tier, "
            f"{resumed.count('checkpoints')} from checkpoint_dir; "
            f"{log.count('from the damaged step')} steps set aside.\n"
            f"All {steps} losses and digests, and every bit of the last checkpoint, equal the "
            "undisturbed run's."
        )


@contextlib.contextmanager
def small_disk(folder):
    """Mounts a file system that can be filled, if we may."""
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", folder]
    mounted = bool(shutil.which("mount")) and subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "-l", folder], check=True)


def soak(folder, faults, seed, only=None):
    with small_disk(folder / "checkpoints") as mounted:
        if not mounted:
            print("No file system can be mounted here, so the disk is never filled.")
        trial = Soak(folder, seed, mounted)
        trial.go(faults, only)
        return trial.verdict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    started, scratch = time.monotonic(), pathlib.Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Working in {scratch}, which stays if the soak fails.")
    print(soak(scratch, arguments.faults, arguments.seed))
    shutil.rmtree(scratch)
    print(f"It took {(time.monotonic() - started) / 60:.0f} minutes.")
