"""`Aux`, and updates that are skipped."""

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import functional as fn
from functrain.errors import MetricError
from tests.functional.models import (
    assert_close,
    assert_equal,
    column,
    mean_output,
    problem,
    run,
    scalar_model,
    start,
    weights,
)


def with_outputs(model, x):
    outputs = model(x)
    tree = {"outputs": outputs, "more": (x > 1, "text", None), "weight": model.weight}
    return outputs.mean(), {"seen": {"all": fn.Aux(tree)}}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("compile", [False, True])
def test_any_tree_comes_back_detached_and_as_it_was(compile, donate, traced):
    step, carry = start(scalar_model(4.0), with_outputs, compile=compile, donate=donate)
    found = []
    for _ in range(3):
        carry, metrics = step(carry, column(1, 3), 0.5)
        found.append(metrics["seen/all"].value)
    assert_equal([each["outputs"] for each in found], [column(w, 3 * w) for w in (4, 3, 2)])
    assert [each["weight"].item() for each in found] == [4, 3, 2]
    flags, *others = found[2]["more"]
    assert (flags.tolist(), others) == ([[False], [True]], ["text", None])
    assert not found[2]["outputs"].requires_grad


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("fillers", "expected"), [(0, [[2], [4, 6]]), (1, [[2]]), (2, [])], ids=["0", "1", "2"]
)
def test_micro_batches_give_a_list_without_the_fillers(fillers, expected, compile, traced):
    step, carry = start(scalar_model(2.0), with_outputs, compile=compile)
    _, metrics = step(carry, ft.MicroBatches([column(1), column(2, 3)], fillers), 0.1)
    assert [each["outputs"].flatten().tolist() for each in metrics["seen/all"].value] == expected


def test_a_stack_and_a_scan_each_add_a_dimension():
    step, stack = start(scalar_model(4.0), with_outputs, members=2)
    _, metrics = fn.scan(step)(stack, column(1, 1, 1)[:, None], [[1.0, 2.0]] * 3)
    assert metrics["seen/all"].value["outputs"][..., 0, 0].tolist() == [[4, 4], [3, 2], [2, 0]]


def test_an_object_that_may_hide_tensors_is_refused():
    step, carry = start(scalar_model(), lambda m, x: (m(x).mean(), {"it": fn.Aux([object()])}))
    with pytest.raises(MetricError, match="the metric 'it' holds a object"):
        step(carry, column(1), 0.1)


OPTIMIZER = fn.chain(fn.clip_by_value(1.0), fn.adamw(), fn.ema(0.9))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"donate": True}], ids=str)
def test_a_run_with_a_nan_batch_ends_as_one_without_it(options, accumulate, traced):
    model, batches = problem("convnet", steps=3)
    batches.insert(1, (batches[0][0] * torch.nan, batches[0][1]))
    if accumulate:
        batches = [ft.MicroBatches([batch, batches[0]]) for batch in batches]
    step, carry = start(model, optimizer=fn.skip_nonfinite(OPTIMIZER), **options)
    skipped = []
    for batch in batches:
        carry, metrics = step(carry, batch, 0.1)
        skipped.append(metrics["skipped"].item())
    expected = run(*start(model, optimizer=OPTIMIZER), [batches[0], *batches[2:]], 0.1)
    assert skipped == [0, 1, 0, 0]
    assert_close(carry[:3], expected[:3])


def test_each_member_skips_by_itself():
    optimizer = fn.skip_nonfinite(fn.sgd(momentum=0.5))
    step, stack = start(scalar_model(), mean_output, optimizer, members=2, stacked_batches=True)
    stack, metrics = step(stack, column(torch.inf, 1)[:, None], 1.0)
    assert (weights(stack), metrics["skipped"].tolist()) == ([0, -1], [1, 0])
    assert stack.opt_state["sgd"]["velocity"]["weight"].flatten().tolist() == [0, 1]


def test_a_chain_skips_as_a_whole_and_takes_up_a_state_from_before():
    model, links = nn.Linear(1, 1), (fn.adam(), fn.ema(0.5))
    carry = fn.init(model, fn.chain(*links), seed=0)
    carry = fn.apply_gradients(fn.chain(*links), carry, {"bias": torch.ones(1)}, 0.1)
    optimizer = fn.chain(fn.skip_nonfinite(links[0]), links[1])
    assert_equal(fn.apply_gradients(optimizer, carry, {"bias": torch.tensor([1e30])}, 0.1), carry)
