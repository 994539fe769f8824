"""Refuses a set-up that would run without an error and not do what was meant.

Each refusal has a name that `accept=` takes, since someone might mean it.
"""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from torch import nn

from functrain.checkpoint.program import Change, Consent, accepting, explain
from functrain.core.anatomy import contents, parts
from functrain.core.declaration import declaration_of, is_declared
from functrain.core.effects import StepObject
from functrain.core.foresight import dropped_schedules, may_save, unheard_monitors
from functrain.core.reducer import Policy, members
from functrain.core.state import TrainState
from functrain.errors import ConfigError, EffectError
from functrain.serialization.objects import Overlay, is_optimizer, module_of
from functrain.tensors import updates
from functrain.tensors.bystanders import Bystanders
from functrain.tensors.modules import reshard
from functrain.tensors.param_groups import INITIAL, bare
from functrain.tensors.schedulers import driven_by, is_kind_of_scheduler, is_scheduler
from functrain.tensors.torch_private import TRAINS_DIFFERENTLY, has_scheduler, version_of

_HELD_LEVELS = 3
_open: WeakSet["Setup"] = WeakSet()


class Setup:
    """`objects` are the run's. `say` tells of a refusal that was accepted, and `call` runs it.

    `others` gives what else is saved, or None if a host alone knows that.
    While it `is_aside`, as in an evaluation, an update is not the run's training.
    """

    def __init__(
        self,
        policy: Policy,
        objects: Mapping[str, Any],
        consent: Consent,
        call: str,
        say: Callable[[Sequence[Change]], None],
        others: Callable[[], Sequence[Any] | None],
    ) -> None:
        self._others = others
        self._policy, self._objects, self._consent = policy, objects, consent
        self._call, self._say, self._accepted = call, say, set[str]()
        self._met: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._strangers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._has_looked_for_schedulers = self.is_aside = False
        #: What has come up in the middle of an event, where a refusal could not save first.
        self.noted: list[Change] = []
        # Of parameters that no object has. One that a handler has replaced stays as it is.
        self._versions: dict[int, int] = {}
        self._bystanders: Bystanders | None = None
        self.unsaved_followers: list[Change] = []
        self._first_rates: dict[str, list[Any]] = {}

    def refuse(self, problems: Sequence[Change]) -> None:
        if refused := [each for each in problems if not self._consent.allows(each.name)]:
            raise ConfigError(
                f"{explain(refused, 'this run cannot train as it is set up:')}\n"
                f"If that is what you mean:   {accepting(refused, self._call)}"
            )
        if new := [each for each in problems if each.name not in self._accepted]:
            self._accepted.update(each.name for each in new)
            self._say(new)

    def note_high_rate(self, text: str) -> None:
        self.noted.append(Change("group_rates", text))

    def refuse_noted(self) -> None:
        problems, self.noted = self.noted, []
        self.refuse(problems)

    def check_chain(
        self, *, has_evaluator: bool, is_own_loop: bool, is_hosted: bool, host_evaluates: bool
    ) -> None:
        """A loop of the user's, or a host, may evaluate by itself, and a host may set the rate."""
        problems = []
        if not host_evaluates and (has_evaluator or not is_own_loop):
            for name, stage in unheard_monitors(self._policy):
                where = "" if stage is None else f" in the stage {stage!r}"
                needs = "policies.evaluate(trigger)" + ", and evaluate=" * (not has_evaluator)
                text = f"nothing asks for an evaluation that has {name!r}{where}. Add {needs}."
                problems.append(Change("monitors", text))
        may_have_a_scheduler = self._others() is None or any(map(is_scheduler, self._saved()))
        for stage, setting in (
            () if is_hosted and may_have_a_scheduler else dropped_schedules(self._policy)
        ):
            text = f"the stage {stage!r} has no schedule for {setting}, which would go back to the "
            problems.append(
                Change("stage_schedule", f"{text}optimizer's. Give it a follow_schedule.")
            )
        self.refuse(problems)

    def check_end(self, state: TrainState) -> None:
        """Only now is it known that the loop never evaluated."""
        declared = declaration_of(self._policy)
        if declared.monitors and not (state.evaluations or declared.evaluates):
            name = declared.monitors[0].name
            text = f"the run is at its end, and {name!r} has had no score. Add policies.evaluate."
            self.refuse([Change("monitors", text)])

    # What trains.

    def watch(self) -> None:
        self._thread = threading.get_ident()
        _open.add(self)
        updates.listen(self._before_update)

    def close(self) -> None:
        _open.discard(self)
        updates.stop_listening(self._before_update)

    def _before_update(self, optimizer: Any) -> None:
        if id(optimizer) in self._met or self.is_aside or threading.get_ident() != self._thread:
            return
        self._met[id(optimizer)] = optimizer
        if not any(each._holds(optimizer) for each in _open):
            self._strangers[id(optimizer)] = optimizer
        trained = set(map(id, _trained_by(optimizer)))
        self._versions |= {id(each): -1 for each in _trained_by(optimizer) if each.grad is not None}
        for name, module in self._trained_modules(optimizer, trained):
            if _is_all_in_eval_mode(module):
                text = (
                    f"{name!r} has dropout or BatchNorm, and trains in eval mode. Call its train()."
                )
                self.refuse([Change("eval_mode", text)])

    def _trained_modules(
        self, optimizer: Any, trained: set[int]
    ) -> Iterator[tuple[str, nn.Module]]:
        """A holder's stand-in has no parameters, and says which model it `trains`."""
        for name, value in self._objects.items():
            if (module := module_of(value)) is not None:
                if any(id(each) in trained for each in module.parameters()):
                    yield name, module
            elif value is optimizer and isinstance(getattr(value, "trains", None), nn.Module):
                yield name.removesuffix("optimizer").removesuffix("_") or "model", value.trains

    def _holds(self, wanted: Any) -> bool:
        return id(wanted) in self._held()

    def _saved(self) -> list[Any]:
        return [*self._objects.values(), *(self._others() or ())]

    def _held(self) -> set[int]:
        """The objects, and what they hold. One that is no module is trusted to save all that."""
        saved = self._saved()
        level = [each for each in saved if not (is_scheduler(each) or isinstance(each, Overlay))]
        found = set(map(id, saved))
        for _ in range(_HELD_LEVELS + 1):
            inner: list[Any] = []
            for each in level:
                found.add(id(each))
                if (module := module_of(each)) is not None:
                    reshard(module)
                    found.update(map(id, module.parameters()))
                elif is_optimizer(each):  # which saves its state and not its parameters
                    inner += filter(is_optimizer, (contents(each) or {}).values())
                elif len(held := contents(each) or {}) <= 10_000:  # and not a dataset's samples
                    inner += held.values()
            level = inner
        return found

    def check_first_step(self, state: TrainState, *, has_own_rate: bool) -> None:
        problems = self._idle_averages()
        is_known = self._others() is not None
        if (
            has_own_rate
            and is_known
            and (stranger := next(self._lasting_strangers(), None)) is not None
        ):
            raise EffectError(
                "a policy sets the rate, and objects has no optimizer, so this "
                f"{type(stranger).__name__} would not follow it. Pass objects={{..., 'optimizer': "
                "optimizer}."
            )
        unsaved = self._unsaved()
        if unsaved and may_save(self._policy, state, resumable=True):
            problems += unsaved
        self.refuse(problems)
        modules = (each for each in map(module_of, self._saved()) if each is not None)
        # FSDP keeps whole parameters of its own beside the shards, and those change too.
        is_plain = all(type(p) is nn.Parameter for each in modules for p in each.parameters())
        if is_known and is_plain and self._objects and not self._consent.allows("unsaved"):
            self._bystanders = Bystanders(self._accounted_for())

    def note_second_step(self, state: TrainState) -> None:
        """A loop may set things up until its first step, so only a later change is training."""
        bystanders, self._bystanders = self._bystanders, None
        changed = bystanders.changed(self._accounted_for()) if bystanders else None
        if changed is not None and may_save(self._policy, state, resumable=True):
            text = (
                f"a parameter of shape {tuple(changed.shape)} changes as the run trains, as a "
                "teacher's or an average's does, and no object has it. Add it, or its module."
            )
            self.unsaved_followers = [Change("unsaved", text)]

    @contextmanager
    def aside(self) -> Iterator[None]:
        was_aside, self.is_aside = self.is_aside, True
        try:
            yield
        finally:
            self.is_aside = was_aside
        if self._bystanders is not None:
            self._bystanders.forget_changes()

    def _accounted_for(self) -> set[int]:
        """The parameters of any open run, and those that are judged with their optimizer."""
        groups = (group for each in self._met.values() for group in each.param_groups)
        trained = {id(each) for group in groups for each in group.get("params", ())}
        return trained.union(self._held(), *(each._held() for each in _open if each is not self))

    def check_saved(self) -> None:
        """After a resumable save, for whatever has begun to train since the first step."""
        self.refuse(self._unsaved() + self.unsaved_followers)

    def _idle_averages(self) -> list[Change]:
        stepped = {each.name for each in parts(self._policy) if isinstance(each, StepObject)}
        if not all(map(is_declared, members(self._policy))):
            return []  # a policy of the user's may step it
        return [
            Change("average", f"nothing updates {name!r}. Add policies.average_weights(trigger).")
            for name, value in self._objects.items()
            if isinstance(value, Overlay) and name not in stepped and not vars(value).get("updates")
        ]

    def _lasting_strangers(self) -> Iterator[Any]:
        """Not those that a step makes and drops, as an inner loop does."""
        if self._strangers:
            gc.collect()
        return iter(list(self._strangers.values()))

    def _unsaved(self) -> list[Change]:
        if self._others() is None or "unsaved" in self._accepted:
            return []
        held, found, before, self._versions = self._held(), [], self._versions, {}
        for optimizer in self._met.values():
            left_out = [each for each in _trained_by(optimizer) if id(each) not in held]
            self._versions |= {id(each): version_of(each) for each in left_out}
            left_out = [e for e in left_out if before.get(id(e), version_of(e)) != version_of(e)]
            is_stranger = id(optimizer) in self._strangers
            if is_stranger and not (
                left_out or getattr(optimizer, "state", True) or has_scheduler(optimizer)
            ):
                continue  # as plain SGD, it has nothing to lose
            if is_stranger or (left_out and id(optimizer) in held):
                found.append((id(optimizer), _describe(optimizer, is_stranger, left_out)))
        optimizer = left_out = None  # type: ignore[assignment]
        lasting = set(map(id, self._lasting_strangers())) if found else set()
        texts = [text for key, text in found if key in lasting or key in held]
        texts += [
            f"an unsaved {type(each).__name__} drives {name!r}. Add it to objects."
            for name, each in self._schedulers()
            if id(each) not in held
        ]
        return [Change("unsaved", text) for text in texts]

    def _schedulers(self) -> Iterator[tuple[str, Any]]:
        """Only the whole heap knows an optimizer's schedulers, so a sign of one comes first."""
        suspects = {
            id(bare(value)): (name, value)
            for name, value in self._objects.items()
            if is_optimizer(value) and self._shows_a_scheduler(name, value)
        }
        if suspects and not self._has_looked_for_schedulers:
            self._has_looked_for_schedulers = True
            gc.collect()
            everything = gc.get_objects()
            kinds = set(filter(is_kind_of_scheduler, set(map(type, everything))))
            for each in everything:
                is_one = type(each) in kinds and is_scheduler(each)
                if is_one and (key := id(driven_by(each))) in suspects:
                    yield suspects[key][0], each

    def _shows_a_scheduler(self, name: str, optimizer: Any) -> bool:
        first = self._first_rates.setdefault(name, _rates(optimizer))
        if any(
            driven_by(each) is bare(optimizer) for each in self._saved() if not is_optimizer(each)
        ):
            return False
        return (
            has_scheduler(optimizer)
            or has_scheduler(bare(optimizer))
            or (not _is_scheduled(optimizer) and first != _rates(optimizer))
        )


