"""Train on the digits with Ignite, under a policy. Run it again, and it resumes."""

import argparse

import torch
from digits import build_model, loaders, normalise
from hosted_policy import build_policy
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint
from ignite.metrics import Accuracy, Loss

import functrain as ft
from functrain.integrations.ignite import PolicyHandler


def prepare(batch, device, non_blocking):
    return normalise(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/ignite-digits")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    train_loader, val_loader, _ = loaders()
    model, loss = build_model(), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = create_supervised_trainer(model, optimizer, loss, prepare_batch=prepare)
    metrics = {"val_loss": Loss(loss), "val_accuracy": Accuracy()}
    evaluator = create_supervised_evaluator(model, metrics, prepare_batch=prepare)

    handler = PolicyHandler(
        build_policy("val_loss", steps=args.steps, peak=3e-3, period=ft.every(epochs=1)),
        args.folder,
        objects={"model": model, "optimizer": optimizer},
        evaluate=lambda: evaluator.run(val_loader).metrics,
        config=args,
    )
    handler.attach(trainer)
    if checkpoint := handler.latest_checkpoint():
        Checkpoint.load_objects(handler.to_save, checkpoint)
    trainer.run(train_loader, max_epochs=1000)

    accuracy = evaluator.run(val_loader).metrics["val_accuracy"]
    print(f"Validation accuracy of the best checkpoint: {accuracy:.2%}")


if __name__ == "__main__":
    main()
