"""What a start does with what it finds, from tables."""

import pytest
from attrs import evolve

import functrain as ft
from functrain import policies
from functrain.checkpoint.facts import Tail
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.program import Consent, Program
from functrain.checkpoint.record import Ledger, Record
from functrain.checkpoint.resume_plan import Host, Place, check_program, plan_resume
from functrain.core.serialize import to_plain
from functrain.journal.parent import Parent
from tests.checkpoint.tables import TORN, folder, name, saved, steps

PROGRAM = Program(objects=["model"])
ENDED = {"final": ft.TrainState(step=9), "has_finished": True}
FORK = Parent("trunk", name(2), 2, mark="fork", lacks=(name(1),))


def plan(facts, program=PROGRAM, host=None):
    return plan_resume(facts, program, "new", host)


@pytest.mark.parametrize(
    ("facts", "loads", "sets_aside", "says"),
    [
        (folder(), None, [], ""),
        (folder(tail={"final": None}), None, [], "starts at step 0"),
        (folder(saved(2), last=2), 2, [], ""),
        (folder(saved(2), saved(4, holds=[2]), last=4), 4, [], ""),
        (folder(saved(2), saved(3, "weights"), last=2), 2, [], ""),
        (folder(saved(2), saved(3, "dump", ending="-failed"), last=2), 2, [], ""),
        (folder(saved(2), (4, None), last=2), 2, [], ""),
        (folder(saved(2), (4, TORN), last=4), 2, [4], ""),
        (folder(saved(2), saved(4), last=4, damage={name(4): "a bit"}), 2, [4], ""),
        (folder(saved(2), saved(3, "weights"), last=4), 2, [3], "goes back to step 2"),
        (folder(saved(3, "weights"), tail={"latest": name(3)}), None, [3], "starts at step 0"),
        (folder(saved(2), saved(7, by="x"), last=2), 2, [], "00000007, which this run did not"),
        (folder(saved(1), saved(2), last=2), 2, [], "00000001, which this run did not"),
        (folder(saved(2), saved(7, by="b", after={"a": 2}), last=2), 7, [], "00000002, which"),
        (folder(saved(4), saved(7, by="b", after={"a": 2}), last=4), 4, [], "00000007, which"),
        (folder(saved(7, by="x"), recorded=Lineage()), 7, [], ""),
        (folder(saved(7, by="x"), tail={"final": None}), 7, [], ""),
        (folder(saved(2), last=2, tail=ENDED), 2, [], "can resume only from step-00000002"),
    ],
)
def test_a_start_loads_the_newest_sound_checkpoint_of_its_own(facts, loads, sets_aside, says):
    found = plan(facts)
    assert (found.load and found.load.state.step, steps(found.set_aside)) == (loads, sets_aside)
    assert says in " ".join(found.notes) if says else not found.notes


@pytest.mark.parametrize(
    ("facts", "says"),
    [
        (folder(last=2), "records checkpoints"),
        (folder(last=2, elsewhere="s3://b/run/"), "pass storage='s3://b/run/'"),
        (folder(last=2, elsewhere=""), "pass storage=None"),
        (folder(saved(7, by="x"), last=2), "records checkpoints"),
        (folder((2, TORN), last=2), "is fit to resume from: its manifest is torn"),
        (folder(saved(2), last=2, damage={name(2): "a bit"}), "is fit to resume from: a bit"),
        (folder(saved(3, "weights"), tail={"latest": name(3), **ENDED}), "kept weights only"),
        (folder(saved(2), last=2, is_foreign=True), "belongs to another run"),
        (folder(saved(2), last=2, tail=ENDED), "would train again"),
    ],
)
def test_a_start_that_would_hide_or_repeat_a_run_is_refused(facts, says):
    program = Program(policies.stop_after(steps=9), ["model"])
    with pytest.raises(ft.FunctrainError, match=says):
        plan(facts, program)


def test_of_two_checkpoints_at_a_step_that_with_the_programs_objects_is_loaded():
    both, fewer = (
        saved(2, objects=["model", "optimizer"]),
        evolve(saved(2, ending="-2"), sequence=9),
    )
    facts = folder(both, fewer, last=2)
    assert plan(facts, Program(objects=["model", "optimizer"])).load == both
    assert plan(facts).load == fewer


