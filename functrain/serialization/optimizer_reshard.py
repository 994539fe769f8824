"""An optimizer's saved state for a rank whose parameters were on other ranks at the save."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from functrain.errors import CheckpointError
from functrain.serialization.layout import layout_for, variants
from functrain.serialization.optimizer_state import has_torchs_form
from functrain.serialization.reshard import Layout, Seat
from functrain.serialization.stored import Files, resolve
from functrain.serialization.tree import is_same
from functrain.tensors.optimizer_loading import parameters_of

_BY_PARAMETER = ("names", "shapes", "dtypes")


def is_divided(layout: Layout) -> bool:
    """Whether the ranks' optimizers had different parameters."""
    return any("names" in own for own in layout.get("ranks", {}).values())


def state_for(
    optimizer: Any, layout: Layout, seat: Seat, named: Mapping[str, Tensor], files: Files
) -> tuple[Layout, Any]:
    """A layout and its outline: a rank's own where that fits, or else gathered by name."""
    own = layout_for(layout, seat.rank or 0)
    names = {id(parameter): name for name, parameter in named.items()}
    live = [[names.get(id(each)) for each in group] for group in parameters_of(optimizer)]
    wanted = {name for group in live for name in group}
    if not (is_divided(layout) or any(seat.elsewhere.values())) or "names" not in own:
        return own, files.outline(own)
    forms = [own, *variants(layout).values()]
    for form in forms:
        had = {name for group in form["names"] for name in group}
        if wanted <= had <= {None, *named}:
            return form, files.outline(form)
    if None in wanted or not wanted <= {n for f in forms for group in f["names"] for n in group}:
        return own, files.outline(own)  # and `Match` says what is amiss
    return _gathered(live, [(form, files.outline(form)) for form in forms])


def _gathered(live: list[list[Any]], sources: list[tuple[Layout, Any]]) -> tuple[Layout, Any]:
    homes: dict[str, tuple[Layout, Any, int, int]] = {}
    for form, saved in sources:
        if (
            not has_torchs_form(saved, form)
            or "training" in form
            or form.get("optimizer") == "LBFGS"
        ):
            raise CheckpointError("it cannot be divided anew. Resume with the stages that saved it")
        for number, group in enumerate(form["names"]):
            for index, name in enumerate(group):
                homes.setdefault(name, (form, saved, number, index))
    layout = {**sources[0][0], **{key: [[] for _ in live] for key in _BY_PARAMETER}}
    state, groups, count = {}, [], 0
    for place, names in enumerate(live):
        if not names:
            raise CheckpointError(f"its group {place} is empty, so its settings are unknown")
        settings = [_settings(homes[name][1]["param_groups"][homes[name][2]]) for name in names]
        groups.append(settings[0] | {"params": list(range(count, count + len(names)))})
        for name, theirs in zip(names, settings, strict=True):
            if not is_same(theirs, settings[0]):
                raise CheckpointError(
                    f"{names[0]!r} and {name!r} had different settings, and are now in one group"
                )
            form, saved, number, index = homes[name]
            if (key := saved["param_groups"][number]["params"][index]) in saved["state"]:
                state[count] = saved["state"][key]
            for detail in _BY_PARAMETER:
                layout[detail][place].append(form[detail][number][index])
            count += 1
    return layout, {**sources[0][1], "state": state, "param_groups": groups}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: resolve(v) for k, v in group.items() if k not in ("params", "param_names")}
