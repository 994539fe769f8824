from math import nan

import pytest
import torch

from functrain.tensors.weighing import Mean


def mean_of(*batches):
    mean = Mean()
    for batch in batches:
        mean.add(*batch if isinstance(batch, tuple) else [batch])
    return mean.result()


def test_a_mean_is_false_until_it_has_a_batch_even_one_without_metrics():
    mean = Mean()
    assert not mean
    mean.add({})
    assert (bool(mean), mean.result()) == (True, {})


def test_each_name_is_averaged_over_the_batches_that_have_it():
    assert mean_of({"a": 1, "b": 8.0}, {"a": torch.tensor(2)}, {"a": 6.0}) == {"a": 3, "b": 8}


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("count", [float, torch.tensor])
def test_batches_weigh_as_much_as_their_counts_and_an_empty_one_nothing(kind, count):
    batches = [({"a": kind(value)}, count(n)) for value, n in [(1.0, 3), (nan, 0), (5.0, 1)]]
    assert mean_of(*batches) == {"a": 2}
    assert mean_of(batches[1]) == {"a": 0}


def test_a_tensor_may_be_reused_after_it_was_added_and_its_graph_is_not_kept():
    mean, loss = Mean(), torch.ones((), requires_grad=True) * 2
    mean.add({"loss": loss})
    mean.add({"loss": loss.mul_(2)})
    assert (mean.result()["loss"].requires_grad, mean.result(), loss) == (False, {"loss": 3}, 4)


def test_half_precision_does_not_overflow():
    assert mean_of(*[{"a": torch.tensor(60_000.0).half()}] * 2) == {"a": 60_000}


def test_no_value_is_read_from_the_device():
    value = torch.ones((), device="meta")  # It has no value, so reading one raises.
    assert mean_of({"a": value}, ({"a": value}, value))["a"].is_meta
