"""Finished work is saved after a failure, if the objects are still those of the last step."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from functrain.core.description import shown
from functrain.core.effects import Effect, EnterStage, Evaluate, Restore, StepObject
from functrain.core.events import Event
from functrain.core.foresight import may_save
from functrain.core.reducer import Policy, reduce
from functrain.core.serialize import from_plain, to_plain
from functrain.core.state import TrainState
from functrain.core.world import Unperformed
from functrain.distributed.dtensor import local
from functrain.distributed.ranks import Ranks
from functrain.errors import FunctrainError, InexactResume, RankError
from functrain.journal.format import event_line
from functrain.journal.repetition import rebuilt
from functrain.serialization.objects import is_optimizer, module_of
from functrain.tensors import rng, updates
from functrain.tensors.modules import reshard
from functrain.tensors.torch_private import version_of

_SAMPLED = 16
# How long a rank that could save waits to learn whether the others could too.
_SECONDS = 5.0


class Rescue:
    """It sees optimizers step, and weights written in place. It misses a write through `.data`."""

    def __init__(self, policy: Policy, objects: Mapping[str, Any], ranks: Ranks) -> None:
        self._policy, self._objects, self._ranks = policy, objects, ranks
        #: That of the last resumable checkpoint, and the effect that one made now would owe.
        self.saved_step = -1
        self.owed: Mapping[str, Any] | None = None
        self._segment: str | None = None
        self._sentinel: Any = None
        self._version, self._is_touched = 0, True

    def watch(self, segment: str, step: int) -> None:
        """The start called `segment` is complete, at `step`."""
        self._segment, self._first_step, self.owed = segment, step, None
        self._sentinel = next((each for each in self._weights() if each.requires_grad), None)
        self.settle()
        updates.listen(self.touch)

    def close(self) -> None:
        updates.stop_listening(self.touch)
        self._sentinel = None

    def touch(self, optimizer: object = None) -> None:
        self._is_touched = True

    def settle(self) -> None:
        """The objects are as the run's state says."""
        self._is_touched = False
        if self._sentinel is not None:
            self._version = version_of(self._sentinel)

    @property
    def is_possible(self) -> bool:
        is_written = self._sentinel is not None and version_of(self._sentinel) != self._version
        return not (self._is_touched or is_written)

    def all_can_save(self, state: TrainState, why: str) -> bool:
        """Whether there is work to save, and every rank agrees. The others may be anywhere."""
        if self._segment is None or not (state.healthy and self.is_possible):
            return False
        is_new = state.step not in (self._first_step, self.saved_step)
        return is_new and self._ranks.all_arrive(f"{self._segment}/{state.step}/{why}", _SECONDS)

    def all_want_to_save(self, state: TrainState, why: str) -> bool:
        """The same, in a run whose policy saves."""
        return (
            self.is_possible
            and may_save(self._policy, state, resumable=True)
            and self.all_can_save(state, why)
        )

    def is_worth_saving(self, error: Exception, state: TrainState) -> bool:
        is_sound = not isinstance(error, RankError | InexactResume)
        return is_sound and self.all_want_to_save(state, "failed")

    def absorbs(self, error: Exception, cause: Unperformed | None, state: TrainState) -> bool:
        """With no `cause` an evaluation has failed. That, and a stage, a resume comes to again."""
        is_sound, owed = True, None
        if cause is not None and type(cause.effect) is not EnterStage:
            owed = as_owed(cause)
            is_sound &= owed is not None and not isinstance(cause.effect, StepObject | Restore)
        if is_sound and self.is_worth_saving(error, state):
            self.owed = owed
            return True
        self.touch()
        return False

    def earlier_answer(self, request: Evaluate, state: TrainState) -> Event | None:
        """The scores of these weights, if they are known and today's policy can take them."""
        if self._segment is not None or not self.owed or self.owed["effect"] != shown(request):
            return None
        answer, self.owed = rebuilt(self.owed["event"]), None
        with suppress(FunctrainError):
            reduce(self._policy, state, answer)
            return answer
        return None

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Around a handler, which may change the objects. If it fails, a resume calls it again."""
        streams = rng.capture()
        try:
            with self._comparing(by_value=False):
                yield
        except Exception:
            rng.restore(streams, same_process=True)
            raise

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around an evaluation, which may swap the weights and put them back."""
        with self._comparing(by_value=True):
            yield

    @contextmanager
    def _comparing(self, *, by_value: bool) -> Iterator[None]:
        was_possible, before = self.is_possible, self._look(by_value)
        try:
            yield
        except Exception:
            self.touch()
            with suppress(Exception):  # as the device may be what failed
                if was_possible and self._look(by_value) == before:
                    self.settle()
            raise
        if was_possible:
            self.settle()

    def _look(self, by_value: bool) -> list[Any]:
        weights = self._weights()
        found: list[Any] = [(id(each), each.requires_grad) for each in weights]
        found += [len(each.param_groups) for each in self._objects.values() if is_optimizer(each)]
        if not by_value:
            return found + list(map(version_of, weights))
        trained = [local(each).detach() for each in weights if each.requires_grad]
        ends = (each for each in trained[:1] + trained[-1:] if type(each) is torch.Tensor)
        return found + [each.flatten()[:_SAMPLED].tolist() for each in ends if not each.is_meta]

    def _weights(self) -> list[torch.Tensor]:
        modules = [each for each in map(module_of, self._objects.values()) if each is not None]
        for module in modules:
            reshard(module)
        found = (each for module in modules for each in module.parameters())
        return [e for e in found if not (torch.nn.parameter.is_lazy(e) or e.is_inference())]


def as_owed(cause: Unperformed) -> dict[str, Any] | None:
    """For the bookmarks of a run that is saved though a handler failed. None if it cannot be."""
    line = json.loads(event_line(cause.event))
    if rebuilt(line) is None:
        return None
    return {"state": to_plain(cause.state), "event": line, "effect": shown(cause.effect)}


def owed_effects(owed: Mapping[str, Any] | None, policy: Policy) -> list[Effect]:
    """Policies are pure, so they ask for the same again."""
    if (
        not owed
        or owed["effect"].startswith("Evaluate(")
        or (event := rebuilt(owed["event"])) is None
    ):
        return []
    effects = reduce(policy, from_plain(owed["state"]), event)[1]
    return [each for each in effects if shown(each) == owed["effect"]]
