"""How much a batch weighs, and how it moves."""

from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, ones
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_sequence

import functrain as ft
from functrain import functional
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, DataError
from functrain.tensors.sizes import SampleCounter
from tests.ranks import run_ranks


class Graphs:
    """As a batch of PyTorch Geometric has it."""

    def __init__(self, n):
        self.num_graphs, self.x = n, ones(5 * n + 1, 2)


@dataclass
class OwnGraphs:
    x: torch.Tensor
    edge_index: torch.Tensor
    num_graphs: int


def images(n):
    return [ones(3, 2, 2 + index) for index in range(n)]


def sequences(n):
    return [ones(2 + index, 4) for index in range(n)]


SHAPES = {
    "a tensor": lambda n: ones(n, 3),
    "columns, as default_collate gives them": lambda n: [ones(n, 3), ones(n, 3)],
    "arrays, texts and a setting": lambda n: {"x": np.ones(n), "id": ["a"] * n, "size": (8, 8)},
    "two views": lambda n: [[ones(n, 3), ones(n, 3)], ones(n)],
    "images": images,
    "images and empty targets": lambda n: (images(n), [{}] * n),
    "images and boxes": lambda n: (tuple(images(n)), tuple({"boxes": s} for s in sequences(n))),
    "images and labels": lambda n: {"images": images(n), "labels": ones(n)},
    "samples that were not collated": lambda n: [(image, 0) for image in images(n)],
    "records": lambda n: [{"image": image, "label": 0} for image in images(n)],
    "sequences": sequences,
    "nested": lambda n: torch.nested.nested_tensor(sequences(n), layout=torch.jagged),
    "packed": lambda n: (pack_sequence(sequences(n), enforce_sorted=False), ones(n)),
    "graphs": Graphs,
    "graphs in a dataclass": lambda n: OwnGraphs(ones(5 * n + 1, 2), ones(2, 9), n),
    "texts": lambda n: {"prompt": ["a"] * n},
}


def weights(batches, count=None, fillers=0):
    return SampleCounter(is_meant=count is not None)(ft.MicroBatches(batches, fillers), Ranks())[0]


@pytest.mark.parametrize("sizes", [(3, 1), (2, 4, 2)])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_weighs_as_much_as_its_samples_where_that_is_meant(shape, sizes):
    assert weights(map(SHAPES[shape], [*sizes, 7]), "samples", fillers=1) == [*sizes, 0]


def labelled(*labels):
    return {"x": ones(len(labels), 3), "labels": torch.tensor(labels)}


ONE_READING = {
    **{name: [SHAPES[name](n) for n in (3, 1)] for name in list(SHAPES)[:4]},
    "images of one size": [[ones(3, 2, 2)] * n for n in (3, 1)],
    "each sample has as many labels": [labelled(*[[1, -100]] * 3), labelled([-100, 1])],
    "a mask that hides nothing": [{"mask": ones(n, 4)} for n in (3, 1)],
    "labels that are flags": [(ones(3, 2), ones(3) > 0), (ones(1, 2), ones(1) < 0)],
}


@pytest.mark.parametrize("name", ONE_READING)
def test_batches_weigh_their_samples_where_all_that_they_hold_is_in_proportion(name):
    assert weights(ONE_READING[name]) == [3, 1]


def test_batches_that_are_alike_weigh_the_same_and_a_lone_one_is_not_asked():
    assert weights([(ones(9, 4), ones(4))] * 2) == [1, 1]
    assert weights([object(), object()], fillers=1) == [1, 0]


IN_DOUBT = {
    "5 and 5 samples have (15 and 5|5 and 15) elements": [ones(5, 3, 1), ones(5, 1, 1)],
    "6 and 3 samples have 12 and 12 elements": [ones(3, 4), ones(6, 2)],
    "not have one leading size": [(ones(9, 4), ones(4)), (ones(5, 4), ones(4))],
    "elements that are not -100 in 'labels'": [labelled([1, -100]), labelled([1, 1])],
    "2 and 1 samples have 1 and 1 elements that are not -100": [labelled(1, -100), labelled(1)],
    "not 0 in 'loss_mask'": [{"loss_mask": np.array([row])} for row in ([1.0, 0.0], [1.0, 1.0])],
    r"not 0 in the batch \(2-d bool": [(ones(1, 2), ones(1, 2) > n) for n in (0, 1)],
    r"in the batch \(3-d float32": [images(3), images(1)],
    "in 'edge_index'": [SHAPES["graphs in a dataclass"](n) for n in (3, 1)],
    r"3 and 1 samples have .* \(2-d": [SHAPES["packed"](n) for n in (3, 1)],
}


@pytest.mark.parametrize("reason", IN_DOUBT)
def test_a_step_asks_where_the_weights_depend_on_what_the_loss_is_a_mean_over(reason):
    with pytest.raises(DataError, match=f'{reason}.*count="samples"'):
        weights(IN_DOUBT[reason])


@pytest.mark.parametrize("batch", [3, [1, 2], [("a", "b")], {}, (Graphs(2), ones(2)), ["a", "b"]])
def test_a_step_asks_where_it_cannot_see_into_a_batch(batch):
    with pytest.raises(DataError, match="cannot be seen"):
        weights([batch, batch])


