"""Turns the commands that the ranks have agreed on into events, and answers them."""

from collections import deque
from collections.abc import Callable

from functrain.core.commands import refusal
from functrain.core.driver import Driver
from functrain.core.events import Told
from functrain.journal.commands import Command, Mailbox

#: The run's own command, for a save that tells it how long before its deadline it must stop.
TIMED_SAVE: Command = ("", "time a save")


def obey(
    commands: deque[Command],
    driver: Driver,
    mailbox: Mailbox | None,
    objection: Callable[[Told], str | None],
    wait_for_save: Callable[[], None],
    save_unasked: Callable[[], None],
    log: Callable[[dict[str, str]], None],
) -> None:
    """After a step, on every rank. Those that an interruption cuts off wait for the resume.

    `objection` says why this run cannot do a command that its state allows.
    """
    while commands and driver.catch_up().healthy:
        identity, told = commands.popleft()
        if (identity, told) == TIMED_SAVE:
            save_unasked()
            continue
        step, scored = driver.state.step, driver.state.evaluations
        reason = told if isinstance(told, str) else refusal(driver.state, told) or objection(told)
        if isinstance(told, Told) and reason is None:
            if mailbox:
                mailbox.done[identity] = step
            state = driver.dispatch(told)
            wait_for_save()
            if told.command == "evaluate" and state.evaluations == scored:
                reason = "it was interrupted while it evaluated"
        if mailbox:
            mailbox.answer(identity, {"step": step} if reason is None else {"refused": reason})
        log({"run/told": f"{told}" + (f": refused, {reason}" if reason else "")})


def refuse_the_rest(commands: deque[Command], mailbox: Mailbox, step: int) -> None:
    """At a normal end, so that no command lies in wait for someone who extends the run."""
    for identity, _ in [*commands, *mailbox.take()]:
        if identity:
            mailbox.answer(identity, {"refused": f"it ended at step {step}"})
