"""The runner, for a loop and a checkpoint format that belong to a host."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from functrain.checkpoint.objects import check_objects
from functrain.core.effects import Effect, SetRate, StepObject
from functrain.core.events import EpochEnded, Evaluated, Event
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.core.values import flatten
from functrain.errors import ConfigError, EffectError
from functrain.integrations._checkpoints import Host, HostCatalog, HostCheckpointer
from functrain.integrations._record import Ledger, Record
from functrain.runtime.runner import Runner
from functrain.runtime.world import RunWorld
from functrain.tensors.optimizers import Optimizers

T = TypeVar("T")

# Hosts call their weights files model.safetensors, model_1.safetensors and so on.
_HOSTS_FILE = re.compile(r"(adapter_)?model(_\d+)?", re.IGNORECASE)


class SharedOptimizers(Optimizers):
    """Optimizers whose rates a host's scheduler may move too."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__(objects)
        self._hooks: list[Any] = []
        self._applied: Any = None
        self._as_set: list[Any] | None = None
        # Whether any optimizer has stepped since the last step was reported.
        self.stepped = False

    def watch(self) -> None:
        for wrapped in self._all.values():
            optimizer = getattr(wrapped, "optimizer", wrapped)
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                self._hooks.append(optimizer.register_step_pre_hook(self._before_update))

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def after_resume(self, built_then: Mapping[str, list[dict[str, str]]]) -> None:
        # The host has loaded the optimizer already, so how it was built can no longer be seen.
        super().after_resume({})

    def _before_update(self, *arguments: object) -> None:
        rate = super().applied_rate()
        self._applied, self.stepped = rate.clone() if torch.is_tensor(rate) else rate, True

    def applied_rate(self) -> Any:
        """As it was at the update. A host steps its scheduler before it reports the step."""
        stepped, self.stepped = self.stepped, False
        return self._applied if stepped else super().applied_rate()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._all.values() for group in optimizer.param_groups]

    def _rates(self) -> list[Any]:
        # A tensor may be on a device, and looking at it would make the host wait.
        return [None if torch.is_tensor(g.get("lr")) else g.get("lr") for g in self._groups()]

    def note(self, effect: Effect) -> None:
        """Remember the rates as the policy left them, once it has set one."""
        sets_rate = isinstance(effect, SetRate) and effect.setting == "lr"
        if sets_rate or (self._as_set is not None and isinstance(effect, StepObject)):
            self._as_set = self._rates()

    def overrule(self) -> None:
        """Undo what a host's scheduler did to the rates that the policy set."""
        for group, rate in zip(self._groups(), self._as_set or (), strict=False):
            if rate is not None:
                group["lr"] = rate

    def refuse_rival(self) -> None:
        for ours, found in zip(self._as_set or (), self._rates(), strict=False):
            if found != ours:
                raise EffectError(
                    f"the policy set the learning rate to {ours}, and something else changed it to "
                    f"{found}. Remove the host's scheduler, or follow_schedule."
                )


class HostWorld(RunWorld):
    def __init__(
        self,
        state: TrainState,
        optimizers: SharedOptimizers,
        ledger: Ledger,
        **parts: Any,
    ) -> None:
        super().__init__(state, **parts)
        self._optimizers, self._ledger = optimizers, ledger

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        if isinstance(event, EpochEnded):
            self._ledger.epoch_over = False
        elif isinstance(event, Evaluated):
            self._ledger.scored_at = state.step
        super().record(event, state, effects)

    def perform(self, effect: Effect, state: TrainState) -> None:
        super().perform(effect, state)
        self._optimizers.note(effect)

    def bookmarks(self) -> dict[str, Any]:
        return self._bookmarks()


class HostRunner(Runner):
    """`objects` are the user's extras. The other options are those of `Runner`.

    Accelerate's runner is one of these, so what only the adapters need has a private name.
    """

    _checkpointer: HostCheckpointer
    _world: HostWorld

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        host: Host,
        *,
        objects: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._host, self._extras = host, check_objects({} if objects is None else objects)
        for name in self._extras:
            if name in host.objects or _HOSTS_FILE.fullmatch(name):
                raise ConfigError(
                    f"the name {name!r} is for what the host saves, and objects[{name!r}] is "
                    "something else. Hand it to the host, or give it another name."
                )
        super().__init__(policy, folder, objects={**host.objects, **self._extras}, **options)
        self._shared_optimizers = self._performer.optimizers = SharedOptimizers(self._objects)
        self._micro_batches: list[dict[str, Any]] = []

    def _new_checkpointer(self, location: str | os.PathLike[str]) -> HostCheckpointer:
        catalog = HostCatalog(location)
        return HostCheckpointer(catalog, self._host, self._extras, self._ranks, self._export)

    def _new_world(self, state: TrainState, **parts: Any) -> HostWorld:
        self._shared_optimizers.watch()
        return HostWorld(state, self._shared_optimizers, self._ledger, **parts)

    @property
    def _latest_state(self) -> TrainState | None:
        return self._world.state if hasattr(self, "_world") else None

    @property
    def _ledger(self) -> Ledger:
        return self._checkpointer.ledger

    @property
    def _mid_epoch(self) -> bool:
        return bool(self._world.state.batch or self._micro_batches or self._ledger.epoch_over)

    def _newest_resumable(self) -> str | None:
        """Known on the main rank only."""
        return self._checkpointer.newest_resumable()

    def _show_guards(self) -> TrainState:
        """Show the guards every step so far, before the host saves by itself."""
        return self._catch_up(self._world.state)

    def _on_main(self, work: Callable[[], T]) -> T:
        return self._ranks.on_main(work)

    def _record(self) -> dict[str, Any]:
        """What goes inside a host's checkpoint. No collective: a host may ask one rank alone."""
        return self._checkpointer.record(self._world.state, self._world.bookmarks).to_plain()

    def _resume_from(self, record: Mapping[str, Any]) -> None:
        self._checkpointer.loaded = Record.from_plain(record)

    def _add_batch(self, metrics: Mapping[str, Any] | None) -> None:
        """Keep the metrics of a micro-batch that made no update."""
        found = flatten({} if metrics is None else metrics)
        self._micro_batches.append({name: _kept(value) for name, value in found.items()})

    def step(self, state: TrainState, metrics: Mapping[str, Any] | None = None) -> TrainState:
        self._running(state)
        self._shared_optimizers.refuse_rival()
        if self._micro_batches:
            self._add_batch(metrics)
            group, self._micro_batches = self._micro_batches, []
            names = dict.fromkeys(name for each in group for name in each)
            metrics = {n: _mean([each[n] for each in group if n in each]) for n in names}
        return super().step(state, metrics)

    def __exit__(self, *exception: Any) -> None:
        self._shared_optimizers.unwatch()
        super().__exit__(*exception)


def _kept(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


def _mean(values: Sequence[Any]) -> Any:
    # Half precision would round the sum, and overflow at 65,504.
    widened = (
        each.float() if torch.is_tensor(each) and each.itemsize < 4 else each for each in values
    )
    return sum(widened) / len(values)
