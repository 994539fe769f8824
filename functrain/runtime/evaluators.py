"""The runner's `evaluate`: one function, or several under names."""

from collections.abc import Callable, Mapping
from typing import Any

from functrain.core import checks
from functrain.core.declaration import check_evaluations
from functrain.core.events import Evaluated
from functrain.core.reducer import Policy
from functrain.errors import ConfigError, EffectError, MetricError

Evaluator = Callable[[], Mapping[str, Any] | None]


def check_evaluators(
    evaluate: Evaluator | Mapping[str, Evaluator] | None, policy: Policy
) -> dict[str | None, Evaluator]:
    """By name. A lone function is under None."""
    found: dict[str | None, Any] = {} if evaluate is None else {None: evaluate}
    if isinstance(evaluate, Mapping):
        found = {checks.text("an evaluation's name", name): each for name, each in evaluate.items()}
        if not found or any("/" in name for name in evaluate):
            raise ConfigError(f"evaluate needs names without a slash, got {list(evaluate)}")
    for name, each in found.items():
        argument = "evaluate" if name is None else f"evaluate[{name!r}]"
        checks.function(argument, each, "a function that returns a dict of metrics")
    check_evaluations(policy, [name for name in found if name], "evaluate=")
    return found


def run_evaluators(
    evaluators: Mapping[str | None, Evaluator], wanted: str | None
) -> dict[str, float]:
    """The metrics of the one with this name, or of all. A rank may have none."""
    if not evaluators:
        raise EffectError(
            "a policy asks for an evaluation, but the runner has no evaluator. "
            "Pass evaluate=, a function that returns a dict of metrics."
        )
    if wanted is not None and wanted not in evaluators:
        raise EffectError(
            f"a policy asks for the evaluation {wanted!r}, and evaluate= has none by that name. "
            + checks.alternatives(wanted, filter(None, evaluators))
        )
    metrics: dict[str, float] = {}
    for name, evaluate in evaluators.items():
        if wanted in (None, name):
            result = evaluate()
            metrics |= Evaluated({} if result is None else result, name=name).metrics
    return metrics


def no_metrics(name: str | None) -> MetricError:
    argument = "evaluate=" if name is None else f"evaluate[{name!r}]"
    return MetricError(f"{argument} returned no metrics. It must return a dict of numbers.")
