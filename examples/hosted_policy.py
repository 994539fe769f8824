"""The one policy that the Lightning, transformers, Ignite and Accelerate examples all run."""

import functrain as ft
from functrain import policies, schedules


def build_policy(metric, *, steps, peak, period):
    """Minimise the host's `metric` for at most `steps` updates, evaluating on `period`."""
    monitor = ft.Monitor(metric, mode="min")
    rate = schedules.warmup_cosine(peak=peak, warmup_steps=steps // 10, total_steps=steps)
    return ft.chain(
        policies.follow_schedule(rate),
        policies.evaluate(period),
        policies.keep_top_k(monitor, k=2, weights_only=True),
        policies.keep_latest(period),
        policies.early_stop(monitor, patience=5),
        policies.stop_on_nonfinite(),
        policies.stop_after(steps=steps),
        policies.restore_best(monitor),
        policies.log_metrics(ft.every(steps=10)),
    )
