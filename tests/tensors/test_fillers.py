"""The model's gradient is the mean of the inputs that count, so each case shows what was weighed.

On two ranks, the feed [2, 6, 10] deals 2 and 6, and then 10 with a filler of 10 on rank 1. Since
that filler has the value of the real batch, `shifted` adds the rank to tell the two apart: the
gradient is 10 if the filler weighs nothing, and 10.5 if it counts.
"""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import functrain as ft
from functrain import functional, policies
from functrain.tensors.fillers import forget_fillers
from tests.ranks import run_ranks

CASES = {}


def case(gradients, warns=False):
    def register(function):
        CASES[function.__name__] = function, gradients, warns
        return function

    return register


def column(value):
    return torch.tensor([[float(value)]])


def short():
    return ft.Feed([column(2), column(6), column(10)])


def even():
    return ft.Feed([column(20), column(40), column(60), column(80)])


def at(feed, batch):
    return feed.at(ft.TrainState(batch=batch))


def own():
    """From no feed. With both ranks counted, the gradient is 100.5."""
    return column(100)


def shifted(model, batch):
    return model((batch["x"] if isinstance(batch, dict) else batch) + dist.get_rank()).mean()


@case([4.5, 10])
def one_feed_may_be_transformed(step):
    feed = short()
    return [step(at(feed, index) * 1) for index in range(2)]


@case([10, 70.5, 10])
def two_feeds_are_read_and_then_stepped_on(step):
    first, second = at(short(), 1), at(even(), 1)
    return [step(first), step(second), step({"x": first})]


@case([70.5, 10])
def two_feeds_are_read_the_other_way_round(step):
    first, second = at(even(), 1), at(short(), 1)
    return [step(first), step(second)]


@case([pytest.approx((10 + 60 + 81) / 3)])
def two_feeds_are_grouped_into_one_step(step):
    return [step(ft.MicroBatches([at(short(), 1), at(even(), 1)]))]


@case([70.5], warns=True)
def two_feeds_are_mixed_in_one_batch(step):
    return [step({"other": at(short(), 1), "x": at(even(), 1)})]


@case([70.5], warns=True)
def two_feeds_are_read_and_transformed(step):
    _, second = at(short(), 1), at(even(), 1)
    return [step(second.clone())]


@case([4.5, 10])
def a_feed_is_read_ahead(step):
    feed = short()
    return [step(batch) for batch in [at(feed, index) for index in range(3)][:2]]


@case([4.5, 10], warns=True)
def a_whole_epoch_is_read_ahead_and_transformed(step):
    feed = short()
    return [step(batch.clone()) for batch in [at(feed, index) for index in range(3)][:2]]


@case([10, 4.5])
def an_old_batch_is_replayed(step):
    feed = short()
    old = at(feed, 0)
    return [step(at(feed, 1)), step(old)]


@case([4.5, 10])
def each_batch_is_copied_into_the_first(step):
    feed = short()
    static = at(feed, 0)
    return [step(static), step(static.copy_(at(feed, 1)))]


@case([10, 100.5])
def a_feed_has_finished(step):
    feed = short()
    first = step(at(feed, 1))
    assert at(feed, 2) is None
    return [first, step(own())]


@case([10, 30.5, 70.5])
def a_feed_is_abandoned_for_another(step):
    feed = even()
    return [step(at(short(), 1)), step(at(feed, 0)), step(at(feed, 1).clone())]


@case([10, 10], warns=True)
def a_filler_is_transformed_for_two_steps(step):
    batch = at(short(), 1)
    return [step(batch.clone()), step(batch.clone())]


@case([10, 100.5])
def a_batch_from_no_feed_says_so(step):
    return [step(at(short(), 1)), step(ft.MicroBatches([own()]))]


@case([100, 10], warns=True)
def a_batch_from_no_feed_is_taken_for_the_filler(step):
    batch = at(short(), 1)
    return [step(own()), step(batch)]


@case([100.5, 10])
def a_rate_was_searched_for(step):
    feed, model = short(), nn.Linear(1, 1)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    ft.find_lr(feed, lambda batch: {"loss": step(batch)}, objects, steps=2)
    return [step(own()), step(at(feed, 1).clone())]


@case([100.5])
def a_run_ended_on_the_filler(step):
    with ft.Runner(policies.stop_after(steps=2), "run", trackers=[]) as runner:
        ft.fit(runner, short(), lambda batch: {"loss": step(batch.clone())})
    return [step(own())]


@case([10, 70.5])
def other_threads_read_the_feeds(step):
    with ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(at, [short(), even()], [1, 1]))
    return [step(batch) for batch in batches]


@case([10], warns=True)
def another_thread_reads_between_the_feed_and_the_step(step):
    batch, feed = at(short(), 1), even()
    thread = threading.Thread(target=lambda: [at(feed, 0), at(feed, 1)])
    thread.start()
    thread.join()
    gradient = step(batch.clone())
    assert at(feed, 2) is None
    return [gradient]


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
    for name, (function, _, _) in CASES.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gradients = function(step)
        results[name] = gradients, any("is a filler" in str(each.message) for each in caught)
        forget_fillers()
    return results


@pytest.fixture(scope="module", params=[ordinary_step, pure_step])
def results(request, tmp_path_factory):
    return run_ranks(every_case, 2, request.param, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_a_filler_weighs_nothing_and_a_real_batch_counts_or_the_step_warns(results, name):
    _, gradients, warns = CASES[name]
    assert [each[name] for each in results] == [(gradients, False), (gradients, warns)]
