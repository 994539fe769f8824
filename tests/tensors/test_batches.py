"""How much a batch weighs, and how it moves."""

import warnings
from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn, ones
from torch.nn.utils.rnn import pack_sequence

import functrain as ft
from functrain import functional
from functrain.errors import DataError
from functrain.tensors.sizes import SampleCounter

pytestmark = pytest.mark.filterwarnings("error:the size of this")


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


@pytest.mark.parametrize("sizes", [(3, 1), (2, 4, 2)])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_weighs_as_much_as_its_samples(shape, sizes):
    group = ft.MicroBatches(map(SHAPES[shape], [*sizes, 7]), fillers=1)
    assert SampleCounter()(group, on_ranks=False) == [*sizes, 0]


@pytest.mark.parametrize("shape", [name for name in SHAPES if "images and" in name or "," in name])
def test_a_rank_that_sees_one_batch_at_a_time_weighs_it_rightly(shape):
    counter = SampleCounter()
    groups = [ft.MicroBatches([SHAPES[shape](n)]) for n in (4, 3, 1)]
    assert [counter(group, on_ranks=True) for group in groups] == [[4], [3], [1]]


def test_both_steps_weigh_lists_of_images_by_their_number():
    group = ft.MicroBatches(
        [([0 * each for each in images(3)], [{}] * 3), ([4 * ones(3, 2, 2)], [{}])]
    )
    model, sgd = nn.Linear(1, 1, bias=False), functional.sgd()
    nn.init.zeros_(model.weight)

    def loss(model, batch):
        return model.weight.sum() * torch.stack([image.mean() for image in batch[0]]).mean()

    carry, _ = functional.train_step(model, loss, sgd)(
        functional.init(model, sgd, seed=0), group, 1.0
    )
    ft.train_step(model, loss, torch.optim.SGD(model.parameters(), 1.0))(group)
    assert model.weight.item() == carry.params["weight"].item() == -1


@pytest.mark.parametrize(
    ("batches", "on_ranks", "taken"),
    [
        ([(ones(9, 4), ones(4)), (ones(5, 4), ones(4))], False, [9, 5]),
        ([pack_sequence(sequences(n)[::-1]) for n in (2, 3)], False, [2, 3]),
        ([images(4), images(2)], True, [3, 3]),
        ([sequences(2), sequences(1)], True, [2, 2]),
    ],
    ids=["time first", "packed alone", "images or columns", "a last sequence"],
)
def test_an_ambiguous_batch_draws_one_warning_if_the_weights_depend_on_it(batches, on_ranks, taken):
    counter = SampleCounter()
    assert len({*counter(ft.MicroBatches(batches[:1] * 2), on_ranks=on_ranks)}) == 1
    groups = (
        [ft.MicroBatches([each]) for each in batches] if on_ranks else [ft.MicroBatches(batches)]
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = [size for group in groups * 2 for size in counter(group, on_ranks=on_ranks)]
    assert found == taken * 2
    assert ["Pass count=" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("batch", [3, [1, 2], [["a", "b"], ["c", "d"]], [("a", "b")], {}])
def test_a_batch_that_shows_no_size_is_refused(batch):
    with pytest.raises(DataError, match="Pass count="):
        SampleCounter()(ft.MicroBatches([batch, batch]), on_ranks=False)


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
