"""Runs Orbax's own tests under `install()`: python -m tests.programs.orbax_suites CHECKOUT [PATTERN ...]

CHECKOUT is a clone of google/orbax, of which only the manager's tests are read. Those of v1's `Checkpointer`
come with the installed Orbax. Each test that fails is run again on stock Orbax, in a process of its own.
The status is 1 if too few pass of those that pass there.
"""

import argparse
import concurrent.futures
import fnmatch
import importlib.util
import multiprocessing
import os
import pathlib
import sys
import tempfile
import types
import unittest

LEAST_SHARE = {"manager": 0.80, "v1": 0.88}


def _suites(checkout):
    from absl.testing import absltest
    from orbax.checkpoint._src.multihost import multihost
    from orbax.checkpoint.experimental.v1._src.training import checkpointer_test_base

    class OneProcess(absltest.TestCase):
        """In place of Orbax's base class, which is not in the wheel and starts a job of several processes."""

        def multiprocess_create_tempdir(self, name=None):
            return self.create_tempdir(name).full_path

    base = types.ModuleType("orbax.checkpoint._src.testing.multiprocess_test")
    base.MultiProcessTest, sys.modules[base.__name__] = OneProcess, base
    multihost.initialize_runtime_to_distributed_ids = lambda: None
    file = checkout / "checkpoint/orbax/checkpoint/checkpoint_manager_test.py"
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return {"manager": module.CheckpointManagerTest, "v1": checkpointer_test_base.CheckpointerTestBase.Test}


def _run(checkout, patterns, installed):
    """Returns, by name, why each test has failed, or None. One that is skipped is left out."""
    from absl import flags

    import MaxText.checkpointing.orbax

    if installed:
        MaxText.checkpointing.orbax.install()
    suites, outcomes = _suites(checkout), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        flags.FLAGS(["orbax_suites", f"--test_tmpdir={folder}"])
        for suite, kind in suites.items():
            for test in unittest.defaultTestLoader.getTestCaseNames(kind):
                if any(fnmatch.fnmatchcase(name := f"{suite}.{test}", each) for each in patterns):
                    kind(test).run(result := unittest.TestResult())
                    if (problems := result.errors + result.failures) or not result.skipped:
                        outcomes[name] = problems[0][1] if problems else None
                    print("ours " if installed else "stock", "FAIL" if problems else "ok  ", name, flush=True)
    return outcomes


def _in_new_process(*arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=pathlib.Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'v1.*' or '*.test_delete*'")
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
    ours = _in_new_process(arguments.checkout, arguments.patterns, True)
    stock = _in_new_process(arguments.checkout, [name for name in ours if ours[name]], False)
    counted = {name: why for name, why in ours.items() if stock.get(name) is None}
    print(*(f"\n{name} passes only on stock Orbax:\n{why}" for name, why in counted.items() if why))
    enough = bool(counted)
    for suite, least in LEAST_SHARE.items():
        if passes := [why is None for name, why in counted.items() if name.startswith(f"{suite}.")]:
            print(f"{suite}: {sum(passes)} of {len(passes)} pass, and {least:.0%} must.")
            enough &= sum(passes) >= least * len(passes)
    return 0 if enough else 1


if __name__ == "__main__":
    sys.exit(main())
