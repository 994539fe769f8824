"""One small training job in many forms, and the same job in plain torch."""

import gc
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optree
import torch
from attrs import frozen
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import functional, policies, schedules
from functrain.distributed.dtensor import local
from functrain.tensors.devices import send

STEPS, BATCH, FEATURES = 12, 16, 32
RATE = schedules.warmup_cosine(peak=0.01, warmup_steps=2, total_steps=30, start=0.002)
CLIP = 0.5
# A large epsilon keeps Adam from magnifying the rounding in which two kernels differ.
EPSILON = 1e-3

Step = Callable[[Any], Mapping[str, Any]]


class CheckFailedError(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckFailedError(message)


def loss_of(model: Any, batch: Any) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1])


class _Recurrent(nn.Module):
    """Reads its features as a short sequence. On a GPU its dropout is cuDNN's."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width // 4, width // 4, 2, batch_first=True, dropout=dropout)

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.lstm(features.unflatten(1, (4, -1)))[0]
        return outputs.flatten(1)


class _Normalizer:
    """Takes its state as it is given, as loaders do that were written for `torch.load`."""

    def __init__(self) -> None:
        self.mean: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        mean = inputs.mean(0)
        self.mean = mean if self.mean is None else self.mean.lerp(mean, 0.1)
        return inputs - self.mean

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.mean = state["mean"]


class Parts(NamedTuple):
    objects: dict[str, Any]
    step: Step


@frozen
class Job:
    """The model has no layer that lacks a deterministic kernel, or that CUDA graphs refuse.

    Args:
        optimizer: "plain", "fused", "capturable", or "pair" for Muon with AdamW.
        wrap: Takes the model to its compiled or distributed form.
        capture: Takes the step and an example batch to another step.
        pure: The options of a pure step, which then takes the place of `train_step`.
        recurrent: Whether an LSTM takes the place of the dropout layer.
        normalized: Whether an object with state on the device centres the inputs.
        noisy: Whether the feed adds noise that it draws on the device.
        spoiled: The step, counted from 0, whose data is NaN.
    """

    device: torch.device
    precision: str = "fp32"
    optimizer: str = "plain"
    accumulate: int = 1
    count: Callable[[Any], Any] | None = None
    dropout: float = 0.2
    width: int = 64
    workers: int = 0
    wrap: Callable[[Any], Any] = lambda model: model
    capture: Callable[[Step, Any], Step] | None = None
    pure: Mapping[str, Any] | None = None
    recurrent: bool = False
    normalized: bool = False
    noisy: bool = False
    spoiled: int | None = None

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(0)
        torch.rand(seed)  # other weights and streams, where a resume would refuse another seed
        return nn.Sequential(
            nn.Linear(FEATURES, self.width, bias=False),
            nn.BatchNorm1d(self.width),
            nn.GELU(),
            _Recurrent(self.width, self.dropout) if self.recurrent else nn.Dropout(self.dropout),
            nn.Linear(self.width, self.width),
            nn.GELU(),
            nn.Linear(self.width, 8),
        ).to(self.device)

    def data(self) -> TensorDataset:
        each_step = BATCH * self.accumulate
        inputs = torch.randn(30 * each_step, FEATURES, generator=torch.Generator().manual_seed(0))
        if self.spoiled is not None:
            inputs[self.spoiled * each_step] = torch.nan
        return TensorDataset(inputs, inputs[:, :8].sin())

    def batch(self, number: int) -> list[Tensor]:
        rows = self.data()[number * BATCH : (number + 1) * BATCH]
        return [each.to(self.device) for each in rows]

    def feed(self) -> ft.Feed:
        if self.workers:
            gc.collect()  # A forked worker must not be the one to free a GPU's tensors.
        loader = DataLoader(
            self.data(),
            BATCH,
            num_workers=self.workers,
            pin_memory=self.device.type != "cpu",
            multiprocessing_context="fork" if self.workers else None,
        )
        return ft.Feed(
            loader,
            accumulate=self.accumulate,
            device=self.device,
            transform=self._with_noise if self.noisy else None,
        )

    def _with_noise(self, batch: Any, state: ft.TrainState) -> list[Tensor]:
        inputs = send(batch[0], self.device)
        return [inputs + 0.1 * torch.randn_like(inputs), batch[1]]

    def build(self, seed: int = 0) -> Parts:
        if self.pure is not None:
            return self._build_pure(seed, self.pure)
        model = self.wrap(self.model(seed))
        optimizers = self._optimizers(list(model.parameters()))
        loss, others = self._loss()
        step: Step = ft.train_step(
            model,
            loss,
            list(optimizers.values()),
            count=self.count,
            clip_norm=CLIP,
            precision=self.precision,
        )
        if self.capture is not None:
            step = self.capture(step, self.batch(0))
        average = ft.WeightAverage(model, decay=0.9)
        return Parts({"model": model, **optimizers, "average": average, **others}, step)

    def _loss(self) -> tuple[Callable[[Any, Any], Tensor], dict[str, Any]]:
        """With the objects that it needs."""
        if not self.normalized:
            return loss_of, {}
        centred = _Normalizer()
        return lambda model, batch: loss_of(model, [centred(batch[0]), batch[1]]), {
            "normalizer": centred
        }

    def _optimizers(self, parameters: list[Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"lr": RATE(0), "eps": EPSILON}
        if self.optimizer == "pair":
            return {
                "optimizer": torch.optim.AdamW([p for p in parameters if p.ndim < 2], **options),
                "muon": torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=RATE(0)),
            }
        if self.optimizer == "capturable":
            options["lr"] = torch.tensor(RATE(0), device=self.device)
            options["capturable"] = self.device.type != "cpu"
        elif self.optimizer == "fused":
            options["fused"] = True
        return {"optimizer": torch.optim.AdamW(parameters, **options)}

    def _build_pure(self, seed: int, options: Mapping[str, Any]) -> Parts:
        model = self.model(seed)
        rule = functional.chain(
            functional.clip_by_global_norm(CLIP), functional.adamw(eps=EPSILON), functional.ema(0.9)
        )
        step = functional.train_step(model, loss_of, rule, precision=self.precision, **options)
        carry, rates = functional.init(model, rule, seed=seed), None
        if options.get("stacked"):
            carry = functional.stack([carry, functional.init(model, rule, seed=seed + 2)])
            rates = [RATE(0), RATE(0) / 2]
        holder = functional.Holder(model, carry, step, lr=rates)
        return Parts(holder.objects, holder.step)

    def policy(self, *more: Any, steps: int = STEPS) -> Any:
        average = [policies.average_weights(ft.every(steps=1))] if self.pure is None else []
        ends = policies.stop_after(steps=steps)
        return ft.chain(policies.follow_schedule(RATE), *average, *more, ends)

    def train(
        self,
        folder: Path,
        *more: Any,
        seed: int = 0,
        after_step: Callable[[ft.Runner, Parts], object] = lambda runner, parts: None,
        **options: Any,
    ) -> "Outcome":
        """One start of the job, with `more` policies and the runner's `options`."""
        parts, feed, losses = self.build(seed), self.feed(), {}
        objects = parts.objects | {"feed": feed}
        options.setdefault("trackers", [])
        with ft.Runner(self.policy(*more), folder, objects=objects, **options) as runner:
            state = runner.start()
            while not state.stopped:
                metrics = parts.step(feed.at(state))
                losses[state.step] = metrics["loss"]
                runner.step(state, metrics)
                after_step(runner, parts)
                state = runner.state
            runner.finish(state)
        return Outcome(
            {name: on_host(each.state_dict()) for name, each in parts.objects.items()},
            # Only now, which would show a loss that a later step has overwritten.
            {step: float(loss) for step, loss in losses.items()},
        )

    def train_in_plain_torch(self, steps: Iterable[int]) -> "Outcome":
        """Only these steps, each with its own data and rate."""
        model, losses, loss_fn = self.model(0), {}, self._loss()[0]
        optimizer = torch.optim.AdamW(model.parameters(), eps=EPSILON)
        for step in steps:
            optimizer.param_groups[0]["lr"] = RATE(step)
            optimizer.zero_grad()
            losses[step] = 0.0
            for part in range(self.accumulate):
                loss = loss_fn(model, self.batch(step * self.accumulate + part)) / self.accumulate
                loss.backward()
                losses[step] += loss.item()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
        return Outcome({"model": on_host(model.state_dict())}, losses)


class Outcome(NamedTuple):
    objects: dict[str, dict[str, Any]]
    losses: dict[int, float]


def on_host(state: Any) -> dict[str, Any]:
    """A copy of each value of a state dict, by its path. With one rank, a shard is the whole."""
    tree: Any = dict(state)
    flat: Any = optree.tree_flatten_with_path(tree)
    return {
        "/".join(map(str, path)): (
            local(value).detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
        )
        for path, value in zip(flat[0], flat[1], strict=True)
    }


def require_same(
    found: Mapping[str, Any], expected: Mapping[str, Any], what: str, tolerance: float = 0.0
) -> None:
    """A NaN equals nothing, so a job that has diverged cannot pass."""
    require(found.keys() == expected.keys(), f"{what}: {sorted(found.keys() ^ expected.keys())}")
    for key, value in expected.items():
        if isinstance(value, Tensor | float):
            ours, theirs = (torch.as_tensor(x, dtype=torch.float64) for x in (found[key], value))
            gap = (ours - theirs).abs().max().item()
            require(gap <= tolerance, f"{what}: {key!r} is off by {gap:.3g}")
        else:
            require(found[key] == value, f"{what}: {key!r} is {found[key]!r}, and not {value!r}")
