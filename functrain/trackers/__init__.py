"""Where a run's logs go: TensorBoard, W&B, MLflow, a progress bar, and trackers of your own."""

from functrain.trackers.mlflow import MLflow
from functrain.trackers.progress import ProgressBar
from functrain.trackers.protocol import Histogram, RunInfo, Tracker
from functrain.trackers.tensorboard import TensorBoard
from functrain.trackers.wandb import WandB

__all__ = ["Histogram", "MLflow", "ProgressBar", "RunInfo", "TensorBoard", "Tracker", "WandB"]
