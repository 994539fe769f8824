"""Small programs that are stopped and started again."""

import torch

import functrain as ft
from functrain import policies

EACH = ft.every(steps=1)


def square(model, batch):
    return model(batch).float().square().mean()


def usual(model, optimizer, *shape, loss=square, dtype=None):
    """The objects, the batches and the step, as a `build` function returns them."""
    batches = list(torch.randn(4, *shape, generator=torch.Generator().manual_seed(1), dtype=dtype))
    return {"model": model, "optimizer": optimizer}, batches, ft.train_step(model, loss, optimizer)


def train(folder, build, steps, *chain, period=1000, **options):
    """One start of a program, which returns its objects."""
    torch.manual_seed(0)
    objects, batches, step = build()
    saves = policies.keep_latest(ft.every(steps=period))
    policy = ft.chain(saves, policies.stop_after(steps=steps), *chain)
    with ft.Runner(policy, folder, objects=objects, trackers=[], **options) as runner:
        ft.fit(runner, ft.Feed(batches), step)
    return objects


def assert_same(one, other):
    one, other = (getattr(each, "model", each).state_dict() for each in (one, other))
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def assert_resumes_exactly(folder, build, *chain):
    whole = train(folder / "whole", build, 6, *chain)
    train(folder / "cut", build, 3, *chain)
    resumed = train(folder / "cut", build, 6, *chain)
    assert_same(resumed["model"], whole["model"])
    return resumed


def save(folder, **objects):
    with ft.Runner(policies.keep_latest(EACH), folder, objects=objects, trackers=[]) as runner:
        runner.step(runner.start())


def resume(folder, **objects):
    with ft.Runner(ft.chain(), folder, objects=objects, trackers=[]) as runner:
        return runner.start()


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content
