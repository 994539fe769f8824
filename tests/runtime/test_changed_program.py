"""A program that is edited between two starts is refused, or wins once that is accepted."""

import json
import re

import pytest
import torch
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import functrain as ft
from functrain import policies, schedules
from functrain.cli import main
from functrain.errors import ProgramChanged, ResumeWarning
from tests.runtime.programs import Program, by_hand
from tests.toy import Toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LATEST = policies.keep_latest(ft.every(steps=100))

CHOICES = {
    "seed": (0, 1),
    "optimizer": ("AdamW", "RMSprop"),
    "lr": (0.05, 0.02),
    "head_ratio": (1.0, 0.5),
    "weight_decay": (0.1, 0.0),
    "rate": (None, 0.03, 0.01),
    "decay_from": (20, 30),
    "scheduler": (0.5, 0.25),
    "frozen": (False, True),
    "average": (False, True),
    "target": (0.0, 1.0),
    "period": (100, 3),
    "k": (1, 2),
}


@st.composite
def edits(draw):
    choices = CHOICES | draw(
        st.sampled_from([{"scheduler": (None,)}, {"rate": (None,), "optimizer": ("AdamW",)}])
    )
    values = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
    edited = draw(st.lists(st.sampled_from(list(choices)), max_size=3))
    first = Program(steps=draw(st.integers(3, 6)), **values)
    changes = {name: draw(st.sampled_from(choices[name])) for name in edited}
    return first, evolve(first, steps=first.steps + draw(st.integers(1, 4)), **changes)


def must_be_refused(first, second):
    def differ(*names):
        return any(getattr(first, name) != getattr(second, name) for name in names)

    found = {
        "seed": differ("seed"),
        "config.target": differ("target"),
        "schedule": differ("rate"),
        "optimizer.class": differ("optimizer"),
        "optimizer.lr": differ("head_ratio") or (differ("lr") and not second.rate),
        "optimizer.weight_decay": differ("weight_decay"),
        "scheduler.gamma": differ("scheduler"),
        "model.requires_grad": differ("frozen"),
        "objects.average": differ("average"),
    }
    return {name for name, is_changed in found.items() if is_changed}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(folder, start):
    """The names that the message says to accept. Nothing has changed."""
    before = contents(folder)
    with pytest.raises(ProgramChanged) as caught:
        start()
    assert contents(folder) == before
    return json.loads(re.search(r"accept=(.*)\)", str(caught.value))[1])


