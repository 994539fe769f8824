"""Accelerate's trackers as functrain's, and functrain's TensorBoard as one of Accelerate's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

from functrain.core import checks
from functrain.core.config import plain_config
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers import RunInfo, Tracker
from functrain.trackers.broadcast import Broadcast
from functrain.trackers.mlflow import allowed
from functrain.trackers.outlet import Outlet, ThroughWriter, picture
from functrain.trackers.values import file_name, loggable, valid_run

# Their log() discards text.
_NUMBERS_ONLY = ("clearml", "dvclive", "mlflow")
# Their log_images() takes one image for a name, where the others take a list.
_ONE_IMAGE = ("aim", "clearml")


class TensorBoardTracker(GeneralTracker):  # type: ignore[misc]
    """TensorBoard for `Accelerator(log_with=...)`, writing to `run_name` in `logging_dir`.

    `log` takes numbers, nested groups of them, text, matplotlib figures, and tensors, which become
    histograms. Everything goes into one run, from the main process only. `tracker` is the
    `SummaryWriter`, and `options` are passed to it.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tracker = TensorBoardTracker("first-try", folder)
    ...     tracker.log({"loss": {"train": 0.5, "val": 0.7}, "note": "warmed up"}, step=10)
    ...     tracker.finish()
    """

    name = "tensorboard"
    requires_logging_directory = False  # it has its own, so the Accelerator needs none

    def __init__(self, run_name: str, logging_dir: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        self.run_name = checks.text("run_name", run_name)
        if not isinstance(logging_dir, str | os.PathLike):
            raise ConfigError(f"logging_dir must be a path, got {logging_dir!r}")
        self.logging_dir = os.path.join(logging_dir, run_name)  # noqa: PTH118  (it may be a URL)
        self._options = options
        self._writer: Any = None
        self._step = 0
        self._logged_at_step: set[str] = set()

    @property
    def tracker(self) -> Any:
        """The `SummaryWriter` on the main process, and None on the others."""
        if self._writer is None and _is_main():
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(self.logging_dir, **self._options)
        return self._writer

    def start(self) -> None:
        _ = self.tracker

    def store_init_configuration(self, values: Any) -> None:
        if self.tracker is not None:
            run = RunInfo(Path(self.logging_dir), TrainState(), plain_config(values))
            ThroughWriter(self.tracker).start(valid_run(run))
            self.tracker.flush()

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """With no `step`, values join the latest step, or the next if it has one of their names."""
        # On every process, so that a bad value does not part the main one from the others.
        flat = loggable(values)
        if step is None:
            step = self._step + (not self._logged_at_step.isdisjoint(flat))
        step = checks.whole("step", step, minimum=0)
        self._logged_at_step = {*flat, *(self._logged_at_step if step == self._step else ())}
        self._step = step
        if self.tracker is not None:
            ThroughWriter(self.tracker).log(flat, step)
            self.tracker.flush()

    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, **options: Any
    ) -> None:
        """Batches of images, as `SummaryWriter.add_images` takes them."""
        if self.tracker is not None:
            for name, images in values.items():
                self.tracker.add_images(
                    name, images, self._step if step is None else step, **options
                )
            self.tracker.flush()

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _is_main() -> bool:
    # Accelerate's own test raises unless an Accelerator exists. Launchers set RANK before that.
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def as_tracker(source: Accelerator | GeneralTracker) -> Tracker:
    """Accelerate's trackers as one of functrain's, for a `Runner` or for any host.

    If `source` is an `Accelerator`, it feeds the trackers that `init_trackers` started, and
    `end_training` finishes them. If it is a tracker that is not started, it starts and finishes it.

    >>> trackers = [as_tracker(TensorBoardTracker("first-try", "logs"))]
    """
    if isinstance(source, GeneralTracker):
        return AccelerateTracker(source, owned=True)
    if not isinstance(source, Accelerator):
        raise ConfigError(
            f"as_tracker takes an Accelerator or a GeneralTracker, got {source!r:.80}"
        )
    if not source.log_with:
        raise ConfigError(
            "this Accelerator has no tracker. Give it log_with=, and install what that names."
        )
    return AcceleratorTrackers(source)


class AccelerateTracker(Outlet):
    def __init__(self, tracker: GeneralTracker, *, owned: bool) -> None:
        self._tracker, self._owned = tracker, owned

    def start(self, run: RunInfo) -> None:
        if self._owned:
            self._tracker.start()
        self._open(run, self._tracker, self._tracker.tracker)

    def _numbers(self, values: dict[str, float], step: int) -> None:
        self._tracker.log(self._named(values), step=step)

    def _hyperparameters(self, values: dict[str, Any]) -> None:
        self._tracker.store_init_configuration(self._named(values))

    def _named(self, values: dict[str, Any]) -> dict[str, Any]:
        if self._tracker.name != "mlflow":
            return values
        return {allowed(name): value for name, value in values.items()}

    def _text(self, name: str, text: str, step: int) -> bool:
        if takes_it := self._tracker.name not in _NUMBERS_ONLY:
            self._tracker.log({name: text}, step=step)
        return takes_it

    def _figure(self, name: str, figure: Any, step: int) -> bool:
        tracker = self._tracker
        if hasattr(tracker, "log_figure") and hasattr(figure, "savefig"):
            tracker.log_figure(figure, file_name(name, step, "png"))
        elif hasattr(tracker, "log_images"):
            image = picture(figure)
            tracker.log_images({name: image if tracker.name in _ONE_IMAGE else [image]}, step=step)
        else:
            return False
        return True

    def close(self, state: TrainState, summary: str) -> None:
        super().close(state, summary)
        if self._owned:
            self._tracker.finish()


class AcceleratorTrackers(Tracker):
    """All of an Accelerator's trackers. One that fails keeps nothing from the others."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def start(self, run: RunInfo) -> None:
        if not self._accelerator.trackers:
            raise ConfigError("call accelerator.init_trackers(...) before the run starts")
        each = [AccelerateTracker(tracker, owned=False) for tracker in self._accelerator.trackers]
        self._all = Broadcast(each, active=True)
        self._all.start(run, {})

    def log(self, values: Mapping[str, Any], step: int) -> None:
        self._all.log(values, step)

    def flush(self) -> None:
        self._all.flush()

    def close(self, state: TrainState, summary: str) -> None:
        self._all.close(state, summary)
