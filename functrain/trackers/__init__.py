"""Where a run's logs go: TensorBoard, a progress bar, and the protocol for anything else."""

from functrain.trackers.progress import ProgressBar
from functrain.trackers.protocol import Histogram, RunInfo, Tracker
from functrain.trackers.tensorboard import TensorBoard

__all__ = ["Histogram", "ProgressBar", "RunInfo", "TensorBoard", "Tracker"]
