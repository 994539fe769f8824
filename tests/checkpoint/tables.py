"""Facts for the pure plans, written briefly. The run's own segment is "a", and a stranger's "x"."""

from attrs import evolve

import functrain as ft
from functrain.checkpoint.facts import Facts, Tail
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import Damaged, Manifest

OURS = Lineage({"a": None})
TORN = Damaged("its manifest is torn")


def name(step, ending=""):
    return f"step-{step:08d}{ending}"


def saved(step, kind="resumable", *, by="a", after=None, holds=(), best=None, ending="", **fields):
    """`best` is a step and its loss. `after` is the lineage that leads to the segment `by`."""
    state = ft.TrainState(step=step).hold("kept", map(name, holds))
    if best:
        score = ft.Score(best[1], best[0], 0, {}, best[0], "min", name(best[0]))
        state = evolve(state, best={"loss": score})
    marks = {"journal": {"segment": by, "events": step}, "lineage": after or {}}
    objects = {each: {"weights": True, "values": None} for each in fields.pop("objects", ["model"])}
    marks |= fields.pop("bookmarks", {})
    return Manifest(name(step, ending), kind, state, marks, objects, sequence=step, **fields)


def folder(*entries, last=None, recorded=OURS, tail=None, **fields):
    """An entry is a manifest, or a step and what it has. The journal's `last` save is a step."""
    pairs = ((e.name, e) if isinstance(e, Manifest) else (name(e[0]), e[1]) for e in entries)
    known = {"latest": name(last), "resumable": name(last)} if last is not None else {}
    return Facts(dict(pairs), recorded, Tail(bool(known or tail), **known | (tail or {})), **fields)


def steps(names):
    return [int(getattr(each, "name", each).split("-")[1]) for each in names]
