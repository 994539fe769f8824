"""The model's gradient is the mean of the inputs that count, so each case shows what was weighed.

On two ranks, the feed [2, 6, 10] deals 2 and 6, and then 10 with a filler of 10 on rank 1. Since
that filler has the value of the real batch, `shifted` adds the rank to tell the two apart: the
gradient is 10 if the filler weighs nothing, and 10.5 if it counts.
"""

import os
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import functrain as ft
from functrain import functional, policies
from functrain.errors import DataError
from tests.ranks import run_ranks

CASES = {}
ASKS = "the step cannot tell whether its batch is a filler"


def case(expected):
    def register(function):
        CASES[function.__name__] = function, expected
        return function

    return register


def column(value):
    return torch.tensor([[float(value)]])


def short(**options):
    return ft.Feed([column(2), column(6), column(10)], **options)


def even():
    return ft.Feed([column(20), column(40), column(60), column(80)])


def at(feed, batch):
    return feed.at(ft.TrainState(batch=batch))


def own():
    """From no feed. With both ranks counted, the gradient is 100.5."""
    return column(100)


@dataclass
class Record:
    x: torch.Tensor


def shifted(model, batch):
    x = batch["x"] if isinstance(batch, dict | UserDict) else getattr(batch, "x", batch)
    return model(torch.as_tensor(x) + dist.get_rank()).mean()


@case([8.5, 20])
def the_feed_transforms(step):
    feed = short(transform=lambda batch, state: 2 * batch)
    return [step(at(feed, index)) for index in range(2)]


@case([10, 10, 10])
def a_batch_is_no_plain_tensor(step):
    kinds = Record, lambda x: UserDict(x=x), np.asarray
    feeds = (short(transform=lambda batch, state, kind=kind: kind(batch)) for kind in kinds)
    return [step(at(feed, 1)) for feed in feeds]


@case([10])
def a_part_of_the_batch_is_as_it_came(step):
    feed = short()
    return [step({"x": at(feed, 1) * 1, "labels": at(feed, 1)})]


@case([4.5])
def the_loop_transforms_a_full_round(step):
    feed = short()
    return [step(at(feed, 0) * 1)]


@case(ASKS)
def the_loop_transforms_a_short_round(step):
    feed = short()
    return [step(at(feed, 1) * 1)]


@case(ASKS)
def a_short_round_is_copied_into_the_first(step):
    feed = short()
    return [step(at(feed, 0).copy_(at(feed, 1)))]


@case(ASKS)
def a_batch_from_no_feed_comes_in_a_short_round(step):
    feed = short()
    return [step(at(feed, 1)), step(own())]


@case([10, 100.5])
def a_batch_from_no_feed_says_so(step):
    feed = short()
    return [step(at(feed, 1)), step(ft.MicroBatches([own()]))]


@case([10, 70.5, 10])
def two_feeds_are_read_and_then_stepped_on(step):
    feeds = short(), even()
    first, second = (at(feed, 1) for feed in feeds)
    return [step(first), step(second), step({"x": first})]


@case([pytest.approx((10 + 60 + 81) / 3)])
def two_feeds_are_grouped_into_one_step(step):
    return [step(ft.MicroBatches([at(short(), 1), at(even(), 1)]))]


@case([4.5, 10])
def a_feed_is_read_ahead(step):
    feed = short()
    return [step(batch) for batch in [at(feed, index) for index in range(3)][:2]]


@case([10, 4.5])
def an_old_batch_is_replayed(step):
    feed = short()
    old = at(feed, 0)
    return [step(at(feed, 1)), step(old)]


@case([10, 100.5])
def a_feed_has_finished(step):
    feed = short()
    first = step(at(feed, 1))
    assert at(feed, 2) is None
    return [first, step(own())]


@case([100.5, 10])
def a_rate_was_searched_for(step):
    feed, model = short(), nn.Linear(1, 1)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    ft.find_lr(feed, lambda batch: {"loss": step(batch)}, objects, steps=2)
    return [step(own()), step(at(feed, 1))]


@case([100.5])
def a_run_ended_on_the_filler(step):
    feed = short()
    with ft.Runner(policies.stop_after(steps=2), "ended", trackers=[]) as runner:
        ft.fit(runner, feed, lambda batch: {"loss": step(batch)})
    return [step(own())]


@case([0, 1])
def a_run_asks_at_once_if_it_goes_by_epochs_and_otherwise_saves_first(step):
    reached = []
    for name, limit in (("epochs", 1), ("steps", 9)):
        policy = ft.chain(
            policies.stop_after(**{name: limit}), policies.keep_latest(ft.every(steps=9))
        )
        runner = ft.Runner(policy, name, trackers=[], accept=["unsaved"])
        with pytest.raises(DataError, match=ASKS), runner:
            ft.fit(runner, short(), lambda batch: {"loss": step(batch * 1)})
        dist.barrier()
        reached.append(runner.state.step and ft.read_state(name).step)
    return reached


@case([10, 70.5])
def other_threads_read_the_feeds(step):
    with ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(at, [short(), even()], [1, 1]))
    return [step(batch) for batch in batches]


def ordinary_step():
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    step = ft.train_step(model, shifted, torch.optim.SGD(model.parameters(), lr=0))
    return lambda batch: step(batch)["grad_norm"].item()


def pure_step():
    model, optimizer = nn.Linear(1, 1, bias=False), functional.sgd()
    nn.init.zeros_(model.weight)
    step = functional.train_step(model, shifted, optimizer)
    carry = functional.init(model, optimizer, seed=0)
    return lambda batch: -step(carry, batch, 1.0)[0].params["weight"].item()


def every_case(build, folder):
    os.chdir(folder)
    step, results = build(), {}
    for name, (function, _) in CASES.items():
        try:
            results[name] = function(step)
        except DataError as error:
            results[name] = str(error).partition(",")[0]
    return results


@pytest.fixture(scope="module", params=[ordinary_step, pure_step])
def results(request, tmp_path_factory):
    return run_ranks(every_case, 2, request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_a_filler_weighs_nothing_and_a_real_batch_counts_or_every_rank_asks(results, name):
    assert [each[name] for each in results] == [CASES[name][1]] * 2