def assert_alike(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*which the run no longer saves")
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(edits())
def test_an_edited_program_trains_as_it_says_or_is_refused_untouched(tmp_path_factory, pair):
    (first, second), folder = pair, tmp_path_factory.mktemp("run")
    first.run(folder)
    accept = []
    if expected := must_be_refused(first, second):
        accept = refusal(folder, lambda: second.run(folder))
        # Two classes also differ in their defaults, and a new schedule may excuse another base.
        excused = "optimizer." if "optimizer.class" in expected else "?"
        assert {e for e in expected ^ set(accept) if not e.startswith(excused)} <= (
            {"optimizer.lr"} if "schedule" in expected else set()
        )
    assert_alike(second.run(folder, accept=accept), by_hand(first, second))
    evolve(second, steps=second.steps + 1).run(folder)  # which needs no consent again


def test_the_message_names_every_cause_and_its_three_ways_out_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first, second = Program(), Program(steps=6, weight_decay=0.01, target=1.0)
    first.run("runs/a")
    with pytest.raises(ProgramChanged) as caught:
        second.run("runs/a")
    assert str(caught.value).splitlines() == [
        "runs/a was trained to step 4 by a program that differs from this one:",
        "  config.target            0.0 -> 1.0",
        "  optimizer.weight_decay   group 0: 0.1 -> 0.01",
        "To start a new run:      Runner(..., fresh=True), or another folder",
        'To branch from here:     ft.fork("runs/a", "runs/a-2")',
        'To go on with changes:   Runner(..., accept=["config.target", "optimizer.weight_decay"])',
    ]
    assert_alike(second.run("runs/a", fresh=True), by_hand(second, second))
    assert_alike(second.run(ft.fork("runs/a", "runs/a-2")), by_hand(first, second))
    monkeypatch.setenv("FUNCTRAIN_ACCEPT", "seed, config.*")
    assert_alike(second.run("runs/a", accept=["optimizer.weight_decay"]), by_hand(first, second))
    main(["show", "runs/a"])
    assert re.search(r"Accepted +at step 4, config.target: 0.0 -> 1.0", capsys.readouterr().out)


def test_a_fork_accepts_everything_only_at_its_first_start(tmp_path):
    Program().run(tmp_path / "a")
    Program(steps=5, lr=0.01).run(fork := ft.fork(tmp_path / "a", tmp_path / "b"))
    assert refusal(fork, lambda: Program(steps=6).run(fork)) == ["optimizer.lr"]


def test_warn_accepts_everything_with_one_warning(tmp_path):
    first, second = Program(), Program(steps=6, lr=0.01, seed=1)
    first.run(tmp_path)
    with pytest.warns(ResumeWarning, match=r"seed +0 -> 1\n  optimizer.lr") as caught:
        assert_alike(second.run(tmp_path, on_change="warn"), by_hand(first, second))
    assert len(caught) == 1


def test_a_start_that_trains_nothing_says_so(tmp_path, capsys):
    Program().run(tmp_path)
    assert not capsys.readouterr().err
    Program().run(tmp_path)
    assert re.search(
        r"finished on 20.*, at step 4, so nothing was trained.*fresh=True", capsys.readouterr().err
    )


def test_an_unseeded_process_has_no_seed_to_compare(tmp_path):
    for seed in (torch.seed, torch.seed, lambda: torch.manual_seed(3), torch.seed):
        seed()
        Toy(tmp_path, LATEST).run(1)
    assert ft.read_state(tmp_path).step == 4


def test_a_loop_that_seeds_each_step_goes_on(tmp_path):
    for _ in range(3):
        torch.manual_seed(0)
        Toy(tmp_path, LATEST).run(2, after_step=lambda state: torch.manual_seed(state.step))
    torch.manual_seed(1)
    assert refusal(tmp_path, lambda: Toy(tmp_path, LATEST).run(1)) == ["seed"]


def test_objects_that_have_trained_in_this_process_go_on(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    objects = {"model": model, "optimizer": optimizer}
    objects["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for steps in (2, 4):
        chain = LATEST, policies.step_scheduler(ft.every(steps=1)), policies.stop_after(steps=steps)
        with ft.Runner(ft.chain(*chain), tmp_path, objects=objects, trackers=[]) as runner:
            ft.fit(runner, ft.Feed([0]), lambda batch: optimizer.step())
    assert optimizer.param_groups[0]["lr"] == 1 / 16


def cosine(total):
    return policies.follow_schedule(
        schedules.warmup_cosine(peak=1.0, warmup_steps=1, total_steps=total)
    )


def staged(*rates):
    parts = [
        ft.chain(policies.stop_after(steps=3), policies.follow_schedule(lambda _, r=r: r))
        for r in rates
    ]
    return policies.stages(dict(zip("abc", parts, strict=False)))


@pytest.mark.parametrize(
    ("then", "now", "names"),
    [
        (cosine(8), cosine(9), ["schedule"]),
        (cosine(8), policies.follow_schedule(lambda step: cosine(8).schedule(step)), []),
        (cosine(8), ft.chain(), ["schedule"]),
        (ft.chain(cosine(4), policies.stop_after(steps=4)), cosine(4), ["schedule"]),
        (ft.chain(), policies.follow_schedule(lambda step: 1.0 if step < 4 else 0.1), []),
        (staged(0.5, 0.25), staged(0.5, 0.25, 0.1), []),
        (staged(0.5, 0.25), staged(0.4, 0.25), ["schedule"]),
        (ft.chain(), policies.stages({"a": policies.stop_after(steps=2)}), ["stages"]),
        (ft.chain(), policies.stop_after(tokens=9), ["counts.tokens"]),
    ],
)
def test_a_policy_is_compared_by_what_it_does(tmp_path, then, now, names):
    Toy(tmp_path, LATEST, then).run(4)
    if names:
        assert refusal(tmp_path, lambda: Toy(tmp_path, LATEST, now).run(1)) == names
    else:
        assert Toy(tmp_path, LATEST, now).run(1).step == 5


def test_what_a_checkpoint_records_of_a_schedule_does_not_grow_with_the_run(tmp_path):
    sizes = []
    for steps in (1100, 3000):
        Toy(tmp_path / str(steps), policies.keep_latest(ft.every(steps=9999)), cosine(9999)).run(
            steps
        )
        sizes += [path.stat().st_size for path in (tmp_path / str(steps)).glob("*/*/manifest.json")]
    assert sizes[1] < sizes[0] + 100
