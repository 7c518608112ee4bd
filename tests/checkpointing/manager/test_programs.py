"""Whole programs that use the module: how they start, end, get killed, and what they leave behind."""

import json
import pathlib
import random
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

from MaxText import checkpointing
from tests.support.processes import REPOSITORY, Job, environment, run_job
from tests.support.states import files_in, manager, restore

pytestmark = pytest.mark.slow

PREAMBLE = """
import sys, time
import jax, numpy as np
from MaxText.checkpointing import *
folder = sys.argv[1]
"""


def program(text, folder):
    return ["-c", PREAMBLE + textwrap.dedent(text), folder]


def test_leaving_the_program_waits_for_the_save_and_never_exits_0_without_it(tmp_path):
    leaving = """
        def load():
            time.sleep(0.5)
            return np.ones(int(sys.argv[2]))
        CheckpointManager(folder).save(0, {"w": Deferred((3,), np.float64, load)})
    """
    assert run_job([*program(leaving, tmp_path / "good"), 3])[0].returncode == 0
    assert checkpointing.load(tmp_path / "good", {"w": np.zeros(3)})["w"].tolist() == [1, 1, 1]
    (result,) = run_job([*program(leaving, tmp_path / "bad"), 4])
    assert result.returncode != 0
    assert "w was promised as float64[3]" in result.stderr


def test_forked_children_are_no_part_of_the_job(tmp_path):
    forking = """
        import atexit, gc, multiprocessing, os
        fork = multiprocessing.get_context("fork")
        slow = {"w": Deferred((3,), np.float64, lambda: time.sleep(1) or np.ones(3))}
        with CheckpointManager(folder) as manager:
            manager.save(0, slow)
            with fork.Pool(2) as pool:  # which ends its workers by SIGTERM
                pool.map_async(time.sleep, [600, 600])
                time.sleep(0.2)
            (child := fork.Process(target=time.sleep, args=[600])).start()
            child.terminate()
            child.join()
            if not (pid := os.fork()):
                try:
                    manager.save(1, slow, force=True)
                except UsageError:
                    atexit.register(os._exit, 7 if gc.isenabled() else 1)  # JAX's own clean-up would crash
                    sys.exit()  # through the block, and our exit hook
            print(child.exitcode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            print(any(manager.reached_preemption(step) for step in range(1, 4)))
            manager.save(4, slow, force=True)
        print(manager.all_steps())
    """
    (result,) = run_job(program(forking, tmp_path))
    assert (result.returncode, result.stdout) == (0, "-15 7\nFalse\n[0, 4]\n"), result.stderr


ONE_HOST_FAILS = """
    import atexit
    from jax.experimental import multihost_utils
    initialize_distributed()
    atexit.register(print, "exit handler")
    with CheckpointManager(folder) as manager:
        manager.save(0, {"w": Deferred((3,), np.float64, lambda: time.sleep(1) or np.ones(3))})
        multihost_utils.sync_global_devices("together")
        if jax.process_index() == int(sys.argv[2]):
            FAILURE
        multihost_utils.sync_global_devices("alone")
"""


@pytest.mark.parametrize(
    ("process", "failure", "cause"),
    [(1, "raise ValueError('bad batch')", "bad batch"), (0, "sys.exit('no data')", "no data")],
)
def test_one_hosts_error_ends_a_users_own_trainer_with_its_cause(tmp_path, process, failure, cause):
    arguments = [*program(ONE_HOST_FAILS.replace("FAILURE", failure), tmp_path), process]
    results = run_job(arguments, processes=2, timeout=200)  # JAX itself would wait for 300 s
    assert all(result.returncode == 1 and cause in result.stderr for result in results), results
    assert f"Process {process} failed" in results[1 - process].stderr
    assert checkpointing.load(tmp_path)["w"].tolist() == [1, 1, 1]


def test_the_watch_leaves_alone_a_job_that_handles_its_errors_and_shuts_jax_down(tmp_path):
    orderly = """
        import contextlib
        initialize_distributed()
        with contextlib.suppress(ValueError), CheckpointManager(folder) as manager:
            manager.save(0, {"w": np.ones(3)})
            raise ValueError
        jax.distributed.shutdown()
        print("done")
    """
    results = run_job(program(orderly, tmp_path), processes=2, timeout=200)
    assert [(result.returncode, result.stdout) for result in results] == [(0, "done\n")] * 2, results


