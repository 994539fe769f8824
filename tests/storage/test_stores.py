"""What some stores and systems do, and this machine's do not."""

import fcntl
import os
import pickle
import random
import signal
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import functrain as ft
from functrain import files, jitter, policies
from functrain.checkpoint.catalog import open_storage
from functrain.distributed import progress
from functrain.journal.commands import Mailbox
from functrain.storage import remote
from tests.toy import Toy


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


def test_a_download_into_a_file_of_full_size_shows_its_progress(url, monkeypatch):
    def get_file(self, source, target, callback):
        Path(target).write_bytes(self.cat_file(source))
        for _ in range(3):
            ticks.append(progress.ticks())
            callback.relative_update(1)

    ticks, storage = [], open_storage(url)
    monkeypatch.setattr(MemoryFileSystem, "get_file", get_file)
    storage.replace("file", b"abc")
    with storage.local_copy("file"):
        assert len(set(ticks)) == 3


@pytest.mark.parametrize("is_completed", [True, False])
def test_a_move_waits_for_a_copy_that_the_store_has_only_begun(url, monkeypatch, is_completed):
    def begin_copy(self, source, target):
        self.pipe_file(target, b"")
        if is_completed:
            threading.Timer(0.05, lambda: self.pipe_file(target, self.cat_file(source))).start()

    monkeypatch.setattr(MemoryFileSystem, "cp_file", begin_copy)
    monkeypatch.setattr(remote, "_COPY_SECONDS", 5.0 if is_completed else 0.05)
    storage = open_storage(url)
    storage.replace("old/file", b"weights")
    storage.move("old", "new")
    assert (storage.files("old"), storage.open("new/file").read()) == ([], b"weights")


def test_a_large_file_is_not_left_to_the_store_to_copy_in_silence(url, monkeypatch):
    monkeypatch.setattr(remote, "_LARGEST_COPY", 3)
    storage = open_storage(url)
    for name in ("abc", "abcd"):
        storage.replace(name, name.encode())
    assert [storage.share(storage, name, "copy") for name in ("abc", "abcd")] == [True, False]


@pytest.mark.parametrize("background", [False, True])
def test_whatever_a_store_draws_the_run_draws_the_same(tmp_path, url, monkeypatch, background):
    def gambling(method):
        def call(*arguments, **options):
            random.random(), random.uniform(0, 1), random.shuffle([1, 2, 3]), random.seed(1)
            return method(*arguments, **options)

        return call

    for name in ("_open", "ls", "rm_file", "cp_file", "info"):
        monkeypatch.setattr(MemoryFileSystem, name, gambling(getattr(MemoryFileSystem, name)))
    draws, unmoved = [], random.Random(0)
    random.seed(0)
    toy = Toy(tmp_path, policies.keep_latest(ft.every(steps=1)), storage=url, background=background)
    toy.run(5, after_step=lambda state: draws.append(random.random()))
    ft.read_state(url)
    assert [*draws, random.random()] == [unmoved.random() for _ in range(6)]


def test_the_program_still_has_the_random_module_that_it_knows(monkeypatch):
    usual = random.random
    with jitter.apart():
        kept = random.random
    assert random.random is usual and pickle.loads(pickle.dumps(random)) is random
    random.seed(0)
    assert kept() == random.Random(0).random()
    monkeypatch.setattr(random, "random", lambda: 7)
    assert random.random() == 7


def test_torch_still_compiles_a_draw_from_the_random_module():
    with jitter.apart():
        pass
    noisy = torch.compile(lambda x: x + random.uniform(1, 2), backend="eager", fullgraph=True)
    draws = {noisy(torch.zeros(())).item() for _ in range(3)}
    assert len(draws) == 3 and all(1 <= each <= 2 for each in draws)


def test_an_answer_is_seen_though_nfs_remembers_that_it_was_missing(tmp_path, monkeypatch):
    def stat(path, **options):
        is_stale = threading.current_thread() is asker and "answers" in Path(path).parts
        return real(tmp_path / "absent" if is_stale else path, **options)

    def obey():
        while not (commands := mailbox.take()):
            time.sleep(0.01)
        mailbox.answer(commands[0][0], {"step": 7})

    Toy(tmp_path).run(1, finish=False)
    mailbox, asker, real = Mailbox(tmp_path, {}), threading.current_thread(), os.stat
    monkeypatch.setattr(os, "stat", stat)
    (run := threading.Thread(target=obey, daemon=True)).start()
    assert ft.tell(tmp_path, "save") == 7
    run.join()


def test_on_macos_a_sync_goes_through_the_drives_cache(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    with files.replacing(tmp_path / "file") as file:
        file.write(b"a")
    assert calls == [51, 51]  # the file and its folder


def test_stall_seconds_needs_none_of_the_signals_that_windows_lacks(tmp_path, monkeypatch):
    monkeypatch.delattr("faulthandler.register")
    for name in ("SIGVTALRM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGKILL", "pthread_sigmask"):
        monkeypatch.delattr(signal, name)
    assert Toy(tmp_path, stall_seconds=60).run(2).step == 2
