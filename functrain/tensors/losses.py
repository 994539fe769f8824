"""What a `loss_fn` returns: the mean loss, or that and a dict of metrics."""

from collections.abc import Container
from typing import Any

from torch import Tensor

from functrain.core.counts import Count, split_counts
from functrain.errors import ConfigError, MetricError


def unpack(
    result: Any, reserved: Container[str] = ()
) -> tuple[Tensor, dict[str, Any], dict[str, Count]]:
    """The loss, the other means and the counts. The step reports `reserved` itself."""
    loss, others = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
        raise ConfigError(
            f"loss_fn must return the mean loss as a 0-d tensor, or (loss, metrics), got {found}"
        )
    if others is None:
        return loss, {}, {}
    means, counts = split_counts(others)
    for name, value in (means | counts).items():
        if name in reserved or (name == "loss" and value is not loss):
            raise MetricError(f"the step reports {name!r} itself. Give your metric another name.")
    return loss, means, counts
