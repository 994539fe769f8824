"""What a commit deletes, spares and sets aside, from tables."""

import pytest
from attrs import evolve

import functrain as ft
from functrain import policies
from functrain.checkpoint.retention import Index, plan_commit
from functrain.testing import simulate
from tests.checkpoint.tables import OURS, TORN, name, saved, steps


def index_of(*manifests, **fields):
    resumable = [each for each in manifests if each.kind == "resumable"]
    return Index({each.name: each.kind for each in manifests}, (resumable or [None])[-1], **fields)


def commit(old, new, found=None, **fields):
    found = {each.name: each for each in old} if found is None else found
    return plan_commit(index_of(*old, **fields), new, found, OURS)


@pytest.mark.parametrize(
    ("old", "new", "deletes", "spares"),
    [
        ([saved(1)], saved(2), [1], []),
        ([saved(1, "weights")], saved(2, holds=[1]), [], []),
        ([saved(1, "weights"), saved(2, holds=[1])], saved(3, "weights"), [], []),
        ([saved(1), saved(2, "weights")], saved(3, "weights"), [2], []),
        ([saved(1), saved(2, "dump")], saved(3), [1], []),
        ([saved(1), saved(2)], saved(3, "dump"), [], []),
        ([saved(1, by="x")], saved(2), [], [1]),
        ([saved(1, objects=["model", "optimizer"])], saved(2), [], [1]),
        ([saved(1, best=(1, 0.5))], saved(2, best=(2, 0.4)), [1], []),
        ([saved(1, best=(1, 0.5))], saved(2, best=(2, 0.6)), [], [1]),
        ([saved(1, best=(1, 0.5))], saved(2), [], [1]),
    ],
)
def test_what_no_resume_could_need_is_deleted_unless_something_would_be_lost(
    old, new, deletes, spares
):
    plan = commit(old, new)
    assert (steps(plan.release.delete), steps(plan.release.spare)) == (deletes, spares)
    assert set(plan.index.kinds) == {each.name for each in (*old, new)} - set(plan.released)


@pytest.mark.parametrize(("step", "deletes"), [(3, [1]), (6, [1, 5])])
def test_weights_saved_ahead_stay_until_the_run_has_passed_them(step, deletes):
    plan = commit([saved(1), saved(5, "weights")], saved(step), ahead=frozenset([name(5)]))
    assert steps(plan.release.delete) == deletes


def test_what_cannot_be_read_is_left_or_tried_again():
    old = [saved(step) for step in (1, 2, 3)]
    plan = commit(old, saved(4), {name(1): TORN, name(2): None})
    assert [steps(e) for e in (plan.release.spare, plan.release.leftovers)] == [[1], [2]]
    assert steps(plan.index.overdue) == [3]
    assert steps(plan.index.after(saved(5))[1]) == [4, 3]


@pytest.mark.parametrize(
    ("there", "is_ours", "reason"),
    [
        (saved(5, "weights"), True, None),
        (saved(5, "weights", best=(5, 0.1)), True, "no other checkpoint has as good a loss"),
        (saved(5, "weights"), False, "did not put it there"),
        (TORN, False, "did not put it there"),
    ],
)
def test_whatever_has_the_new_name_is_replaced_or_set_aside(there, is_ours, reason):
    plan = commit([there] if is_ours else [], evolve(saved(5), sequence=9), {name(5): there})
    assert (plan.replaces, plan.index.sequence) == (None if reason else there, 9)
    assert reason in plan.set_aside if reason else plan.set_aside is None


def test_a_simulation_spares_a_best_as_a_run_does():
    loss, latest = ft.Monitor("loss", mode="min"), policies.keep_latest(ft.every(epochs=1))
    first = simulate(ft.chain(latest, policies.restore_best(loss)), [1, 2])
    watching = ft.chain(latest, policies.early_stop(loss, patience=9))
    assert simulate(watching, [0], resume=first).checkpoint_steps == [1, 3]
