"""Runs that earlier releases wrote inside each host. They are never regenerated."""

import shutil

import numpy
import pytest

from functrain import history
from functrain.checkpoint.record import FORMAT
from tests.integrations.hosts import HOSTS, SCORE
from tests.stored import host_runs

STORED = sorted(host_runs.HERE.glob("hosts-format-*/*"))


def test_the_current_format_has_a_stored_run_of_each_host():
    assert {path.name for path in host_runs.HERE.glob(f"hosts-format-{FORMAT}/*")} == {*HOSTS}


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_resumes_with_its_momentum_patience_and_best(stored, tmp_path):
    if stored.name == "transformers" and numpy.__version__.startswith("1."):
        pytest.skip("the Trainer pickled its random state with NumPy 2")
    folder = shutil.copytree(stored, tmp_path / "run")
    state, job = host_runs.train(stored.name, folder)
    assert (state.step, state.stopped.reason, state.best[SCORE.name].step) == (8, "early_stop", 2)
    assert job.rates == [5 / 64, 6 / 64, 7 / 64, 8 / 64]
    assert job.evaluated == [4, 6, 8]  # the signal came before the evaluation of step 4
    _, unbroken = host_runs.train(stored.name, tmp_path / "unbroken")
    assert job.model.weight.item() == unbroken.model.weight.item() < 0
    assert history.replay(host_runs.POLICY, folder).state == state
