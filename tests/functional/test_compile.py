"""Compiling takes seconds, so the tests of when it happens trace for real and skip Inductor."""

import copy
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn, optim

from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import DataError, FunctrainError
from tests.functional.models import (
    assert_close,
    assert_equal,
    assert_matches,
    column,
    mean_output,
    problem,
    run,
    scalar_model,
    start,
    train_with_torch,
)
from tests.functional.tokens import MASKED, masked_loss, tokens


def falling(index):
    return 0.01 * (1 - index / 200)


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        ("mlp", None),
        pytest.param("convnet", None, marks=pytest.mark.long),
        pytest.param("convnet", 2, marks=pytest.mark.long),
        pytest.param("transformer", None, marks=pytest.mark.long),
    ],
)
def test_one_graph_matches_torch_for_a_hundred_steps_at_changing_rates(kind, members, compiled):
    if kind == "transformer" and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 cannot compile the backward pass of attention in float64")
    model, batches = problem(kind, steps=100)
    optimizer = fn.chain(fn.clip_by_global_norm(0.7), fn.adamw())
    step, first = start(model, optimizer=optimizer, members=members, compile=True)
    before = copy.deepcopy((first, model.state_dict(), torch.get_rng_state()))
    carry = run(step, first, batches, falling)
    assert len(compiled) == 1
    assert_equal((first, model.state_dict(), torch.get_rng_state()), before)
    expected = train_with_torch(
        model,
        lambda model: optim.AdamW(model.parameters()),
        batches,
        falling,
        before=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.7),
    )
    assert_matches(fn.unstack(carry)[1] if members else carry, expected)


@pytest.mark.long
def test_compiled_dropout_follows_the_key_and_differs_between_members():
    def loss_fn(model, x):
        return nn.functional.dropout(model(x), 0.5).mean()

    step, stack = start(scalar_model(1.0), loss_fn, members=2, compile=True)
    batch = torch.rand(64, 1, dtype=torch.float64)
    state = torch.get_rng_state()
    after, first = step(stack, batch, 0.0)
    assert_equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert_equal(step(stack, batch, 0.0), (after, first))
    assert len({*first["loss"].tolist(), *step(after, batch, 0.0)[1]["loss"].tolist()}) == 4
    # The loss is linear in the weight, so its gradient equals it only under the same mask.
    assert_close(1 - step(stack, batch, 1.0)[0].params["weight"].flatten(), first["loss"])


@pytest.mark.long
def test_a_tensor_from_outside_is_read_at_every_step_and_frozen_weights_pass_through(compiled):
    teacher = scalar_model(1.0)
    model = nn.Sequential(scalar_model(1.0).requires_grad_(False), scalar_model())
    step, carry = start(model, lambda model, x: (model(x) * teacher(x)).mean(), compile=True)
    for weight in (1.0, 10.0):
        nn.init.constant_(teacher.weight, weight)
        carry, _ = step(carry, column(1), 1.0)
    assert [param.item() for param in carry.params.values()] == [1, -11]
    assert len(compiled) == 1
    assert not carry.params["1.weight"].requires_grad


def test_every_rule_traces_to_what_it_computes_eagerly(traced):
    model, batches = problem(steps=5)
    sgd = fn.sgd(momentum=0.9, nesterov=True, weight_decay=0.1)
    optimizer = fn.chain(fn.clip_by_value(0.05), sgd, fn.ema(0.9, start_step=2))
    carry = run(*start(model, optimizer=optimizer, compile=True), batches, falling)
    assert_close(carry, run(*start(model, optimizer=optimizer), batches, falling))
    assert len(traced) == 1


def test_any_number_of_micro_batches_needs_two_graphs(traced):
    step, carry = start(scalar_model(1.0), masked_loss, count=tokens, compile=True)
    for repeats in (1, 3):
        batches = MicroBatches([column(4, -1), MASKED, column(0, 0), column(0, -1)] * repeats)
        after, metrics = step(carry, batches, 0.25)
        assert (metrics["loss"].item(), after.params["weight"].item()) == (1.0, 0.75)
    assert len(traced) == 2


def test_each_dtype_and_a_single_row_are_compiled_once(traced):
    step, carry = start(scalar_model(1.0), lambda m, x: m(x.double()).mean(), compile=True)
    batches = [column(1, 3), column(5), column(1, 3).float()] * 2
    assert [step(carry, batch, 0.1)[1]["loss"].item() for batch in batches] == [2, 5, 2] * 2
    assert len(traced) == 3


def test_a_batch_of_another_structure_gets_a_graph_of_its_own(traced):
    def loss_fn(model, batch):
        scale = batch.get("scale")
        return model(batch["x"]).mean() * (1 if scale is None else scale)

    step, carry = start(scalar_model(1.0), loss_fn, compile=True)
    x, three = column(2), torch.tensor(3.0)
    batches = [{"x": x}, *({"x": x, "scale": scale} for scale in (three, None, 5, 7))] * 2
    assert [step(carry, batch, 0.1)[1]["loss"].item() for batch in batches] == [2, 6, 2, 10, 14] * 2
    assert len(traced) == 4  # Without a scale, and with None for one, the graph is the same.


