import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import functrain as ft
from functrain.errors import DataError, MetricError
from tests.ranks import run_ranks


def itself(model, batch):
    return {"x": batch}


def test_the_mean_is_over_samples_and_not_over_batches():
    assert ft.mean_metrics(nn.Identity(), DataLoader([0, 0, 3], batch_size=2), itself) == {"x": 1}


def test_half_precision_values_are_added_up_in_double():
    def ones(model, batch):
        return {"x": model(batch).squeeze(1), "is_half": [model(batch).dtype == torch.bfloat16]}

    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    batches = [torch.ones(257, 1)] * 3
    assert ft.mean_metrics(model, batches, ones, precision="bf16") == {"x": 1, "is_half": 1}


def test_each_metric_has_its_own_count():
    def values(model, batch):
        return {"all": batch, "positive": batch[batch > 0]}

    batches = [torch.tensor([-4, 0]), torch.tensor([2, 6])]
    assert ft.mean_metrics(nn.Identity(), batches, values) == {"all": 1, "positive": 4}


@pytest.mark.parametrize("fails", [False, True])
def test_evaluation_is_in_eval_mode_and_leaves_buffers_and_each_mode_as_they_were(fails):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(), nn.BatchNorm1d(1).eval())
    before, seen = copy.deepcopy(model.state_dict()), []

    def look(model, batch):
        seen.append((any(each.training for each in model.modules()), torch.is_grad_enabled()))
        return {"x": model(batch).mean() if fails else model(batch)}

    try:
        ft.mean_metrics(model, [torch.tensor([[1.0], [3.0]])], look)
    except MetricError as error:
        assert fails and "reduction='none'" in str(error)
    assert seen == [(False, False)]
    assert [each.training for each in model.modules()] == [True, True, True, False]
    torch.testing.assert_close(model.state_dict(), before)


def test_no_data_and_matrices_are_errors():
    with pytest.raises(DataError, match="gave no batch"):
        ft.mean_metrics(nn.Identity(), [], itself)
    with pytest.raises(MetricError, match=r"'x' has shape \(2, 3\)"):
        ft.mean_metrics(nn.Identity(), [torch.ones(2, 3)], itself)


def count_once():
    def through(model, batch):
        model(batch.float().unsqueeze(1))  # a forward pass that every rank must join
        return {"x": batch}

    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(1))
    results = []
    for values in ([1, 0, 0], [5], [1, 2, 3, 4, 5, 6, 7]):
        loaders = [
            DataLoader(values),
            DataLoader(values, batch_size=2, sampler=DistributedSampler(values)),
            DataLoader(values, sampler=DistributedSampler(values, drop_last=True)),
        ]
        means = {ft.mean_metrics(model, loader, through)["x"] for loader in loaders}
        gathered = [ft.gather_samples(model, loader, through)["x"].tolist() for loader in loaders]
        results.append((means, gathered == [values] * 3))
    own_part = DataLoader([[9], [1, 1, 1]][dist.get_rank()])
    shuffled = DataLoader(
        range(9), shuffle=True, generator=torch.Generator().manual_seed(dist.get_rank())
    )
    return (
        results,
        ft.mean_metrics(model, own_part, through, sharded=True),
        ft.mean_metrics(model, shuffled, through),
    )


def test_each_sample_counts_exactly_once_on_two_ranks():
    expected = [({1 / 3}, True), ({5}, True), ({4}, True)], {"x": 3}, {"x": 4}
    assert run_ranks(count_once, 2) == [expected] * 2


def evaluate_a_prepared_loader():
    from accelerate.data_loader import prepare_data_loader

    prepared = prepare_data_loader(DataLoader(range(7)), None, 2, dist.get_rank())
    with pytest.raises(DataError) as refusal:
        ft.mean_metrics(nn.Identity(), prepared, itself)
    return "Pass the plain DataLoader" in str(refusal.value)


def test_a_loader_that_accelerate_has_split_and_padded_is_refused():
    assert run_ranks(evaluate_a_prepared_loader, 2) == [True, True]


def test_samples_of_different_shapes_are_refused_by_name():
    with pytest.raises(MetricError, match=r"'x' has shape \(2,\) in one batch and \(3,\)"):
        ft.gather_samples(nn.Identity(), [torch.ones(1, 2), torch.ones(1, 3)], itself)


def test_a_validation_sets_random_draws_are_those_that_stored_scores_had():
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(())

    loader = torch.utils.data.DataLoader(Noise(), 2)
    for seed in (5, 6):
        torch.manual_seed(seed)
        means = ft.mean_metrics(torch.nn.Identity(), loader, lambda model, x: {"noise": x})
        assert means == {"noise": pytest.approx(0.533520370721817)}
