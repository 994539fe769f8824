"""Optimizers: matching the saved state to the parameters by name, and reading it into place."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from functrain.distributed.dtensor import is_sharded
from functrain.serialization.handlers.base import ObjectHandler, Source
from functrain.serialization.layout import ObjectLayout
from functrain.serialization.objects import named_parameters
from functrain.serialization.placement import Part
from functrain.serialization.reshard import has_torchs_form, optimizer_state_for
from functrain.serialization.stored import Stored, StoredTensor, resolve
from functrain.tensors import schedule_free
from functrain.tensors.optimizer_loading import held_by_graphs, load_exactly, parameters_of
from functrain.tensors.param_groups import bare

# A schedule-free optimizer's weights as it trains them. The model's file has those it evaluates.
TRAINING_WEIGHTS = "functrain.training_weights"


class OptimizerHandler(ObjectHandler):
    def write(self, state: Any) -> None:
        load_exactly(self.value, state)

    def part(self, objects: Mapping[str, Any], changed: Collection[str]) -> Part:
        state, groups = self.read(), parameters_of(self.value)
        names = {id(parameter): name for name, parameter in named_parameters(objects).items()}
        details: dict[str, Any] = {
            "shapes": [[list(each.shape) for each in group] for group in groups],
            "dtypes": [[str(each.dtype) for each in group] for group in groups],
            "names": [[names.get(id(each)) for each in group] for group in groups],
        }
        if kind := self._kind():
            details["optimizer"] = kind
        if (training := schedule_free.is_training(self.value)) is not None:
            details["training"] = training
        if training:
            state = {**state, TRAINING_WEIGHTS: schedule_free.moved_by(self.value)}
        return self._part(state, **details)

    def _kind(self) -> str | None:
        kind = type(self.value)
        return kind.__name__ if kind.__module__.startswith("torch.optim") else None

    def is_rolled_back(self, layout: ObjectLayout) -> bool:
        return True

    def check(self, layout: ObjectLayout, source: Source) -> list[str]:
        """Pair each saved parameter with a live one: by name, or in order where it has none."""
        files, seat, named, _ = source
        with self.blamed(files.where):
            self._layout, self._saved = optimizer_state_for(self.value, layout, seat, named, files)
        self._live = parameters_of(self.value)
        self._is_usual = has_torchs_form(self._saved, self._layout)
        # For each saved group: the live group's number, and the live parameters in saved order.
        self._pairs: list[tuple[int, list[Tensor]]] = []
        self._added: list[int] = []
        self._was_training = schedule_free.is_training(self.value)
        problems = self._kind_problems() or self._pair(named) or self._shape_problems()
        if self._is_usual and not problems:
            with self.blamed(files.where):  # now, while nothing has been loaded
                held_by_graphs(self.value, self._without_state())
        return problems

    def _kind_problems(self) -> list[str]:
        if "shapes" not in self._layout:
            return ["it was not saved from an optimizer"]
        # Only torch's own classes are named here. A newer checkpoint's program has any other.
        ours, theirs = type(bare(self.value)), self._layout.get("optimizer")
        kinds = [ours] if self._kind() else ours.__mro__
        if theirs is None or theirs in (each.__name__ for each in kinds):
            return []
        return [f"expected the state of {ours.__name__}, found that of {theirs}"]

    def _pair(self, named: Mapping[str, Tensor]) -> list[str]:
        shapes, live = self._layout["shapes"], self._live
        sizes = [[len(group) for group in groups] for groups in (live, shapes)]
        unlike = "expected groups of {} parameters, found groups of {}".format(*sizes)
        names = self._layout.get("names", [[None] * len(group) for group in shapes])
        homes = {id(each): number for number, group in enumerate(live) for each in group}
        for number, group in enumerate(names):
            known: list[Any] = [named.get(name) for name in group]
            home = next((homes[id(each)] for each in known if id(each) in homes), None)
            can_add = all(each is not None and each.requires_grad for each in known)
            if home is None and number >= len(live) and can_add and self._is_usual:
                self._pairs.append((len(live) + len(self._added), known))
                self._added.append(number)
                continue
            home = number if home is None else home
            if home >= len(live):
                return [f"{unlike}. Unfreeze and add group {number} before the run starts"]
            if len(live[home]) != len(group):
                return [unlike]
            for name, each in zip(group, known, strict=True):
                if each is not None and homes.get(id(each)) != home:
                    return [f"{name!r} was in group {number}, which now has other parameters"]
            taken = set(map(id, known))
            rest = (each for each in live[home] if id(each) not in taken)
            self._pairs.append((home, [next(rest) if each is None else each for each in known]))
        if len({home for home, _ in self._pairs}) < len(shapes):
            return [unlike]
        # L-BFGS keeps all parameters' state as one vector.
        if not self._is_usual or isinstance(self.value, torch.optim.LBFGS):
            now, then = ([[*map(id, g)] for g in each] for each in (live, self._in_saved_order()))
            if now != then:
                order = "its parameters are in another order, and its state goes by position"
                return [order if sizes[0] == sizes[1] else unlike]
        return []

    def _in_saved_order(self) -> list[list[Tensor]]:
        return [parameters for _, parameters in self._pairs]

    def _shape_problems(self) -> list[str]:
        groups = zip(self._in_saved_order(), self._layout["shapes"], strict=True)
        return [
            f"parameter {index} of group {number}: expected shape {tuple(ours.shape)}, "
            f"found {tuple(found)}"
            for number, pair in enumerate(groups)
            for index, (ours, found) in enumerate(zip(*pair, strict=True))
            if list(ours.shape) != found
        ]

    def _without_state(self) -> list[int]:
        """The ids of the parameters that had made no step."""
        groups = zip(self._in_saved_order(), self._saved["param_groups"], strict=True)
        pairs = (pair for ours, group in groups for pair in zip(ours, group["params"], strict=True))
        return [id(parameter) for parameter, key in pairs if not self._saved["state"].get(key)]

    def load(self) -> None:
        optimizer, saved = self.value, self._saved
        if "training" in self._layout:
            saved = {key: value for key, value in saved.items() if key != TRAINING_WEIGHTS}
        if self._is_usual:
            self._adjust_groups()
            load_exactly(optimizer, self._rearranged(saved), self._retyped())
        else:
            load_exactly(optimizer, self._built(saved))
        if "training" in self._layout and self._was_training is not None:
            # The mode need not be in the state dict. This moves the weights, which come next.
            optimizer.train() if self._layout["training"] else optimizer.eval()

    def finish(self) -> None:
        if self._layout.get("training"):
            parameters = [each for group in self._in_saved_order() for each in group]
            for index, stored in self._saved[TRAINING_WEIGHTS].items():
                target = parameters[index].detach()
                stored.into(target) if isinstance(stored, Stored) else target.copy_(stored)
        elif "training" in self._layout and self._was_training:
            self.value.train()

    def _adjust_groups(self) -> None:
        for number in self._added:
            self.value.add_param_group({"params": self._pairs[number][1]})

    def _retyped(self) -> set[int]:
        """The parameters whose state torch may cast, as their dtype is new or was not recorded."""
        parameters = [each for group in self._in_saved_order() for each in group]
        dtypes = [each for group in self._layout.get("dtypes", ()) for each in group]
        same = {
            id(p) for p, dtype in zip(parameters, dtypes, strict=False) if str(p.dtype) == dtype
        }
        return set(map(id, parameters)) - same

    def _rearranged(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The state dict as this optimizer would have written it."""
        current, live = self.value.state_dict(), parameters_of(self.value)
        groups = list(current["param_groups"])
        left, state = dict(saved["state"]), {}
        filled: set[int] = set()
        for (home, parameters), group in zip(self._pairs, saved["param_groups"], strict=True):
            ours = groups[home]
            ids = dict(zip(map(id, live[home]), ours["params"], strict=True))
            places = {key: ours[key] for key in ("params", "param_names") if key in ours}
            groups[home] = resolve(group) | places
            # A fused kernel walks a parameter and its state together, whatever their strides.
            follows = bool(group.get("fused")) or "names" not in self._layout
            for then, parameter in zip(group["params"], parameters, strict=True):
                if then in left:
                    now = ids[id(parameter)]
                    read = _Placer(parameter, follows, filled)
                    state[now] = resolve(left.pop(then), current["state"].get(now), read)
        others = {key: each for key, each in saved.items() if key not in ("state", "param_groups")}
        return {"state": resolve(left) | state, "param_groups": groups, **resolve(others, current)}


class _Placer:
    """Reads one parameter's state, into the tensors that it has already where it has them."""

    def __init__(self, parameter: Tensor, follows: bool, filled: set[int]) -> None:
        self._parameter, self._follows, self._filled = parameter, follows, filled

    def __call__(self, stored: Stored, live: Any) -> Tensor:
        parameter = self._parameter
        if stored.fits(live) and live.dtype == stored.dtype and id(live) not in self._filled:
            self._filled.add(id(live))
            return stored.into(live)
        is_strided = self._follows and isinstance(stored, StoredTensor) and stored.fits(parameter)
        if is_strided and not is_sharded(parameter) and not parameter.is_contiguous():
            return stored.into(torch.empty_like(parameter.detach(), dtype=stored.dtype))
        tensor = stored.new(parameter, parameter.device)
        return tensor.contiguous() if is_strided and not is_sharded(tensor) else tensor
