"""Train on the digits with Lightning, under a policy. Run it again, and it resumes."""

import argparse

import lightning
import torch
from digits import build_model, loaders, loss_fn, per_sample_metrics
from hosted_policy import build_policy

import functrain as ft
from functrain.integrations.lightning import PolicyCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build_model()

    def training_step(self, batch):
        return loss_fn(self.net, batch)[0]

    def validation_step(self, batch):
        for name, values in per_sample_metrics(self.net, batch).items():
            self.log(f"val_{name}", values.float().mean(), batch_size=len(values), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/lightning-digits")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    train_loader, val_loader, _ = loaders()
    policy = build_policy("val_loss", steps=args.steps, peak=3e-3, period=ft.every(epochs=1))
    callback = PolicyCallback(policy, args.folder, config=args)
    trainer = lightning.Trainer(
        callbacks=[callback], max_epochs=-1, enable_checkpointing=False, logger=False
    )
    trainer.fit(Classifier(), train_loader, val_loader, ckpt_path=callback.latest_checkpoint())

    best = Classifier.load_from_checkpoint(callback.best_checkpoint())
    (scores,) = trainer.validate(best, val_loader, verbose=False)
    print(f"Validation accuracy of the best checkpoint: {scores['val_accuracy']:.2%}")


if __name__ == "__main__":
    main()
