"""A Lightning logger as a functrain tracker."""

from typing import Any

from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers import RunInfo, Tracker
from functrain.trackers.lightning_packages import classes
from functrain.trackers.media import Media
from functrain.trackers.outlet import Outlet, picture
from functrain.trackers.values import file_name


def as_tracker(logger: Any) -> Tracker:
    """Any Lightning or Fabric logger as a tracker, for a `Runner` or for any host.

    `logger` may come from `lightning` or from `pytorch_lightning`.

    >>> from lightning.pytorch.loggers import CSVLogger
    >>> trackers = [as_tracker(CSVLogger("logs"))]
    """
    if not isinstance(logger, classes("fabric.loggers.Logger")):
        raise ConfigError(f"as_tracker takes a Lightning logger, got {logger!r:.80}")
    return LightningLogger(logger)


class LightningLogger(Outlet):
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def start(self, run: RunInfo) -> None:
        is_tensorboard = isinstance(self._logger, classes("fabric.loggers.TensorBoardLogger"))
        self._open(run, self._logger, self._logger.experiment if is_tensorboard else None)

    def _numbers(self, values: dict[str, float], step: int) -> None:
        self._logger.log_metrics(values, step)

    def _hyperparameters(self, values: dict[str, Any]) -> None:
        try:
            self._logger.log_hyperparams(values)
        except NotImplementedError:  # as Fabric's CSVLogger does
            text = "".join(f"{name}: {value!r}\n" for name, value in values.items())
            Media(self._folder).store(file_name("config", 0, "txt"), text.encode())
            self._warn_of_no_place("config")

    def _text(self, name: str, text: str, step: int) -> bool:
        if takes_it := hasattr(self._logger, "log_text"):
            self._logger.log_text(key=name, columns=["text"], data=[[text]], step=step)
        return takes_it

    def _figure(self, name: str, figure: Any, step: int) -> bool:
        if takes_it := hasattr(self._logger, "log_image"):
            self._logger.log_image(key=name, images=[picture(figure)], step=step)
        return takes_it

    def flush(self) -> None:
        super().flush()
        self._logger.save()

    def close(self, state: TrainState, summary: str) -> None:
        super().close(state, summary)
        self._logger.finalize("success" if state.healthy else "failed")
