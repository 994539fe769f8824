from collections import Counter
from functools import partial
from random import Random

import attrs
import pytest

import functrain as ft
from functrain import every, history, policies, schedules
from functrain.errors import ConfigError
from functrain.testing import BrokenLaw, check_laws, simulate
from tests import chains
from tests.chains import always

LOSS = ft.Monitor("val/loss", mode="min")


class Spy:
    """Declares what it is told to, and notes every call all the same."""

    def __init__(self, **declared):
        self.declaration, self.calls = ft.Declaration(**declared), []

    def __call__(self, state, event):
        self.calls.append((type(event).__name__, state.step))
        return state, ()


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        (every(steps=8), [8, 16]),
        (every(steps=8) | every(steps=5).after(steps=11), [8, 15, 16, 20]),
        (every(steps=3).until(steps=7), [3, 6]),
        (every(steps=4).after(epochs=1), [12, 16, 20]),
        (every(seconds=13), [7, 13, 20]),
        (every(steps=1).after(seconds=37), [19, 20]),
    ],
)
def test_a_policy_is_not_called_before_its_trigger_is_due(trigger, steps):
    spy = Spy(events=(), triggers=[trigger])
    simulate(spy, steps=20, steps_per_epoch=10, seconds_per_step=2)
    assert spy.calls == [("StepEnded", step) for step in steps]


def test_a_policy_is_called_for_the_events_that_it_names_also_inside_when():
    spy = Spy(events=[ft.EpochEnded])
    simulate(policies.when(always, ft.chain(spy)), steps=4, steps_per_epoch=2)
    assert spy.calls == [("EpochEnded", 2), ("EpochEnded", 4)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(150))
def test_calling_every_policy_on_every_event_changes_nothing(seed):
    random = Random(seed)
    members = chains.members(random, (*chains.UNITS, "seconds"))
    scores, losses, events = chains.results(random)
    options = {
        "steps_per_epoch": random.randint(2, 7),
        "seconds_per_step": random.choice([0, 0.1, 0.7, 1, 3]),
        "sync_every": random.choice([1, 4]),
    }

    def outcome(members):
        try:
            given = {"losses": losses, "events": events, "auto_evaluate": False}
            run = simulate(ft.chain(*members), scores, **given, **options)
        except ft.errors.CheckpointError as error:  # no score was finite
            return str(error)
        return run.history, run.checkpoints

    assert outcome(members) == outcome(map(partial, members))


def test_a_loop_that_turns_the_clock_back_misses_no_trigger(tmp_path):
    spy = Spy(events=(), triggers=[every(steps=1).until(seconds=1000)])
    with ft.Runner(spy, tmp_path, trackers=[]) as runner:
        state = runner.step(attrs.evolve(runner.start(), elapsed=2000.0))
        runner.step(attrs.evolve(runner.step(state), elapsed=0.0))
        assert spy.calls == [("StepEnded", 3)]


def test_combinators_pass_a_declaration_on():
    inner = ft.chain(
        policies.evaluate(every(epochs=1)),
        policies.early_stop(LOSS, patience=2),
        policies.stop_after(steps=9, epochs=4),
    )
    declared = ft.declaration_of(
        ft.chain(policies.when(always, inner), policies.stop_after(steps=7))
    )
    assert (declared.evaluates, declared.monitors) == (True, (LOSS,))
    assert declared.limits == {"steps": 7, "epochs": 4}
    assert declared.memory == ("evaluate", "early_stop/val/loss")


def test_a_plain_function_needs_every_event_and_may_evaluate():
    declared = ft.declaration_of(ft.chain(policies.keep_top_k(LOSS), lambda s, e: (s, ())))
    assert (declared.events, declared.evaluates) == (None, None)


def test_users_attributes_mean_nothing_and_a_forwarding_wrapper_sees_every_event():
    class Wrapper:
        _memory, _ignores = {"a": 1}, (ft.StepEnded,)

        def __init__(self):
            self.inner, self.seen = policies.keep_top_k(LOSS), Counter()

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __call__(self, state, event):
            self.seen[type(event)] += 1
            return self.inner(state, event)

    first, second = Wrapper(), Wrapper()
    assert simulate(ft.chain(first, second), [3, 2]).state.best[LOSS.name].value == 2
    assert first.seen[ft.StepEnded] == 2


def test_users_rivals_are_refused_as_built_ins_are():
    with pytest.raises(ConfigError, match="both manage 'mine'"):
        ft.chain(Spy(memory=["mine"]), Spy(memory=["mine"]))


def test_a_wrapped_rival_that_shares_a_memory_is_refused():
    wrapped = policies.when(always, policies.early_stop(LOSS, patience=9))
    with pytest.raises(ConfigError, match="memory 'early_stop/val/loss'"):
        simulate(ft.chain(policies.early_stop(LOSS, patience=4), wrapped), [1, 2])


@pytest.mark.filterwarnings("error")
def test_a_wrapped_schedule_overrides_another_without_a_word():
    first, second = (policies.follow_schedule(schedules.constant(value=v)) for v in (1.0, 0.5))
    policy = ft.chain(first, policies.when(lambda state, event: state.step >= 2, second))
    assert simulate(policy, steps=4).rates == [1.0, 1.0, 0.5, 0.5]


def test_a_declared_monitor_tells_replay_which_rows_are_evaluations(tmp_path):
    def stop_below_one(state, event):
        return state.stop("good", "below 1") if event.metrics["bleu"] < 1 else state, ()

    (tmp_path / "log.csv").write_text("step,loss,bleu\n1,5,\n2,4,3\n3,3,\n4,2,0.5\n5,1,2\n")
    declared = ft.Declaration(events=[ft.Evaluated], monitors=[ft.Monitor("bleu", mode="min")])
    assert history.replay(ft.declare(stop_below_one, declared), tmp_path).stopped_step == 4


def test_acting_on_an_undeclared_event_breaks_a_law():
    class Modest:
        declaration = ft.Declaration(events=[ft.Evaluated])

        def __call__(self, state, event):
            return state, [ft.Log(state.step, {"a": 1})] if isinstance(event, ft.EpochEnded) else []

    with pytest.raises(BrokenLaw, match="'declares what it needs'") as broken:
        check_laws(Modest())
    assert broken.value.events == [ft.RunStarted(), ft.EpochEnded()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "mine"}, r"takes lists, as in \['mine'\]"),
        ({"events": ft.Evaluated}, "takes lists"),
        ({"events": [ft.EpochEnded()]}, "must be classes"),
        ({"triggers": [100]}, "trigger must be"),
        ({"monitors": ["val/loss"]}, "must be a Monitor"),
        ({"limits": {"step": 5}}, "a unit in limits"),
        ({"evaluates": "yes"}, "evaluates must be"),
    ],
)
def test_a_wrong_declaration_fails_where_it_is_written(arguments, message):
    with pytest.raises(ConfigError, match=message):
        ft.Declaration(**arguments)


def test_triggers_count_evaluations_and_make_exceptions():
    third = every(evaluations=3).unless(lambda state, event: state.step == 6)
    policy = ft.chain(policies.keep_milestones(third), policies.early_stop(LOSS, patience=99))
    assert simulate(policy, range(10)).checkpoint_steps == [3, 9]
    logged = simulate(ft.chain(policy, policies.log_metrics(third)), range(10), losses=range(10))
    assert logged.logs["train/loss"] == {3: 1, 9: 5.5}
    with pytest.raises(ConfigError, match="waits for an evaluation"):
        policies.evaluate(third)
