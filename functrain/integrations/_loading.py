"""A host loads optimizers and schedulers by position, whatever the program has made of them since.

`Loading` gives each only what is its own, so that a changed program reaches the comparison, and
can then be accepted.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from functrain.checkpoint.program import Settings, counterpart
from functrain.integrations._hosts import instead_once
from functrain.serialization.objects import named_parameters
from functrain.tensors.param_groups import INITIAL, bare, is_optimizer
from functrain.tensors.schedulers import driven_by, is_scheduler

Load = Callable[[Any], object]
_PLACES = ("params", "param_names")


class Loading(ExitStack):
    """For the `hosted` ones of the `objects`. The checkpoint `had` some, with the settings `then`.

    Those that begin `anew` are new, or of another class. Close it once the host has loaded.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        hosted: Mapping[str, Any],
        then: Settings,
        had: Collection[str] | None,
    ) -> None:
        super().__init__()
        self._objects, self._then = objects, then
        self.anew = {
            name
            for name, each in hosted.items()
            if (had is not None and name not in had) or is_another_class(each, then.get(name, {}))
        }
        for name, each in hosted.items():
            if (load := self._load_for(name, each)) is not None:
                self.enter_context(instead_once(bare(each), "load_state_dict", load))

    def _load_for(self, name: str, value: Any) -> Callable[..., object] | None:
        if is_optimizer(value) and name in self._then:
            return partial(self._load_optimizer, name)
        if name in self.anew and (is_optimizer(value) or is_scheduler(value)):
            return lambda load, state_dict: None
        if is_scheduler(value) and (count := self._groups_then(driven_by(value))):
            return partial(_load_for_other_groups, value, count)
        return None

    def _groups_then(self, optimizer: Any) -> int | None:
        """How many groups it had, if the program now builds another number."""
        for name, groups in self._then.items():
            built = [each for each in groups.values() if not each.get("late")]
            if bare(self._objects.get(name)) is optimizer:
                return len(groups) if len(built) != len(optimizer.param_groups) else None
        return None

    def _load_optimizer(self, name: str, load: Load, state_dict: Mapping[str, Any]) -> None:
        optimizer, then, saved = bare(self._objects[name]), self._then[name], state_dict
        named, is_anew = named_parameters(self._objects), name in self.anew
        _add_late_groups(optimizer, then, named)
        names = {id(each): key for key, each in named.items()}
        now = [
            [names.get(id(each)) for each in g.get("params", ())] for g in optimizer.param_groups
        ]
        before = [group.get("params", ()) for group in then.values()]
        sizes = [len(group.get("params", ())) for group in saved.get("param_groups", ())]
        # Otherwise it has a form of its own, or the host has paired the parameters by name.
        is_usual = "state" in saved and sizes == list(map(len, before))
        if is_usual and (is_anew or now != before):
            load(_rearranged(saved, then, optimizer.state_dict(), now, keeps_state=not is_anew))
        elif not is_anew:
            load(saved)


def is_another_class(value: Any, groups: Mapping[str, Any]) -> bool:
    kind = type(bare(value)).__name__
    return any(each["built"].get("class", kind) != kind for each in groups.values())


def _add_late_groups(optimizer: Any, then: Mapping[str, Any], named: Mapping[str, Any]) -> None:
    """Those that a hook added in mid-run."""
    present = {id(each) for group in optimizer.param_groups for each in group.get("params", ())}
    for group in (each for each in then.values() if each.get("late")):
        parameters = [named.get(name) for name in group.get("params", ())]
        if parameters and all(each is not None and id(each) not in present for each in parameters):
            optimizer.add_param_group({"params": parameters})


def _rearranged(
    saved: Mapping[str, Any],
    then: Mapping[str, Any],
    own: Mapping[str, Any],
    names: Sequence[Sequence[str | None]],
    *,
    keeps_state: bool,
) -> dict[str, Any]:
    """`saved` in the form of today's state dict, `own`, whose parameters have these `names`."""
    old = dict(zip(then, saved["param_groups"], strict=True))
    numbers = {
        name: number
        for key, group in old.items()
        for name, number in zip(then[key]["params"], group["params"], strict=True)
    }
    groups, state = [], {}
    for index, (group, inside) in enumerate(zip(own["param_groups"], names, strict=True)):
        key = min(filter(None, inside), default=f"#{index}")
        settings = counterpart(old, key, index) or group
        if not keeps_state:  # no program gives a late group's rate
            rates = ("lr", INITIAL + "lr") if then.get(key, {}).get("late") else ()
            settings = group | {each: settings[each] for each in rates if each in settings}
        groups.append({**settings, **{each: group[each] for each in _PLACES if each in group}})
        for name, number in zip(inside, group["params"], strict=True):
            if keeps_state and name and numbers.get(name) in saved["state"]:
                state[number] = saved["state"][numbers[name]]
    rest = saved if keeps_state else own
    return {**rest, "state": state if keeps_state else own["state"], "param_groups": groups}


def _load_for_other_groups(
    scheduler: Any, count: int, load: Load, state_dict: Mapping[str, Any]
) -> None:
    """What it has for each group stays as the program built it."""
    saved, own, groups = state_dict, scheduler.state_dict(), driven_by(scheduler).param_groups

    def is_for_groups(key: str) -> bool:
        values = saved[key], own.get(key)
        is_list = all(isinstance(each, list) for each in values)
        return is_list and count != len(groups) and list(map(len, values)) == [count, len(groups)]

    load({key: own[key] if is_for_groups(key) else saved[key] for key in saved})
