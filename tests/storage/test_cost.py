"""The requests that a run sends to S3 do not grow with the steps that it keeps. See docs/storage.md.

`python -m pytest tests/storage/test_cost.py -s` prints them, and `KEPT_STEPS=500` varies the larger run.
"""

import contextlib
import os

import numpy as np
import pytest

from MaxText.checkpointing.orbax import CheckpointManager
from MaxText.checkpointing.run import lease
from MaxText.runtime.concurrency.bounded_io import for_each
from MaxText.runtime.storage import locate
from tests.storage.test_s3 import proxy, settings  # noqa: F401
from tests.support.states import Position, manager, save

pytestmark = pytest.mark.slow
STATE = {"w": np.arange(100.0)}
BOUNDS = {"latest_step": 10, "stand-in": 10, "open and restore": 80, "save": 80}


def requests_with(kept, folder, server):
    @contextlib.contextmanager
    def counting(name):
        sent = []
        server.answer = lambda request: sent.append(request) or request.forward()
        yield
        counts[name] = len(sent)

    run, counts = locate(folder), {}
    save(folder, STATE, 0, Position(0))
    # Only the newest steps are ever opened, so the others need no more than the files that make them count.
    files = {name: (run / "0" / name).read_bytes() for name in ("_MANIFEST.json", "commit_success.txt")}
    copies = [(run / str(step) / name, data) for step in range(1, kept - 1) for name, data in files.items()]
    for_each(copies, lambda copy: copy[0].write_bytes(copy[1]))
    killed = manager(folder, async_checkpointing=False)  # it has not ended, which costs its successor more
    killed.save(kept - 1, STATE, Position(0))

    with counting("latest_step"):
        assert manager(folder, read_only=True).latest_step() == kept - 1
    with counting("stand-in"):
        assert CheckpointManager(folder).latest_step() == kept - 1
    with killed, contextlib.ExitStack() as stack:
        with counting("open and restore"):
            job = stack.enter_context(manager(folder, max_num_checkpoints_to_keep=kept))
            assert job.restore(STATE, Position()).step == kept - 1
        with counting("save"):
            job.save(kept, STATE, Position(0))
            job.wait_until_finished()
        assert job.all_steps() == list(range(1, kept + 1))
    print(f"{kept} steps: {counts}")
    return counts


def test_the_requests_are_few_however_many_steps_are_kept(s3_bucket, proxy, monkeypatch):  # noqa: F811
    monkeypatch.setattr(lease, "REFRESH_SECONDS", 600)  # renewals go by the clock
    few, many = (
        requests_with(x, f"{s3_bucket}/{x}", proxy) for x in (5, int(os.environ.get("KEPT_STEPS", 50)))
    )
    assert few == many
    assert all(few[name] <= bound for name, bound in BOUNDS.items()), few
