"""A run of one weight, which always equals the number of steps taken, with scripted scores."""

import torch
from torch import nn

import functrain as ft


class Toy:
    def __init__(self, folder, *policies, scores=(), metric="score", **options):
        self.model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        self.logged = []
        self.scores = iter(scores)
        defaults = {
            "objects": {"model": self.model, "optimizer": self.optimizer},
            "evaluate": lambda: {metric: next(self.scores)},
            "trackers": [self],
            "accept": ["unsaved"] * ("objects" in options),
        }
        self.runner = ft.Runner(ft.chain(*policies), folder, **defaults | options)

    @property
    def weight(self):
        return self.model.weight.item()

    def log(self, values, step):
        self.logged += [(step, *item) for item in values.items() if "throughput" not in item[0]]

    def update(self):
        self.model.weight.grad = -torch.ones(1, 1)
        self.optimizer.step()

    def run(self, steps, *, losses=None, finish=True, after_step=None):
        """Take up to `steps` more steps. `losses` maps a step to its loss, which is 1 otherwise."""
        with self.runner as runner:
            state = runner.start()
            for _ in range(steps):
                if state.stopped:
                    break
                self.update()
                state = runner.step(state, {"loss": (losses or {}).get(state.step + 1, 1.0)})
                if after_step:
                    after_step(state)
            if finish:
                return runner.finish(state)
            self.interrupt_an_update()
            return state

    def interrupt_an_update(self):
        """As a crash does, so that the end of the block saves nothing."""
        self.model.weight.grad = torch.zeros(1, 1)
        torch.optim.SGD([self.model.weight], lr=0.0).step()


def steps_on_disk(folder):
    return sorted(int(path.name.split("-")[1]) for path in (folder / "checkpoints").glob("*"))
