"""Train a small convolutional net on scikit-learn's digits. Run it again, and it resumes."""

import argparse
import shlex
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, Dataset

import functrain as ft
from functrain import policies, schedules


class Digits(Dataset):
    """8x8 uint8 images. In training, half of them are shifted by up to a pixel."""

    def __init__(self, images, labels, *, augment=False):
        self.images = torch.tensor(images * (255 / 16)).round().to(torch.uint8).unsqueeze(1)
        self.labels, self.augment = torch.tensor(labels), augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment and torch.rand(()) < 0.5:
            top, left = torch.randint(3, (2,)).tolist()
            image = nn.functional.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
        return image, self.labels[index]


def loaders():
    """Train, validation and test, split 60/20/20."""
    digits = load_digits()

    def split(images, labels, share):
        return train_test_split(images, labels, test_size=share, stratify=labels, random_state=0)

    train_images, rest_images, train_labels, rest_labels = split(digits.images, digits.target, 0.4)
    val_images, test_images, val_labels, test_labels = split(rest_images, rest_labels, 0.5)
    return (
        DataLoader(Digits(train_images, train_labels, augment=True), batch_size=32, shuffle=True),
        DataLoader(Digits(val_images, val_labels), batch_size=256),
        DataLoader(Digits(test_images, test_labels), batch_size=256),
    )


def normalise(batch):
    images, labels = batch
    return images.float() / 255, labels


def build_model():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def per_sample_metrics(model, batch):
    images, labels = normalise(batch)
    logits = model(images)
    loss = nn.functional.cross_entropy(logits, labels, reduction="none")
    return {"loss": loss, "accuracy": logits.argmax(1) == labels}


def loss_fn(model, batch):
    metrics = per_sample_metrics(model, batch)
    return metrics["loss"].mean(), {"accuracy": metrics["accuracy"].float().mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/digits")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--fresh", action="store_true", help="start anew in a timestamped folder")
    args = parser.parse_args()

    torch.manual_seed(0)
    train_loader, val_loader, test_loader = loaders()
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    feed = ft.Feed(train_loader, seed=0)
    step = ft.train_step(model, loss_fn, optimizer, clip_norm=1.0)

    steps = args.epochs * feed.steps_per_epoch
    rate = schedules.warmup_cosine(peak=args.lr, warmup_steps=steps // 20, total_steps=steps)
    val_loss = ft.Monitor("val/loss", mode="min")
    policy = ft.chain(
        policies.follow_schedule(rate),
        policies.evaluate(ft.every(epochs=1)),
        policies.keep_top_k(val_loss, k=3),
        policies.keep_latest(ft.every(steps=100), n=2),
        policies.early_stop(val_loss, patience=10),
        policies.stop_on_nonfinite(),
        policies.stop_after(steps=steps),
        policies.restore_best(val_loss),
        policies.log_metrics(ft.every(steps=10)),
    )

    def validate():
        return {"val": ft.mean_metrics(model, val_loader, per_sample_metrics)}

    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(
        policy, args.folder, objects=objects, evaluate=validate, config=args, fresh=args.fresh
    ) as runner:
        ft.fit(runner, feed, step)
        test = ft.mean_metrics(model, test_loader, per_sample_metrics)
        runner.log({"test": test})

    print(f"Test accuracy of the best checkpoint: {test['accuracy']:.2%}")
    tensorboard = Path(sys.executable).with_name("tensorboard")
    command = str(tensorboard) if tensorboard.exists() else "tensorboard"
    print(
        f"See the curves: {shlex.join([command, '--logdir', str(runner.folder / 'tensorboard')])}"
    )


if __name__ == "__main__":
    main()
