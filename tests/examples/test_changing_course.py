import runpy
from pathlib import Path

import pytest
import torch

import functrain as ft

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_unfreezing_passes_its_unit_tests_and_equals_itself_stopped_at_every_step(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "unfreezing.py"))
    example["test_a_plateau_restores_the_best_head_and_warms_up_again"]()
    example["test_it_obeys_the_laws"]()

    def job(folder):
        policy = example["two_stages"](steps=7, patience=2, min_delta=0.5)
        return example["train"](folder, policy, samples=96, trackers=[])

    state = job(tmp_path)
    assert state.stages == ("head", "full") and state.step > 12
    ft.check_resume(job, stops=range(1, state.step))


@pytest.mark.filterwarnings("error::UserWarning")
def test_each_cool_down_equals_an_unbroken_run_and_the_trunk_is_unchanged(tmp_path, capsys):
    example, runs = runpy.run_path(str(EXAMPLES / "cool_downs.py")), tmp_path / "runs"

    def trunk():
        kept = (runs / "trunk/checkpoints").rglob("*.*")
        return {path: path.read_bytes() for path in kept}

    example["train"](runs / "trunk", steps=600, decay_steps=0)
    before = trunk()
    example["main"](runs)
    assert trunk() == before
    assert "trunk at 400" in capsys.readouterr().out and (runs / "compare.png").exists()
    for name, steps in (("early", 400), ("late", 600)):
        whole = example["train"](tmp_path / name, steps=steps, decay_steps=200, trackers=[])
        ft.load_weights(runs / name, forked := example["build_model"](), steps)
        assert all(map(torch.equal, whole.parameters(), forked.parameters()))
        assert ft.history.compare(tmp_path / name, runs / name).parting() is None
