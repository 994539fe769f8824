"""The last things that a run does, whether it has finished or failed."""

from typing import TYPE_CHECKING

from functrain.core.driver import Driver
from functrain.core.events import Failed
from functrain.core.serialize import to_plain
from functrain.runtime.world import RunWorld, as_warning
from functrain.trackers.report import summary

if TYPE_CHECKING:
    from functrain.runtime.run import Run

# How long an exception waits for a background save, which may be stuck on a dead rank.
_SAVE_GRACE_SECONDS = 5.0


def wind_down(run: "Run", world: RunWorld, driver: Driver, error: BaseException | None) -> None:
    """There is no collective here: the other ranks may be dead or elsewhere."""
    store, world.alone = run.store, True
    if not isinstance(error, KeyboardInterrupt):
        store.background.join(_SAVE_GRACE_SECONDS if error and run.ranks.size > 1 else None)
    if error is not None and run.phase == "running":
        failed = Failed.from_exception(error)
        with as_warning("could not handle the failure"):
            driver.dispatch(failed)
        driver.state = driver.state.stop("failed", failed.message)
    state = driver.state
    with as_warning("could not complete the journal"):
        world.note_commits()
        world.note("end", finished=run.phase == "finished", state=to_plain(state), durable=True)
    run.trackers.close(state, summary(state, store.catalog.describe, store.newest_resumable()))
    if not store.background.busy:
        store.claim.send_logs()
    if error is None:
        store.background.wait()
