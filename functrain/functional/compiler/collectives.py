"""Puts collectives into a graph, each as one operation that waits for its result.

A token passes through all of them, so that Inductor neither drops nor reorders one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from functrain.errors import ConfigError
from functrain.functional.compiler.compiler_private import finished_work, schema_of

Call: TypeAlias = Callable[[list[Tensor]], None]

# A graph has only the number of each call, since a process group cannot be compiled.
running: list[Call] = []


@torch.library.custom_op("functrain::collective", mutates_args=())
def _collective(number: int, token: Tensor, read: list[Tensor], set: list[Tensor]) -> list[Tensor]:
    results = [each.clone(memory_format=torch.contiguous_format) for each in set]
    running[number]([*results, *(each.contiguous() for each in read)])
    return [token.clone(), *results]


@_collective.register_fake
def _(number: int, token: Tensor, read: list[Tensor], set: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (token, *set)]


class Collectives:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.token: Tensor | None = None

    def record(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Each operation of c10d writes to the tensors in its first argument."""
        if "send" in operation.name() or "recv" in operation.name():
            raise ConfigError(
                "a compiled loss cannot send to or receive from a single rank. Use a collective, "
                "such as all_gather or all_to_all, or compile=False."
            )
        given: Any = args, kwargs
        leaves, structure = optree.tree_flatten(given)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = [_without_tensors(leaf) for leaf in leaves]
        written = len(optree.tree_leaves(args[0]))
        token = torch.zeros((), device="cpu") if self.token is None else self.token
        self.token, *results = torch.ops.functrain.collective(
            len(self.calls), token, tensors[written:], tensors[:written]
        )
        self.calls.append(partial(_call, operation, structure, others))
        for tensor, result in zip(tensors, results, strict=False):
            tensor.copy_(result)
        return _result_without_running(operation, args)


def _result_without_running(operation: Any, args: Any) -> Any:
    """A rank may trace alone, so a real collective would meet the wrong one on the others."""
    match len(schema_of(operation).returns):
        case 0:
            return None
        case 1:
            return finished_work()
        case _:
            return args[0], finished_work()


def _without_tensors(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt):
        return int(leaf)
    return Tensor if isinstance(leaf, Tensor) else leaf


def _call(operation: Any, structure: Any, leaves: list[Any], tensors: list[Tensor]) -> None:
    given = iter(tensors)
    args, kwargs = structure.unflatten([next(given) if each is Tensor else each for each in leaves])
    result = operation(*args, **kwargs)
    handle = result[-1] if isinstance(result, tuple) else result
    if handle is not None and (work := torch.distributed.Work.unbox(handle)) is not None:
        work.wait()
