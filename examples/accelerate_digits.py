"""Train on the digits with Accelerate, under a policy. Run it again, and it resumes."""

import argparse

import torch
from accelerate import Accelerator
from digits import build_model, loaders, loss_fn, per_sample_metrics
from hosted_policy import build_policy

import functrain as ft
from functrain.integrations.accelerate import Runner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/accelerate-digits")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    accelerator = Accelerator()
    model = build_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    # The loaders are not prepared: functrain deals them to the ranks. A prepared one reads a batch
    # ahead, so its augmentation would not resume exactly.
    train_loader, val_loader, _ = loaders()
    feed = ft.Feed(train_loader, seed=0, device=accelerator.device)

    def step(batch):
        loss, metrics = loss_fn(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss, **metrics}

    def validate():
        device = accelerator.device
        return {"val": ft.mean_metrics(model, val_loader, per_sample_metrics, device=device)}

    policy = build_policy("val/loss", steps=args.steps, peak=3e-3, period=ft.every(epochs=1))
    objects = {"model": model, "optimizer": optimizer}
    with Runner(
        accelerator, policy, args.folder, objects=objects, evaluate=validate, config=args
    ) as runner:
        ft.fit(runner, feed, step)

    accuracy = validate()["val"]["accuracy"]
    accelerator.print(f"Validation accuracy of the best checkpoint: {accuracy:.2%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
