"""Modules: whether saved weights fit one, and reading them straight into it."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from functrain.serialization import tree
from functrain.serialization.handlers.weights import WeightsHandler, differences
from functrain.serialization.layout import BASE
from functrain.serialization.placement import Part
from functrain.serialization.stored import Stored, StoredWrapper, resolve
from functrain.tensors import modules


class ModuleHandler(WeightsHandler):
    loads_in_place = True
    module: nn.Module

    def read(self) -> dict[str, Any]:
        return modules.plain_state_dict(self.module)

    def write(self, state: Any) -> None:
        modules.load_plain_state_dict(self.module, state)

    def copied_keys(self) -> Collection[str]:
        return modules.plain_parameters(self.module).keys()

    def is_lazy(self) -> bool:
        return modules.has_lazy_tensors(self.module)

    def weights(self) -> list[tuple[str, str, Tensor]]:
        # Not through the state dict, which under a host's sharding may be a collective.
        tensors = modules.plain_parameters(self.module) | modules.plain_buffers(self.module)
        return [(k, "trained" if t.requires_grad else "fixed", t) for k, t in tensors.items()]

    def _problems(self, saved: Any, undo: ExitStack) -> list[str]:
        """Only a module with loading code of its own can tell whether it takes another shape or
        key, so it is given those to try, and `undo` takes them back.
        """
        if not isinstance(saved, Mapping):
            return ["it was not saved from a module"]
        if BASE in saved:
            return ["it has only what trains, so pass ft.trainable(model) in objects"]
        current, is_custom = self.read(), modules.custom_loading(self.module)
        found = differences(current, saved)
        if not all(map(is_custom, found)):
            return list(found.values())
        parameters = modules.plain_parameters(self.module)
        registered = parameters.keys() | modules.plain_buffers(self.module).keys()
        for key, ours in current.items():
            theirs = saved.get(key)
            if key in found or not isinstance(theirs, Stored):
                continue
            if isinstance(theirs, StoredWrapper) and not theirs.fits(ours):
                found[key] = f"{key!r} was saved as another kind of tensor"
            elif not (key in registered or is_custom(key) or tree.is_same(ours, theirs.new())):
                return [
                    f"{key!r} differs from the checkpoint's, and the module has no way to load it"
                ]
        if not found:
            return []
        # Parameters that fit stand in for themselves, so the trial copies little and risks little.
        same = {key: current[key] for key in parameters if key in current and key not in found}
        before = {key: same[key] if key in same else _copy(each) for key, each in current.items()}
        undo.callback(self._put_back, before)
        try:
            self.write(resolve({key: same.get(key, each) for key, each in saved.items()}, current))
        except Exception as error:
            return [*found.values(), f"the module said: {' '.join(str(error).split()):.300}"]
        return []

    def _put_back(self, before: Mapping[str, Any]) -> None:
        with suppress(Exception):  # a lazy module cannot become lazy again
            self.write(before)

    def load(self) -> None:
        """Fill the live tensors, then hand them to `load_state_dict`, so that its hooks run too."""
        current, is_custom = self.read(), modules.custom_loading(self.module)
        # A buffer's own loading code may reset it first, so that gets a copy.
        in_place = modules.plain_parameters(self.module).keys() | {
            key for key in modules.plain_buffers(self.module) if not is_custom(key)
        }
        state = {}
        for key, value in self._saved.items():
            live = current.get(key)
            if isinstance(value, Stored) and key in in_place and value.fits(live):
                state[key] = value.into(current[key])
            else:
                state[key] = resolve(value, live)
        self.write(state)


class TrainableHandler(ModuleHandler):
    def changed(self) -> set[str]:
        return set(self.value.changed())

    def part(self, objects: Mapping[str, Any], changed: Collection[str]) -> Part:
        return self._part(self.value.state_with(changed))

    def _problems(self, saved: Any, undo: ExitStack) -> list[str]:
        if not isinstance(saved, Mapping):
            return super()._problems(saved, undo)
        return self.value.problems(saved) or super()._problems(self.value.completed(saved), undo)

    def load(self) -> None:
        self.value.rebase(self._saved)
        self._saved = self.value.completed(self._saved)
        super().load()


def _copy(value: Any) -> Any:
    is_copied = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return value.clone() if is_copied else value
