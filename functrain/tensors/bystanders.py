"""Finds a parameter that changes with no optimizer, as a momentum teacher's does."""

import gc
import weakref
from collections.abc import Collection, Iterable

import torch
from torch import nn

_VALUES = 16


class Bystanders:
    """Notes a few values of each parameter on the heap, if some are not among the `known` ids.

    A write through `.data` leaves no other trace, and a hook on modules would upset a compiler.
    """

    def __init__(self, known: Collection[int]) -> None:
        found = [each for each in gc.get_objects() if type(each) is nn.Parameter]
        if all(id(each) in known for each in found):
            found = []
        self._note([(each, id(each) in known) for each in found])

    def _note(self, found: Iterable[tuple[nn.Parameter | None, bool]]) -> None:
        self._noted = [
            (weakref.ref(each), is_known, values)
            for each, is_known in found
            if each is not None and (values := _some_values(each)) is not None
        ]

    def forget_changes(self) -> None:
        self._note((reference(), is_known) for reference, is_known, _ in self._noted)

    def changed(self, known: Collection[int]) -> nn.Parameter | None:
        """One of the others. A copy of a known one, as it was or is, has nothing to lose."""
        originals, changed = [], []
        for reference, was_known, then in self._noted:
            if (each := reference()) is None or (now := _some_values(each)) is None:
                continue
            if was_known or id(each) in known:
                originals += [(each.shape, then), (each.shape, now)]
            elif not _are_equal(then, now):
                changed.append((each, now))
        for each, now in changed:
            if not any(shape == each.shape and _are_equal(it, now) for shape, it in originals):
                return each
        return None


def _some_values(parameter: nn.Parameter) -> torch.Tensor | None:
    is_plain = parameter.layout == torch.strided and parameter.is_floating_point()
    # One that is offloaded or sharded may have no memory between steps.
    if not is_plain or parameter.is_meta or not parameter.untyped_storage().nbytes():
        return None
    values = parameter.detach().flatten()
    return values[:: 1 + len(values) // _VALUES].clone()


def _are_equal(original: torch.Tensor, copy: torch.Tensor) -> bool:
    return original.shape == copy.shape and torch.allclose(original.to(copy), copy, 0, 0, True)
