"""A model without its frozen base, for small checkpoints."""

import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from functrain.distributed.dtensor import is_sharded, local, whole
from functrain.errors import CheckpointError, ConfigError
from functrain.serialization.layout import BASE
from functrain.tensors import modules
from functrain.tensors.digests import weight_digest


def trainable(model: nn.Module) -> "Trainable":
    """Goes in a runner's `objects` in place of `model`, and leaves its frozen weights out.

    It stores the buffers, and each parameter that trains or has changed since this call. Of the
    rest it stores a fingerprint, and loading onto another base is an error. Call it on every rank,
    once the model has its pretrained weights, its dtype and its sharding.

    >>> model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    >>> list(trainable(model).state_dict())
    ['1.weight', '1.bias', 'functrain.base']
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch Module, got a {type(model).__name__}")
    return Trainable(model)


class _Fingerprint(NamedTuple):
    """`whole` does not depend on sharding. `local` shows a change without a collective."""

    whole: str
    local: str


class Trainable:
    """With `remembers`, a base weight is copied to the host before it is first trained or loaded
    over, since a checkpoint from before then may yet be restored.
    """

    holds_weights = True

    def __init__(self, model: nn.Module, *, remembers: bool = True) -> None:
        self.model, self._remembers = model, remembers
        modules.reshard(model)
        state = modules.plain_state_dict(model)
        owners = self._owners(state)
        if empty := next((key for key in owners if state[key].is_meta), None):
            raise ConfigError(f"{empty!r} has no values yet. Load the model before ft.trainable.")
        self._start = {key: _fingerprint(state[key]) for key in owners}
        self._base: set[str] = set()
        self._originals: dict[str, torch.Tensor] = {}
        self._add_to_base({key: each for key, each in owners.items() if not each.requires_grad})

    def _owners(self, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The parameter that each key is, or is a part of."""
        parameters = modules.plain_parameters(self.model)
        return {
            key: parameters[name]
            for key, value in state.items()
            if torch.is_tensor(value) and not nn.parameter.is_lazy(value)
            if (name := modules.within(key, parameters)) is not None
        }

    def _add_to_base(self, owners: Mapping[str, torch.Tensor]) -> None:
        for key in owners.keys() - self._base if self._remembers else ():
            modules.on_gradient(owners[key], partial(_remember, weakref.ref(self), key))
        self._base.update(owners)

    def _is_as_at_start(self, key: str, value: Any) -> bool:
        return torch.is_tensor(value) and weight_digest(value) == self._start[key].local

    def changed(self) -> set[str]:
        """The base's keys that must be stored after all, going by this rank's part of them."""
        state = modules.plain_state_dict(self.model)
        owners = self._owners(state)
        return {
            key
            for key in self._base & state.keys()
            if key not in owners
            or owners[key].requires_grad
            or not self._is_as_at_start(key, state[key])
        }

    def state_with(self, changed: Collection[str]) -> dict[str, Any]:
        state = modules.plain_state_dict(self.model)
        stored = {k: each for k, each in state.items() if k in changed or k not in self._base}
        return stored | {BASE: {key: self._start[key].whole for key in state if key in self._base}}

    def state_dict(self) -> dict[str, Any]:
        return self.state_with(self.changed())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if problems := self.problems(state):
            raise CheckpointError(f"these weights do not fit: {problems[0]}")
        self.rebase(state)
        modules.load_plain_state_dict(self.model, self.completed(state))

    def problems(self, saved: Mapping[str, Any]) -> list[str]:
        """Why the model cannot supply the weights that `saved` leaves out."""
        state, found = modules.plain_state_dict(self.model), []
        for key, fingerprint in saved.get(BASE, {}).items():
            if key in saved:
                continue
            if key not in self._start or self._start[key].whole != fingerprint:
                found.append(f"it was trained on another base, with another {key!r}")
            elif not any(self._is_as_at_start(key, at.get(key)) for at in (state, self._originals)):
                found.append(
                    f"it leaves out the frozen {key!r}, which has since changed without a "
                    "gradient. Save such a model whole, without ft.trainable"
                )
        return found

    def completed(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A state for the whole model, in which the live weights stand for those left out."""
        state = modules.plain_state_dict(self.model)
        base = {key: state[key] for key in saved.get(BASE, ()) if key in state}
        return base | {key: value for key, value in saved.items() if key != BASE}

    def rebase(self, saved: Mapping[str, Any]) -> None:
        """Before loading: bring back the weights that `saved` leaves out, and keep the others."""
        state = modules.plain_state_dict(self.model)
        owners = self._owners(state)
        base = {
            key: owners[key]
            for key, fingerprint in saved.get(BASE, {}).items()
            if key in owners and key in self._start and self._start[key].whole == fingerprint
        }
        self._add_to_base(base)
        for key in base:
            if key not in saved and self._is_as_at_start(key, self._originals.get(key)):
                local(state[key]).copy_(self._originals[key])
            elif key in saved and self._remembers:
                _remember(weakref.ref(self), key, state[key])


def _remember(owner: "weakref.ref[Trainable]", key: str, tensor: torch.Tensor) -> None:
    if (alive := owner()) is not None and key not in alive._originals:
        alive._originals[key] = local(tensor.detach()).to("cpu", copy=True)


def _fingerprint(tensor: torch.Tensor) -> _Fingerprint:
    own = weight_digest(tensor)
    return _Fingerprint(weight_digest(whole(tensor)) if is_sharded(tensor) else own, own)
