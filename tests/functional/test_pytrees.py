"""Optimizers by themselves, on trees that are no model's."""

from typing import NamedTuple

import optree
import pytest
import torch
from torch import nn, optim

from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import assert_close, assert_equal


class Layer(NamedTuple):
    kernel: torch.Tensor
    bias: torch.Tensor | None


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


TREES = {
    "nested": lambda: {
        "layers": [Layer(draw(3, 2), draw(2)), Layer(draw(2, 2), None)],
        "t": draw(),
    },
    "list": lambda: [draw(2), draw(3)],
    "one tensor": lambda: draw(2, 2),
    "numbers for keys": lambda: {2: draw(2), 1: draw(3)},
    "parameters": lambda: dict(nn.Linear(2, 2).double().named_parameters()),
}


@pytest.mark.parametrize("name", TREES)
def test_clipped_adamw_on_any_tree_matches_torch(name):
    torch.manual_seed(0)
    params = TREES[name]()
    theirs = [each.detach().clone() for each in optree.tree_leaves(params)]
    adamw = optim.AdamW(theirs, 0.1)
    init, update = fn.skip_nonfinite(fn.chain(fn.clip_by_global_norm(1.0), fn.adamw(), fn.ema(0.5)))
    state = init(params)
    for _ in range(3):
        grads = optree.tree_map(torch.randn_like, params)
        updates, state = update(grads, state, params, 0.1)
        params = optree.tree_map(torch.add, params, updates)
        for param, grad in zip(theirs, optree.tree_leaves(grads), strict=True):
            param.grad = grad
        nn.utils.clip_grad_norm_(theirs, 1.0)
        adamw.step()
    assert_close(optree.tree_leaves(params), theirs)


def test_labels_and_masks_get_paths_and_a_part_that_is_left_alone_gets_zeros():
    params = {"body": [torch.ones(1), torch.ones(1)], "head": torch.ones(1)}
    decaying = fn.sgd(weight_decay=1.0, decay_mask=lambda path, _: path == "body/1")
    init, update = fn.partition({"body": decaying, "head": None}, lambda path, _: path[:4])
    updates, _ = update(params, init(params), params, 1.0)
    assert optree.tree_map(float, updates) == {"body": [-1, -2], "head": 0}


def test_a_leaf_whose_gradient_is_none_is_left_alone():
    params, (init, update) = [torch.ones(()), torch.ones(())], fn.adam()
    updates, state = update([None, torch.ones(())], init(params), params, 0.5)
    assert_close(updates, [None, torch.tensor(-0.5)], 1e-6)
    assert state["counts"].tolist() == [0, 1]


def test_your_own_link_gets_the_tree_as_it_is():
    swap = (lambda params: None), (lambda grads, state, params, lr: (grads[::-1], state))
    params = [torch.tensor(1.0), torch.tensor(2.0)]
    init, update = fn.chain(swap, fn.sgd())
    assert_equal(update(params, init(params), params, 1.0)[0], [-params[1], -params[0]])


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": [1.0]}, "a/0 is a float"),
        (nn.Linear(1, 1), "named_parameters"),
        ({"a/b": torch.ones(1), "a": {"b": torch.ones(1)}}, "path 'a/b'"),
    ],
)
def test_a_tree_that_is_not_of_tensors_with_paths_of_their_own_is_refused(tree, message):
    with pytest.raises(ConfigError, match=message):
        fn.adam().init(tree)
