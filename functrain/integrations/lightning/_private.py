"""All that the adapter uses of Lightning's private names. A test checks that they exist."""

from collections.abc import Callable, Mapping
from inspect import signature
from pathlib import Path
from typing import Any

from functrain.integrations._hosts import overridden

_LAST_IN_EPOCH = "update_train_epoch_metrics"

# `trainer.callback_metrics` would be simpler than the next two, but it has stale values too.


def logged_by_batch(trainer: Any, seen: dict[str, Any]) -> dict[str, Any]:
    """What the last batch logged. `seen` remembers the values of the batch before."""
    results = trainer._results
    fresh = {
        name
        for key, each in results.items()
        if each._forward_cache is not seen.get(key)
        for name in results._forked_name(each, True)
    }
    seen.update({key: each._forward_cache for key, each in results.items()})
    logged = results.metrics(on_step=True)["callback"]
    return {name: value for name, value in logged.items() if name in fresh}


def logged_by_validation(trainer: Any) -> dict[str, Any]:
    results = trainer._results
    current, logged = results.dataloader_idx, dict[str, Any]()
    try:
        # The results show one loader's metrics at a time.
        for index in dict.fromkeys(each.meta.dataloader_idx for each in results.values()):
            results.dataloader_idx = index
            logged |= results.metrics(on_step=False)["callback"]
    finally:
        results.dataloader_idx = current
    return logged


def is_about_to_validate(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def validate(trainer: Any) -> None:
    """Run the validation loop in the middle of training."""
    loop, connector = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector
    interrupted = trainer.state.stage, connector._first_loop_iter
    trainer.validating, connector._first_loop_iter = True, None
    loop.restarting = False  # or it would skip the batches that a checkpoint says are done
    try:
        loop.run()
    finally:
        trainer.state.stage, connector._first_loop_iter = interrupted


def at_the_epochs_end(trainer: Any, then: Callable[[], None] | None) -> None:
    """Call `then` once, after all of this epoch's hooks and schedulers. None cancels that."""
    connector = trainer._logger_connector
    vars(connector).pop(_LAST_IN_EPOCH, None)
    if then is not None:

        def once() -> None:
            del vars(connector)[_LAST_IN_EPOCH]
            getattr(connector, _LAST_IN_EPOCH)()
            then()

        vars(connector)[_LAST_IN_EPOCH] = once


def whole_checkpoint(trainer: Any) -> Any:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def load(trainer: Any, path: Path, weights_only: bool) -> Any:
    """A sharding strategy loads the model in here, and any optimizers that it sees in a fit."""
    strategy = trainer.strategy
    # Verified against its manifest just now, and it may hold any hyperparameter of the user's.
    takes_option = "weights_only" in signature(strategy.load_checkpoint).parameters  # from 2.6
    options = {"weights_only": False} if takes_option else {}
    with (
        overridden(strategy, {"_optimizers": []} if weights_only else {}),
        overridden(
            trainer.state, {"fn": type(trainer.state.fn).VALIDATING} if weights_only else {}
        ),
    ):
        return strategy.load_checkpoint(path, **options)


def set_position(checkpoint: dict[str, Any], record: Mapping[str, Any]) -> None:
    """Make Lightning resume with the batch after the last one that the policy has seen.

    It infers that from where its counters stood, which is wrong for some of the hooks that a
    policy saves in: after a stop in mid-epoch, for one, it would skip the rest of the epoch.
    """
    state, epoch_over = record["state"], record["ledger"]["epoch_over"]
    loop = checkpoint["loops"]["fit_loop"]
    epochs, mid_epoch = state["epoch"] + epoch_over, state["batch"] > 0 and not epoch_over
    checkpoint["epoch"] = epochs
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = state["step"] - mid_epoch
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"] = False
    for span in ("total", "current"):
        begun = epochs + mid_epoch
        loop["epoch_progress"][span].update(
            ready=begun, started=begun, processed=epochs, completed=epochs
        )
        done = batches[span]["ready"] if mid_epoch or span == "total" else 0
        # One short of completed is how a checkpoint from on_train_batch_end looks.
        batches[span].update(ready=done, started=done, processed=done, completed=done - mid_epoch)
