"""What has to happen in a transformers `Trainer` before it calls any callback."""

from collections.abc import Callable
from typing import Any

from functrain.distributed.ranks import Ranks
from functrain.integrations._adapter import Adapter
from functrain.integrations._hosts import instead
from functrain.integrations.transformers import _private as private

# Not the callback's class name: restore_callback_states_from_checkpoint would replace the callback.
KEY = "functrain"


def objects_of(trainer: Any, callback: Adapter) -> dict[str, Any]:
    scheduler = {callback.scheduler_name: trainer.lr_scheduler}
    return {"model": trainer.model, "optimizer": trainer.optimizer, **scheduler}


class Attempts:
    """Wraps each attempt to train, of which `auto_find_batch_size` makes several in one `train`.

    `checkpoint` is the one that the latest attempt goes on from.
    """

    def __init__(self, trainer: Any, callback: Adapter) -> None:
        self.trainer, self._callback = trainer, callback
        self._failed_with = 0
        self.checkpoint: str | None = None
        private.wrap_attempts(trainer, self._attempt)

    def _attempt(self, train: Callable[..., Any], batch_size: int, **options: Any) -> Any:
        trainer = self.trainer
        if self._callback not in trainer.callback_handler.callbacks:
            return train(batch_size, **options)
        if trainer.args.auto_find_batch_size and batch_size < self._failed_with:
            options["resume_from_checkpoint"] = self._go_back(options["resume_from_checkpoint"])
        self._failed_with, self.checkpoint = batch_size, options["resume_from_checkpoint"]
        with (
            self._callback.closing_on_error(),
            instead(trainer, "create_scheduler", self._create_scheduler),
            private.loading_optimizer(trainer, self._load_optimizer),
        ):
            result = train(batch_size, **options)
        self._failed_with = 0
        return result

    def _go_back(self, given: str | None) -> str | None:
        """The Trainer would count from where it began, with the weights that it has by now."""
        checkpoint = Ranks.of().on_main(self._callback.latest_checkpoint) or given
        # Under FSDP the attempt loads them itself.
        if checkpoint is not None and not self.trainer.is_fsdp_enabled:
            private.load(self.trainer, checkpoint, weights_only=True)
        return checkpoint

    def _create_scheduler(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The last thing that the Trainer builds, in a new run as in a resumed one."""
        scheduler = create(*args, **kwargs)
        self._callback.before_loading(None, objects_of(self.trainer, self._callback))
        return scheduler

    def _load_optimizer(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        trainer, callback = self.trainer, self._callback
        if checkpoint is None or callback.is_running:
            load(checkpoint)
            return
        callback.before_loading(
            trainer.state.stateful_callbacks.get(KEY), objects_of(trainer, callback)
        )
        if callback.handles_stages:
            # The optimizer exists only once the weights are loaded, so those are loaded again.
            private.load(trainer, checkpoint, weights_only=True)
        if "optimizer" in callback.begins_anew:
            private.load_scheduler(trainer, checkpoint)
        else:
            load(checkpoint)