def test_a_manager_in_a_job_that_was_not_joined_says_what_to_call(tmp_path):
    variables = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
    (result,) = run_job(
        program("CheckpointManager(folder, Options(async_checkpointing=False))", tmp_path), env=variables
    )
    assert "Call checkpointing.initialize_distributed() before" in result.stderr
    assert files_in(tmp_path) == []


def test_a_fork_can_copy_the_module_and_call_it_by_maxtexts_names(tmp_path):
    """It needs none of the packages that only our trainer uses."""
    for package in ("checkpointing", "runtime"):
        shutil.copytree(REPOSITORY / "MaxText" / package, tmp_path / "fork" / package)
    script = """
        import sys, types
        import jax, jax.numpy as jnp
        sys.modules.update(dict.fromkeys(["MaxText", "grain", "optax", "tensorboardX", "tqdm", "xopen"]))
        from fork import checkpointing as c
        from fork.checkpointing import orbax

        class Grain:
            at = 0
            def get_state(self): return b"%d" % self.at
            def set_state(self, state): self.at = int(state)

        state = {"step": jnp.array(5), "params": {"params": {"w": jnp.arange(3.0)}}}
        abstract, data = jax.eval_shape(lambda: state), types.SimpleNamespace(local_iterator=Grain())
        kinds = []
        logger = types.SimpleNamespace(log_entry=lambda entry: kinds.append(entry["kind"]))
        assert c.create_orbax_checkpoint_manager("off", False, True, 2) is None
        manager = c.create_orbax_checkpoint_manager("run", True, True, 2, "grain", logger)
        assert c.load_state_if_possible(manager, data, "", "", abstract, False, "grain") == (None, None)
        config, data.local_iterator.at = types.SimpleNamespace(steps=4), 7
        print([c.save_checkpoint(manager, step, state, "grain", data, config) for step in range(4)])
        data.local_iterator.at = 0
        restored, params = c.load_state_if_possible(manager, data, "ignored", "", abstract, True, "grain")
        print(restored["items"]["step"], params, data.local_iterator.at, kinds[-2:])
        print(c.load_state_if_possible(None, None, "run/3/items", "", abstract)[1]["params"]["w"])
        print(c.load_state_if_possible(None, None, "", "run/2", abstract)[0]["items"]["step"])
        c.save_params_to_path("params", state["params"])
        print(c.load_params_from_path("params", abstract["params"])["params"]["w"])
        print(orbax.load("params/0")["params"]["params"]["w"])
    """
    (result,) = run_job(["-c", textwrap.dedent(script)], cwd=tmp_path)
    assert result.stdout.splitlines() == [
        "[True, False, True, True]",
        "5 None 7 ['save', 'restore']",
        "[0. 1. 2.]",
        "5",
        "[0. 1. 2.]",
        "[0. 1. 2.]",
    ], result.stderr


def test_no_file_imports_a_posix_only_module_at_import_time():
    posix_only = re.compile(
        r"^(import|from) (fcntl|resource|pwd|grp|termios|posix|pty|tty|syslog)\b", re.MULTILINE
    )
    sources = list((REPOSITORY / "MaxText").rglob("*.py"))
    assert len(sources) > 50
    assert [source for source in sources if posix_only.search(source.read_text())] == []


def test_the_pmap_example_resumes_on_other_processes_and_devices(tmp_path):
    example = [REPOSITORY / "examples/pmap_trainer.py", tmp_path, "--steps"]
    first = run_job([*example, 15], processes=2, devices=2)
    assert [result.returncode for result in first] == [0, 0], first[0].stderr
    (second,) = run_job([*example, 60], devices=3)
    assert f"Resumed from step 14, saved with {{'directory': '{tmp_path}', 'steps': 15}}." in second.stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", first[0].stdout + second.stdout)]
    assert len(losses) == 60
    assert losses[-1] < losses[15] / 10 < losses[0] / 20


