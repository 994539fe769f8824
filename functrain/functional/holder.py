"""The one mutable thing: a box around a carry, for a `Runner` to save and restore."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import optree
import torch
from attrs import define
from torch import Tensor, nn

from functrain.core import checks
from functrain.core.counts import Count, split_counts
from functrain.core.events import DIVERGED, SKIPPED
from functrain.errors import CheckpointError, ConfigError
from functrain.functional.binding import Binding, Bound
from functrain.functional.carry import (
    Carry,
    averaged,
    checked_members,
    member,
    members_of,
    select,
    unlike,
)
from functrain.functional.compiler.shapes import History, held_history
from functrain.functional.inference import to_module
from functrain.functional.optim.names import by_path, mismatch
from functrain.functional.reports import without_aux
from functrain.functional.settings import MEMBERS, Settings
from functrain.functional.step import Step
from functrain.functional.tensors import Tensors, widened
from functrain.serialization.devices import Copier
from functrain.serialization.objects import Average, Hinted, Stack
from functrain.tensors.devices import send
from functrain.tensors.memory import are_equal
from functrain.tensors.modules import load_plain_state_dict, plain_state_dict
from functrain.tensors.updates import note_update

_SHAPES = "shapes"


class Holder:
    """Keeps the current `carry`. Give `objects` to a `Runner`, and `step` to `fit`.

    `carry` is the first one for `model`, and `step` is from `train_step` or is called as one is.
    The objects are "model", "optimizer" and, with `ema`, "average". With the `name` "g", as one of
    several holders needs, they are "g", "g_optimizer" and "g_average". A schedule sets the rate, or
    else `lr` does, and the same goes for the optimizer's other numbers and `hyper`. For a stack
    each may be a list: the first follows the schedule, and the others keep their ratio to it.

    >>> from functrain import functional
    >>> model, optimizer = nn.Linear(1, 1), functional.sgd()
    >>> step = functional.train_step(model, lambda model, x: model(x).mean(), optimizer)
    >>> holder = Holder(model, functional.init(model, optimizer, seed=0), step, lr=0.1)
    >>> list(holder.step(torch.ones(4, 1)))
    ['loss', 'param_norm']
    >>> holder.carry.key, list(holder.objects["model"].state_dict())
    (tensor([0, 1]), ['weight', 'bias'])
    """

    def __init__(
        self,
        model: nn.Module,
        carry: Carry,
        step: Callable[..., tuple[Carry, Mapping[str, Any]]],
        *,
        lr: float | Sequence[float] | None = None,
        hyper: Mapping[str, float | Sequence[float]] | None = None,
        name: str | None = None,
    ) -> None:
        checks.function("step", step, "a function from (carry, batch, lr) to (carry, metrics)")
        if hyper and not _takes_hyper(step):
            raise ConfigError(
                f"the holder would give its step hyper={dict(hyper)}, which it does not take. "
                "Write it as step(carry, batch, lr, hyper=None)."
            )
        self._binding, members = Binding(model), members_of(carry)
        self._binding.check_fits(carry.params, carry.buffers, members)
        known = step.optimizer.settings if isinstance(step, Step) else None
        self._settings = Settings(lr, {} if hyper is None else hyper, known, members)
        self.carry = carry
        self._step = step
        self._shapes: History = {}
        # Whether the weights of other members were loaded without their optimizer's state.
        self._is_mixed = False
        prefix = "" if name is None else checks.text("name", name) + "_"
        self.objects: dict[str, Any] = _Objects({name or "model": _Weights(self)})
        self._optimizer = self.objects[prefix + "optimizer"] = _OptimizerState(
            self, self._settings.groups
        )
        if "ema" in carry.opt_state:
            self.objects[prefix + "average"] = _Average(self)

    @property
    def hyper(self) -> dict[str, Any]:
        """The next step's "lr", and all else that was given or scheduled. A stack has lists."""
        self._follow_members()
        return self._settings.values()

    def step(self, batch: Any) -> dict[str, Any]:
        """Advance the carry on `batch`. A stack reports means, and `loss/0`, `loss/1`, ...

        "param_norm" is added, so that a guard sees weights that a finite loss has just ruined.
        A member whose loss or weights are not finite is left out of the means while any other
        goes on, and "diverged_members" counts those. For a `Count`, the first member's takes the
        place of the mean, as its rate does. An `Aux` is left out.
        """
        self._refuse_if_mixed()
        note_update(self._optimizer)
        hyper = self.hyper
        lr, options = hyper.pop("lr", None), {"hyper": hyper} if hyper else {}
        if isinstance(lr, list) and len(self._settings.groups) == len(set(lr)) == 1:
            lr = lr[0]
        outer = held_history.set(self._shapes)
        try:
            self.carry, metrics = self._step(self.carry, batch, lr, **options)
        finally:
            held_history.reset(outer)
        metrics = without_aux(metrics)
        own = self._binding.params.items()
        params = [self.carry.params[name].detach() for name, param in own if param.requires_grad]
        if not members_of(self.carry):
            return {**metrics, "param_norm": nn.utils.get_total_norm(params)}
        norms = torch.stack(
            [p.reshape(len(p), -1).norm(dim=1).to(params[0].device) for p in params]
        )
        return _of_stack({**metrics, "param_norm": norms.norm(dim=0)})

    def select(
        self, members: Sequence[int] | Tensor, *, scale: Mapping[str, Sequence[float]] | None = None
    ) -> None:
        """Keep, drop or clone `members` of the stack, by index, with their hyperparameters.

        `scale` then multiplies those: it maps "lr", or another key of `hyper`, to a factor for each
        new member. A member keeps its ratio to a schedule, and all this is in the checkpoints.
        """
        self._refuse_if_mixed()
        self._follow_members()
        indices = checked_members(self.carry, members)
        self._settings.select(indices, {} if scale is None else scale)
        self.carry = select(self.carry, indices)

    def _refuse_if_mixed(self) -> None:
        if self._is_mixed:
            raise ConfigError(
                "the weights that were restored are from before a select, so the optimizer's "
                "moments are other members'. To train on, load a whole checkpoint."
            )

    def _follow_members(self) -> None:
        if members_of(self.carry):
            self._settings.follow(len(self.carry.key))

    def module(self) -> nn.Module:
        """A copy of the model with the current weights, as for `ft.mean_metrics`."""
        return to_module(self._binding.model, self.carry)


