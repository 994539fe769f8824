"""Weights: they must be built with the saved keys and shapes, and may be spread over stages."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from functrain.serialization import tree
from functrain.serialization.handlers.base import ObjectHandler, Source
from functrain.serialization.layout import FROZEN, ObjectLayout
from functrain.serialization.objects import model_behind, module_of
from functrain.serialization.placement import Part
from functrain.serialization.reshard import joined
from functrain.serialization.stored import Stored, is_tensor, resolve
from functrain.tensors.modules import plain_parameters, reshard, within


class WeightsHandler(ObjectHandler):
    is_resharded = True

    def _part(self, state: Any, **details: Any) -> Part:
        part = super()._part(state, **details)
        if (model := model_behind(self.value)) is None:
            return part
        parameters = plain_parameters(model)
        return part._replace(buffers=[k for k in part.tensors if within(k, parameters) is None])

    def check(self, layout: ObjectLayout, source: Source) -> list[str]:
        rank, elsewhere = source.seat.rank, source.seat.elsewhere.get(self.name, ())
        layout = joined(layout, self.value, rank, elsewhere, source.files.where)
        self._saved = source.files.outline(layout)
        return self._problems(self._saved, source.undo)

    def _problems(self, saved: Any, undo: ExitStack) -> list[str]:
        return list(differences(self.read(), saved).values())


class StackHandler(WeightsHandler):
    def weights(self) -> list[tuple[str, str, Tensor]]:
        return [(key, "unknown", each) for key, each in tree.tensors_in(self.value._healthiest())]

    def _problems(self, saved: Any, undo: ExitStack) -> list[str]:
        return list(differences(self.value._sized_as(saved), saved).values())


class OverlayHandler(WeightsHandler):
    loads_in_place = True

    def copied_keys(self) -> Collection[str]:
        return plain_parameters(self.value._model).keys()

    def part(self, objects: Mapping[str, Any], changed: Collection[str]) -> Part:
        state = self.read()
        if FROZEN in state and (rest := _name_of(self.value._model, objects)):
            return self._part(_without(state, state[FROZEN]), rest=rest)
        return self._part(state)

    def _problems(self, saved: Any, undo: ExitStack) -> list[str]:
        if not isinstance(saved, Mapping):
            return []
        frozen = [FROZEN, *saved.get(FROZEN, ())]
        ours = {key: each for key, each in self.read().items() if is_tensor(each) or key in saved}
        return list(differences(_without(ours, frozen), _without(saved, frozen)).values())

    def load(self) -> None:
        room = self.value._make_room(self._saved)
        needed = {k: each for k, each in self._saved.items() if k in room or not is_tensor(each)}
        self.write(resolve(needed, room, _in_place))


def differences(current: Any, saved: Any) -> dict[str, str]:
    """What is amiss with each key that the two state dicts do not have alike."""
    if not isinstance(saved, Mapping) or not isinstance(current, Mapping):
        return {}
    found = {}
    for key, ours in current.items():
        if key not in saved:
            found[key] = f"{key!r} is missing from the checkpoint"
        elif nn.parameter.is_lazy(ours):
            found[key] = f"{key!r} has no shape yet"
        elif isinstance(ours, Tensor):
            theirs = tuple(saved[key].shape) if hasattr(saved[key], "shape") else saved[key]
            if theirs != tuple(ours.shape):
                found[key] = f"{key!r}: expected shape {tuple(ours.shape)}, found {theirs}"
    extra = (key for key in saved if key not in current and is_tensor(saved[key]))
    return found | {key: f"{key!r} is in the checkpoint only" for key in extra}


def _name_of(model: nn.Module, objects: Mapping[str, Any]) -> str | None:
    """The object that stores this model, in any wrapper."""

    def identity(module: nn.Module) -> dict[str, int]:
        reshard(module)
        return {key: id(each) for key, each in plain_parameters(module).items()}

    ours, modules = identity(model), {name: module_of(each) for name, each in objects.items()}
    return next((n for n, m in modules.items() if m is not None and identity(m) == ours), None)


def _without(state: Mapping[str, Any], parameters: Iterable[str]) -> dict[str, Any]:
    names = set(parameters)
    return {key: value for key, value in state.items() if within(key, names) is None}


def _in_place(stored: Stored, live: Any) -> Tensor:
    return stored.into(live) if stored.fits(live) else stored.new()