@pytest.mark.parametrize("batch", [3, [1, 2], {}, (ones(9, 4), ones(4))])
def test_samples_that_cannot_be_counted_need_a_function(batch):
    with pytest.raises(DataError, match="cannot tell how many samples"):
        weights([batch, batch], "samples")


def gradient(loss, batches, kind="ordinary", **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    if kind == "pure":
        sgd = functional.sgd()
        step = functional.train_step(model, loss, sgd, **options)
        return -step(functional.init(model, sgd, seed=0), batches, 1.0)[0].params["weight"].item()
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    ft.train_step(wrapped, loss, torch.optim.SGD(model.parameters(), 1.0), **options)(batches)
    return -model.weight.item()


@pytest.mark.parametrize("kind", ["ordinary", "pure"])
def test_both_steps_weigh_lists_of_images_by_their_number_when_told_to(kind):
    group = ft.MicroBatches(
        [([0 * each for each in images(3)], [{}] * 3), ([4 * ones(3, 2, 2)], [{}])]
    )

    def loss(model, batch):
        return model.weight.sum() * torch.stack([image.mean() for image in batch[0]]).mean()

    assert gradient(loss, group, kind, count="samples") == 1
    with pytest.raises(DataError, match='count="samples"'):
        gradient(loss, group, kind)
    with pytest.raises(ConfigError, match=r'must be a function .*, or "samples"'):
        gradient(loss, group, kind, count="tokens")


def logits(model, ids):
    return model(ones(ids.numel(), 1)) * torch.arange(3.0)


def per_token(model, ids):
    return model(ids.float().reshape(-1, 1)).flatten()


PADDED = ft.MicroBatches([torch.tensor([[2, 0, 0]]), torch.tensor([[1, 2, 1]])])
HIDDEN_MEANS = {
    "a padding id": lambda m, ids: cross_entropy(logits(m, ids), ids.flatten(), ignore_index=0),
    "classes' weights": lambda m, ids: cross_entropy(
        logits(m, ids), ids.flatten(), torch.tensor([1.0, 5.0, 9.0])
    ),
    "a selection": lambda m, ids: 0.5 * per_token(m, ids)[ids.flatten() > 0].mean(),
    "a division": lambda m, ids: per_token(m, ids).sum() / (ids > 0).sum(),
    "squared errors": lambda m, ids: mse_loss(per_token(m, ids[ids > 0]), ids[ids > 0].float()),
}


@pytest.mark.parametrize("name", HIDDEN_MEANS)
def test_a_mean_over_some_tokens_is_seen_in_the_loss_where_the_batch_does_not_show_it(name):
    with pytest.raises(DataError, match="losses that are divided by"):
        gradient(HIDDEN_MEANS[name], PADDED)


def test_a_penalty_and_a_mean_over_all_tokens_need_no_count():
    def loss(model, ids):
        return per_token(model, ids).sum() / ids.numel() + model(ones(5, 1)).mean() / 2

    batches = ft.MicroBatches([torch.full((3, 2), 0), torch.full((1, 2), 4)])
    assert gradient(loss, batches) == 1.5


def one_batch_on_each_rank():
    rank, found = dist.get_rank(), []

    def mean(model, x):
        return model(x.reshape(-1, 1)).mean()

    for kind in ("ordinary", "pure"):
        found.append(gradient(mean, torch.full((3 - 2 * rank, 2), 4.0 * rank), kind))
        with pytest.raises(DataError, match="5 and 5 samples"):
            gradient(mean, ones(5, 3 - 2 * rank), kind)
    with pytest.raises(DataError, match="divided by 3 and 1"):
        gradient(HIDDEN_MEANS["a padding id"], PADDED[rank])
    return found


def test_ranks_compare_their_batches_and_all_weigh_or_all_ask():
    assert run_ranks(one_batch_on_each_rank, 2) == [[1, 1], [1, 1]]


def moved(batch):
    return ft.Feed([batch], device="meta").at(ft.TrainState())


def test_a_tuple_that_has_a_to_method_moves_itself():
    class Pair(namedtuple("Pair", "x lengths")):
        def to(self, device):
            return Pair(self.x.to(device), self.lengths)

    edge = namedtuple("Edge", "start to")(ones(1), ones(1))
    packed, pair, edge = moved([pack_sequence([ones(2, 1)]), Pair(ones(1), ones(1)), edge])
    assert packed.data.is_meta and pair.x.is_meta and edge.to.is_meta
    assert packed.batch_sizes.is_cpu and pair.lengths.is_cpu


def test_a_batch_that_moves_in_place_is_kept():
    class InPlace:
        def to(self, device):
            self.device = device

    assert moved({"own": InPlace()})["own"].device == "meta"


def test_a_dataclass_moves_without_being_built_again():
    @dataclass
    class Shifted:
        ids: torch.Tensor
        mask: torch.Tensor = field(init=False)

        def __post_init__(self):
            self.ids, self.labels, self.mask = self.ids[:-1], self.ids[1:], self.ids[:-1] > 0

    batch = Shifted(ones(4))
    assert [(len(each), each.is_meta) for each in vars(moved(batch)).values()] == [(3, True)] * 3
    assert batch.ids.is_cpu
