"""The job behind the stored runs. `python -m tests.stored.runs` stores the current format's.

It is made of small whole numbers and halves, so it gives the same result on any machine.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies, schedules
from functrain.checkpoint.manifest import FORMAT
from functrain.trackers import TensorBoard
from tests.ranks import run_ranks

HERE = Path(__file__).parent
LOSS = ft.Monitor("val/loss", mode="min")
SCORES = {2: 0.5, 4: 0.75, 6: 1.0, 8: 1.25, 10: 0.0}
POLICY = ft.chain(
    policies.follow_schedule(schedules.constant(value=1.0)),
    policies.evaluate(ft.every(steps=2)),
    policies.keep_top_k(LOSS, weights_only=True),
    policies.keep_latest(ft.every(steps=4)),
    policies.early_stop(LOSS, patience=3),
    policies.reduce_on_plateau(LOSS, patience=2, factor=0.5),
    policies.stop_on_nonfinite(),
    policies.average_weights(ft.every(steps=2)),
    policies.log_metrics(ft.every(steps=3)),
)


def build():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    return model


def train(folder, interrupt_at=None, accept=()):
    """Returns the final state, and the next number that torch draws."""
    torch.manual_seed(0)
    if not interrupt_at:
        torch.rand(3)  # so that only a resume of the streams gives the number
    model = build()
    if dist.is_initialized():
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    step = ft.train_step(model, lambda model, batch: model(batch).sum(), optimizer)
    objects = {
        "model": model,
        "optimizer": optimizer,
        "average": ft.WeightAverage(model, decay=0.5),
    }
    options = {"objects": objects, "evaluate": lambda: {"val/loss": SCORES[state.step + 1]}}
    with ft.Runner(POLICY, folder, trackers=[TensorBoard()], accept=accept, **options) as runner:
        state = runner.start()
        while not state.stopped:
            state = runner.step(state, step(torch.ones(1, 1)))
            if state.step == interrupt_at:
                state = runner.dispatch(state, ft.Interrupted())
        return runner.finish(state), torch.randint(1000, ()).item()


def read_rows(folder, batch_size, tokens, seed=None):
    """A run of `fit` that keeps time in tokens. Returns its state, and the rows that it read."""
    seen = []

    def step(batch):
        seen.extend(batch.tolist())
        return {"tokens": ft.Count(len(batch))}

    policy = ft.chain(
        policies.keep_latest(ft.every(tokens=100)), policies.stop_after(tokens=tokens)
    )
    with ft.Runner(policy, folder, trackers=[], config={"seed": 0}) as runner:
        feed = ft.Feed(DataLoader(range(12), batch_size, shuffle=True), seed=seed)
        return ft.fit(runner, feed, step), seen


if __name__ == "__main__":
    from tests.stored import runs  # other processes find `train` by its module's name

    target = HERE / f"format-{FORMAT}"
    target.mkdir()
    relative = target.relative_to(Path.cwd())
    runs.train(relative / "plain", 5)
    run_ranks(runs.train, 2, relative / "sharded", 5)
    runs.read_rows(relative / "fed", 2, 6, seed=0)
    for lock in target.glob("*/.lock"):
        lock.unlink()
