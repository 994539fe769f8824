"""Train on the digits with Accelerate, under a policy. Run it again, and it resumes."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from digits import build_model, loaders, loss_fn, per_sample_metrics
from hosted_policy import build_policy

import functrain as ft
from functrain.integrations.accelerate import Runner

ACCUMULATE = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/accelerate-digits")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    accelerator = Accelerator(
        gradient_accumulation_steps=ACCUMULATE,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
    )
    model = build_model()
    train_loader, val_loader, _ = loaders()
    model, optimizer, train_loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), train_loader
    )

    def validate():
        # This loader is not prepared: mean_metrics deals it to the ranks, with no padding.
        device = accelerator.device
        return {"val": ft.mean_metrics(model, val_loader, per_sample_metrics, device=device)}

    def rest_of_epoch(state):
        train_loader.set_epoch(state.epoch)
        done = state.batch * ACCUMULATE
        return (
            accelerator.skip_first_batches(train_loader, done) if done < len(train_loader) else ()
        )

    policy = build_policy("val/loss", steps=args.steps, peak=3e-3, period=ft.every(epochs=1))
    objects = {"model": model, "optimizer": optimizer}
    with Runner(
        accelerator, policy, args.folder, objects=objects, evaluate=validate, config=args
    ) as runner:
        state = runner.start()
        while not state.stopped:
            for batch in rest_of_epoch(state):
                with accelerator.accumulate(model):
                    loss, metrics = loss_fn(model, batch)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                state = runner.step(state, {"loss": loss, **metrics})
                if state.stopped:
                    break
            else:
                state = runner.dispatch(state, ft.EpochEnded())
        runner.finish(state)

    accuracy = validate()["val"]["accuracy"]
    accelerator.print(f"Validation accuracy of the best checkpoint: {accuracy:.2%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
