"""The job behind the stored runs of hosts. `python -m tests.stored.host_runs` stores them."""

from pathlib import Path

import functrain as ft
from functrain import policies
from functrain.checkpoint.record import FORMAT
from tests.integrations.hosts import HOSTS, SCORE, Job

HERE = Path(__file__).parent
SCORES = {2: 0.5, 4: 0.25, 6: 0.125, 8: 0.0}
POLICY = ft.chain(
    policies.follow_schedule(lambda step: (step + 1) / 64),
    policies.evaluate(ft.every(steps=2)),
    policies.keep_top_k(SCORE),
    policies.keep_latest(ft.every(steps=4)),
    policies.early_stop(SCORE, patience=3),
)


def train(host, folder, signal_at=None):
    job = Job(SCORES, signal_at=signal_at)
    return HOSTS[host](POLICY, folder, job), job


if __name__ == "__main__":
    target = (HERE / f"hosts-format-{FORMAT}").relative_to(Path.cwd())
    target.mkdir()
    for name in HOSTS:
        train(name, target / name, signal_at=4)
    for lock in target.glob("*/.lock"):
        lock.unlink()