def test_from_pmap_names_rows_that_disagree():
    rows = np.zeros((8, 2), np.float32)
    rows[5, 0] = -0.0
    with pytest.raises(checkpointing.UsageError, match=r"(?s)a/w: rows \[5\] differ.*b: its shape \[3\]"):
        checkpointing.from_pmap({"a": {"w": rows}, "b": np.zeros(3)})


SAVING_FOR_EVER = """
    with CheckpointManager(folder, Options(checkpoint_period=1, max_num_checkpoints_to_keep=1)) as manager:
        for step in range(max(manager.all_steps(), default=0) + 1, int(sys.argv[2])):
            manager.save(step, {"w": np.full(5000, step)})
            print("saving", step)
"""


def test_sigkill_at_any_moment_leaves_whole_steps_only(tmp_path):
    dice, left_something = random.Random(0), 0
    with Job([*program(SAVING_FOR_EVER, tmp_path / "run"), 10**9]) as job:
        job.wait_for("saving 3")
        for moment in range(40):  # a stopped process shows what a kill would leave
            time.sleep(dice.uniform(0, 0.03))
            job.signal(0, signal.SIGSTOP)
            time.sleep(0.05)
            copy = shutil.copytree(tmp_path / "run", tmp_path / f"moment{moment}")
            job.signal(0, signal.SIGCONT)
            left_something += any("tmp" in path.name for path in copy.iterdir())
            with manager(copy, checkpoint_fallback=False) as restorer:
                for step in restorer.all_steps():
                    assert (restorer.restore({"w": np.zeros(5000, int)}, step=step).state["w"] == step).all()
                assert 1 <= len(restorer.all_steps()) <= 2
            assert [path.name for path in copy.iterdir() if not path.name.isdigit()] == ["_launches"]
    assert left_something
    assert restore(tmp_path / "run", {"w": np.zeros(5000, int)}, checkpoint_fallback=False).step > 2


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_all_of_a_step_is_synced_before_it_counts_and_before_an_older_one_goes(tmp_path):
    log, run = tmp_path / "strace.log", tmp_path / "run"
    calls = "trace=fsync,fdatasync,rename,renameat,renameat2"
    strace = ["strace", "-f", "--seccomp-bpf", "-y", "-s", "999", "-e", calls, "-o", log, sys.executable]
    subprocess.run([*strace, *program(SAVING_FOR_EVER, run), "3"], env=environment(), check=True)
    events = []
    for line in log.read_text().splitlines():
        if synced := re.search(r"sync\(\d+<([^>]*)>", line):
            events.append(("sync", synced[1], None))
        elif "rename" in line and (names := re.findall(r'"(/[^"]*)"', line)):
            events.append(("rename", *names))
    commit = next(at for at, event in enumerate(events) if event[2] == str(run / "2"))
    removal = next(at for at, event in enumerate(events) if event[:2] == ("rename", str(run / "1")))
    staging = pathlib.Path(events[commit][1])
    for file in files_in(run / "2"):
        staged = staging / file.relative_to(run / "2")
        synced = events.index(("sync", str(staged), None))
        assert ("sync", str(staged.parent), None) in events[synced:commit]
        assert all(
            ("sync", str(staging / above), None) in events[:commit]
            for above in file.relative_to(run / "2").parents
        )
    assert ("sync", str(run), None) in events[commit:removal]


def test_memory_threads_and_files_stay_level_over_500_saves(tmp_path):
    script = """
        import gc, json, psutil
        me, readings = psutil.Process(), []
        options = Options(checkpoint_period=1, max_num_checkpoints_to_keep=2)
        with CheckpointManager(folder, options) as manager:
            for step in range(501):
                manager.save(step, {"w": jax.numpy.full((256, 256), step)})
                if step in (100, 500):
                    manager.wait_until_finished()
                    gc.collect()
                    objects = len(gc.get_objects())
                    readings.append([me.memory_info().rss, me.num_threads(), me.num_fds(), objects])
        print(json.dumps(readings))
    """
    (result,) = run_job(program(script, tmp_path))
    memory, threads, files, objects = np.diff(json.loads(result.stdout), axis=0)[0]
    assert memory < 25 * 2**20  # keeping each state would add 100 MiB
    assert threads < 16
    assert files < 4
    assert objects < 400