def _takes_hyper(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters
    return "hyper" in parameters or any(
        each.kind is each.VAR_KEYWORD for each in parameters.values()
    )


class _Objects(dict[str, Any]):
    """A plain `|` would drop one holder's objects for another's, and they would never be saved."""

    def __or__(self, other: Any) -> Any:
        if isinstance(other, _Objects) and (shared := sorted(self.keys() & other.keys())):
            raise ConfigError(f"two holders have the objects {shared}. Give each holder a name=.")
        return _Objects({**self, **other})


def _of_stack(metrics: Mapping[str, Any]) -> dict[str, Any]:
    means, counts = split_counts(metrics)
    means = {name: send(each, means["param_norm"].device) for name, each in means.items()}
    alive = means["param_norm"].isfinite() & means.get("loss", means["param_norm"]).isfinite()
    counted = alive | ~alive.any()
    reported = {name: each.where(counted, 0).sum() / counted.sum() for name, each in means.items()}
    if SKIPPED in means:  # A guard takes any share above 0 for an update that was not made.
        reported[SKIPPED] = means[SKIPPED].min()
    reported[DIVERGED] = (~alive).float().sum()
    for name, (values, summed) in counts.items():
        # A step of the user's may have added one number for the whole stack.
        if getattr(values, "ndim", 0):
            means[name] = [Count(value, summed) for value in values.tolist()]
        reported[name] = means[name][0] if name in means else counts[name]
    return reported | {
        f"{name}/{index}": value
        for name, values in means.items()
        for index, value in enumerate(values)
    }


@define(eq=False)
class _Weights(Stack, Copier):
    """Goes through the module, so keys, ties and hooks are those of its own `state_dict`."""

    holder: Holder

    def _copied_keys(self) -> Collection[str]:
        return self.holder.carry.params.keys()

    def _params(self, carry: Carry) -> Tensors:
        return carry.params

    def _with(self, carry: Carry, params: Tensors, buffers: Tensors) -> Carry:
        # A frozen weight that has not changed goes on sharing its memory with the model's.
        own, old = self.holder._binding.params, carry.params
        same = {n: old[n] for n in own if not own[n].requires_grad and are_equal(old[n], params[n])}
        return carry._replace(params=params | same, buffers=buffers)

    def _room_for(self, carry: Carry) -> Tensors:
        return _copies(self._params(carry))

    def _state_of(self, carry: Carry) -> dict[str, Any]:
        binding = self.holder._binding
        with Bound(binding) as bound:
            bound.lend(self._params(carry), carry.buffers)
            return plain_state_dict(binding.model)

    def state_dict(self) -> dict[str, Any]:
        return self._state_of(self.holder.carry) | self.holder._settings.membership()

    def _healthiest(self) -> dict[str, Any]:
        carry = self.holder.carry
        if not members_of(carry):
            return self.state_dict()
        tensors = *self._params(carry).values(), *carry.buffers.values()
        faults = [(~each.isfinite()).reshape(len(each), -1).sum(1).cpu() for each in tensors]
        return self._state_of(member(carry, int(torch.stack(faults).sum(0).argmin())))

    def _sized_as(self, saved: Any) -> dict[str, Any]:
        members = (
            {MEMBERS: saved[MEMBERS]} if isinstance(saved, Mapping) and MEMBERS in saved else {}
        )
        return self._state_of(self._resized(saved)) | members

    def _resized(self, saved: Any) -> Carry:
        carry = self.holder.carry
        found = saved.get(next(iter(carry.params))) if isinstance(saved, Mapping) else None
        shape: Sequence[int] = getattr(found, "shape", ())
        is_stack = len(shape) == next(iter(carry.params.values())).ndim > 0
        return _with_size(carry, shape[0]) if is_stack else carry

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        carry, binding = self._resized(saved), self.holder._binding
        _check_fits("weights", saved, self._state_of(carry))
        params, buffers = self._room_for(carry), _copies(carry.buffers)
        with Bound(binding) as bound:
            bound.lend(params, buffers)
            load_plain_state_dict(binding.model, {k: v for k, v in saved.items() if k != MEMBERS})
            holder, before = self.holder, self.holder._settings.membership()
            holder._settings.adopt_members(saved)
            holder._is_mixed |= carry is not holder.carry or before != holder._settings.membership()
            holder.carry = self._with(carry, params, bound.buffers(buffers))


class _Average(_Weights, Average):
    """Counts as weights, so that restoring the best brings back the average that scored."""

    def _replace_live_weights(self) -> None:
        carry = self.holder.carry
        self.holder.carry = super()._with(carry, _copies(averaged(carry).params), carry.buffers)

    def _params(self, carry: Carry) -> Tensors:
        return {**carry.params, **carry.opt_state["ema"]["average"]}

    def _room_for(self, carry: Carry) -> Tensors:
        return widened(super()._room_for(carry))

    def _with(self, carry: Carry, params: Tensors, buffers: Tensors) -> Carry:
        state = carry.opt_state
        # A weight may have been frozen with an average, of which this carry knows nothing.
        floats = {name: each for name, each in params.items() if each.is_floating_point()}
        names = state["ema"]["average"] | unlike(floats, carry.params)
        ema = state["ema"] | {"average": {name: params[name] for name in names}}
        return carry._replace(opt_state=state | {"ema": ema})


@define(eq=False)
class _OptimizerState(Copier, Hinted):
    """With the key, the members' hyperparameters, and the shapes that choose among graphs."""

    HINTS = (_SHAPES,)  # They decide only how a step rounds, as the number of ranks does.
    called: ClassVar[str] = "Holder"
    holder: Holder
    param_groups: list[dict[str, float]]

    @property
    def trains(self) -> nn.Module:
        return self.holder._binding.model

    def _copied_keys(self) -> Collection[str]:
        return _stored(self.holder.carry).keys()

    def state_dict(self) -> dict[str, Any]:
        if members_of(self.holder.carry) and not self.holder._is_mixed:
            self.holder._follow_members()
        mixed = {"mixed": True} if self.holder._is_mixed else {}
        shapes = {_SHAPES: json.dumps(self.holder._shapes)} if self.holder._shapes else {}
        return _stored(self.holder.carry) | self.holder._settings.state_dict() | mixed | shapes

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        holder = self.holder
        carry = _with_size(holder.carry, holder._settings.size_in(saved))
        _check_fits("optimizer state", saved, _stored(carry))
        holder._settings.load_state_dict(saved)
        leaves: Any = [
            torch.empty_like(leaf).copy_(saved[path]) if path in saved else leaf
            for path, leaf in by_path(_tree(carry)).items()
        ]
        tree: Any = optree.tree_structure(_tree(carry)).unflatten(leaves)
        holder.carry = carry._replace(opt_state=tree["state"], key=tree["key"])
        holder._is_mixed = "mixed" in saved
        holder._shapes = {
            kind: [tuple(map(tuple, shapes)) for shapes in history]
            for kind, history in json.loads(saved.get(_SHAPES, "{}")).items()
        }


def _tree(carry: Carry) -> Any:
    return {"state": carry.opt_state, "key": carry.key}


def _stored(carry: Carry) -> dict[str, Any]:
    leaves = by_path(_tree(carry)).items()
    return {path: leaf for path, leaf in leaves if not path.startswith("state/ema/average/")}


def _with_size(carry: Carry, size: int) -> Carry:
    """A stack of that many members, to be loaded into."""
    return carry if members_of(carry) in ((), (size,)) else select(carry, [0] * size)


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _check_fits(what: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    found, expected = (
        {key: value for key, value in state.items() if isinstance(value, Tensor)}
        for state in (saved, current)
    )
    if difference := mismatch(found, expected):
        raise CheckpointError(
            f"the saved {what} and this carry differ: {difference}. "
            "Use the model and the optimizer that the run began with."
        )
