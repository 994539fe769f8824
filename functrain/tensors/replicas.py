"""Where a model's copies on several ranks are not quite alike: buffers, and DDP's order of sums."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from functrain.distributed.dtensor import is_sharded
from functrain.distributed.ranks import Ranks
from functrain.tensors.digests import weight_digest
from functrain.tensors.modules import plain_buffers, reshard
from functrain.tensors.torch_private import accumulation_hooks_of, as_forward_of


@contextmanager
def first_ranks_buffers(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Within the block all copies of one model have the buffers that `load_weights` would give."""
    own: dict[torch.Tensor, torch.Tensor] = {}
    try:
        for buffer, value in _differing(model, ranks) if ranks.size > 1 else ():
            own.setdefault(buffer, buffer.clone())
            buffer.detach().copy_(value)
        yield
    finally:
        for buffer, value in own.items():
            buffer.detach().copy_(value)


def _differing(model: nn.Module, ranks: Ranks) -> list[tuple[torch.Tensor, torch.Tensor]]:
    def is_plain(each: torch.Tensor) -> bool:
        return type(each.data) is torch.Tensor and not (each.is_meta or each.is_sparse)

    reshard(model)
    found = (each for each in plain_buffers(model).values() if not nn.parameter.is_lazy(each))
    buffers = [each for each in found if each.is_floating_point() and is_plain(each)]
    weights = [e for e in model.parameters() if e.requires_grad and not nn.parameter.is_lazy(e)]
    # Ranks may have different models, as in a pipeline or a population.
    sample = min((e for e in weights if not is_sharded(e)), key=torch.numel, default=None)
    mark = weight_digest(sample.detach()) if buffers and sample is not None else None
    if not (ranks.same((mark, [tuple(each.shape) for each in buffers])) and buffers):
        return []
    digests = ranks.gather([weight_digest(each) for each in buffers])
    differing = [
        each for each, *theirs in zip(buffers, *digests, strict=True) if len(set(theirs)) > 1
    ]
    values = ranks.on_main(lambda: [each.cpu().double().tolist() for each in differing])
    pairs = () if ranks.is_main else zip(differing, values, strict=True)
    return [(each, torch.tensor(value, dtype=torch.float64, device="cpu")) for each, value in pairs]


class Buckets:
    """DDP regroups its gradients after its first backward pass, by the order in which they came.

    That changes the order of a sum over three or more ranks. So a run notes that order, and a
    resume rehearses a backward pass that has it. `named` gives the run's parameters by name.
    """

    def __init__(self, named: Callable[[], Mapping[str, torch.Tensor]], ranks: Ranks) -> None:
        self._named, self._ranks = named, ranks
        # By the name of a model's first parameter: the numbers of all, and how many there are.
        self._orders: dict[str, tuple[dict[int, None], int]] = {}
        self._hooks: list[Any] = []

    def prepare(self, saved: Mapping[str, Sequence[int]]) -> None:
        """On every rank, before the objects are loaded."""
        if self._ranks.size < 3:
            return
        found = self._wrappers()
        is_alike = self._ranks.same(sorted(found))
        for name, (wrapper, trained) in sorted(found.items()):
            order = dict.fromkeys(saved.get(name, ()))
            if is_alike and sorted(order) == list(range(len(trained))):
                _rehearse(wrapper, [trained[number] for number in order])
            else:
                order.clear()
                for number, each in enumerate(trained):
                    note = partial(self._note, order, number)
                    self._hooks.append(each.register_post_accumulate_grad_hook(note))
            self._orders[name] = order, len(trained)

    def _wrappers(self) -> dict[str, tuple[DistributedDataParallel, list[torch.Tensor]]]:
        """Many programs give the runner the model inside, so the wrapper has to be looked for."""
        names, found = {id(each): name for name, each in self._named().items()}, {}
        gc.collect()
        for each in gc.get_objects():
            if not issubclass(type(each), DistributedDataParallel) or "reducer" not in vars(each):
                continue
            trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
            # The first never regroups, and a rehearsal would mislead the other two.
            is_fit = not (each.find_unused_parameters or each.static_graph)
            is_fit = is_fit and not any(map(accumulation_hooks_of, trained))
            if is_fit and trained and id(trained[0]) in names:
                found[names[id(trained[0])]] = each, trained
        return found

    def _note(self, order: dict[int, None], number: int, parameter: torch.Tensor) -> None:
        order.setdefault(number)

    def orders(self) -> dict[str, list[int]]:
        return {name: list(order) for name, (order, n) in self._orders.items() if len(order) == n}

    def close(self) -> None:
        """Once the first step is over, there is nothing more to note."""
        while self._hooks:
            self._hooks.pop().remove()


def _rehearse(wrapper: DistributedDataParallel, parameters: list[torch.Tensor]) -> None:
    before = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    with torch.enable_grad():
        # Autograd runs the latest operation first.
        sums = as_forward_of(wrapper, lambda: [each.sum() * 0 for each in reversed(parameters)])
        torch.autograd.backward(sums)
    for each, gradient in zip(parameters, before, strict=True):
        each.grad = gradient
