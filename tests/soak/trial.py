"""Seeded random faults against a three-process job under the restarting launcher.

Afterwards the same steps are trained undisturbed. Every loss, every batch digest and every bit of the last
checkpoint must be equal. The seed fixes the order of the faults; where they land depends on timing.
"""

import collections
import contextlib
import itertools
import os
import pathlib
import random
import re
import shutil
import signal
import time

import psutil

from MaxText.runtime.storage import locate
from tests.ckpt.tool import ckpt_json
from tests.soak import bystanders
from tests.soak.traps import HANG, small_disk, write_corpus
from tests.soak.vandalism import Vandal
from tests.support.processes import QUICK, REPOSITORY, Job
from tests.support.training import Run, assert_close

PROCESSES = 3
KEPT = 4
FLAGS = {"jax_heartbeat_timeout_seconds": 4, "checkpoint_timeout_seconds": 20, "tokenize_train_data": False}


class Soak:
    """A *blow* ends a launch. While the job is down, *vandalism* may hit what it saved."""

    def __init__(self, folder, storage, slices, seed, small_disk):
        self.folder, self.dice, self.stack = folder, random.Random(seed), contextlib.ExitStack()
        corpus = write_corpus(folder / "corpus.jsonl", self.dice)
        self.flags = FLAGS | {"num_slices": slices, "grain_train_files": corpus}
        self.run = Run(storage or folder, **self.flags)
        self.vandal = Vandal(self.run, [folder / f"local{x}" for x in range(PROCESSES)], self.dice)
        self.blows = [self.kill, self.kill, self.kill_during_start, self.preempt, self.interrupt, self.freeze]
        self.blows += [self.hang, self.lose_host, self.shrink_and_grow, self.second_writer, self.poison]
        self.blows += [self.suspend, self.prune_while_suspended, self.read_and_prune]
        self.blows += [self.stall] * (not storage) + [self.fill_disk] * small_disk
        self.counts, self.log = collections.Counter(), folder / "output.txt"
        self.job, self.held, self.furthest = None, [], 0
        (folder / "sitecustomize.py").write_text(HANG)

    def launch(self, processes=PROCESSES, **flags):
        flags = {
            "steps": 10**6,
            "checkpoint_period": 2,
            "max_num_checkpoints_to_keep": KEPT,
            "async_checkpointing": self.dice.random() < 0.7,
            "checkpoint_restore_mode": self.dice.choice(["direct", "single_slice", "striped"]),
            "enable_emergency_checkpoint": True,
            "local_checkpoint_directory": self.folder / "local{process}",
            "local_checkpoint_period": 1,
            "local_checkpoint_copies": 2,
            "step_timeout_seconds": 4,
            "max_rollbacks": 10**6,
            "rollback_skip_batches": 2,
            **flags,
        }
        options = f"--processes={processes} --max-restarts=1000000 --backoff-seconds=0.1 --grace-seconds=1"
        self.job = Job(
            ["-m", "MaxText.launch", *options.split(), "--", *self.run.arguments(**flags)],
            env=QUICK | {"PYTHONPATH": f"{REPOSITORY}{os.pathsep}{self.folder}"},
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
            time.sleep(0.05)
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
        """Until this launch has saved twice, and is further on than any before it."""

        def newest_saved():
            saved = re.findall(r"Saved step (\d+) to", self.launches()[-1]) if self.launches() else []
            return len(saved) > 1 and int(saved[-1]) > self.furthest and int(saved[-1])

        self.release()
        self.furthest = self.until(newest_saved)
        self.vandal.damaged.clear()
        time.sleep(self.dice.uniform(0, 0.3))

    @contextlib.contextmanager
    def restart(self):
        """Around a blow, after which the launcher must start the job again by itself.

        Its standbys are held until `release`, or they would leave no time for vandalism.
        """
        before, running = len(self.launches()), self.pids()
        for child in psutil.Process(self.job.processes[0].pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.pid not in running and "MaxText.standby" in child.cmdline():
                    child.suspend()
                    self.held.append(child)
        yield
        self.until(lambda: len(self.launches()) > before)

    def release(self):
        while self.held:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.held.pop().resume()

    def hit(self, number):
        with self.restart():
            os.kill(self.dice.choice(self.pids()), number)

    def stop(self, number=signal.SIGTERM):
        self.job.signal(0, number)
        self.expect(self.job, 75, "which is saved")

    def expect(self, job, status, text):
        result = job.wait()[0]
        assert (result.returncode, bool(re.search(text, job.transcript()))) == (status, True), (
            job.transcript()[-6000:]
        )

    def kill(self):
        self.hit(signal.SIGKILL)

    def kill_during_start(self):
        self.hit(signal.SIGKILL)
        self.release()
        self.until(lambda: "Checkpoints:" in self.launches()[-1])
        time.sleep(self.dice.uniform(0, 0.5))  # the claim, the trial save or the restore
        self.hit(signal.SIGKILL)
        self.counts["kill"] += 1

    def kill_once_healthy(self):
        """Ends a blow that the job survives."""
        self.wait_for_health()
        self.kill()
        self.counts["kill"] += 1

    def preempt(self):
        self.hit(signal.SIGTERM)
        assert "which is saved" in self.launches()[-2]

    def interrupt(self):
        self.stop(signal.SIGINT)
        self.launch()

    def freeze(self):
        self.hit(signal.SIGSTOP)

    def hang(self):
        before = self.job.stderr().count("The threads of process")
        self.hit(signal.SIGUSR2)
        assert self.job.stderr().count("The threads of process") > before, self.job.transcript()[-6000:]

    def lose_host(self):
        """With its disk, and with no other harm: that may cost two steps."""
        host = self.dice.randrange(PROCESSES)
        with self.restart():
            os.kill(self.pids()[host], signal.SIGKILL)
        shutil.rmtree(self.vandal.local[host])
        self.release()
        resumed = int(self.until(lambda: re.search(r"Resumed from step (\d+)", self.launches()[-1]))[1])
        reached = int(re.findall(r"step (\d+) +(?:loss|in)", self.launches()[-2])[-1])
        gave_them_up = f"Step {reached + 1} is a spike" in self.job.stderr()
        if f"Resumed from step {reached} " in self.launches()[-2] or gave_them_up:
            reached = resumed  # a rollback has just abandoned the local steps
        assert reached - resumed <= 2, self.job.transcript()[-6000:]
        self.kill_once_healthy()

    def shrink_and_grow(self):
        """A host is gone with its disk, and returns. Another mesh rounds differently, so that is rewound."""
        self.stop()
        fork = self.run.steps()[-1]
        ckpt_json("pin", self.run.checkpoints, fork)
        shutil.rmtree(self.dice.choice(self.vandal.local))
        for processes in (PROCESSES - 1, PROCESSES):
            left = self.run.steps()[-1]
            self.launch(processes, max_rollbacks=0, num_slices=min(processes, self.flags["num_slices"]))
            self.wait_for_health()
            self.stop()
            assert f"Resumed from step {left} " in self.job.stdout(), self.job.transcript()[-6000:]
        detour = self.run.history()
        ckpt_json("rewind", self.run.checkpoints, fork)
        ckpt_json("pin", self.run.checkpoints, fork, "--undo")
        self.furthest = len(detour)
        self.launch()
        self.wait_for_health()
        self.stop()
        if "is a spike" not in self.job.stderr():
            assert_close(self.run.history()[: len(detour)], detour, 1e-3)
        self.launch()

    def stall(self):
        """A read that never returns."""
        self.stop()
        self.vandal.lose_all_local()
        file = pathlib.Path(self.run.checkpoints, str(self.run.steps()[-1]), "iter/metadata")
        data = file.read_bytes()
        file.unlink()
        os.mkfifo(file)
        self.launch(checkpoint_timeout_seconds=3)
        with self.restart():
            self.job.wait_for("ERROR: Process . has made no progress")
            file.unlink()
            file.write_bytes(data)

    def second_writer(self):
        older = self.job
        self.launch()
        # A rollback begins a new launch, which may then be the newest.
        while (ended := [job for job in (older, self.job) if job.processes[0].poll() is not None]) == []:
            time.sleep(0.02)
        self.job = self.job if ended[0] is older else older
        self.expect(ended[0], 2, "has taken over|A job is writing")
        self.kill_once_healthy()

    def suspend(self):
        bystanders.wait_for_a_save(self.run.checkpoints)
        with bystanders.suspended(self.job.processes[0].pid):
            time.sleep(self.dice.uniform(0.1, 6))
        self.kill_once_healthy()

    def prune_while_suspended(self):
        before, launcher = len(self.launches()), self.job.processes[0]
        bystanders.wait_for_a_save(self.run.checkpoints)
        with bystanders.suspended(launcher.pid):
            is_superseded = bystanders.prune_as_if_silent(self.run.checkpoints)
        # JAX's heartbeats may end the job first, and the launcher then starts it again.
        self.until(lambda: not is_superseded or launcher.poll() is not None or len(self.launches()) > before)
        if launcher.poll() is not None:
            self.expect(self.job, 2, "prune` has taken over")
            self.launch()
        self.kill_once_healthy()

    def read_and_prune(self):
        bystanders.evaluate(self.run.checkpoints)
        ckpt_json("prune", self.run.checkpoints)
        self.kill_once_healthy()

    def poison(self):
        self.stop()
        self.launch(learning_rate=1e30, max_rollbacks=0)
        self.expect(self.job, 2, "is not finite")
        self.launch()

    def fill_disk(self):
        ballast, before = pathlib.Path(self.run.checkpoints, "ballast"), len(self.job.stderr())
        with self.restart():
            while "is full" not in self.job.stderr()[before:]:
                with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(2**16))
                assert self.job.processes[0].poll() is None, self.job.transcript()[-6000:]
                time.sleep(0.02)
            ballast.unlink()

    def go(self, faults, only=None):
        blows = [blow for blow in self.blows if only is None or blow.__name__ in only]
        with self.stack:
            self.launch()
            while self.counts.total() < faults:
                self.dice.shuffle(blows)
                for blow in blows:
                    self.wait_for_health()
                    blow()
                    # The new launch is held, or needs seconds to import JAX: nothing uses the folders yet.
                    done = [blow, *(x for x in self.dice.sample(self.vandal.deeds, 3) if x())]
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
        undisturbed = Run(self.folder / "undisturbed", **self.flags)
        with contextlib.suppress(FileNotFoundError):
            skips = (locate(self.run.checkpoints) / "_launches/skips.json").read_bytes()
            (locate(undisturbed.checkpoints) / "_launches/skips.json").write_bytes(skips)
        with undisturbed.start(PROCESSES, steps=steps, checkpoint_period=0) as job:
            job.timeout += steps
            self.expect(job, 0, "Finished after")
            assert "is a spike" not in job.stderr()
        assert "differs from the first time" not in log
        for got, expected in itertools.zip_longest(self.run.history(), undisturbed.history()):
            assert got == expected, f"(step, digest, loss) is {got}, and undisturbed {expected}."
        assert self.run.bits() == undisturbed.bits()
        resumed = re.findall(r"Resumed from step \d+ in \S*/(local|checkpoints)", log)
        report = ckpt_json("report", self.run.checkpoints)
        shares = ", ".join(
            f"{part} {x / report['wall_seconds']:.0%}" for part, x in report["seconds"].items()
        )
        return (
            f"{self.counts.total()} faults: {dict(self.counts.most_common())}\n"
            f"{log.count('process 0: pid')} launches; {resumed.count('local')} resumed from the local tier, "
            f"{resumed.count('checkpoints')} from checkpoint_dir; "
            f"{log.count('from the damaged step')} steps set aside; "
            f"{log.count(', and skipping ')} rollbacks from spikes in the data.\n"
            f"Goodput {report['goodput']:.1%} ({shares}).\n"
            f"All {steps} losses and digests, and every bit of the last checkpoint, equal the "
            "undisturbed run's."
        )


def soak(folder, faults, seed, only=None, storage=None, slices=1):
    with contextlib.nullcontext(False) if storage else small_disk(folder / "checkpoints", faults) as mounted:
        if not (mounted or storage):
            print("No file system can be mounted here, so the disk is never filled.")
        trial = Soak(folder, storage, slices, seed, mounted)
        trial.go(faults, only)
        return trial.verdict()