def _trained_by(optimizer: Any) -> list[Any]:
    groups = optimizer.param_groups
    return [each for group in groups for each in group.get("params", ()) if each.requires_grad]


def _describe(optimizer: Any, is_stranger: bool, left_out: Sequence[Any]) -> str:
    kind = getattr(optimizer, "called", type(optimizer).__name__)
    if is_stranger:
        return f"an unsaved {kind} makes updates. Add it to objects."
    return (
        f"the {kind} trains a parameter of shape {tuple(left_out[0].shape)} that no module in "
        "objects has. Add it, or its module."
    )


def _rates(optimizer: Any) -> list[Any]:
    return [g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), float)][:1]


def _is_scheduled(optimizer: Any) -> bool:
    return any(INITIAL + "lr" in group for group in optimizer.param_groups)


def _is_all_in_eval_mode(model: nn.Module) -> bool:
    layers = list(model.modules())
    differs = any(isinstance(each, TRAINS_DIFFERENTLY) and getattr(each, "p", 1) for each in layers)
    # A wrapper such as DDP begins in training mode, whatever it is given.
    leaves = (each for each in layers if next(each.children(), None) is None)
    # So does a loss or a metric that is built beside a pretrained model.
    telling = (e for e in leaves if isinstance(e, TRAINS_DIFFERENTLY) or [*e.parameters()])
    return differs and not any(each.training for each in telling)
