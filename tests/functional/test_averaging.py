import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import functrain as ft
from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import DataError, MetricError
from tests.functional.models import (
    assert_close,
    assert_matches,
    column,
    cross_entropy,
    mean_output,
    problem,
    scalar_model,
    start,
)
from tests.functional.tokens import MASKED, masked_loss, tokens


@settings(max_examples=20, deadline=None, derandomize=True)
@given(cuts=st.lists(st.integers(0, 8), max_size=4), members=st.sampled_from([None, 2]))
def test_any_split_of_a_batch_gives_the_whole_batchs_step(cuts, members):
    def loss_fn(model, batch):
        return cross_entropy(model, batch), {"first": batch[0][:, 0].mean()}

    model, ((x, y), *_) = problem()
    optimizer = fn.chain(fn.clip_by_global_norm(0.1), fn.sgd(momentum=0.9))
    step, carry = start(model, loss_fn, optimizer, members)
    parts = zip(x.tensor_split(sorted(cuts)), y.tensor_split(sorted(cuts)), strict=True)
    assert_close(step(carry, MicroBatches(parts), 0.1), step(carry, (x, y), 0.1), 1e-12)


def test_tokens_weigh_the_same_in_any_micro_batch_and_a_masked_one_adds_nothing():
    step, carry = start(scalar_model(1.0), masked_loss, count=tokens)
    carry, metrics = step(carry, MicroBatches([column(4), MASKED, column(0, 0, 0)]), 0.25)
    assert (metrics["loss"].item(), carry.params["weight"].item()) == (1.0, 0.75)


def test_members_with_their_own_batches_have_their_own_counts():
    step, stack = start(
        scalar_model(1.0), masked_loss, members=3, stacked_batches=True, count=tokens
    )
    first = torch.stack([column(4, -1), MASKED, MASKED])
    second = torch.stack([column(1, 1), column(6, -1), MASKED])
    stack, metrics = step(stack, MicroBatches([first, second]), 1.0)
    assert metrics["loss"].tolist() == [2, 6, 0]
    assert stack.params["weight"].flatten().tolist() == [-1, -5, 1]


@pytest.mark.parametrize(
    "batch", [MASKED, MicroBatches([column(4), MASKED, column(1, 2, 7), column(9)], fillers=1)]
)
def test_the_pure_and_the_ordinary_step_agree(batch):
    model = scalar_model(1.0)
    step, carry = start(model, masked_loss, fn.sgd(momentum=0.9), count=tokens)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    ordinary = ft.train_step(model, masked_loss, optimizer, count=tokens)
    for each in (column(1), batch):
        carry, metrics = step(carry, each, 0.1)
        expected = ordinary(each)
        assert metrics["loss"].item() == pytest.approx(expected["loss"].item())
        assert metrics.get("skipped") == expected.get("skipped")
    assert_matches(carry, model)


def test_batch_norm_sees_each_micro_batch_in_turn_but_no_filler():
    step, carry = start(nn.BatchNorm1d(1).double(), mean_output)
    batches = MicroBatches([column(1, 3), column(9, 11), column(torch.nan, 0)], fillers=1)
    carry, metrics = step(carry, batches, 0.1)
    assert carry.buffers["running_mean"].item() == pytest.approx(0.9 * 0.2 + 1.0)
    assert carry.buffers["num_batches_tracked"].item() == 2
    assert metrics["loss"].item() == pytest.approx(0)


def test_each_micro_batch_has_its_own_dropout_mask():
    masks = []

    def loss_fn(model, x):
        masks.append(tuple(nn.functional.dropout(torch.ones(64)).tolist()))
        return mean_output(model, x)

    step, carry = start(scalar_model(), loss_fn)
    for _ in range(2):
        carry, _ = step(carry, MicroBatches([column(1)] * 2), 0.1)
    assert len(set(masks)) == 4


def test_micro_batches_that_report_different_metrics_are_refused():
    step, carry = start(scalar_model(), lambda model, x: (model(x).mean(), {f"n{len(x)}": 1}))
    with pytest.raises(MetricError, match=r"'n1'.*'n2'"):
        step(carry, MicroBatches([column(1), column(1, 2)]), 0.1)


@pytest.mark.parametrize("count", [-1, float("nan"), None, torch.ones(2)])
def test_a_count_that_is_not_a_size_is_refused(count):
    step, carry = start(scalar_model(), mean_output, count=lambda batch: count)
    with pytest.raises(DataError, match="count= must return one number"):
        step(carry, column(1), 0.1)
