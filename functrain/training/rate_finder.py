"""A trial run at rising rates, which leaves no trace."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import optree
import torch
from torch import nn

from functrain.core import checks
from functrain.core.counts import split_counts
from functrain.core.effects import SetRate
from functrain.core.state import TrainState
from functrain.core.values import as_metrics
from functrain.data.feed import Feed
from functrain.distributed.dtensor import is_sharded
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, MonitorError
from functrain.schedules import geometric
from functrain.serialization import objects as stateful
from functrain.serialization.handlers import handlers_for
from functrain.serialization.handlers.base import ObjectHandler
from functrain.serialization.sharing import with_sharing
from functrain.tensors import rng
from functrain.tensors.modules import modes_restored
from functrain.tensors.optimizer_loading import check_can_start_anew
from functrain.tensors.param_groups import Optimizers
from functrain.training.sweep import RateSweep


def find_lr(
    feed: Any,
    step: Callable[[Any], Mapping[str, Any]],
    objects: Mapping[str, Any],
    *,
    start: float = 1e-7,
    end: float = 10.0,
    steps: int = 100,
    metric: str = "loss",
    group: Any = None,
) -> RateSweep:
    """Train at rates rising geometrically from `start` to `end`, until the loss blows up.

    The objects, their gradients, the loader and the random streams are put back afterwards, even
    after an exception. Nothing is written to disk.

    Args:
        feed: A `Feed` or a loader, which is read from its start for as many epochs as are needed.
        step: Makes one update from a batch and returns its metrics, as for `fit`.
        objects: Those that a `Runner` would get, with the model and the optimizer among them.
        start, end: The first rate and the last.
        steps: How many rates to try, with one update each.
        metric: The name of the loss among the step's metrics.
        group: The process group over which the loss is averaged, if not all ranks.

    >>> import functrain as ft
    >>> model = nn.Linear(1, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> step = ft.train_step(model, lambda m, x: (m(x) - 5).square().mean(), optimizer)
    >>> objects = {"model": model, "optimizer": optimizer}
    >>> 0.01 < find_lr(Feed([torch.ones(4, 1)]), step, objects).suggestion < 0.5
    True
    """
    checks.number("end", end, above=checks.number("start", start, above=0))
    schedule = geometric(start=start, end=end, steps=checks.whole("steps", steps, minimum=2) - 1)
    objects = stateful.check_objects(objects)
    has_model = any(stateful.is_model(name, value) for name, value in objects.items())
    if not has_model or not any(map(stateful.is_optimizer, objects.values())):
        raise ConfigError(
            f"objects must hold the model and the optimizer, to put them back. Got {list(objects)}"
        )
    optimizers, ranks = Optimizers(objects), Ranks.of(group)
    rates: list[float] = []
    losses: list[float] = []
    with ExitStack() as stack:
        stack.enter_context(rng.shielded())
        feed = stack.enter_context(
            (feed if isinstance(feed, Feed) else Feed(feed, seed=0))._on_trial()
        )
        for handler in handlers_for(objects).values():
            stack.enter_context(_put_back(handler))
        for rate, batch in zip(map(schedule, range(steps)), _batches(feed), strict=False):
            optimizers.apply(SetRate(rate))
            metrics = as_metrics(split_counts(step(batch))[0])
            if metric not in metrics:
                found = checks.alternatives(metric, metrics)
                raise MonitorError(f"no metric {metric!r} in what the step returns. {found}")
            rates.append(rate)
            losses.append(sum(ranks.gather(metrics[metric])) / ranks.size)
            if RateSweep(rates, losses).diverged:
                break
    return RateSweep(rates, losses)


def _batches(feed: Feed) -> Iterator[Any]:
    step = epoch = position = 0
    while True:
        batch = feed.at(TrainState(step=step, epoch=epoch, batch=position))
        if batch is None:
            epoch, position = epoch + 1, 0
        else:
            step, position = step + 1, position + 1
            yield batch


@contextmanager
def _put_back(handler: ObjectHandler) -> Iterator[None]:
    if handler.is_lazy():
        raise ConfigError("the model has lazy parameters. Run one batch through it first.")
    if stateful.is_optimizer(handler.value):
        check_can_start_anew(handler.value)
    state = handler.read()
    saved, sharing = optree.tree_map(_copy, state), handler.sharing_in(state)
    devices: Any = optree.tree_map(
        lambda each: isinstance(each, torch.Tensor) and each.device, state
    )
    for key in (key for key in handler.copied_keys() if key in state):
        devices[key] = False
    del state  # whose tensors the sweep may replace
    if (module := handler.module) is None:
        module = nn.Module()
    gradients = [(each, copy.deepcopy(each.grad)) for each in module.parameters()]
    buffers = {name: _copy(each) for name, each in module.named_buffers()}  # unsaved ones too
    groups = [dict(group) for group in getattr(handler.value, "param_groups", ())]
    try:
        with modes_restored(module):
            yield
    finally:
        saved = optree.tree_map(lambda to, each: each.to(to) if to else each, devices, saved)
        handler.write(with_sharing(saved, sharing))
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for name, before in buffers.items():
            if (buffer := module.get_buffer(name)).shape == before.shape:
                buffer.detach().copy_(before)
        for group, old in zip(getattr(handler.value, "param_groups", ()), groups, strict=True):
            group.clear()
            group.update(old)


def _copy(leaf: Any) -> Any:
    """A copy that the sweep cannot touch, off the device where that is possible."""
    if not isinstance(leaf, torch.Tensor):
        return copy.deepcopy(leaf)
    return leaf.detach().clone() if is_sharded(leaf) else leaf.detach().to("cpu", copy=True)
