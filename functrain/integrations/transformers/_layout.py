"""The Trainer finds its place in the data by its steps. This says when that would be wrong."""

from collections.abc import Mapping
from typing import Any

from transformers.trainer_utils import has_length

from functrain.integrations.transformers import _private as private

_STEPS = "steps in an epoch"


def layout_of(trainer: Any, loader: Any) -> dict[str, Any]:
    args = trainer.args
    group = args.gradient_accumulation_steps
    return {
        _STEPS: -(-len(loader) // group) if has_length(loader) else None,
        "samples in an update": private.batch_size(trainer) * group * args.world_size,
        "samples": len(trainer.train_dataset) if has_length(trainer.train_dataset) else None,
        "seed of the order": args.seed if args.data_seed is None else args.data_seed,
    }


def batches_done(trainer: Any, layout: Mapping[str, Any]) -> int:
    """How many of an epoch with a length the Trainer skips."""
    steps = trainer.state.global_step % layout[_STEPS] if layout[_STEPS] else 0
    return int(steps * trainer.args.gradient_accumulation_steps)


def objections(trainer: Any, then: Mapping[str, Any] | None, now: Mapping[str, Any]) -> list[str]:
    step = trainer.state.global_step
    then = then or now
    is_between_epochs = all(each[_STEPS] and not step % each[_STEPS] for each in (then, now))
    if is_between_epochs or not step:
        return []
    if trainer.args.ignore_data_skip:
        return ["with ignore_data_skip, the Trainer would repeat the start of the epoch"]
    changes = [f"{key}: {then[key]} -> {now[key]}" for key in then if then[key] != now[key]]
    why = "The Trainer finds its place by steps, so it would skip or repeat samples"
    return [f"{', '.join(changes)}. {why}"] if changes else []
