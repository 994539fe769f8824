"""A look-up gives exactly what was asked for, and `verify` agrees with it. From tables."""

import pytest

import functrain as ft
from functrain.checkpoint import audit
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.lookup import last_steps, latest_state, look_up
from functrain.journal.parent import Parent
from tests.checkpoint.tables import TORN, folder, name, saved, steps

BEST, LAST = saved(2, "weights", best=(2, 0.5)), saved(6, holds=[4], best=(2, 0.5))
WHOLE = folder(BEST, saved(4), LAST, last=6)
NO_LATEST = folder(BEST, saved(4, best=(2, 0.5)), last=6)
NO_BEST = folder(saved(4), LAST, last=6)
WRONG_BEST = folder(saved(2, by="x", best=(2, 0.7)), saved(4), LAST, last=6)
ENDED = folder(BEST, last=6, tail={"final": BEST.state.stop("finished", "done"), "removing": ()})


def fork(lacks):
    parent = Parent("trunk", name(6), 6, mark="fork", lacks=lacks)
    return folder(LAST, last=6, recorded=Lineage({"a": 6, "fork": None}), parent=parent)


@pytest.mark.parametrize(
    ("facts", "which", "resumable", "step"),
    [
        (WHOLE, "best", False, 2),
        (WHOLE, "latest", False, 6),
        (WHOLE, 4, False, 4),
        (WHOLE, name(4), True, 4),
        (folder(LAST, saved(7, "weights"), last=6), "latest", False, 7),
        (folder(LAST, saved(7, "weights"), last=6), "latest", True, 6),
        (folder(LAST, saved(9, by="x"), last=6), "latest", False, 6),
        (folder(LAST, saved(9, by="x"), last=6), name(9), False, 9),
        (folder(LAST, (1, TORN), last=6), "latest", False, 6),
        (folder(BEST, last=6, tail={"final": LAST.state}), "best", False, 2),
        (ENDED, "best", False, 2),
    ],
)
def test_it_finds_what_is_there(facts, which, resumable, step):
    assert look_up(facts, which, resumable=resumable).state.step == step


@pytest.mark.parametrize(
    ("facts", "which", "resumable", "says"),
    [
        (NO_BEST, "best", False, "is in step-00000002, and checkpoints no longer has it"),
        (folder((2, TORN), LAST, last=6), "best", False, "torn"),
        (WRONG_BEST, "best", False, "another checkpoint was put in its place"),
        (NO_LATEST, "best", False, "latest checkpoint is step-00000006"),
        (NO_LATEST, "latest", False, "no longer has it.*It has one at: 2, 4"),
        (NO_LATEST, "latest", True, "no longer has it"),
        (folder(saved(4), (6, TORN)), "latest", False, "torn"),
        (folder(saved(9, by="x"), last=6), "latest", False, "no longer has it"),
        (folder(last=6, elsewhere="s3://b/run"), "latest", False, "storage='s3://b/run'"),
        (ENDED, "latest", False, "remove_checkpoints has deleted"),
        (WHOLE, "best", True, "has weights only"),
        (WHOLE, 5, False, "no checkpoint at step 5. It has one at: 2, 4, 6"),
        (folder((4, TORN), saved(4, ending="-2")), 4, False, "torn"),
        (folder(saved(4), last=4), "best", False, "kept no best"),
        (fork((name(2), name(4))), "best", False, "kept no best"),
        (folder(), "latest", False, "there is no checkpoint"),
    ],
)
def test_it_never_gives_another_in_its_place(facts, which, resumable, says):
    with pytest.raises(ft.errors.CheckpointError, match=says):
        look_up(facts, which, resumable=resumable)


def test_the_state_of_a_run_whose_checkpoints_were_removed_is_its_last():
    assert latest_state(ENDED).stopped.reason == "finished"


def test_the_last_steps_pass_over_none():
    assert last_steps(WHOLE, 2) == [4, 6]
    for facts in (NO_LATEST, folder(BEST, (4, TORN), LAST, last=6)):
        with pytest.raises(ft.errors.CheckpointError):
            last_steps(facts, 2)


@pytest.mark.parametrize(
    ("facts", "missing"),
    [
        (WHOLE, []),
        (ENDED, []),
        (folder(), []),
        (folder(BEST, tail={"latest": name(2)}), []),
        (fork((name(2), name(4))), []),
        (fork(None), []),
        (fork((name(4),)), [2]),
        (NO_BEST, [2]),
        (WRONG_BEST, [2]),
        (NO_LATEST, [6]),
        (folder(BEST, LAST, last=6), [4]),
        (folder(BEST, saved(4, by="x"), LAST, last=6), [4]),
        (folder(last=6), [6]),
        (folder(saved(7, "weights"), last=6, tail={"latest": name(7)}), [6]),
    ],
)
def test_verify_finds_what_a_resume_or_a_look_up_would_miss(facts, missing):
    assert steps(audit.missing(facts)) == missing
