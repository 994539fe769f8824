import pytest
from matplotlib import pyplot

import functrain as ft
from functrain import policies
from tests.toy import Toy

EACH_STEP = ft.every(steps=1)


def test_logs_come_in_the_order_of_their_steps_though_metrics_come_late(tmp_path):
    chain = policies.log_metrics(EACH_STEP), policies.log_statistics(ft.every(steps=3))
    toy = Toy(tmp_path, *chain, policies.keep_latest(ft.every(steps=13)), sync_every=10)
    toy.run(25, after_step=lambda state: toy.runner.log({"mine": state.step}))
    steps = [step for step, _, _ in toy.logged]
    assert steps == sorted(steps)
    for name in ("mine", "train/loss"):
        assert [step for step, each, _ in toy.logged if each == name] == list(range(1, 26))


def test_a_log_waits_only_for_metrics_that_are_still_to_come(tmp_path):
    def by_tokens(state, event):
        is_step = isinstance(event, ft.StepEnded)
        return state, [ft.Log(1000 * state.step, {"far": 1})] if is_step else []

    def log(state):
        toy.runner.log({"mine": 1})
        arrived.append(len(toy.logged))

    arrived, toy = [], Toy(tmp_path, by_tokens, sync_every=2)
    toy.run(4, after_step=log)
    assert arrived == [0, 4, 4, 8]


def test_an_exception_loses_no_waiting_log(tmp_path):
    def log_and_fail(state):
        toy.runner.log({"clue": 7})
        raise MemoryError

    toy = Toy(tmp_path, sync_every=10)
    with pytest.raises(MemoryError):
        toy.run(1, after_step=log_and_fail)
    assert toy.logged == [(1, "clue", 7)]


def test_a_waiting_figure_is_what_it_was_when_it_was_logged(tmp_path):
    def draw(state):
        pyplot.title(f"step {state.step}")
        toy.runner.log({"plot": pyplot.gcf()})
        assert pyplot.gcf() is figure

    figure, toy = pyplot.figure(), Toy(tmp_path, sync_every=10)
    toy.run(2, after_step=draw)
    pyplot.close(figure)
    assert [plot.axes[0].get_title() for _, _, plot in toy.logged] == ["step 1", "step 2"]
