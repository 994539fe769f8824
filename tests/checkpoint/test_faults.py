"""Fails each file operation of a run in turn, and resumes."""

import errno
import os
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import attrs
import optree
import pytest

import functrain as ft
from functrain.core.serialize import from_plain, to_plain
from tests import job
from tests.ranks import in_process

AUDITED = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.scandir")
SHORT = {"steps": 4, "save_every": 2}


class Saboteur:
    """Counts the operations under a folder, and strikes at one of them."""

    def __init__(self):
        self.folder, self.countdown, self.strike = None, 0, None
        sys.addaudithook(self._audit)
        os.fsync = self._sync
        real_open = Path.open
        Path.open = lambda path, *args, **kw: _Tearing(real_open(path, *args, **kw), self)

    def _audit(self, event, arguments):
        if event in AUDITED and self.folder and self.folder in str(arguments[0]):
            self.operation()

    def _sync(self, descriptor):
        self.operation()  # and no real sync: a dying process does not lose the page cache

    def operation(self, before_striking=lambda: None):
        if self.folder:
            self.countdown -= 1
            if self.countdown == 0:
                before_striking()
                self.strike()


class _Tearing:
    """A file whose writes can fail halfway. A buffered file reaches the disk in one write."""

    def __init__(self, file, saboteur):
        self._file, self._saboteur, self._written = file, saboteur, False

    def write(self, data):
        def tear():
            self._file.write(data[: len(data) // 2])
            self._file.flush()

        if not (self._written and hasattr(self._file, "raw")):
            self._written = True
            self._saboteur.operation(tear)
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __iter__(self):
        return iter(self._file)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def without_the_extra_save(outcome):
    """A failure just before the last step's evaluation saves that step first, and so moves the
    names of its later checkpoints up by one."""
    earlier = {"step-00000004-2": "step-00000004", "step-00000004-3": "step-00000004-2"}
    plain = optree.tree_map(lambda leaf: earlier.get(leaf, leaf), to_plain(outcome["state"]))
    state = attrs.evolve(from_plain(plain), saves=outcome["state"].saves - 1)
    return outcome | {"state": state, "kept": [earlier.get(e, e) for e in outcome["kept"]]}


def sabotage_each_operation(root, mode, background):
    """Returns how many operations there were. The sabotaged run is itself a resumed one."""
    warnings.simplefilter("ignore")
    saboteur = Saboteur()
    unbroken = job.run(root / "unbroken", **SHORT)
    job.run(root / "begun", after_step=job.interrupt_at(1), **SHORT)
    for operation in range(1, 1000):
        folder = shutil.copytree(root / "begun", root / f"run-{operation}")
        if (child := os.fork()) == 0:
            status = 1
            try:
                saboteur.strike = full_disk if mode == "error" else lambda: os._exit(9)
                saboteur.folder, saboteur.countdown = str(folder), operation
                job.curves = job.kept = lambda folder: None
                job.run(folder, background=background, **SHORT)
                status = 0 if saboteur.countdown > 0 else 9
            except ft.FunctrainError as error:
                status = 9 if "No space left" in str(error) else 2
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            return operation - 1
        assert status == 9, f"operation {operation} gave an error that is not ours, or not clear"
        resumed = job.run(folder, **SHORT)
        if mode == "error" and resumed["curves"] != unbroken["curves"]:
            # A tracker that fails only warns, so it may miss points. It must not add or alter any.
            assert all(
                set(p) <= set(unbroken["curves"][tag]) for tag, p in resumed["curves"].items()
            )
            resumed["curves"] = unbroken["curves"]
        if mode == "error" and resumed["state"].saves == unbroken["state"].saves + 1:
            resumed = without_the_extra_save(resumed)
        assert resumed == unbroken, f"operation {operation}"
        shutil.rmtree(folder)
    raise AssertionError("the run never got through")


@pytest.mark.long
@pytest.mark.parametrize(
    ("mode", "background"), [("death", False), ("error", False), ("error", True)]
)
def test_each_resume_after_a_failed_file_operation_equals_the_unbroken_run(
    tmp_path, mode, background
):
    operations = in_process(sabotage_each_operation, tmp_path, mode, background, timeout=900)
    print(f"{operations} operations")
    assert operations > 100


def run_as_nobody(folder):
    job.run(Path(folder, "warm-up"), **SHORT)  # so that all modules are loaded while readable
    os.chdir(folder)
    if os.geteuid() == 0:
        os.seteuid(65534)
    with pytest.raises(ft.FunctrainError, match=r"cannot write to the run folder.*Permission"):
        job.run("run", **SHORT)
    os.seteuid(os.getuid())


def test_a_read_only_folder_raises_clearly_and_keeps_its_checkpoints(tmp_path):
    folder = tmp_path / "run"
    job.run(folder, after_step=job.interrupt_at(3), **SHORT)
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    in_process(run_as_nobody, tmp_path)
    for path in paths:
        path.chmod(0o755)
    assert job.run(folder, **SHORT) == job.run(tmp_path / "unbroken", **SHORT)
