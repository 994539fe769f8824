"""Follows a host from update to update: its rates, skips, batches, and what it still owes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from functrain.checkpoint.record import Ledger
from functrain.core.counts import Count, add_up, split_counts
from functrain.core.state import TrainState
from functrain.errors import EffectError
from functrain.tensors.param_groups import INITIAL, Optimizers, bare, is_optimizer, set_value
from functrain.tensors.weighing import Mean


class RateWatch:
    """Watches optimizers whose rates a host's scheduler may move too.

    Where a schedule drives a group, that is undone if `overrules`, and otherwise refused.
    """

    def __init__(self, objects: Mapping[str, Any], scheduled: Optimizers, overrules: bool) -> None:
        self._scheduled, self._overrules = scheduled, overrules
        self._named = {name: each for name, each in objects.items() if is_optimizer(each)}
        self._optimizers = list(self._named.values())
        self._hooks: list[Any] = []
        self._applied: dict[str, Any] = {}

    @property
    def stepped(self) -> bool:
        """Whether any optimizer has stepped since `take_applied`."""
        return bool(self._applied)

    def watch(self, scaler: Any) -> None:
        self.skips = SkipWatch(self._optimizers, scaler)
        for name, wrapped in self._named.items():
            # A wrapper, or an object that only looks like an optimizer, has nowhere to keep a hook.
            with suppress(AttributeError):
                hook = partial(self._before_update, name)
                self._hooks.append(bare(wrapped).register_step_pre_hook(hook))

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_update(self, name: str, optimizer: Any, *arguments: object) -> None:
        self.skips.before_update(optimizer)
        self.keep_the_policys()
        rate = optimizer.param_groups[0].get("lr")
        self._applied[name] = rate.clone() if torch.is_tensor(rate) else rate

    def take_applied(self) -> Any:
        """The rate at the update, or a dict of several. A host's scheduler has moved on by now."""
        applied, self._applied = self._applied, {}
        if len(self._named) < 2:
            return next(iter(applied.values()), None)
        return {
            name: each.param_groups[0].get("lr") for name, each in self._named.items()
        } | applied

    def keep_the_policys(self, *, overrule: bool = False) -> None:
        groups = (group for each in self._optimizers for group in each.param_groups)
        new = [id(group) for group in groups if INITIAL + "lr" not in group]
        for group, rate in self._scheduled.scheduled_rates():
            if overrule or self._overrules or id(group) in new:
                set_value(group, "lr", rate)
            # A tensor may be on a device, and looking at it would make the host wait.
            elif not torch.is_tensor(group["lr"]) and group["lr"] != rate:
                raise EffectError(
                    f"the policy set the learning rate to {rate}, and something else changed it to "
                    f"{group['lr']}. Remove the host's scheduler, or follow_schedule."
                )


class SkipWatch:
    """A fused optimizer is called even for an update that it is to skip, with a flag on the device.

    Reading that makes nobody wait. For any other optimizer the scaler has waited already, and a
    skip is a fall in its scale.
    """

    def __init__(self, optimizers: Sequence[Any], scaler: Any) -> None:
        self._is_fused = all(each.param_groups[0].get("fused") for each in optimizers)
        is_needed = scaler is not None and scaler.is_enabled() and not self._is_fused
        self._scaler = scaler if is_needed else None
        self._scale = scaler.get_scale() if is_needed else None
        self._flags: list[torch.Tensor] = []

    def before_update(self, optimizer: Any) -> None:
        if self._is_fused and (flag := getattr(optimizer, "found_inf", None)) is not None:
            self._flags.append(flag)

    def scale_has_fallen(self) -> bool:
        return self._scaler is not None and bool(self._scaler.get_scale() < self._scale)

    def take(self) -> torch.Tensor | float | None:
        """1 if an update was skipped since the last call, or else 0. None without a scaler."""
        if self._scaler is not None:
            before, self._scale = self._scale, self._scaler.get_scale()
            return float(self._scale < before)
        flags, self._flags = self._flags, []
        return torch.stack(flags).any().float() if flags else None


class Pending:
    """The means and summed counts of the batches since the last update. True if it has any."""

    def __init__(self) -> None:
        self._means = Mean()
        self._counts: dict[str, Count] = {}
        self._batches = 0

    def __bool__(self) -> bool:
        return bool(self._means)

    def add(self, metrics: Mapping[str, Any]) -> None:
        means, counts = split_counts(metrics)
        self._means.add(means)
        self._batches += 1
        if counts:
            self._counts = add_up([self._counts, counts])

    def result(self) -> dict[str, Any]:
        return self._means.result() | self._counts

    def state_dict(self) -> dict[str, Any]:
        counts = {name: list(each) for name, each in self._counts.items()}
        return {"batches": self._batches, "means": self._means.result(), "counts": counts}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._batches = saved["batches"]
        self._means.add({name: float(each) for name, each in saved["means"].items()}, self._batches)
        self._counts = {name: Count(*each) for name, each in saved["counts"].items()}


class Position:
    """A host evaluates, and ends an epoch, some hooks after the step whose checkpoint is saved.

    This tracks which of those are still owed, and hands that to a checkpoint as its `Ledger`.
    """

    def __init__(self, state: TrainState, ledger: Ledger) -> None:
        self._due_at = ledger.due_at
        self._ran_out_in = state.epoch if ledger.epoch_over else None
        self._step = state.step
        self._evaluations_before = state.evaluations - (ledger.scored_at == state.step)

    def note_batch(self, state: TrainState, *, last: bool) -> None:
        self._ran_out_in = state.epoch if last else None

    def note_update(self, before: TrainState, *, evaluation_due: bool) -> None:
        self._step, self._evaluations_before = before.step + 1, before.evaluations
        if evaluation_due:
            self._due_at = self._step

    def epoch_is_over(self, state: TrainState) -> bool:
        return self._ran_out_in == state.epoch

    def is_scored(self, state: TrainState) -> bool:
        return state.step == self._step and state.evaluations > self._evaluations_before

    def evaluation_was_due(self, state: TrainState) -> bool:
        return self._due_at == state.step

    def ledger(self, state: TrainState) -> Ledger:
        scored_at = state.step if self.is_scored(state) else None
        return Ledger(self.epoch_is_over(state), scored_at, self._due_at)
