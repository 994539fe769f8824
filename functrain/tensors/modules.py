"""A module's weights under their plain names, whatever wraps it or its children."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from functrain.tensors.torch_private import (
    CHECKPOINTED_CHILD,
    COMPILED_CHILD,
    LAYER_VERSIONS,
    LOAD_OWN_STATE,
    buffers_of,
    children_of,
    load_hooks_of,
    parameters_of,
    unsaved_buffers_of,
)

_REPLICATED_CHILD = "module"
_REPLICATORS = nn.parallel.DistributedDataParallel, nn.DataParallel


def _wrapped_child(module: nn.Module) -> str | None:
    # By type, since a model may have a real child called "module".
    if isinstance(module, _REPLICATORS):
        return _REPLICATED_CHILD
    children = children_of(module)
    if COMPILED_CHILD in children:
        return COMPILED_CHILD
    return CHECKPOINTED_CHILD if CHECKPOINTED_CHILD in children else None


def _child(module: nn.Module | None, name: str) -> nn.Module | None:
    # A scripted module's table has no get().
    children = {} if module is None else children_of(module)
    return children[name] if name in children else None  # noqa: SIM401


def plain_name(root: nn.Module, name: str) -> str:
    """A parameter's or buffer's name without the parts that DDP and torch.compile add."""
    return _Names(root).plain(name)


class _Names:
    """Follows each path through the modules once, however many names begin with it."""

    def __init__(self, root: nn.Module) -> None:
        self._followed: dict[str, tuple[nn.Module | None, str]] = {"": (root, "")}

    def plain(self, name: str) -> str:
        is_wrapped = (
            _REPLICATED_CHILD in name or COMPILED_CHILD in name or CHECKPOINTED_CHILD in name
        )
        return self._follow("." + name)[1][1:] if is_wrapped else name

    def _follow(self, path: str) -> tuple[nn.Module | None, str]:
        """The module at this path, if any, and the plain path. Each part has a dot before it."""
        if path not in self._followed:
            parent, _, part = path.rpartition(".")
            module, plain = self._follow(parent)
            inner = None
            # Some wrappers take themselves out of the names already.
            while module is not None and (inner := _wrapped_child(module)) not in (None, part):
                module = children_of(module)[str(inner)]
            self._followed[path] = (
                _child(module, part),
                plain if inner == part else f"{plain}.{part}",
            )
        return self._followed[path]


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    plain = _Names(module).plain
    return {plain(key): value for key, value in module.state_dict().items()}


def plain_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """A tied parameter is there under each of its names."""
    plain = _Names(module).plain
    return {plain(name): each for name, each in module.named_parameters(remove_duplicate=False)}


def plain_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those that belong in a state dict."""
    plain = _Names(module).plain
    return {
        plain(f"{path}.{name}" if path else name): buffer
        for path, owner in module.named_modules(remove_duplicate=False)
        for name, buffer in buffers_of(owner).items()
        if buffer is not None and name not in unsaved_buffers_of(owner)
    }


def has_lazy_tensors(module: nn.Module) -> bool:
    tables = (table(each) for each in module.modules() for table in (parameters_of, buffers_of))
    return any(nn.parameter.is_lazy(tensor) for table in tables for _, tensor in table.items())


def within(key: str, names: Container[str]) -> str | None:
    """The longest of `names` that is this key or a dotted prefix of it. "" is one of every key."""
    while key and key not in names:
        key = key.rpartition(".")[0]
    return key if key in names else None


def custom_loading(root: nn.Module) -> Callable[[str], bool]:
    """Tells whether a key passes through any loading code besides that of every Module."""
    methods = (LOAD_OWN_STATE, "load_state_dict", "set_extra_state")
    plain = _Names(root).plain
    custom = {
        plain(path)
        for path, module in root.named_modules(remove_duplicate=False)
        if any(load_hooks_of(module))
        or any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
    }
    return lambda key: bool(custom) and within(key, custom) is not None


def load_plain_state_dict(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Strictly, except that what a module writes and never reads need only be as it was."""
    current, plain = module.state_dict(), _Names(module).plain
    names = {plain(key): key for key in current}
    wrapped = OrderedDict(
        (names.get(key) or _wrapped_name(module, key), value)
        for key, value in weights.items()
        if key in names or torch.is_tensor(value)
    )
    # Without their versions, layers would convert the weights as if from an old torch.
    setattr(wrapped, LAYER_VERSIONS, getattr(current, LAYER_VERSIONS, None))

    def excuse(module: nn.Module, keys: Any) -> None:
        unread = keys.unexpected_keys
        unread[:] = [key for key in unread if not _equal(current.get(key), wrapped.get(key))]

    with ExitStack() as stack:
        if names.keys() - plain_parameters(module).keys() - plain_buffers(module).keys():
            stack.enter_context(module.register_load_state_dict_post_hook(excuse))
        module.load_state_dict(wrapped)


def _equal(ours: Any, theirs: Any) -> bool:
    return torch.is_tensor(ours) and torch.is_tensor(theirs) and ours.cpu().equal(theirs.cpu())


def _wrapped_name(root: nn.Module, name: str) -> str:
    """The opposite of `plain_name`, for a key that the module does not have yet."""
    module: nn.Module | None = root
    parts = []
    for part in name.split("."):
        while module is not None and (inner := _wrapped_child(module)):
            parts += [] if inner == CHECKPOINTED_CHILD else [inner]
            module = children_of(module)[inner]
        parts.append(part)
        module = _child(module, part)
    return ".".join(parts)


def on_gradient(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Call `hook` whenever the parameter has got a gradient, though it may be frozen for now.

    The first call is the last chance to see its value from before any update.
    """
    wanted = parameter.requires_grad
    with suppress(RuntimeError):  # it is of a kind that can never have a gradient
        try:
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
        finally:
            parameter.requires_grad_(wanted)


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards, put each submodule back in its own mode, so a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        # Through train(), which layers may override. Parents come first, so children prevail.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def reshard(model: nn.Module) -> None:
    """FSDP keeps gathered copies of some weights after an evaluation, which would go stale."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
