"""Lends a carry's tensors to a module, and takes back every trace of them."""

from collections.abc import Mapping
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functrain.distributed.dtensor import is_sharded
from functrain.errors import ConfigError
from functrain.functional.tensors import Tensors
from functrain.functional.writes import Writes
from functrain.tensors.torch_private import (
    BUFFERS,
    COMPILED_CHILD,
    PARAMETERS,
    RECURRENT_WEIGHTS,
    buffers_of,
    children_of,
    parameters_of,
)

_set = object.__setattr__  # Module.__setattr__ is slow, and insists on Parameters.
_RECURRENT = nn.RNNBase, nn.RNNCellBase
_TABLES = PARAMETERS, BUFFERS
_NO_STATE = *_TABLES, *RECURRENT_WEIGHTS, "training"


class Place(NamedTuple):
    """An attribute of a binding's module. `table` is where a module keeps it, or "" if plain."""

    name: str
    module: int
    table: str
    key: str


class Binding:
    """Where each named tensor sits in a module. A tied tensor has one name and several places."""

    def __init__(self, model: nn.Module) -> None:
        _check_supported(model)
        self.model = model
        self.names, self.modules = map(list, zip(*model.named_modules(), strict=True))
        self.params: Tensors = dict(model.named_parameters())
        self.buffers: Tensors = dict(model.named_buffers())
        params = {id(tensor): name for name, tensor in self.params.items()}
        buffers = {id(tensor): name for name, tensor in self.buffers.items()}
        self.places = [
            (module, _places(parameters_of(module), params), _places(buffers_of(module), buffers))
            for module in self.modules
        ]
        self.trainable = [name for name, param in self.params.items() if param.requires_grad]
        self.recurrent = any(isinstance(each, _RECURRENT) for each in self.modules)
        self._children = [dict(children_of(module)) for module in self.modules]
        self._sizes = [len(parameters_of(module)) for module in self.modules]

    def check_trainable(self) -> None:
        if not self.trainable:
            raise ConfigError("the model has no parameter that requires a gradient")

    def check_fits(self, params: Tensors, buffers: Tensors, members: tuple[int, ...]) -> None:
        """Refuse tensors that were made for another model."""
        for kind, found, own in (
            ("parameter", params, self.params),
            ("buffer", buffers, self.buffers),
        ):
            if found.keys() != own.keys():
                raise ConfigError(
                    f"the carry does not fit this model: it lacks the {kind}s "
                    f"{sorted(own.keys() - found.keys())} and has the extra "
                    f"{sorted(found.keys() - own.keys())}. Make it with functional.init."
                )
        for name, param in self.params.items():
            if params[name].shape != (expected := (*members, *param.shape)):
                raise ConfigError(
                    f"the carry does not fit this model: {name!r} has shape "
                    f"{tuple(params[name].shape)}, and should have {expected}"
                )

    def refresh(self) -> None:
        """Follow freezing and unfreezing, and refuse any other change to the model."""
        children = list(map(children_of, self.modules))
        sizes = list(map(len, map(parameters_of, self.modules)))
        if children != self._children or sizes != self._sizes:
            raise ConfigError(
                "since this step was built, a part of the model was added or replaced. "
                "Call functional.init and functional.train_step again."
            )
        self.trainable = [name for name, param in self.params.items() if param.requires_grad]
        self.check_trainable()


def _places(own: dict[str, Any], names: dict[int, str]) -> dict[str, str]:
    return {key: names[id(tensor)] for key, tensor in own.items() if tensor is not None}


