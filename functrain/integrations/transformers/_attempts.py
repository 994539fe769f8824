"""What has to happen in a transformers `Trainer` before it calls any callback."""

import warnings
from collections.abc import Callable
from typing import Any

from functrain.distributed.ranks import Ranks
from functrain.integrations import Embedding
from functrain.integrations.transformers import _private as private

# Not the callback's class name: restore_callback_states_from_checkpoint would replace the callback.
KEY = "functrain"


class Attempts:
    """Wraps each attempt to train, of which `auto_find_batch_size` makes several in one `train`."""

    def __init__(self, trainer: Any, callback: Embedding) -> None:
        self.trainer, self._callback = trainer, callback
        self._failed_with = 0
        private.wrap_attempts(trainer, self._attempt)

    def _attempt(self, train: Callable[..., Any], batch_size: int, **options: Any) -> Any:
        if self._callback not in self.trainer.callback_handler.callbacks:
            return train(batch_size, **options)
        if self.trainer.args.auto_find_batch_size and batch_size < self._failed_with:
            options["resume_from_checkpoint"] = self._go_back(options["resume_from_checkpoint"])
        self._failed_with = batch_size
        with self._callback.closing_on_error(), private.before_loading(self.trainer, self._enter):
            result = train(batch_size, **options)
        self._failed_with = 0
        return result

    def _go_back(self, given: str | None) -> str | None:
        """The Trainer would count from where it began, with the weights that it has by now."""
        checkpoint = Ranks.of().on_main(self._callback.latest_checkpoint) or given
        if checkpoint is not None:
            warnings.warn(
                f"auto_find_batch_size goes on from {checkpoint} with smaller batches. The Trainer "
                "finds its place in the data by steps, so it will repeat some samples.",
                stacklevel=2,
            )
            if not self.trainer.is_fsdp_enabled:  # where the attempt loads them itself
                private.load(self.trainer, checkpoint, weights_only=True)
        return checkpoint

    def _enter(self, checkpoint: str) -> None:
        """The optimizer exists only once the weights are loaded, so those are loaded again."""
        trainer, callback = self.trainer, self._callback
        if callback.handles_stages and not callback.is_running:
            saved = trainer.state.stateful_callbacks.get(KEY, {})
            callback.enter_stages(saved, {"model": trainer.model, "optimizer": trainer.optimizer})
            private.load(trainer, checkpoint, weights_only=True)
