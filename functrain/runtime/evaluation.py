"""The runner's `evaluate`: one function, or several under names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from functrain.core import checks
from functrain.core.declaration import check_evaluations
from functrain.core.effects import Evaluate
from functrain.core.events import Evaluated, Event, TrialEvaluated
from functrain.core.reducer import Policy
from functrain.distributed.interruption import EvaluationCutShort, interruptible
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import Sums, add_sums, as_means, as_sums
from functrain.errors import ConfigError, EffectError, MetricError
from functrain.serialization.objects import module_of
from functrain.serialization.scored import Scored
from functrain.tensors import schedule_free
from functrain.tensors.modules import modes_restored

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


def _run(
    evaluators: Mapping[str | None, Evaluator], wanted: str | None, scored: Scored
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
            scored.begin()
            result = evaluate()
            own = Evaluated({} if result is None else result, name=name).metrics
            scored.end(own, was_watched=True)
            metrics |= own
    return metrics


@contextmanager
def modes_kept(objects: Iterable[Any]) -> Iterator[None]:
    """Whatever the block puts into eval mode is afterwards as it was."""
    with ExitStack() as stack:
        for each in objects:
            if (module := module_of(each)) is not None:
                stack.enter_context(modes_restored(module))
            elif schedule_free.is_training(each):
                stack.callback(each.train)
        yield


def evaluate_on_ranks(
    evaluators: Mapping[str | None, Evaluator],
    request: Evaluate,
    scored: Scored,
    ranks: Ranks,
    is_signalled: Callable[[], bool],
    is_pipeline: bool,
) -> Event | None:
    """The result, with its means over the ranks, or None if a signal cut it short on any."""
    sums: Sums | None
    try:
        with interruptible(is_signalled, ranks, is_pipeline):
            sums = as_sums(_run(evaluators, request.name, scored))
    except EvaluationCutShort:
        sums = None
    if (sums := ranks.combine(sums, _add_if_complete)) is None:
        return None
    if not sums:
        argument = "evaluate=" if request.name is None else f"evaluate[{request.name!r}]"
        raise MetricError(f"{argument} returned no metrics. It must return a dict of numbers.")
    return (TrialEvaluated if request.trial else Evaluated)(as_means(sums), name=request.name)


def _add_if_complete(left: Sums | None, right: Sums | None) -> Sums | None:
    return None if left is None or right is None else add_sums(left, right)
