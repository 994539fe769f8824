import cProfile
import pstats
from dataclasses import dataclass
from math import nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import chain, every
from functrain import policies as p
from functrain.core import RestoreBest, hold_best, observe
from functrain.core.foresight import dropped_schedules
from functrain.errors import ConfigError
from functrain.testing import check_laws, simulate

LOSS = ft.Monitor("val/loss", mode="min")
COUNT_UP = p.follow_schedule(lambda step: step + 1)


def lasting(steps, *more):
    return chain(COUNT_UP, p.stop_after(steps=steps), *more)


def entered(run):
    return [each.name for each in run.effects if isinstance(each, ft.EnterStage)]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(2, 4), st.integers(1, 3))
def test_each_stage_runs_as_it_would_alone_and_an_interruption_leaves_no_trace(
    lengths, epoch, sync_every
):
    parts = {
        f"s{n}": lasting(steps, p.keep_latest(every(steps=2))) for n, steps in enumerate(lengths)
    }
    policy, options = p.stages(parts), {"steps_per_epoch": epoch, "sync_every": sync_every}
    whole = simulate(policy, **options)
    assert whole.rates == [rate for each in parts.values() for rate in simulate(each).rates]
    assert entered(whole) == list(parts)
    for step in range(1, sum(lengths)):
        first = simulate(policy, events={step: ft.Interrupted()}, **options)
        rest = simulate(policy, resume=first, **options)
        assert (rest.state, rest.checkpoints) == (whole.state, whole.checkpoints)
        assert first.rates + rest.rates == whole.rates


def test_a_stage_sees_its_own_bounds_and_those_outside_see_one_run():
    def witness(key):
        def policy(state, event):
            if isinstance(event, ft.RunStarted | ft.RunEnded):
                return state, [ft.Log(state.step, {key: state.progress("steps")})]
            return state, ()

        return policy

    parts = {"a": lasting(2), "b": lasting(3, witness("inner")), "c": lasting(1)}
    run = simulate(chain(p.stages(parts), witness("outer")))
    assert run.logs == {"inner": {2: 0, 5: 3}, "outer": {0: 0, 6: 6}}
    assert run.stopped.message == "reached 1 step, in the stage 'c'"


def test_a_boundary_ends_restores_enters_starts_and_saves_in_that_order():
    head = chain(p.early_stop(LOSS, patience=1), p.restore_best(LOSS))
    policy = chain(p.stages({"head": head, "full": lasting(1)}), p.evaluate(every(steps=1)))
    run = simulate(policy, [0.5, 0.7, 0.9])
    assert run.restores == ["step-00000001"]
    kinds = [type(each).__name__ for each in run.effects]
    boundary = kinds[kinds.index("RestoreBest") :]
    assert boundary[:4] == ["RestoreBest", "EnterStage", "SetRate", "Save"]


def test_patience_and_the_rates_scale_start_anew_but_the_best_is_the_runs():
    def part():
        plateau = p.reduce_on_plateau(LOSS, patience=1, factor=0.5)
        return chain(p.follow_schedule(lambda _: 1.0), plateau, p.early_stop(LOSS, patience=2))

    policy = chain(p.stages({"a": part(), "b": part()}), p.evaluate(every(steps=1)))
    run = simulate(policy, [0.1, 0.5, 0.6, 0.9, 0.8, 0.85, 0.9])
    assert run.rates == [1.0, 1.0, 0.5, 1.0, 1.0, 1.0, 0.5]
    assert run.state.best["val/loss"].value == 0.1


def test_limits_in_epochs_and_counts_begin_with_the_stage():
    parts = {"a": p.stop_after(epochs=1), "b": p.stop_after(epochs=2), "c": p.stop_after(tokens=20)}
    run = simulate(p.stages(parts), losses=[{"tokens": ft.Count(10)}] * 20, steps_per_epoch=3)
    starts = {state.stage: state.step for state in reversed(run.states)}
    assert (starts["b"], starts["c"], run.state.step) == (3, 9, 11)
    late = p.stages({"a": p.stop_after(steps=9), "b": p.stop_after(epochs=1)})
    assert simulate(late, steps_per_epoch=10).state.step == 20


