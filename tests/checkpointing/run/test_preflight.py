"""Whether all hosts see one folder, on a clock of the test's own. Process 1 has the folder at `mount`."""

import os
import types

import pytest

from MaxText.checkpointing.run import preflight
from MaxText.runtime.storage import locate
from tests.support.board import on_threads

TOKEN = "run/launches/1/token"


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(preflight, "time", clock)
    monkeypatch.setattr(preflight, "clock", types.SimpleNamespace(now=lambda: clock.now))
    return clock


def check(tmp_path):
    locate(tmp_path / "server" / TOKEN).write_bytes(b"launch")

    def look(channel):
        root = locate(tmp_path / ("server", "mount")[channel.process])
        return preflight.check_shared(channel, root / "run", root / TOKEN, "launch")

    return on_threads(2, look)


def test_a_shared_folder_passes_at_once(tmp_path, clock):
    (tmp_path / "mount").symlink_to(tmp_path / "server")
    assert (check(tmp_path), clock.now) == ([None, None], 0)


@pytest.mark.parametrize("hidden", ["run", "run/launches/1", TOKEN])
def test_nfs_may_hide_a_new_name_for_a_minute(tmp_path, clock, monkeypatch, hidden):
    """Its client answers look-ups from memory, and asks the server only to create something."""

    def from_memory(call):
        def answer(path, *args, **options):
            if clock.now < 60 and str(path).startswith(f"{tmp_path}/mount/{hidden}"):
                raise FileNotFoundError(path)
            return call(path, *args, **options)

        return answer

    (tmp_path / "mount").symlink_to(tmp_path / "server")
    for name in ("stat", "listdir"):
        monkeypatch.setattr(os, name, from_memory(getattr(os, name)))
    assert check(tmp_path) == [None, None]
    assert 60 <= clock.now < 61
    assert (tmp_path / "server" / TOKEN).read_bytes() == b"launch"


def test_a_folder_on_a_hosts_own_disk_is_refused_within_seconds_and_left_as_it_was(tmp_path, clock):
    (tmp_path / "mount").mkdir()
    assert all("is not shared: process 1 cannot see" in str(error) for error in check(tmp_path))
    assert clock.now < 6
    assert not list((tmp_path / "mount").iterdir())
