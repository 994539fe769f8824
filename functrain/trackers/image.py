"""`Image`: pixels to log, as a picture and not as a histogram."""

import io
import math
import warnings
from typing import Any

from attrs import field, frozen

from functrain.core import checks
from functrain.errors import ConfigError, MetricError

_CHANNELS = (1, 3, 4)
_GAP = 2
# A model's output often strays a little beyond its range, and that is not worth a warning.
_MOST_STRAY = 0.25


@frozen(init=False)
class Image:
    """A picture for `runner.log` or a `Log` effect. Trackers find it in `.png`, as a PNG file.

    Args:
        pixels: A tensor on any device, an array or a Pillow image. Its shape is (height, width),
            or has 1, 3 or 4 channels before those or else after them. One more dimension in front
            is a batch, which is laid out as a grid. The pixels are copied at once.
        value_range: The values of black and of white, such as `(-1, 1)` after a tanh. Values beyond
            them are clipped. By default they are 0 and 255 for integers, and 0 and 1 otherwise,
            and are widened to take in pixels that are far outside.

    >>> import torch
    >>> Image(torch.rand(4, 3, 8, 16))
    Image(width=34, height=18)
    """

    png: bytes = field(repr=False)
    width: int
    height: int

    def __init__(self, pixels: Any, *, value_range: tuple[float, float] | None = None) -> None:
        from PIL import Image as Pillow  # TensorBoard depends on it

        if isinstance(pixels, Pillow.Image):
            is_plain = pixels.mode in ("L", "RGB", "RGBA", "F", "I", "I;16")
            pixels = _channels_first(pixels if is_plain else pixels.convert("RGBA"))
        grid = _grid(_as_bytes(_as_batch(pixels), value_range))
        file = io.BytesIO()
        Pillow.fromarray(grid.squeeze(2).numpy()).save(file, format="png")
        fields = {"png": file.getvalue(), "width": grid.shape[1], "height": grid.shape[0]}
        for name, value in fields.items():
            object.__setattr__(self, name, value)


def _channels_first(picture: Any) -> Any:
    """A Pillow image's layout is known, so a low one is not taken for a few channels."""
    import numpy as np

    return np.atleast_3d(np.array(picture)).transpose(2, 0, 1)


def _as_batch(pixels: Any) -> Any:
    """On the CPU, as (images, height, width, channels)."""
    import numpy as np
    import torch

    if isinstance(pixels, torch.Tensor):
        batch = pixels.detach().cpu()
    elif hasattr(pixels, "shape"):
        batch = torch.from_numpy(np.array(pixels))  # the copy also undoes a flipped view
    else:
        raise MetricError(f"Image takes a tensor, an array or a Pillow image, got {pixels!r:.80}")
    shape = tuple(batch.shape)
    batch = batch[(None,) * max(0, 4 - len(shape))]
    is_shaped = 2 <= len(shape) <= 4 and batch.numel() and not batch.is_complex()
    if is_shaped and batch.shape[1] in _CHANNELS:
        return batch.permute(0, 2, 3, 1)
    if is_shaped and batch.shape[3] in _CHANNELS:
        return batch
    raise MetricError(
        "Image takes real pixels of shape (height, width), with 1, 3 or 4 channels before or "
        f"after those, or a batch of such images, got {batch.dtype} of shape {shape}. A batch of "
        "grey images needs its channel: images[:, None]."
    )


def _as_bytes(batch: Any, value_range: tuple[float, float] | None) -> Any:
    import torch

    black, white = 0.0, 1.0 if batch.is_floating_point() or batch.dtype == torch.bool else 255.0
    if value_range is not None:
        if not isinstance(value_range, tuple | list) or len(value_range) != 2:
            raise ConfigError(f"value_range must be a pair (black, white), got {value_range!r}")
        black, white = (checks.number("value_range", each) for each in value_range)
        if black == white:
            raise ConfigError(f"value_range must have two different ends, got {value_range!r}")
    scaled = (batch.float() - black) / (white - black)
    if scaled.isnan().any():
        warnings.warn("an Image has NaN among its pixels, which is drawn black", stacklevel=3)
    finite = scaled.nan_to_num(0.0, 1.0, 0.0)
    low, high = min(0.0, finite.min().item()), max(1.0, finite.max().item())
    if value_range is None and max(-low, high - 1) > _MOST_STRAY:
        scaled = (scaled - low) / (high - low)
        warnings.warn(
            f"an Image has pixels far outside 0 to {white:g}, so its own extremes are used. "
            "For one scale in all pictures, give black and white, as in value_range=(-1, 1).",
            stacklevel=3,
        )
    return (scaled.nan_to_num(0.0).clamp(0, 1) * 255).round().to(torch.uint8)


def _grid(batch: Any) -> Any:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = batch.new_zeros(rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels)
    for index, image in enumerate(batch):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        grid[top : top + height, left : left + width] = image
    return grid
