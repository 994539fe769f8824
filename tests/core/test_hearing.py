import pytest

import functrain as ft
from functrain import chain
from functrain import policies as p
from functrain.core.foresight import unheard_monitors

TICK = ft.every(steps=1)
VAL, BENCH, ALL = (p.evaluate(TICK, name=name) for name in ("val", "bench", None))
KEEP = p.keep_top_k(ft.Monitor("bench/score", mode="max"))


def undeclared(state, event):
    return state, ()


@pytest.mark.parametrize(
    ("policy", "stages"),
    [
        (KEEP, [None]),
        (chain(KEEP, VAL), [None]),
        (chain(KEEP, BENCH), []),
        (chain(KEEP, VAL, ALL), []),
        (chain(KEEP, VAL, undeclared), []),
        (chain(KEEP, p.stages({"a": VAL})), [None]),
        (chain(KEEP, p.stages({"a": VAL, "b": BENCH})), []),
        (chain(BENCH, p.stages({"a": VAL, "b": KEEP})), []),
        (p.stages({"a": BENCH, "b": KEEP, "c": chain(KEEP, VAL)}), ["b", "c"]),
        (p.stages({"a": VAL, "b": chain(KEEP, VAL, ALL)}), []),
    ],
)
def test_a_monitor_is_unheard_where_nothing_asks_for_its_evaluation(policy, stages):
    for wrapped in (policy, p.when(TICK, policy), ft.declare(chain(policy), ft.Declaration())):
        assert unheard_monitors(wrapped) == [("bench/score", stage) for stage in stages]
