"""Train a head on a frozen body, then unfreeze on a plateau. Run it again, and it resumes.

The stage logic is tested below without a model: `pytest examples/unfreezing.py`.
"""

import argparse

import functrain as ft
from functrain import policies, schedules
from functrain.testing import check_laws, simulate

LOSS = ft.Monitor("val/loss", mode="min")


def two_stages(*, steps=300, patience=2, min_delta=0.05):
    """`steps` is the length of the second stage, whose schedule begins at its own step 0."""
    warm_up = schedules.warmup_cosine(peak=0.01, warmup_steps=steps // 5, total_steps=steps)
    head = ft.chain(
        policies.follow_schedule(schedules.constant(value=0.03)),
        policies.early_stop(LOSS, patience=patience, min_delta=min_delta),
        policies.restore_best(LOSS),
    )
    full = ft.chain(
        policies.follow_schedule(warm_up),
        policies.stop_after(steps=steps),
        policies.restore_best(LOSS),
    )
    return ft.chain(
        policies.stages({"head": head, "full": full}),
        policies.evaluate(ft.every(epochs=1)),
        policies.keep_latest(ft.every(steps=100)),
        policies.log_metrics(ft.every(steps=10)),
    )


def test_a_plateau_restores_the_best_head_and_warms_up_again():
    run = simulate(two_stages(steps=10), [0.9, 0.5, 0.6, 0.7, 0.4, 0.3], steps_per_epoch=5)
    entered = [each.name for each in run.effects if isinstance(each, ft.EnterStage)]
    assert entered == ["head", "full"]
    assert run.rates[18:23] == [0.03, 0.03, 0.0, 0.005, 0.01]
    assert run.restores == ["step-00000010", "step-00000030"]
    assert (run.state.step, run.state.stage) == (30, "full")


def test_it_obeys_the_laws():
    check_laws(two_stages(steps=10), steps=60)


def train(folder, policy, *, samples=1400, batch_size=32, **options):
    import torch
    from sklearn.datasets import load_digits
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    train_set = TensorDataset(images[:samples], labels[:samples])
    val_loader = DataLoader(TensorDataset(images[1400:], labels[1400:]), 512)
    # An untrained body stands in for a pretrained one.
    body = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1)).requires_grad_(False)
    model = nn.Sequential(body, nn.Linear(32, 10))
    optimizer = torch.optim.AdamW(model[1].parameters())

    def enter(effect, state):
        if effect.name == "full":
            body.requires_grad_(True)
            optimizer.add_param_group({"params": body.parameters()})

    def per_sample(model, batch):
        logits = model(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1], reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == batch[1]}

    step = ft.train_step(model, lambda *args: per_sample(*args)["loss"].mean(), optimizer)
    with ft.Runner(
        policy,
        folder,
        objects={"model": model, "optimizer": optimizer},
        evaluate=lambda: {"val": ft.mean_metrics(model, val_loader, per_sample)},
        handlers={ft.EnterStage: enter},
        **options,
    ) as runner:
        return ft.fit(runner, ft.Feed(DataLoader(train_set, batch_size, True), seed=0), step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/unfreezing")
    state = train(parser.parse_args().folder, two_stages())
    best = state.best[LOSS.name]
    print(f"Accuracy {best.metrics['val/accuracy']:.1%} at step {best.step}, in {state.stage}")