def test_a_limit_outside_ends_the_run_and_a_divergence_starts_no_stage():
    parts = p.stages({"a": lasting(5, p.stop_on_nonfinite()), "b": lasting(5)})
    assert entered(simulate(chain(parts, p.stop_after(steps=3)))) == ["a"]
    run = simulate(parts, losses=[1, 1, 1, 1, nan, 1, 1], sync_every=3, steps_per_epoch=9)
    assert (run.stopped.reason, entered(run)) == ("diverged", ["a"])


def test_recover_never_rolls_back_across_a_boundary():
    guard = p.recover(every(steps=2), window=2)
    run = simulate(
        chain(p.stages({"a": lasting(5), "b": lasting(4)}), guard), losses=[1] * 5 + [nan, 1, 1, 1]
    )
    assert [int(name.split("-")[1]) for name in run.restores] == [5]


def test_a_stage_added_after_the_last_lets_a_finished_run_go_on():
    keep = p.keep_latest(every(steps=50))
    first = simulate(chain(p.stages({"a": lasting(2)}), keep))
    more = simulate(chain(p.stages({"a": lasting(2), "b": lasting(3)}), keep), resume=first)
    assert (more.rates, more.state.stages) == ([1.0, 2.0, 3.0], ("a", "b"))


@pytest.mark.parametrize("names", ["ba", "ax", "xab", "b"])
def test_stages_that_are_renamed_or_reordered_are_refused(names):
    first = simulate(p.stages({"a": lasting(2), "b": lasting(3)}), events={3: ft.Interrupted()})
    with pytest.raises(ConfigError, match=r"been through the stages \['a', 'b'\]"):
        simulate(p.stages({name: lasting(3) for name in names}), resume=first)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([lasting(1)], "a dict of names and policies"),
        ({}, "a dict of names and policies"),
        ({"a/b": lasting(1)}, "cannot have a slash"),
        ({"a": 3}, "the stage 'a'"),
        ({"a": p.remove_checkpoints()}, "beside stages"),
        ({"a": p.stages({"b": lasting(1)})}, "stages of its own"),
    ],
)
def test_bad_stages_are_refused_with_the_fix(parts, message):
    with pytest.raises(ConfigError, match=message):
        p.stages(parts)


def test_stages_obey_the_laws_with_commands_among_the_events():
    head = chain(COUNT_UP, p.early_stop(LOSS, patience=1), p.restore_best(LOSS))
    full = lasting(9, p.reduce_on_plateau(LOSS, patience=1), p.keep_latest(every(steps=2)))
    policy = chain(p.stages({"head": head, "full": full}), p.evaluate(every(steps=2)))
    check_laws(policy, steps=30, events=[ft.Told("save"), ft.Told("scale-rate", 0.5)])


def test_the_best_and_its_weights_move_on_after_the_stage_that_ranked():
    parts = {"head": lasting(2, p.restore_best(LOSS)), "full": lasting(3)}
    policy = chain(p.stages(parts), p.evaluate(every(steps=1)))
    run = simulate(policy, [0.9, 0.8, 0.5, 0.1, {"another": 1.0}])
    assert run.state.best_saved(LOSS).value == 0.1 and 4 in run.checkpoint_steps
    check_laws(policy, steps=6)


def test_they_move_on_even_if_that_stage_saved_none():
    parts = {"head": lasting(1, p.keep_top_k(LOSS)), "full": lasting(3)}
    run = simulate(chain(p.stages(parts), p.evaluate(every(steps=1))), [nan, 0.8, 0.1, 0.5])
    assert run.state.best_saved(LOSS).value == 0.1 and 3 in run.checkpoint_steps


@pytest.mark.parametrize("steps", [19, 20])
def test_a_stages_last_steps_are_scored_before_its_best_is_restored(steps):
    parts = {"head": lasting(steps, p.restore_best(LOSS)), "full": lasting(1)}
    policy = chain(p.stages(parts), p.evaluate(every(epochs=1)))
    run = simulate(policy, [0.9, 0.5, 0.7, 0.7], steps_per_epoch=10)
    assert run.restores == [f"step-{steps:08d}"]
    check_laws(policy, steps=25)


def test_a_stage_that_drops_a_schedule_is_known_beforehand():
    decay, momentum = (p.follow_schedule(float, setting=each) for each in ("decay", "momentum"))
    policy = chain(momentum, p.stages({"a": lasting(2, decay), "b": p.stop_after(steps=1)}))
    assert dropped_schedules(policy) == [("b", "decay"), ("b", "lr")]


