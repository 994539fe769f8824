import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from torch import nn

import functrain as ft
from functrain import functional
from tests.functional.models import assert_close, assert_equal
from tests.test_docs import python_blocks

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_sweep_finds_a_rate_between_too_slow_and_too_fast(monkeypatch, capsys):
    text = output_of("rate_sweep.py", "--epochs=2", monkeypatch=monkeypatch, capsys=capsys)
    means = [float(mean) for mean in re.findall(r"^ +[\d.]+ +([\d.]+)%", text, re.MULTILINE)]
    assert len(means) == 8
    assert max(means) > 90
    assert max(means[0], means[-1]) < 50
    assert re.search(r"Best rate: 0\.(01|03|1)$", text)


def test_meta_learning_lowers_the_error_after_one_step(monkeypatch, capsys):
    text = output_of("meta_learning.py", "--steps=300", monkeypatch=monkeypatch, capsys=capsys)
    before, after = map(float, re.findall(r"\d+\.\d+", text))
    assert after < before / 2


def test_the_populations_worst_members_become_nudged_copies_of_the_best():
    policy = runpy.run_path(str(EXAMPLES / "population.py"))["exploit_and_explore"]
    event = ft.Evaluated({f"accuracy/{member}": member / 12 for member in range(12)})
    _, (breed,) = ft.reduce(policy, ft.TrainState(), event)
    assert set(breed.parents[:3]) <= {9, 10, 11}
    assert breed.parents[3:] == list(range(3, 12))
    assert [factor != 1 for factor in breed.scale["lr"]] == [True] * 3 + [False] * 9


@pytest.mark.long
def test_a_population_that_is_killed_ends_as_the_unbroken_one(tmp_path, monkeypatch, capsys):
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    command = [sys.executable, EXAMPLES / "population.py", "--epochs=8", f"--folder={broken}"]
    with subprocess.Popen(command) as job:
        # Members are first replaced at steps 45 and 90.
        while job.poll() is None and not list(broken.glob("checkpoints/step-000001??")):
            time.sleep(0.01)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    last = "checkpoints/step-00000360*"
    assert not list(broken.glob(last))
    resumed, unbroken = (
        output_of(
            "population.py",
            "--epochs=8",
            f"--folder={folder}",
            monkeypatch=monkeypatch,
            capsys=capsys,
        )
        for folder in (broken, whole)
    )
    assert resumed == unbroken
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert_equal(*(load_file(*folder.glob(f"{last}/{name}")) for folder in (broken, whole)))
    accuracies, _, decays = zip(*map(str.split, unbroken.splitlines()[1:]), strict=True)
    assert float(accuracies[-1].rstrip("%")) > 70  # At the lowest rate it would be near chance.
    assert len(set(decays)) > 2


@pytest.fixture
def recipes():
    names = {}
    exec(python_blocks(EXAMPLES.parent / "docs/pure-recipes.md"), names)
    return SimpleNamespace(**names)


def test_the_docs_sam_takes_both_gradients_under_one_dropout_mask(recipes):
    masks = []
    recipes.model[2].register_forward_hook(lambda _, x, y: masks.append((x[0] > 0, y > 0)))
    plain = functional.train_step(recipes.model, recipes.loss_fn, recipes.optimizer)
    arguments = recipes.carry, recipes.batch, 0.1
    sharp, _ = recipes.sam_step(*arguments)
    (active, kept), (still_active, still_kept) = masks
    assert kept[active & still_active].equal(still_kept[active & still_active])
    assert not kept.equal(active)
    assert not sharp.params["0.weight"].equal(plain(*arguments)[0].params["0.weight"])
    assert_equal(recipes.sam_step(*arguments, radius=0.0), plain(*arguments))


def test_the_docs_clipping_equals_torchs_on_one_sample_at_a_time(recipes):
    model, (inputs, labels) = recipes.model.eval(), recipes.batch
    expected = 0
    for sample in zip(inputs[:, None], labels[:, None], strict=True):
        model.zero_grad()
        recipes.loss_fn(model, sample).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        expected = expected + model[0].weight.grad / len(inputs)
    first = functional.init(model, recipes.optimizer, seed=0)
    carry, _ = recipes.clipped_step(first, recipes.batch, 0.1)
    assert_close(carry.opt_state["adam"]["mean"]["0.weight"], 0.1 * expected, 1e-7)
    assert carry.key.tolist() == [0, 1]


def test_the_docs_gan_compiles_once_for_any_generator_carry(recipes, traced):
    step = functional.train_step(
        recipes.critic, recipes.critic_loss, recipes.optimizer, compile=True
    )
    for seed in range(2):
        maker = functional.init(nn.Linear(4, 8), recipes.optimizer, seed=seed)
        arguments = recipes.judge, (maker, recipes.batch[0]), 0.1
        assert_close(step(*arguments), recipes.train_critic(*arguments), 1e-6)
    assert len(traced) == 1
