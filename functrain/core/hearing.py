"""Whether each monitor will get scores, as far as declarations tell."""

from collections.abc import Iterable, Sequence

from functrain.core.declaration import Declaration, declaration_of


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
