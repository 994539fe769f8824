import shutil

import pytest

from tests import job

pytestmark = pytest.mark.filterwarnings("ignore:.*starts at step 0")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return job.run(tmp_path_factory.mktemp("unbroken"))


def test_the_job_exercises_what_it_claims_to(unbroken):
    assert [step for step, _ in unbroken["curves"]["train/loss"]] == [2, 4, 6, 8, 10, 12]
    assert [step for step, _ in unbroken["curves"]["val/loss"]] == [3, 4, 6, 8, 9, 12]
    assert (unbroken["state"].step, unbroken["state"].epoch) == (12, 3)
    assert unbroken["kept"] == sorted(unbroken["state"].checkpoints)


@pytest.mark.parametrize("step", range(1, 13))
def test_a_run_interrupted_at_any_step_resumes_exactly(tmp_path, unbroken, step):
    stopped = job.run(tmp_path, after_step=job.interrupt_at(step))
    assert (stopped["state"].step, stopped["state"].stopped.reason) == (step, "interrupted")
    assert job.run(tmp_path) == unbroken


@pytest.mark.parametrize("step", range(1, 13))
def test_a_run_that_crashes_at_any_step_resumes_exactly(tmp_path, unbroken, step):
    with pytest.raises(job.Crash):
        job.run(tmp_path, after_step=job.crash_at(step))
    assert job.run(tmp_path) == unbroken


@pytest.mark.parametrize("options", [{}, {"background": True}, {"sync_every": 4}], ids=str)
def test_a_run_stopped_after_every_step_and_moved_each_time_is_exact(tmp_path, unbroken, options):
    folder = tmp_path / "0"
    for step in range(1, 13):
        job.run(folder, after_step=job.interrupt_at(step), **options)
        folder = folder.rename(tmp_path / f"moved [{step}] *")
    assert job.run(folder, **options) == unbroken


def test_the_number_of_workers_may_change_on_resume(tmp_path, unbroken):
    job.run(tmp_path, workers=2, after_step=job.interrupt_at(4))
    job.run(tmp_path, workers=0, after_step=job.interrupt_at(8))
    assert job.run(tmp_path, workers=1) == unbroken


def test_resuming_a_copy_leaves_the_original_untouched(tmp_path, unbroken):
    def contents():
        return {path: path.read_bytes() for path in original.rglob("*") if path.is_file()}

    original = tmp_path / "original"
    job.run(original, after_step=job.interrupt_at(7))
    before = contents()
    assert job.run(shutil.copytree(original, tmp_path / "copy")) == unbroken
    assert contents() == before


def test_a_finished_run_takes_no_step_and_writes_no_checkpoint(tmp_path, unbroken):
    job.run(tmp_path)
    assert job.run(tmp_path, after_step=lambda *_: pytest.fail("it took a step")) == unbroken


def test_evaluating_saving_and_logging_leave_the_random_streams_alone(tmp_path, unbroken):
    class Gambler:
        def log(self, values, step):
            job.torch.rand(1), job.np.random.rand(), job.random.random()

    def export(folder, state):
        Gambler().log({}, 0)

    other = job.run(
        tmp_path,
        save_every=1,
        evaluate=lambda: {"val/loss": 1},
        trackers=[Gambler()],
        export=export,
    )
    assert other["optimizer"] == unbroken["optimizer"]
    assert other["next draws"] == unbroken["next draws"]


@pytest.mark.cuda
@pytest.mark.parametrize("background", [False, True])
def test_a_run_on_a_gpu_resumes_exactly(tmp_path, background):
    options = {"device": "cuda", "background": background}
    job.run(tmp_path / "broken", after_step=job.interrupt_at(7), **options)
    assert job.run(tmp_path / "broken", **options) == job.run(tmp_path / "whole", **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_odd_number_of_numpy_gaussians_a_step_resumes_exactly(tmp_path, unbroken, workers):
    def draw(runner, state):
        job.np.random.randn()
        return job.interrupt_at(stop)(runner, state)

    stop = None
    whole = job.run(tmp_path / "whole", after_step=draw)
    for stop in (1, 2, None):  # noqa: B007
        resumed = job.run(tmp_path / "broken", workers=workers, after_step=draw)
    assert resumed == whole != unbroken
