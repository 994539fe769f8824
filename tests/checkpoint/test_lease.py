"""The folder's lock on a file system without flock, as some clusters have."""

import errno
import fcntl
import os
import signal
import time

import pytest

import functrain as ft
from functrain import policies
from functrain.errors import RunFolderError
from functrain.storage import lock as folders
from tests.ranks import CONTEXT
from tests.toy import Toy


def without_flock(set_attribute, number=errno.ENOSYS):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    set_attribute(fcntl, "flock", flock)
    set_attribute(folders, "_LEASE_SECONDS", 1.0)


def hold(folder, ready):
    without_flock(setattr)
    with Toy(folder).runner:
        ready.set()
        time.sleep(60)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_run_starts_and_starts_again_however_flock_is_refused(tmp_path, monkeypatch, number):
    without_flock(monkeypatch.setattr, number)
    assert [Toy(tmp_path).run(1).step for _ in range(2)] == [1, 1]


def test_a_live_run_keeps_its_folder_and_a_silent_one_loses_it(tmp_path, monkeypatch):
    without_flock(monkeypatch.setattr)
    ready = CONTEXT.Event()
    owner = CONTEXT.Process(target=hold, args=(tmp_path, ready))
    owner.start()
    try:
        assert ready.wait(60)
        with pytest.warns(match="no flock"), pytest.raises(RunFolderError, match="in use"):
            Toy(tmp_path).run(1)
        # Like a run that was killed on another machine, it cannot be seen to be dead.
        os.kill(owner.pid, signal.SIGSTOP)
        with pytest.warns(match="no flock"):
            assert Toy(tmp_path).run(1).step == 1
    finally:
        owner.kill()


def test_a_run_that_has_lost_its_lock_to_another_writes_no_more(tmp_path, monkeypatch):
    def lose_it(state):
        if state.step == 3:
            for name in (".lease", ".lock"):
                (tmp_path / name).unlink()
            Toy(tmp_path, latest).run(4)

    without_flock(monkeypatch.setattr)
    latest = policies.keep_latest(ft.every(steps=2))
    with pytest.warns(), pytest.raises(RunFolderError, match="another run has started"):
        Toy(tmp_path, latest).run(9, after_step=lose_it)
    assert ft.history.read(tmp_path).final_state == ft.read_state(tmp_path)
    assert ft.read_state(tmp_path).step == 6
