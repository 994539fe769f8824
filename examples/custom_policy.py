"""A policy and an effect of your own: unfreeze the backbone once the head stops improving.

pytest examples/custom_policy.py    # the unit tests, which need no model
python examples/custom_policy.py    # a real run
"""

from attrs import frozen

import functrain as ft
from functrain import policies


@frozen
class Unfreeze:
    """The effect: a request, which a handler carries out."""

    prefix: str


@frozen
class UnfreezeWhenStale:
    """The policy. Its configuration is in its fields, and its memory in a slot of the state."""

    monitor: ft.Monitor
    prefix: str

    def __call__(self, state, event):
        memory = state.slot("unfreeze", {"previous": None, "done": False})
        match event:
            case ft.RunStarted() if memory["done"]:
                # requires_grad is not in a checkpoint, so a resumed run must ask again.
                return state, [Unfreeze(self.prefix)]
            case ft.Evaluated(metrics) if not memory["done"]:
                score, previous = self.monitor.read(metrics), memory["previous"]
                stale = previous is not None and not self.monitor.beats(score, previous, 0.01)
                state = state.with_slot("unfreeze", {"previous": score, "done": stale})
                return state, [Unfreeze(self.prefix)] if stale else []
        return state, []


unfreeze = UnfreezeWhenStale(ft.Monitor("val/loss", mode="min"), "backbone.")


def test_it_unfreezes_once_when_the_loss_stalls():
    state, requests = ft.TrainState(), []
    for loss in [1.0, 0.5, 0.5, 0.5]:
        state, effects = ft.reduce(unfreeze, state, ft.Evaluated({"val/loss": loss}))
        requests.append(effects)
    assert requests == [(), (), (Unfreeze("backbone."),), ()]


def test_a_resumed_run_unfreezes_again():
    state = ft.TrainState().with_slot("unfreeze", {"previous": 0.5, "done": True})
    _, effects = ft.reduce(unfreeze, ft.from_json(ft.to_json(state)), ft.RunStarted())
    assert effects == (Unfreeze("backbone."),)


def main():
    import torch
    from torch import nn

    torch.manual_seed(0)
    inputs = torch.randn(640, 4)
    targets = inputs[:, :1] * inputs[:, 1:2]
    batches = list(zip(inputs.split(32), targets.split(32), strict=True))
    model = nn.Sequential()
    model.backbone = nn.Sequential(nn.Linear(4, 16), nn.ReLU()).requires_grad_(False)
    model.head = nn.Linear(16, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def losses(model, batch):
        return {"loss": (model(batch[0]) - batch[1]).square()}

    def handle(effect, state):
        print(f"Unfreezing {effect.prefix}* at step {state.step}")
        for name, parameter in model.named_parameters():
            if name.startswith(effect.prefix):
                parameter.requires_grad_(True)

    policy = ft.chain(
        unfreeze,
        policies.evaluate(ft.every(epochs=1)),
        policies.keep_top_k(unfreeze.monitor),
        policies.keep_latest(ft.every(epochs=5)),
        policies.stop_after(epochs=25),
    )
    step = ft.train_step(model, lambda model, batch: losses(model, batch)["loss"].mean(), optimizer)
    with ft.Runner(
        policy,
        "runs/custom_policy",
        objects={"model": model, "optimizer": optimizer},
        evaluate=lambda: {"val": ft.mean_metrics(model, batches[16:], losses)},
        handlers={Unfreeze: handle},
    ) as runner:
        ft.fit(runner, batches[:16], step)


if __name__ == "__main__":
    main()
