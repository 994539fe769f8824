"""Takes over an old carry's memory, and makes any later use of that carry an error."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ref

import optree
from torch import Tensor

from functrain.errors import ConfigError
from functrain.functional.carry import Carry
from functrain.tensors.torch_private import version_of


class Donated(Tensor):
    """What a tensor turns into once a step has its memory."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise ConfigError(
            "this tensor is from a carry that was given to a step with donate=True, which has "
            "reused its memory. Use the carry that the step returned. To keep a tensor, clone it "
            "before the step."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a tensor that was donated to a step>"


class Donations:
    """Only memory that the step itself handed out is overwritten.

    Any other tensor may be a view, or be a module's too. It is copied first, and let go of at once,
    so that no more than one tensor exists twice.
    """

    def __init__(self) -> None:
        self._own: dict[int, ref[Tensor]] = {}

    @contextmanager
    def take(self, carry: Carry, trainable: Collection[str], batch: Any) -> Iterator[Carry]:
        """A carry that may be overwritten. If the block fails before that, `carry` works again.

        What is in `batch` too, such as an average that serves as a teacher, is copied and left.
        """
        frozen = {id(carry.params[name]) for name in carry.params.keys() - trainable}
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(carry)  # type: ignore[arg-type]
        uses = Counter(map(id, [*leaves, *optree.tree_leaves(batch)]))
        taken, given = [], []
        for leaf in leaves:
            if id(leaf) in frozen:
                taken.append(leaf)
                continue
            uses[id(leaf)] -= 1
            own = self._own.get(id(leaf))
            is_own = own is not None and own() is leaf and not uses[id(leaf)]
            taken.append(leaf.detach() if is_own else leaf.detach().clone())
            if type(leaf) is Tensor and not uses[id(leaf)]:
                leaf.data = taken[-1]
                leaf.__class__ = Donated
                given.append((leaf, taken[-1], version_of(taken[-1])))
        self._own = {}
        try:
            yield structure.unflatten(taken)  # type: ignore[misc]
        except BaseException:
            if all(version_of(new) == version for _, new, version in given):
                for leaf, _, _ in given:
                    leaf.__class__ = Tensor
            raise

    def note(self, carry: Carry, trainable: Collection[str]) -> None:
        """The step made this carry, and no two of its tensors overlap."""
        # A frozen weight is the model's too, also once it has been unfrozen.
        carry = carry._replace(params={name: carry.params[name] for name in trainable})
        leaves: list[Any] = optree.tree_leaves(carry)  # type: ignore[arg-type]
        self._own = {id(leaf): ref(leaf) for leaf in leaves}


def overwrite(old: Any, new: Any, spared: Collection[Tensor] = ()) -> Any:
    """For a graph: `new`, in the memory of `old` where that fits and is not `spared`."""
    targets, structure = optree.tree_flatten(old)
    if optree.tree_structure(new) != structure:
        return new
    # Copies, as any result may be a view of what is overwritten. Inductor drops those it can.
    pairs = zip(targets, optree.tree_leaves(new), strict=True)
    values = [value if value is target else value.clone() for target, value in pairs]
    others = set(map(id, spared))
    for index, (target, value) in enumerate(zip(targets, values, strict=True)):
        fits = (value.shape, value.dtype) == (target.shape, target.dtype)
        if value is not target and fits and id(target) not in others:
            values[index] = target.copy_(value)
    return structure.unflatten(values)