def test_the_run_answers_for_what_it_holds_and_for_weights_saved_ahead():
    found = plan(folder(saved(1), saved(4, holds=[1, 2]), saved(5, "weights"), last=4))
    assert (steps(found.index.kinds), steps(found.index.ahead)) == ([1, 4, 5], [5])
    assert (steps(found.missing), found.lineage.cuts) == ([2], {"a": 4, "new": None})


def test_deletions_that_a_kill_cut_short_are_finished():
    newest = saved(4, releases=[name(1), name(2), name(3)])
    found = plan(folder(saved(1), saved(2, by="x"), (3, None), newest, last=4))
    (release,) = found.unfinished.values()
    assert [steps(e) for e in (release.delete, release.spare, release.leftovers)] == [[1], [2], [3]]


def test_a_run_whose_checkpoints_were_removed_is_refused_once_that_is_complete():
    found = plan(folder(saved(1), saved(2), last=2, tail={"removing": (name(2),)}))
    assert "is complete" in found.refusal and steps(found.unfinished[""].delete) == [2]


def test_a_forks_first_start_may_differ_and_knows_what_it_never_had():
    origin = saved(2, holds=[0, 1], bookmarks={"config": {"depth": 1}})
    facts = folder(origin, last=2, recorded=Lineage({"a": 2, "fork": None}), parent=FORK)
    found = plan(facts, program := Program(objects=["model"], config={"depth": 2}))
    assert found.forked.lacks == (name(1),)
    assert check_program(found, program, Consent(), Place("a")) == [("config.depth", "1 -> 2")]


def loaded(manifest, **changes):
    marks = manifest.bookmarks
    record = Record(manifest.state, "r", manifest.name, manifest.kind, marks, Ledger())
    return Host(evolve(record, **changes), "Load it.")


HOSTS = [saved(step, bookmarks={"run": "r"}) for step in (2, 4)]


def test_a_host_may_go_back_and_what_it_leaves_is_set_aside():
    found = plan(folder(*HOSTS, last=4), host=loaded(HOSTS[0]))
    assert (found.load, steps(found.set_aside)) == (HOSTS[0], [4])


@pytest.mark.parametrize(
    ("facts", "host", "says"),
    [
        (folder(*HOSTS, last=4), Host(None, "Load it."), "starting from the beginning. Load it"),
        (folder(*HOSTS, last=4), loaded(HOSTS[1], run="other"), "belongs to another run"),
        (folder(*HOSTS, last=4), loaded(HOSTS[1], kind="weights"), "weights only"),
        (folder((4, TORN), last=4), loaded(HOSTS[1]), "torn"),
        (folder(), loaded(HOSTS[1]), r"lacks \['model'\]"),
        (folder(HOSTS[0], parent=FORK), loaded(HOSTS[1]), "is a fork at step 2"),
    ],
)
def test_a_hosts_choice_is_checked(facts, host, says):
    with pytest.raises(ft.FunctrainError, match=says):
        plan(facts, host=host)


START = {"record": "start", "resumed_from": name(2)}
END = {"record": "end", "finished": True, "state": to_plain(ft.TrainState(step=9))}
REMOVED = {"record": "removed", "checkpoints": [name(2)]}


def note(step, kind):
    return {"record": "saved", "checkpoint": name(step), "kind": kind}


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ([], Tail()),
        ([START | {"resumed_from": None}], Tail(True)),
        ([START], Tail(True, name(2), name(2))),
        ([START, note(3, "weights"), note(4, "dump")], Tail(True, name(3), name(2))),
        ([note(8, "resumable"), START], Tail(True, name(2), name(2))),
        ([START, END], Tail(True, name(2), name(2), **ENDED)),
        ([START, REMOVED], Tail(True, name(2), name(2), removing=(name(2),))),
        ([START, REMOVED, END], Tail(True, name(2), name(2), **ENDED, removing=())),
        ([START, REMOVED, note(3, "resumable")], Tail(True, name(3), name(3))),
    ],
)
def test_the_end_of_a_journal_says_what_the_run_last_had(notes, expected):
    assert Tail.of(reversed(notes)) == expected