class Bound:
    """Inside, the module holds these tensors. On leaving, it has all its old attributes again.

    The module is the real one, so hooks and closures that refer to it see the carry too. Each
    submodule gets a scratch `__dict__`, which also catches whatever a forward pass caches.
    """

    __slots__ = ("_originals", "_writes", "binding")

    def __init__(self, binding: Binding) -> None:
        self.binding = binding

    def __enter__(self) -> "Bound":
        self._originals = [module.__dict__ for module in self.binding.modules]
        self._writes: list[Writes] = []
        return self

    def lend(self, params: Tensors, buffers: Tensors) -> None:
        for (module, param_places, buffer_places), original in zip(
            self.binding.places, self._originals, strict=True
        ):
            scratch = original.copy()
            own = scratch[PARAMETERS] = original[PARAMETERS].copy()
            for key, name in param_places.items():
                own[key] = params[name]
            own = scratch[BUFFERS] = original[BUFFERS].copy()
            for key, name in buffer_places.items():
                own[key] = buffers[name]
            _set(module, "__dict__", scratch)

    def buffers(self, lent: Tensors) -> Tensors:
        """The buffers as they are now: a module may update one in place, or assign another."""
        found = dict(lent)
        if lent:
            for module, _, places in self.binding.places:
                for key, name in places.items():
                    now = buffers_of(module)[key]
                    if isinstance(now, Tensor) and now is not lent[name]:
                        found[name] = now
        return found

    def protect(self, params: Tensors) -> Writes:
        self._writes.append(Writes(params))
        return self._writes[-1]

    def replaced(self, lent: Tensors) -> Tensors:
        """The parameters in whose place the forward pass has put new ones."""
        found: Tensors = {}
        for module, places, _ in self.binding.places:
            for key, name in places.items():
                now = parameters_of(module).get(key)
                if now is not lent[name] and isinstance(now, nn.Parameter):
                    found[name] = now
        return found

    def assigned(self) -> dict[Place, Any]:
        """All else that the forward pass has assigned, which no carry has."""
        found = {}
        for index, original in enumerate(self._originals):
            module, params, buffers = self.binding.places[index]
            scratch = module.__dict__
            changes = sum(map(is_not, scratch.values(), original.values())) - len(_TABLES)
            tables = [""] if changes or len(scratch) != len(original) else []
            if len(scratch[PARAMETERS]) != len(params) or len(scratch[BUFFERS]) != len(buffers):
                tables += _TABLES
            for table in tables:
                now, before = (each[table] if table else each for each in (scratch, original))
                for key, value in now.items():
                    is_new = key not in before or before[key] is not value
                    if is_new and key not in (*_NO_STATE, *params, *buffers):
                        name = f"{self.binding.names[index]}.{key}".lstrip(".")
                        found[Place(name, index, table, key)] = value
        return found

    def assign(self, attributes: Mapping[Place, Any]) -> None:
        for place, value in attributes.items():
            scratch = self.binding.modules[place.module].__dict__
            (scratch[place.table] if place.table else scratch)[place.key] = value

    def __exit__(self, *exception: object) -> None:
        for writes in self._writes:
            writes.close()
        for module, original in zip(self.binding.modules, self._originals, strict=True):
            _set(module, "__dict__", original)


def _check_supported(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    for name, module in model.named_modules():
        if reason := _obstacle(module):
            where = f"the submodule {name!r}" if name else "the model"
            raise ConfigError(f"{where} ({type(module).__name__}) {reason}")


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "is a parallel wrapper. Pass the plain module: the step averages over ranks itself."
    if isinstance(module, torch.jit.ScriptModule) or COMPILED_CHILD in children_of(module):
        return "is compiled or scripted. Pass the plain module, and compile=True to train_step."
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        if module.max_norm is not None:
            return (
                "has a max_norm, which rewrites its weight in place. Normalize its output instead."
            )
        if module.sparse:
            return "has sparse gradients, which a pure update makes dense anyway. Use sparse=False."
    for param in module.parameters(recurse=False):
        if nn.parameter.is_lazy(param):
            return "is lazy. Run one batch through the model first."
        if param.is_complex() or is_sharded(param):
            return "has complex or sharded parameters. Train it with ft.train_step."
    return None