def test_a_tensor_given_twice_is_not_taken_for_one_input(traced):
    step, carry = start(scalar_model(1.0), lambda m, b: (m(b[0]) - b[1]).mean(), compile=True)
    same = column(1)
    batches = [(same, same), (column(5), column(2)), (same, same)]
    assert [step(carry, batch, 0.1)[1]["loss"].item() for batch in batches] == [0, 3, 0]
    assert len(traced) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.long
def test_a_transformers_model_trains_as_under_torch_with_one_graph(traced):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    batches = [
        transformers.BatchEncoding({"input_ids": ids, "labels": ids})
        for ids in torch.randint(20, (3, 2, 6))
    ]

    def loss_fn(model, batch):
        return model(**batch).loss

    carry = run(*start(model, loss_fn, compile=True), batches, 0.1)
    expected = train_with_torch(model, lambda m: optim.SGD(m.parameters()), batches, 0.1, loss_fn)
    assert_matches(carry, expected, 1e-6)
    assert len(traced) == 1


def test_an_lstm_traces_to_what_it_computes_eagerly(traced):
    model, batches = nn.LSTM(2, 2), [torch.randn(3, 2)] * 2
    eager, compiled = (
        run(*start(model, lambda m, x: m(x)[0].mean(), compile=flag), batches, 0.1)
        for flag in (False, True)
    )
    assert_close(compiled, eager, 1e-6)
    assert torch.backends.mkldnn.enabled


@dataclass
class Sample:
    fields: UserDict
    scale: int


def test_dataclasses_and_mappings_in_a_batch_are_read_at_every_step(traced):
    def loss_fn(model, batch):
        return batch.scale * model(batch.fields["x"]).mean()

    step, carry = start(scalar_model(1.0), loss_fn, compile=True)
    batches = [Sample(UserDict(x=column(x)), scale) for x, scale in [(1, 2), (3, 2), (3, 5)]]
    assert [step(carry, batch, 0.1)[1]["loss"].item() for batch in batches] == [2, 6, 15]
    assert len(traced) == 2


def test_compiling_again_and_again_draws_a_warning(traced):
    step, carry = start(scalar_model(), lambda m, b: b[1] * m(b[0]).mean(), compile=True)
    with pytest.warns(RuntimeWarning, match="traced 8 times.*other Python values"):
        run(step, carry, [(column(1), index / 10) for index in range(8)], 0.1)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, x: m(x if x > 0 else -x).mean(), "needs one graph"),
        (lambda m, x: m(x)[x > 0].mean(), "needs one graph"),
        (lambda m, x: m(x).mean() * x.item(), "needs one graph"),
        (lambda m, x: (m(x).mean(), {"x": x.item()}), "keep metric 'x' a tensor"),
    ],
)
def test_a_loss_that_needs_a_tensors_value_is_refused(loss_fn, message):
    step, carry = start(scalar_model(), loss_fn, compile=True)
    with pytest.raises(FunctrainError, match=message):
        step(carry, column(1), 0.1)


def test_a_batch_that_a_graph_cannot_see_into_is_refused():
    step, carry = start(scalar_model(), lambda m, x: m(torch.tensor(x)).mean(), compile=True)
    with pytest.raises(DataError, match="holds a ndarray"):
        step(carry, np.ones((1, 1)), 0.1)


@pytest.mark.parametrize("members", [None, 2])
def test_products_that_a_graph_turns_around_give_the_same_step(members, traced):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3), nn.Flatten(0))
    eager, compiled = (
        run(*start(model, lambda m, x: m(x).sin().mean(), members=members, compile=flag), [x], 1.0)
        for x in [torch.randn(20, 16)]
        for flag in (False, True)
    )
    assert_close(compiled, eager, 1e-6)
    assert "contiguous_format" in traced[0].code


def test_a_compiled_step_goes_on_checking_what_it_is_given(traced):
    model = nn.Sequential(scalar_model())
    step, carry = start(model, mean_output, compile=True)
    carry = run(step, carry, [column(1)] * 2, 1.0)
    assert step(carry, MicroBatches([column(1), column(3)]), 1.0)[0].params["0.weight"] == -4
    with pytest.raises(FunctrainError, match="at least 0"):
        step(carry, column(1), -1.0)
    with pytest.raises(FunctrainError, match="expected a Carry"):
        step(tuple(carry), column(1), 1.0)
    model[0] = scalar_model()
    with pytest.raises(FunctrainError, match="since this step was built"):
        step(carry, column(1), 1.0)


@pytest.mark.long
def test_a_label_out_of_range_raises_from_a_compiled_step():
    step, carry = start(nn.Linear(1, 2), compile=True)
    with pytest.raises(RuntimeError, match="out of bounds"):
        step(carry, (torch.ones(1, 1), torch.tensor([2])), 0.1)
