"""Policies made from a condition and something else."""

from attrs import evolve, frozen

from functrain.core import checks
from functrain.core.declaration import Declaration, declaration_of
from functrain.core.effects import Effect, Evaluate, StepObject, Transition
from functrain.core.events import Event
from functrain.core.reducer import Policy, check_policy
from functrain.core.state import TrainState
from functrain.core.triggers import Condition, amounts_in, check_trigger
from functrain.errors import ConfigError


@frozen
class When:
    condition: Condition
    policy: Policy

    @property
    def declaration(self) -> Declaration:
        inner = declaration_of(self.policy)
        counts = [*inner.counts, *(unit for unit, _ in amounts_in(self.condition))]
        # It may take turns with a rival, or override one.
        return evolve(inner, manages=(), counts=counts)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return self.policy(state, event) if self.condition(state, event) else (state, ())


def when(condition: Condition, policy: Policy) -> Policy:
    """Show `policy` only the events for which `condition(state, event)` is true.

    `condition` is a trigger, or any such function.

    >>> import functrain as ft
    >>> from functrain.policies import trace
    >>> late = when(lambda state, event: state.step >= 100, trace())
    >>> ft.reduce(late, ft.TrainState(), ft.StepEnded())[1]
    ()
    """
    checks.function("condition", condition, "a callable (state, event) -> bool")
    check_policy("policy", policy)
    return When(condition, policy)


@frozen
class Request:
    trigger: Condition
    effect: Effect

    @property
    def declaration(self) -> Declaration:
        declared = Declaration(events=(), triggers=[self.trigger])
        if not isinstance(self.effect, Evaluate):
            return declared
        return evolve(declared, evaluates=None, evaluations=filter(None, [self.effect.name]))

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return state, (self.effect,) if self.trigger(state, event) else ()


def request(trigger: Condition, effect: Effect) -> Policy:
    """Ask for `effect`, which may be one of your own, on `trigger`."""
    check_trigger(trigger)
    if isinstance(effect, type):
        raise ConfigError(f"an effect is an instance: write {effect.__name__}(), with brackets")
    return Request(trigger, effect)


def average_weights(trigger: Condition, *, name: str = "average") -> Policy:
    """On `trigger`, fold the live weights into the `WeightAverage` called `name` in `objects`."""
    return request(trigger, StepObject(checks.text("name", name)))
