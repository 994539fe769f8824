"""Policies made from a condition and something else."""

from attrs import frozen

from functrain.core import checks
from functrain.core.effects import Effect, StepObject
from functrain.core.events import Event
from functrain.core.reducer import POLICY, Policy, Transition
from functrain.core.state import TrainState
from functrain.core.triggers import Condition, check_trigger
from functrain.errors import ConfigError


@frozen
class When:
    condition: Condition
    policy: Policy

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return self.policy(state, event) if self.condition(state, event) else (state, ())


def when(condition: Condition, policy: Policy) -> Policy:
    """Show `policy` only the events for which `condition(state, event)` is true.

    >>> import functrain as ft
    >>> from functrain.policies import trace
    >>> late = when(lambda state, event: state.step >= 100, trace())
    >>> ft.reduce(late, ft.TrainState(), ft.StepEnded())[1]
    ()
    """
    checks.function("condition", condition, "a callable (state, event) -> bool")
    checks.function("policy", policy, POLICY)
    return When(condition, policy)


@frozen
class Request:
    trigger: Condition
    effect: Effect

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return state, (self.effect,) if self.trigger(state, event) else ()


def request(trigger: Condition, effect: Effect) -> Policy:
    """Ask for `effect`, which may be one of your own, on `trigger`."""
    check_trigger(trigger)
    if isinstance(effect, type):
        raise ConfigError(f"an effect is an instance: write {effect.__name__}(), with brackets")
    return Request(trigger, effect)


def average_weights(trigger: Condition, *, name: str = "average") -> Policy:
    """On `trigger`, fold the live weights into the `WeightAverage` that is `objects[name]`."""
    return request(trigger, StepObject(checks.text("name", name)))
