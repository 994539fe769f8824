"""`Count` in pure steps."""

import pytest
import torch

import functrain as ft
from functrain import Count
from functrain import functional as fn
from functrain.errors import MetricError
from tests.functional.models import column, scalar_model, start

LARGE = 2**40 + 1  # which float32 would round


def loss_fn(model, batch):
    counts = {"positive": Count((batch > 0).sum()), "rows": Count(len(batch) * LARGE)}
    return model(batch).mean(), counts


def counts_in(metrics):
    return {name: each.value for name, each in metrics.items() if isinstance(each, Count)}


@pytest.mark.parametrize("compile", [False, True])
def test_counts_are_host_integers_summed_over_the_real_micro_batches(compile, traced):
    step, carry = start(scalar_model(), loss_fn, compile=compile)
    group = ft.MicroBatches([column(1, -1), column(2, 3), column(4, 5)], fillers=1)
    lone, summed = (counts_in(step(carry, batch, 0.1)[1]) for batch in (group[0], group))
    assert (lone, summed) == (
        {"positive": 1, "rows": 2 * LARGE},
        {"positive": 3, "rows": 4 * LARGE},
    )
    assert {type(each) for each in (*lone.values(), *summed.values())} == {int}


def test_an_update_that_is_skipped_for_having_no_weight_still_counts():
    step, carry = start(scalar_model(), loss_fn, count=lambda batch: 0)
    _, metrics = step(carry, column(1, 2), 0.1)
    assert (metrics["skipped"].item(), metrics["positive"]) == (1, Count(2))


def test_each_member_of_a_stack_has_its_own_count_and_a_run_goes_by_the_first(tmp_path):
    model = scalar_model()
    step, carries = start(model, loss_fn, members=2, stacked_batches=True)
    batch = torch.stack([column(1, -1, -1), column(1, 2, 3)])
    assert step(carries, batch, 0.1)[1]["positive"].value.tolist() == [1, 3]
    holder = fn.Holder(model, carries, step, lr=0.1)
    policy = ft.policies.stop_after(3, of="positive")
    with ft.Runner(policy, tmp_path, objects=holder.objects, trackers=[]) as runner:
        state = ft.fit(runner, ft.Feed([batch] * 2, accumulate=2), holder.step)
    assert (state.step, state.counts["rows"]) == (2, 12 * LARGE)
    assert [state.counts[f"positive{member}"] for member in ("", "/0", "/1")] == [4, 4, 12]


def test_a_count_of_several_numbers_is_refused():
    step, carry = start(scalar_model(), lambda model, x: (model(x).mean(), {"n": Count(x > 0)}))
    with pytest.raises(MetricError, match=r"(?s)'n' must be one whole number.*\.sum\(\)"):
        step(carry, column(1, 2), 0.1)
