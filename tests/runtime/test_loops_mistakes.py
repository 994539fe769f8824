"""What a loop or a policy gets wrong is put right, or else it is said."""

import attrs
import pytest

import functrain as ft
from functrain import core, policies
from functrain.errors import ConfigError, EffectError
from functrain.testing import simulate
from tests.job import kept
from tests.toy import Toy

LOW = ft.Monitor("score", mode="min")
EACH = ft.every(steps=1)


@attrs.frozen
class Episode:
    pass


def on(kind):
    return lambda state, event: isinstance(event, kind)


def test_a_dropped_state_costs_no_checkpoint(tmp_path):
    toy = Toy(tmp_path, policies.keep_top_k(LOW), policies.keep_latest(EACH), evaluate=None)
    with toy.runner as runner:
        state = runner.step(runner.start())
        runner.dispatch(state, ft.Evaluated({"score": 0.1}))
        with pytest.warns(UserWarning, match="a state was dropped"):
            state = runner.step(state)
    assert kept(tmp_path) == [state.best["score"].checkpoint, "step-00000002"]


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize(
    "edit", [lambda state: state.with_slot("a", 1), lambda state: attrs.evolve(state, batch=0)]
)
def test_an_edit_of_a_dropped_state_is_refused_before_anything_is_lost(tmp_path, edit, saves):
    def pin(state, event):
        if not isinstance(event, Episode):
            return state, ()
        return core.hold_next(state, "pin") if saves else (state.hold("pin", "step-00000001"), ())

    with Toy(tmp_path, pin, policies.keep_latest(EACH.until(steps=1))).runner as runner:
        state = runner.step(runner.step(runner.start()))
        runner.dispatch(state, Episode())
        with pytest.raises(ConfigError, match="edit of an outdated one"):
            runner.step(edit(state))


@pytest.mark.filterwarnings("error")
def test_editing_the_latest_state_is_allowed_and_so_is_dropping_one_that_did_not_change(tmp_path):
    with Toy(tmp_path, policies.keep_milestones(EACH)).runner as runner:
        state = runner.step(runner.start())
        runner.dispatch(state, Episode())
        state = runner.dispatch(state.with_slot("a", 1), ft.EpochEnded())
        state = runner.step(attrs.evolve(state, epoch=0).hold("keep_milestones", []))
    assert (state.slots, state.epoch, kept(tmp_path)) == ({"a": 1}, 0, ["step-00000002"])


def test_the_runner_has_the_current_state(tmp_path):
    runner = ft.Runner(policies.stop_after(steps=3), tmp_path, trackers=[])
    with pytest.raises(ConfigError, match=r"once start\(\)"):
        runner.state  # noqa: B018
    steps = []
    with runner:
        final = ft.fit(runner, ft.Feed([1, 2]), lambda batch: steps.append(runner.state.step))
    assert (steps, runner.state) == ([0, 1, 2], final)


@attrs.frozen
class EvaluateOnTest(ft.Evaluate):
    pass


@attrs.frozen
class SaveAndUpload(ft.Save):
    pass


def test_a_subclass_of_a_built_in_effect_reaches_its_handler(tmp_path):
    seen = []
    handlers = dict.fromkeys([EvaluateOnTest, SaveAndUpload], lambda effect, _: seen.append(effect))
    requests = [policies.request(EACH, each) for each in (EvaluateOnTest(), SaveAndUpload())]
    state = Toy(tmp_path / "a", *requests, handlers=handlers).run(1)
    assert seen == [EvaluateOnTest(), SaveAndUpload()]
    assert (state.evaluations, kept(tmp_path / "a")) == (0, ["step-00000001"])
    with pytest.raises(EffectError, match=r"handlers={EvaluateOnTest"):
        Toy(tmp_path / "b", requests[0]).run(1)


@pytest.mark.parametrize("effect", [ft.Evaluate(), core.RestoreBest("a"), core.RemoveCheckpoints()])
def test_a_request_that_an_interruption_rules_out_is_named(effect):
    with pytest.warns(UserWarning, match=f"{type(effect).__name__}.* is refused.*interrupted"):
        simulate(policies.request(on(ft.RunEnded), effect), steps=2, events={1: ft.Interrupted()})


def test_a_second_evaluation_of_one_event_is_named():
    again = policies.request(on(ft.Evaluated), ft.Evaluate())
    with pytest.warns(UserWarning, match="gets no second one"):
        run = simulate(ft.chain(policies.evaluate(EACH), again), [{"a": 1}])
    assert run.state.evaluations == 1


def test_a_save_that_answers_a_removal_is_carried_out():
    policy = ft.chain(
        policies.keep_milestones(on(core.CheckpointsRemoved)),
        policies.remove_checkpoints(keep_best=False),
        policies.stop_after(steps=2),
    )
    assert simulate(policy).checkpoints == ["step-00000002"]


def play(folder, until, *, before_step):
    def count(state, event):
        return state.with_slot("n", state.slot("n", 0) + isinstance(event, Episode)), ()

    toy = Toy(folder, count, policies.keep_latest(ft.every(steps=5)))
    with toy.runner as runner:
        state = runner.start()
        while state.step < until:
            if before_step:
                state = runner.step(runner.dispatch(state, Episode()))
            else:
                state = runner.dispatch(runner.step(state), Episode())
        toy.interrupt_an_update()
    return state.slot("n")


def test_an_event_that_followed_the_checkpoint_is_dispatched_again(tmp_path):
    play(tmp_path, 7, before_step=False)
    for _ in range(2):  # also when the resumed run breaks off before it saves
        assert play(tmp_path, 8, before_step=False) == 8


@pytest.mark.filterwarnings("error")
def test_an_event_that_the_resumed_loop_dispatches_again_is_no_loss(tmp_path):
    play(tmp_path, 7, before_step=True)
    assert play(tmp_path, 10, before_step=True) == 10
