"""Three ordinary loops, before and after they adopt functrain."""

import difflib
import os
import runpy
import signal
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import optree
import pytest

import functrain as ft
from functrain import history
from tests.ranks import Processes, in_process

EXAMPLES = Path(__file__).parents[2] / "examples/adopting"
# With so low a limit, episodes end both by a fall and by their time.
ARGUMENTS = {"gpt": ["--steps=25"], "ppo": ["--steps=12", "--episode-limit=25"], "jax": []}
needs_optax = pytest.mark.skipif(not find_spec("optax"), reason='pip install ".[recipes]"')


@pytest.mark.parametrize(("name", "lines"), [("gpt", 18), ("ppo", 15), ("jax", 11)])
def test_adopting_adds_or_changes_about_fifteen_lines_apart_from_their_indentation(name, lines):
    before, after = (
        [each.strip() for each in (EXAMPLES / f"{name}_{when}.py").read_text().splitlines()]
        for when in ("before", "after")
    )
    assert "functrain" not in "".join(before)
    changes = difflib.ndiff([*filter(None, before)], [*filter(None, after)])
    assert sum(each.startswith("+") for each in changes) == lines


def run(name, when, folder, killed_at=None):
    """The type and the values of each tensor that the script has trained, and of its moments."""
    step = ft.Runner.step

    def step_or_die(runner, state, metrics):
        if state.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return step(runner, state, metrics)

    script = str(EXAMPLES / f"{name}_{when}.py")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", ft.errors.ResumeWarning)
        patch.setattr(sys, "argv", [script, f"--folder={folder}", *ARGUMENTS[name]])
        patch.setattr(ft.Runner, "step", step_or_die)
        names = runpy.run_path(script, run_name="__main__")
    if name == "jax":
        trained = names["params"], names["opt_state"]
    else:
        model = names["agent" if name == "ppo" else "model"]
        trained = model.state_dict(), names["optimizer"].state_dict()["state"]
    return [(str(each.dtype), each.tolist()) for each in optree.tree_leaves(trained)]


@pytest.mark.parametrize(
    ("name", "kills", "dtype"),
    [
        ("gpt", (3, 13, 20), "torch.float32"),
        ("ppo", (7, 10), "torch.float32"),
        pytest.param("jax", (13, 250), "bfloat16", marks=needs_optax),
    ],
)
@pytest.mark.long
def test_an_adopted_loop_equals_its_original_bit_for_bit_also_after_sigkills(
    name, kills, dtype, tmp_path
):
    original = in_process(run, name, "before", tmp_path / "original")
    assert original[0][0] == dtype
    assert in_process(run, name, "after", tmp_path / "unbroken") == original
    for step in kills:
        (process,) = (job := Processes(run, 1, name, "after", tmp_path / "killed", step)).members
        process.join(120)
        job.kill()
        assert process.exitcode == -signal.SIGKILL
    assert ft.read_state(tmp_path / "killed").step == kills[-1]
    assert in_process(run, name, "after", tmp_path / "killed") == original
    assert history.compare(tmp_path / "killed").runs[0].status == "finished"
