"""The built-in policies. Each is a frozen record, and their order in a chain changes nothing."""

from functrain.policies.checkpoints import (
    keep_latest,
    keep_milestones,
    keep_top_k,
    remove_checkpoints,
    restore_best,
    save_on_error,
)
from functrain.policies.combinators import average_weights, request, when
from functrain.policies.evaluation import check_monitors, evaluate
from functrain.policies.guards import recover, skip_batches, stop_on_nonfinite
from functrain.policies.logs import log_metrics, log_statistics, trace
from functrain.policies.rates import follow_schedule, reduce_on_plateau, step_scheduler
from functrain.policies.staging import stages
from functrain.policies.stopping import early_stop, stop_after

__all__ = [
    "average_weights",
    "check_monitors",
    "early_stop",
    "evaluate",
    "follow_schedule",
    "keep_latest",
    "keep_milestones",
    "keep_top_k",
    "log_metrics",
    "log_statistics",
    "recover",
    "reduce_on_plateau",
    "remove_checkpoints",
    "request",
    "restore_best",
    "save_on_error",
    "skip_batches",
    "stages",
    "step_scheduler",
    "stop_after",
    "stop_on_nonfinite",
    "trace",
    "when",
]
