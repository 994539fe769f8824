"""What a resume or a look-up would find missing, for `functrain verify`. It asks them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lookup import best_checkpoint, look_up, ranking_state
from functrain.checkpoint.manifest import Damaged
from functrain.checkpoint.program import Program
from functrain.checkpoint.resume_plan import plan_resume
from functrain.core.reducer import advance
from functrain.errors import CheckpointError, DamagedCheckpointError, RunFolderError

_GONE = "the run keeps this checkpoint, and it is not there"


def missing(facts: Facts) -> dict[str, str]:
    """What is amiss, by checkpoint. Those that are there and damaged are left out."""
    tail, found = facts.tail, dict[str, str]()

    def ask(name: str | None, question: Callable[[], object]) -> None:
        try:
            question()
        except DamagedCheckpointError:
            pass
        except (CheckpointError, RunFolderError) as error:
            found.setdefault(name or "the run", str(error))

    held: set[str] = set()
    with suppress(CheckpointError):
        state = ranking_state(facts)
        held |= state.checkpoints if tail.removing is None or tail.final else set()
        for monitor, score in state.best.items():
            if score.checkpoint in held:
                ask(score.checkpoint, partial(best_checkpoint, facts, monitor, score))
    if tail.removing is None and tail.latest:
        ask(tail.latest, partial(look_up, facts, "latest"))
    if tail.removing is None and tail.resumable:
        ask(tail.resumable, partial(look_up, facts, "latest", resumable=True))
        with suppress(CheckpointError, RunFolderError):  # which that has reported
            plan = plan_resume(facts, Program(), "verify")
            held |= (advance(plan.state, plan.forked) if plan.forked else plan.state).checkpoints
    for name in sorted(held):
        if (entry := facts.checkpoints.get(name)) is None:
            found[name] = _GONE
        elif not isinstance(entry, Damaged) and not facts.lineage.saved(entry.bookmarks):
            found[name] = "the run keeps this checkpoint, and another run's is in its place"
    return found
