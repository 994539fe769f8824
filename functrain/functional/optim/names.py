"""Names for the leaves of a pytree, such as `encoder/0/weight`."""

from typing import Any, cast

import optree
from torch import Tensor

from functrain.errors import ConfigError
from functrain.functional.tensors import Tensors

_ONLY_TEXT, _ONLY_TENSORS = {str}, {Tensor}


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves under names such as `adam/mean/0.weight`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
    paths = ["/".join(str(getattr(e, "field", e.entry)) for e in entries) for entries in accessors]
    found = dict(zip(paths, leaves, strict=True))
    if len(found) < len(paths):
        twice = next(path for path in paths if paths.count(path) > 1)
        raise ConfigError(f"two leaves of this tree have the path {twice!r}. Rename a key.")
    return found


def by_name(tree: Any) -> Tensors:
    """The tensors of parameters or gradients. A dict of tensors by name stays as it is."""
    is_dict = type(tree) is dict and set(map(type, tree)) <= _ONLY_TEXT
    if is_dict and set(map(type, tree.values())) <= _ONLY_TENSORS:
        return cast(Tensors, tree)
    found = by_path(tree)
    for path, leaf in found.items():
        if not isinstance(leaf, Tensor):
            hint = " Use dict(model.named_parameters())." * (leaf is tree)
            raise ConfigError(
                f"an optimizer takes a pytree of tensors, and {path or 'this'} is a "
                f"{type(leaf).__name__}.{hint}"
            )
    return tree if is_dict and found.keys() == tree.keys() else found


def shaped_like(tree: Any, leaves: Tensors, values: Tensors) -> Any:
    """`values` in the structure of `tree`, which gave `leaves`. Those that it lacks are 0."""
    if leaves is tree:
        return values
    filled: Any = [values[n] if n in values else t.new_zeros(t.shape) for n, t in leaves.items()]
    return optree.tree_structure(tree).unflatten(filled)


def mismatch(found: Any, expected: Any) -> str | None:
    """The first way in which two trees differ in their paths or shapes."""
    ours, theirs = by_path(found), by_path(expected)
    for path, leaf in theirs.items():
        if path not in ours:
            return f"it lacks {path}"
        if ours[path].shape != leaf.shape:
            return f"{path} has shape {tuple(ours[path].shape)} and not {tuple(leaf.shape)}"
    return next((f"it has the extra {path}" for path in ours if path not in theirs), None)
