"""All that the adapter uses of Lightning's private names. A test checks that they exist."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from inspect import signature
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from functrain.integrations._hosts import instead, instead_once, overridden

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


def metrics_for_hooks(trainer: Any) -> dict[str, float]:
    """The latest of each metric, which is what schedulers and callbacks monitor."""
    latest = trainer._logger_connector._callback_metrics.items()
    return {
        name: float(each)
        for name, each in latest
        if isinstance(each, Real) or (torch.is_tensor(each) and not each.ndim)
    }


def recall_metrics(trainer: Any, metrics: Mapping[str, float]) -> None:
    device = trainer.strategy.root_device
    tensors = {name: torch.tensor(each, device=device) for name, each in metrics.items()}
    trainer._logger_connector._callback_metrics.update(tensors)


def reduce_the_epochs_metrics(trainer: Any) -> None:
    """On every rank. Lightning would do so just before the hooks of the epoch's end."""
    logged = trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]
    trainer._logger_connector._callback_metrics.update(logged)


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


def call_hook(trainer: Any, owner: Any, hook: str, *arguments: Any) -> None:
    """As Lightning would, so that it can log."""
    module = trainer.lightning_module
    with changed(module, "_current_fx_name", hook):
        getattr(owner, hook)(*(arguments if owner is module else (trainer, module, *arguments)))


def step_plateaus(trainer: Any, interval: str) -> None:
    trainer.fit_loop.epoch_loop._update_learning_rates(interval, update_plateau_schedulers=True)


def log_the_epoch(trainer: Any) -> None:
    trainer._logger_connector.on_epoch_end()
    trainer._logger_connector.update_train_epoch_metrics()


def at_the_epochs_end(trainer: Any, then: Callable[[], None]) -> ExitStack:
    """Call `then` once, after all of this epoch's hooks and schedulers."""

    def last(original: Callable[[], None]) -> None:
        original()
        then()

    return instead_once(trainer._logger_connector, "update_train_epoch_metrics", last)


@contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def without_sanity_check(trainer: Any) -> ExitStack:
    return instead_once(trainer, "_run_sanity_check", lambda original: None)


@contextmanager
def before_the_epochs_end(trainer: Any, batches: int) -> Iterator[None]:
    """The counters as they stood after the last batch, of so many, of the epoch that is over."""
    epochs = trainer.fit_loop.epoch_progress.current
    with (
        changed(epochs, "processed", epochs.processed - 1),
        changed(epochs, "completed", epochs.completed - 1),
        changed(trainer.fit_loop.epoch_loop.batch_progress.current, "ready", batches),
    ):
        yield


@contextmanager
def standing_in_for_loaders(
    trainer: Any, stand_ins: Callable[[Sequence[Any]], list[Any]]
) -> Iterator[None]:
    """Lightning iterates over these, whenever it makes its loaders. A user still sees their own."""
    loop, swapped = trainer.fit_loop, ExitStack()

    def swap(original: Callable[[], None]) -> None:
        swapped.close()
        combined = loop._combined_loader
        swapped.enter_context(changed(combined, "_flattened", stand_ins(combined.flattened)))
        original()

    def make(original: Callable[[], None]) -> None:
        if loop._should_reload_train_dl:
            swapped.close()  # since a user's CombinedLoader is made ready again
        original()

    with (
        swapped,
        instead(loop, "_load_combined_loader_states", swap),
        instead(loop, "setup_data", make),
    ):
        yield


def set_epoch(trainer: Any, loaders: Sequence[Any]) -> None:
    """As Lightning does when an epoch starts."""
    for each in loaders:
        samplers = getattr(each, "sampler", None), getattr(each, "batch_sampler", None)
        for sampler in (samplers[0], getattr(samplers[1], "sampler", None)):
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(trainer.current_epoch)  # type: ignore[union-attr]


def batches_ahead(trainer: Any) -> int:
    """It reads one ahead in data with no length, to know which batch is the last."""
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def last_reload(trainer: Any) -> float:
    return float(trainer.fit_loop._last_train_dl_reload_epoch)


def recall_reload(trainer: Any, epoch: float | None) -> None:
    if epoch is not None:
        trainer.fit_loop._last_train_dl_reload_epoch = epoch


def going_on_as_unbroken(trainer: Any, wake_loaders: Callable[[], bool]) -> ExitStack:
    """Lightning treats the first epoch of a resume apart, and leaves out its plateau schedulers."""
    fit_loop, loop, changes = trainer.fit_loop, trainer.fit_loop.epoch_loop, ExitStack()

    def reset(original: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            original()
        if not wake_loaders():
            loop.batch_progress.reset_on_run()
        for each in (fit_loop, loop, loop.val_loop):
            each._restarting = each._resuming_from_checkpoint = False

    def begin(original: Callable[[Any], None], fetcher: Any) -> None:
        if not trainer.current_epoch:  # in which Lightning keeps the iterator that it made earlier
            iter(fetcher)
        original(fetcher)
        fit_loop._combined_loader._iterator._idx += loop.batch_progress.current.ready

    changes.enter_context(instead_once(loop, "reset", reset))
    changes.enter_context(instead_once(loop, "on_run_start", begin))
    return changes


def whole_checkpoint(trainer: Any) -> Any:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def load(trainer: Any, path: Path, weights_only: bool) -> Any:
    """A sharding strategy loads the model in here, and any optimizers that it sees in a fit."""
    strategy = trainer.strategy
    # Verified against its manifest just now, and it may hold any hyperparameter of the user's.
    takes_option = "weights_only" in signature(strategy.load_checkpoint).parameters  # from 2.6
    options = {"weights_only": False} if takes_option else {}
    with without_optimizers(trainer) if weights_only else nullcontext():
        return strategy.load_checkpoint(path, **options)


@contextmanager
def without_optimizers(trainer: Any) -> Iterator[None]:
    with (
        overridden(trainer.strategy, {"_optimizers": []}),
        overridden(trainer.state, {"fn": type(trainer.state.fn).VALIDATING}),
    ):
        yield


def batches_done(trainer: Any, *, is_last: bool = False) -> dict[str, int]:
    """In all, in the epoch that a resume would go on with, and in the epoch of the last one."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    done = batches.current.ready
    return {"total": batches.total.ready, "current": 0 if is_last else done, "last": done}


def set_position(
    checkpoint: dict[str, Any], record: Mapping[str, Any], done: Mapping[str, int]
) -> None:
    """Make Lightning resume with the batch after the last one that the policy has seen.

    It infers that from where its counters stood, which is wrong for some of the hooks that a
    policy saves in: after a stop in mid-epoch, for one, it would skip the rest of the epoch.
    """
    state, loop = record["state"], checkpoint["loops"]["fit_loop"]
    mid_epoch = done["current"] > 0
    is_over = record["ledger"]["epoch_over"] or (state["batch"] > 0 and not mid_epoch)
    checkpoint["epoch"] = epochs = state["epoch"] + is_over
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = state["step"] - mid_epoch
    batches = loop["epoch_loop.batch_progress"]
    batches["is_last_batch"] = False
    for span in ("total", "current"):
        begun, count = epochs + mid_epoch, done[span]
        loop["epoch_progress"][span].update(
            ready=begun, started=begun, processed=epochs, completed=epochs
        )
        # One short of completed is how a checkpoint from on_train_batch_end looks.
        batches[span].update(
            ready=count, started=count, processed=count, completed=count - mid_epoch
        )
    if not mid_epoch:
        loop["state_dict"].pop("combined_loader", None)  # with which the next epoch would be empty
