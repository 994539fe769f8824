"""What the trackers that feed another library's logger have in common: nothing is dropped."""

import io
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from functrain.core.state import TrainState
from functrain.journal.format import MEDIA
from functrain.trackers import RunInfo, TensorBoard, Tracker
from functrain.trackers.values import as_numbers, flat_config, is_picture, png


class ThroughWriter(TensorBoard):
    """Sends functrain's summaries through a `SummaryWriter` that somebody else owns."""

    def __init__(self, writer: Any) -> None:
        super().__init__()
        self._writer = writer

    def start(self, run: RunInfo) -> None:
        self._describe(run)

    def _write(self, step: int, *, summary: bytes | None = None, **content: Any) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        from functrain.tensors.torch_private import file_writer_of

        file_writer_of(self._writer).add_summary(Summary.FromString(summary), step)

    def flush(self) -> None:
        self._writer.flush()


class Outlet(Tracker):
    """Hands each value to a target in the richest form that it takes.

    A target built on a `SummaryWriter` takes everything. For another, a histogram becomes four
    numbers, and text or a picture that it has no place for is only in the run's `media/`.
    """

    _writer: ThroughWriter | None = None
    _has_warned = False

    @abstractmethod
    def _numbers(self, values: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def _hyperparameters(self, values: dict[str, Any]) -> None: ...

    @abstractmethod
    def _text(self, name: str, text: str, step: int) -> bool:
        """Return whether the target took it."""

    @abstractmethod
    def _figure(self, name: str, figure: Any, step: int) -> bool:
        """Return whether the target took it."""

    def _open(self, run: RunInfo, target: object, writer: object) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder, self._target_name = run.folder.absolute(), type(target).__name__
        self._writer = ThroughWriter(writer) if isinstance(writer, SummaryWriter) else None
        if self._writer is not None:
            self._writer.start(run)
        elif run.config:
            self._hyperparameters(flat_config(run.config))

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if self._writer is not None:
            self._writer.log(values, step)
            return
        if numbers := as_numbers(values):
            self._numbers(numbers, step)
        for name, value in values.items():
            if isinstance(value, str):
                if not self._text(name, value, step):
                    self._warn_of_no_place(name)
            elif is_picture(value) and not self._figure(name, value, step):
                self._warn_of_no_place(name)

    def _warn_of_no_place(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._target_name} has no place for {name!r}, so such values are only in the "
                f"files in {self._folder / MEDIA}",
                stacklevel=2,
            )

    def flush(self) -> Any:
        if self._writer is not None:
            self._writer.flush()

    def close(self, state: TrainState, summary: str) -> None:
        if self._writer is not None:
            self._writer.log({"run/summary": summary}, state.step)
        self.flush()


def picture(figure: Any) -> Any:
    """A figure or an `Image` as a Pillow image. TensorBoard depends on Pillow, so it is there."""
    from PIL import Image

    return Image.open(io.BytesIO(png(figure))).convert("RGB")
