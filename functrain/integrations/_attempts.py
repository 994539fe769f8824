"""What has to happen in a transformers `Trainer` before it calls any callback."""

import warnings
from collections.abc import Callable
from typing import Any

from functrain.distributed.ranks import Ranks
from functrain.integrations import Embedding
from functrain.integrations import _transformers_private as private


class Attempts:
    """Wraps each attempt to train, of which `auto_find_batch_size` makes several in one `train`."""

    def __init__(self, trainer: Any, callback: Embedding) -> None:
        self._trainer, self._callback = trainer, callback
        self._failed_with = 0
        private.wrap_attempts(trainer, self._attempt)

    def _attempt(self, train: Callable[..., Any], batch_size: int, **options: Any) -> Any:
        if self._callback not in self._trainer.callback_handler.callbacks:
            return train(batch_size, **options)
        is_retry = self._trainer.args.auto_find_batch_size and batch_size < self._failed_with
        if is_retry:
            options["resume_from_checkpoint"] = self._go_back(options["resume_from_checkpoint"])
        self._failed_with = batch_size
        with self._callback.closing_on_error():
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
            if not self._trainer.is_fsdp_enabled:  # where the attempt loads them itself
                private.load(self._trainer, checkpoint, weights_only=True)
        return checkpoint
