"""What can be told of a chain before it runs: whether it gets its scores, saves and sets rates."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from functrain.core.anatomy import monitored_names
from functrain.core.declaration import Declaration, declaration_of, is_declared
from functrain.core.effects import Save, SetRate
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Event,
    Interrupted,
    RunStarted,
    StageStarted,
    StepEnded,
)
from functrain.core.reducer import Chain, Policy, members, reduce
from functrain.core.state import TrainState, replace
from functrain.core.values import EMPTY


def unheard_monitors(policy: object) -> list[tuple[str, str | None]]:
    """Each monitor's name that nothing evaluates for, with its stage's, or None outside stages.

    >>> from functrain import Monitor, chain, every, policies
    >>> stop = policies.early_stop(Monitor("test/loss", mode="min"), patience=2)
    >>> unheard_monitors(chain(stop, policies.evaluate(every(steps=9), name="val")))
    [('test/loss', None)]
    """
    whole = declaration_of(policy)
    outside = [part for part in _parts(whole) if not part.stages]
    inside = {name: _parts(stage) for name, stage in whole.stages.items()}
    everywhere = [*outside, *(part for parts in inside.values() for part in parts)]
    found: list[tuple[str, str | None]] = [(name, None) for name in _unheard(outside, everywhere)]
    for stage, parts in inside.items():
        found += [(name, stage) for name in _unheard(parts, [*outside, *parts])]
    return found


def _parts(declared: Declaration) -> Sequence[Declaration]:
    return declared.parts or [declared]


def _unheard(listeners: Iterable[Declaration], present: Iterable[Declaration]) -> list[str]:
    askers = [part for part in present if part.evaluates is not False]
    if not all(part.evaluations for part in askers):  # one that names none may ask for them all
        return []
    asked = {name for part in askers for name in part.evaluations}
    monitors = (monitor for part in listeners for monitor in part.monitors)
    return [*dict.fromkeys(each.name for each in monitors if not any(map(each._hears, asked)))]


def may_save(policy: Policy, state: TrainState, *, resumable: bool = False) -> bool:
    """Whether it is known to save. Only the parts that declare themselves are asked."""
    # Every period divides 0.
    blank = replace(state, step=0, epoch=0, evaluations=0, best=EMPTY, top_k=EMPTY)
    for member in filter(is_declared, members(policy)):
        scores = Evaluated(dict.fromkeys(monitored_names(member), 0.0))
        for event in (Interrupted(), StepEnded(1e9), EpochEnded(), scores):
            with suppress(Exception):
                saves = [each for each in member(blank, event)[1] if isinstance(each, Save)]
                if any(not (resumable and each.weights_only) for each in saves):
                    return True
    return bool(state.checkpoints) and not resumable


def starters(policy: Policy) -> Chain:
    """The members that may be asked what they do at a start, where a schedule sets its value."""
    declared = (
        (each, declaration_of(each).events) for each in members(policy) if is_declared(each)
    )
    return Chain(
        tuple(e for e, kinds in declared if kinds is None or issubclass(RunStarted, kinds))
    )


def dropped_schedules(policy: Policy) -> list[tuple[str, str]]:
    """Each stage that has no schedule for a setting that the one before has, with that setting."""
    found, before = [], set[str]()
    state = TrainState()
    event: Event = RunStarted()
    declared = starters(policy)
    for stage in declaration_of(policy).stages:
        with suppress(Exception):  # which the run itself will meet
            state, effects = reduce(declared, state, event)
            now = {each.setting for each in effects if isinstance(each, SetRate)}
            found += [(stage, setting) for setting in sorted(before - now)]
            before = now
        event = StageStarted()
    return found
