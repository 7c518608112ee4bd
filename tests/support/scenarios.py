"""Many multi-process checks in one launch.

A test file marks functions with `@scenarios`, ends with `scenarios.main()` under `__main__`, and takes
`test = scenarios.test(__file__, ...)`. Every process runs each function with a fresh shared folder.
"""

import pathlib
import sys
import traceback

import jax
import pytest

from MaxText import checkpointing
from MaxText.runtime import private
from tests.support.processes import run_job


def barrier(name):
    private.coordination_client().wait_at_barrier(name, 200_000)


class Scenarios:
    def __init__(self):
        self.functions = {}

    def __call__(self, function):
        self.functions[function.__name__] = function
        return function

    def main(self):
        checkpointing.initialize_distributed()
        for name, function in self.functions.items():
            if sys.argv[2:] and name not in sys.argv[2:]:
                continue
            try:
                function(pathlib.Path(sys.argv[1]) / name)
                print(f"passed {name}.")
            except BaseException:
                print(f"failed {name} on process {jax.process_index()}:\n{traceback.format_exc()}")
            barrier(name)

    def test(self, file, processes, devices):
        results = []

        @pytest.mark.slow
        @pytest.mark.parametrize("name", self.functions)
        def test(name, tmp_path):
            if not results:
                results.extend(run_job([file, tmp_path], processes, devices))
            for result in results:
                failure = result.stdout.partition(f"failed {name} ")[2][:3000]
                assert f"passed {name}." in result.stdout, failure or result.stderr[-3000:]

        return test