def keep_best(state, event):
    state, score = observe(LOSS, state, event)
    return hold_best(LOSS, state, score)


def keep_and_restore(state, event):
    return (
        (state, [RestoreBest(LOSS.name)])
        if isinstance(event, ft.RunEnded)
        else keep_best(state, event)
    )


@dataclass(frozen=True)
class KeepBest:
    monitor: ft.Monitor

    def __call__(self, state, event):
        return keep_best(state, event)


def always(state, event):
    return True


@pytest.mark.parametrize("restore", [keep_and_restore, p.when(always, p.restore_best(LOSS))])
def test_those_steps_are_scored_whoever_restores(restore):
    parts = {"head": lasting(5, restore), "full": lasting(1)}
    policy = chain(p.stages(parts), p.evaluate(every(steps=2)))
    scores = [{"val/loss": each} for each in (0.9, 0.8, 0.1, 0.5)]
    assert simulate(policy, scores, steps_per_epoch=99).restores == ["step-00000005"]


@pytest.mark.parametrize(
    ("keep", "first"),
    [
        (KeepBest(LOSS), 0.9),
        (ft.declare(keep_best, ft.Declaration(events=[ft.Evaluated], monitors=[LOSS])), nan),
        (p.when(always, p.restore_best(LOSS)), 0.9),
        (p.when(lambda state, event: state.step > 0, p.keep_top_k(LOSS)), nan),
    ],
)
def test_the_best_moves_on_whoever_kept_it(keep, first):
    parts = {"head": lasting(1, keep), "full": lasting(3)}
    run = simulate(chain(p.stages(parts), p.evaluate(every(steps=1))), [first, 0.8, 0.1, 0.5])
    assert run.state.best_saved(LOSS).value == 0.1 and 3 in run.checkpoint_steps


def test_a_best_that_no_stage_so_far_has_kept_is_not_saved():
    parts = {"a": lasting(1, p.early_stop(LOSS, patience=9)), "b": lasting(3)}
    parts["c"] = lasting(1, p.keep_top_k(LOSS))
    run = simulate(chain(p.stages(parts), p.evaluate(every(steps=1))), [0.9, 0.8, 0.1, 0.5, 0.7])
    assert (run.state.best["val/loss"].value, run.state.best["val/loss"].checkpoint) == (0.1, None)


@pytest.mark.parametrize(
    ("inner", "message"),
    [(p.remove_checkpoints(), "beside stages"), (p.stages({"b": lasting(1)}), "stages of its own")],
)
def test_what_a_stage_cannot_have_is_refused_inside_when_too(inner, message):
    with pytest.raises(ConfigError, match=message):
        p.stages({"a": p.when(always, inner)})


def test_a_stage_has_its_own_memory_and_end_but_shares_the_tables_and_the_rate():
    for both in (p.restore_best(LOSS), p.early_stop(LOSS, patience=1), p.keep_latest(always)):
        assert len(ft.declaration_of(chain(p.stages({"a": both}), both)).parts) == 2
    for both in (p.keep_top_k(LOSS), COUNT_UP, p.stop_on_nonfinite()):
        with pytest.raises(ConfigError, match="both manage"):
            chain(p.stages({"a": both}), both)


def test_a_declaration_has_each_stages_whatever_wraps_them():
    parts = p.stages({"a": lasting(2), "b": p.stop_after(epochs=3)})
    for policy in (parts, p.when(always, parts), ft.declare(chain(parts), ft.Declaration())):
        limits = {name: each.limits for name, each in ft.declaration_of(policy).stages.items()}
        assert limits == {"a": {"steps": 2}, "b": {"epochs": 3}}


def test_ten_times_the_stages_make_ten_times_the_calls():
    def calls(count):
        parts = {str(n): lasting(1, p.early_stop(LOSS, patience=n + 1)) for n in range(count)}
        policy = chain(p.stages(parts), p.evaluate(every(steps=1)))
        with cProfile.Profile() as profile:
            assert simulate(policy, range(0, -count, -1), steps_per_epoch=999).state.step == count
        return pstats.Stats(profile).total_calls

    assert calls(100) < 11 * calls(10)
