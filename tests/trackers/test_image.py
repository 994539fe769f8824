import io

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import functrain as ft
from functrain import errors

# Two rows of five. Red grows to the right, and the lower row has full blue.
PIXELS = np.array([[[51 * x, 0, 255 * y] for x in range(5)] for y in range(2)], np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


def decoded(png):
    return np.array(PIL.Image.open(io.BytesIO(png))).tolist()


@pytest.mark.parametrize(
    ("pixels", "value_range"),
    [
        (PIXELS, None),
        (PIXELS[::-1].copy()[::-1], None),
        (PIXELS.astype(np.int64), None),
        (PIL.Image.fromarray(PIXELS), None),
        (TENSOR.clone().requires_grad_(), None),
        (TENSOR[None].half(), None),
        (TENSOR * 2 - 1, (-1, 1)),
    ],
)
def test_every_usual_form_of_a_picture_gives_the_same_pixels(pixels, value_range):
    assert decoded(ft.Image(pixels, value_range=value_range).png) == PIXELS.tolist()


def test_a_batch_is_a_grid_and_a_mask_is_black_and_white():
    batch = torch.tensor([10, 20, 30], dtype=torch.uint8).view(3, 1, 1, 1)
    assert decoded(ft.Image(batch).png) == [[10, 0, 0, 20], [0] * 4, [0] * 4, [30, 0, 0, 0]]
    assert decoded(ft.Image(torch.tensor([[True, False]])).png) == [[255, 0]]


def test_pixels_that_cannot_be_drawn_as_they_are_get_a_warning_or_an_error():
    with pytest.warns(UserWarning, match=r"value_range=\(-1, 1\)"):
        assert decoded(ft.Image(torch.tensor([[-1.0, -0.6, 1.0]])).png) == [[0, 51, 255]]
    with pytest.warns(UserWarning, match="NaN"):
        assert decoded(ft.Image(torch.tensor([[torch.nan, 1.0]])).png) == [[0, 255]]
    for shape in [(8,), (16, 28, 28), (0, 3, 4, 4), (2, 2, 3, 4, 4)]:
        with pytest.raises(errors.MetricError, match="of shape"):
            ft.Image(torch.zeros(shape))
    with pytest.raises(errors.ConfigError, match="two different ends"):
        ft.Image(TENSOR, value_range=(1, 1))


def test_tensorboard_gets_an_image(tmp_path):
    with ft.Runner(ft.chain(), tmp_path) as runner:
        runner.step(runner.start())
        runner.log({"samples": {"first": ft.Image(TENSOR)}})
    (image,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("samples/first")
    assert (image.step, image.width, image.height) == (1, 5, 2)
    assert decoded(image.encoded_image_string) == PIXELS.tolist()
