"""Slips that are easy to make with the toolkit, and what becomes of each."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

import functrain as ft
from functrain import history, policies
from functrain.core import hold_best, hold_next, hold_top_k, observe, set_rate
from functrain.errors import ConfigError
from functrain.testing import check_laws, simulate
from tests.toy import Toy

LOSS = ft.Monitor("loss", mode="min")


def test_a_second_holder_of_a_table_adds_no_row():
    def mine(state, event):
        return hold_top_k(LOSS, *observe(LOSS, state, event), k=3)

    run = simulate(ft.chain(mine, policies.keep_top_k(LOSS, k=3)), [0.9, 0.4, 0.6, 0.3, 0.7])
    assert [row.step for row in run.state.top_k["loss"]] == [4, 2, 3]


def test_dropping_the_state_of_observe_is_an_error():
    def careless(state, event):
        return hold_best(LOSS, state, observe(LOSS, state, event)[1])

    with pytest.raises(ConfigError, match="Keep the state that observe returns"):
        simulate(careless, [{"loss": 1}])


def test_a_transition_in_the_place_of_effects_is_an_error():
    with pytest.raises(ConfigError, match="a state among its effects"):
        simulate(lambda state, event: (state, hold_next(state, "mine")), steps=1)


def test_a_declaration_that_could_never_hear_its_monitor_is_refused():
    with pytest.raises(ConfigError, match="needs Evaluated"):
        ft.Declaration(events=[ft.EpochEnded], monitors=[LOSS])
    with pytest.raises(ConfigError, match="classes of events"):
        ft.Declaration(events=[ft.Save])


def test_declaring_a_chain_keeps_what_its_members_say():
    inner = ft.chain(policies.stop_after(steps=5), policies.evaluate(ft.every(steps=2)))
    declared = ft.declaration_of(ft.declare(inner, ft.Declaration(memory=["mine"])))
    assert (declared.limits, declared.evaluates, declared.memory[0]) == ({"steps": 5}, True, "mine")


def test_a_rate_that_is_set_only_at_the_start_obeys_the_laws():
    def constant(state, event):
        return set_rate(state, 0.1) if isinstance(event, ft.RunStarted) else (state, ())

    check_laws(ft.chain(constant, policies.reduce_on_plateau(LOSS, patience=1)), runs=2)


def test_a_trigger_until_two_evaluations_asks_for_two():
    policy = policies.evaluate(ft.every(steps=2).until(evaluations=2))
    assert simulate(policy, [{"loss": 1}] * 9, steps=9).state.evaluations == 2


class Place(NamedTuple):
    step: int


@dataclass
class Collapsed:
    dims: list[int]
    since: Place


def test_replay_gives_an_events_fields_their_types(tmp_path):
    event = Collapsed([0], Place(3))
    with Toy(tmp_path).runner as runner:
        runner.dispatch(runner.start(), event)
    *_, replayed = history.read(tmp_path, event_types=[Collapsed]).events()
    assert (replayed, replayed.since.step) == (event, 3)
