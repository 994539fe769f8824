"""Turns the commands that the ranks have agreed on into events, and answers them."""

from typing import TYPE_CHECKING

from functrain.core.commands import refusal
from functrain.core.driver import Driver
from functrain.core.events import Told
from functrain.errors import CheckpointError
from functrain.runtime.world import RunWorld

if TYPE_CHECKING:
    from functrain.runtime.run import Run


def obey_letters(run: "Run", world: RunWorld, driver: Driver) -> None:
    """After a step, on every rank. Those that an interruption cuts off wait for the resume."""
    while world.letters and driver.catch_up().healthy:
        identity, told = world.letters.popleft()
        step, scored = driver.state.step, driver.state.evaluations
        reason = told if isinstance(told, str) else _refusal(run, driver, told)
        if isinstance(told, Told) and reason is None:
            if run.logs.mailbox:
                run.logs.mailbox.done[identity] = step
            state = driver.dispatch(told)
            run.store.background.wait()
            if told.command == "evaluate" and state.evaluations == scored:
                reason = "it was interrupted while it evaluated"
        if run.logs.mailbox:
            run.logs.mailbox.answer(
                identity, {"step": step} if reason is None else {"refused": reason}
            )
        run.log({"run/told": f"{told}" + (f": refused, {reason}" if reason else "")})


def refuse_letters(run: "Run", world: RunWorld, driver: Driver) -> None:
    """At a normal end, so that no command lies in wait for someone who extends the run."""
    if run.logs.mailbox and driver.state.healthy:
        for identity, _ in [*world.letters, *run.logs.mailbox.take()]:
            run.logs.mailbox.answer(identity, {"refused": f"it ended at step {driver.state.step}"})


def _refusal(run: "Run", driver: Driver, told: Told) -> str | None:
    if reason := refusal(driver.state, told):
        return reason
    if told.command == "evaluate" and not run.evaluators:
        return "the runner has no evaluate="
    if told.command == "evaluate" and run.is_hosted and not driver.state.evaluations:
        return "its host has not evaluated so far, and may not be able to"
    try:
        run.ranks.all_do(run.validation.check_savable)
        run.ranks.all_do(lambda: run.validation.check_save("resumable", driver.state.step))
    except CheckpointError as error:
        return f"a command needs a checkpoint, and {error}"
    return None
